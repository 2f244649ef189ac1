"""`MirroredStrategy`."""

from collections.abc import Iterable, Mapping

import jax
from jax.sharding import Mesh

from replicax.core.devices import DeviceLike, resolve_devices
from replicax.core.hosts import Hosts
from replicax.core.mesh import DEFAULT_AXIS_NAME, AxisName, ReplicaMesh
from replicax.core.named_mesh import AxisSizes, mesh_of
from replicax.strategies.base import Strategy
from replicax.variables.partitioners import AnyPartitioner

_CROSS_DEVICE_OPS = ("NcclAllReduce", "HierarchicalCopyAllReduce", "ReductionToOneDevice")


class MirroredStrategy(Strategy):
    """Synchronous training with one replica on each device of this host.

    Args:
        devices: By default all local devices. Replica ids follow their order.
        cross_device_ops: One of TensorFlow's classes, or its name. XLA picks the algorithm.
        variable_partitioner: Shards each Variable that has no partitioner of its own.
        mesh: The sizes of named axes, such as `{"data": -1, "model": 2}`, where -1 takes the
            devices that are left. Replicas lie along the first axis, and the others are left to
            the compiler. Or a `jax.sharding.Mesh` of your own, in place of `devices`.
        axis_name: Another axis, or a tuple of axes, to count replicas.

    >>> rx.MirroredStrategy(["CPU:0", "CPU:1"])
    MirroredStrategy(2 replicas on CPU)
    >>> dict(rx.MirroredStrategy(mesh={"data": -1, "model": 2}).mesh.shape)  # With 8 devices.
    {'data': 4, 'model': 2}
    """

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        cross_device_ops: object = None,
        *,
        variable_partitioner: AnyPartitioner | None = None,
        mesh: AxisSizes | Mesh | None = None,
        axis_name: AxisName = DEFAULT_AXIS_NAME,
    ) -> None:
        _check_cross_device_ops(cross_device_ops)
        replicas = replicas_on(devices, mesh, axis_name)
        if jax.process_count() > 1 and not replicas.replicated.is_fully_addressable:
            raise ValueError(
                "Some of these devices belong to other processes, but MirroredStrategy is for one "
                "host. Use `rx.MultiWorkerMirroredStrategy`."
            )
        super().__init__(replicas, variable_partitioner=variable_partitioner)


def replicas_on(
    devices: Iterable[DeviceLike] | None,
    mesh: AxisSizes | Mesh | None,
    axis_name: AxisName,
    hosts: Hosts | None = None,
) -> ReplicaMesh:
    """The replicas that a strategy's arguments ask for."""
    if mesh is None:
        if not isinstance(axis_name, str):
            raise ValueError(f"axis_name={axis_name!r} needs a `mesh` that has those axes.")
        return ReplicaMesh.over(resolve_devices(devices), axis_name, hosts)
    if isinstance(mesh, Mapping):
        mesh, devices = mesh_of(mesh, resolve_devices(devices)), None
        if axis_name == DEFAULT_AXIS_NAME and axis_name not in mesh.axis_names:
            axis_name = mesh.axis_names[0]
    if devices is not None:
        raise ValueError("Pass `devices` or `mesh`, not both: a mesh names its devices.")
    if not isinstance(mesh, Mesh):
        raise TypeError(
            "`mesh` must be a `jax.sharding.Mesh`, or sizes such as {'data': -1, 'model': 2}, but "
            f"is {mesh!r:.80}."
        )
    resolve_devices(list(mesh.devices.flat))
    if axis_name == DEFAULT_AXIS_NAME and len(mesh.axis_names) == 1:
        (axis_name,) = mesh.axis_names
    return ReplicaMesh(mesh, axis_name if isinstance(axis_name, str) else tuple(axis_name), hosts)


def _check_cross_device_ops(given: object) -> None:
    names = [given] if isinstance(given, str) else [cls.__name__ for cls in type(given).__mro__]
    known = {
        name.lower() for name in (*_CROSS_DEVICE_OPS, "CrossDeviceOps", "auto", "nccl", "ring")
    }
    if given is not None and not any(name.lower().replace("_", "") in known for name in names):
        raise (ValueError if isinstance(given, str) else TypeError)(
            f"`cross_device_ops` is {given!r:.80}. Leave it out, since XLA picks the algorithm, "
            f"or use one of {', '.join(_CROSS_DEVICE_OPS)}."
        )

"""`MirroredStrategy`."""

from collections.abc import Iterable

import jax
from jax.sharding import Mesh

from replicax.core.devices import DeviceLike, resolve_devices
from replicax.core.hosts import Hosts
from replicax.core.mesh import DEFAULT_AXIS_NAME, AxisName, ReplicaMesh
from replicax.strategies.base import Strategy
from replicax.variables.partitioners import Partitioner

_CROSS_DEVICE_OPS = ("NcclAllReduce", "HierarchicalCopyAllReduce", "ReductionToOneDevice")


class MirroredStrategy(Strategy):
    """Synchronous training with one replica on each device of this host.

    Args:
        devices: By default all local devices. Replica ids follow their order.
        cross_device_ops: One of TensorFlow's classes, or its name. XLA picks the algorithm.
        variable_partitioner: Shards each Variable that has no partitioner of its own.
        mesh: Your own mesh, in place of `devices`. Its other axes are left to the compiler.
        axis_name: The axis, or tuple of axes, that counts replicas.

    >>> rx.MirroredStrategy(["CPU:0", "CPU:1"])
    MirroredStrategy(2 replicas on CPU)
    """

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        cross_device_ops: object = None,
        *,
        variable_partitioner: Partitioner | None = None,
        mesh: Mesh | None = None,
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
    mesh: Mesh | None,
    axis_name: AxisName,
    hosts: Hosts | None = None,
) -> ReplicaMesh:
    """The replicas that a strategy's arguments ask for."""
    if mesh is None:
        if not isinstance(axis_name, str):
            raise ValueError(f"axis_name={axis_name!r} needs a `mesh` that has those axes.")
        return ReplicaMesh.over(resolve_devices(devices), axis_name, hosts)
    if devices is not None:
        raise ValueError("Pass `devices` or `mesh`, not both: a mesh names its devices.")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a `jax.sharding.Mesh`, but is {mesh!r:.80}.")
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

"""`CentralStorageStrategy`."""

from collections.abc import Iterable

import jax
from jax.sharding import Mesh

from replicax.core.devices import DeviceLike, resolve_device
from replicax.core.mesh import DEFAULT_AXIS_NAME, AxisName
from replicax.core.named_mesh import AxisSizes
from replicax.strategies.base import Strategy
from replicax.strategies.mirrored import replicas_on


class CentralStorageStrategy(Strategy):
    """Synchronous training with one copy of each Variable, on `parameter_device`.

    Each step copies the Variables that it uses to the compute devices, and its writes back.

    Args:
        compute_devices: One for each replica. By default all local devices.
        parameter_device: By default the CPU, or the compute device if there is only one.
        mesh: The compute devices' mesh, as for `MirroredStrategy`. Variables stay whole.
        axis_name: The axis, or the axes of `mesh`, along which the replicas lie.

    >>> strategy = rx.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:2")
    >>> with strategy.scope():
    ...     rx.Variable(1.0).value.devices()
    {CpuDevice(id=2)}
    """

    _has_copy_per_replica = False

    def __init__(
        self,
        compute_devices: Iterable[DeviceLike] | None = None,
        parameter_device: DeviceLike | None = None,
        *,
        mesh: AxisSizes | Mesh | None = None,
        axis_name: AxisName = DEFAULT_AXIS_NAME,
    ) -> None:
        replicas = replicas_on(compute_devices, mesh, axis_name)
        devices = list(replicas.grid.flat)
        if parameter_device is None:
            parameter_device = devices[0] if len(devices) == 1 else _host_or(devices[0])
        self._parameter_device = resolve_device(parameter_device)
        super().__init__(replicas)


def _host_or(fallback: DeviceLike) -> DeviceLike:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return fallback

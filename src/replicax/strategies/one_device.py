"""`OneDeviceStrategy`."""

from replicax.core.devices import DeviceLike, resolve_device
from replicax.core.mesh import ReplicaMesh
from replicax.strategies.base import Strategy


class OneDeviceStrategy(Strategy):
    """One replica on one device.

    Args:
        device: Where the steps run, and the Variables and inputs lie.

    >>> rx.OneDeviceStrategy("CPU:1").run(lambda: jnp.ones(2)).devices()
    {CpuDevice(id=1)}
    """

    _has_copy_per_replica = False

    def __init__(self, device: DeviceLike) -> None:
        super().__init__(ReplicaMesh.over([resolve_device(device)]))

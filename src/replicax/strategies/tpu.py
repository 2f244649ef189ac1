"""`TPUStrategy`: synchronous training on a TPU slice or pod."""

from collections.abc import Iterable, Mapping, Sequence

import jax

from replicax.cluster import tpu
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.roles import training_hosts
from replicax.core import jax_compat
from replicax.core.devices import Device, DeviceLike, resolve_devices
from replicax.core.hosts import Hosts
from replicax.core.mesh import DEFAULT_AXIS_NAME, AxisName
from replicax.core.named_mesh import in_chip_order
from replicax.multihost import startup
from replicax.multihost.timeouts import Timeouts
from replicax.strategies.base import Strategy
from replicax.strategies.multi_worker import MeshLike, replicas_on_hosts
from replicax.variables.partitioners import AnyPartitioner, require_partitioner


class TPUStrategy(Strategy):
    """One replica on each TPU device, in the order of the chips. Run the script on every host.

    Args:
        tpu_cluster_resolver: By default a `TPUClusterResolver`.
        device_assignment: Must be None. In place of TensorFlow's assignment, pass a `mesh`.
        spmd_xla_partitioning: Ignored, since XLA always partitions.
        devices: By default all. With those of `jax.experimental.topologies`, steps can be
            compiled on a machine that has no TPU.
        variable_partitioner: Shards each Variable that has no partitioner of its own.
        mesh: Sizes such as `{"data": -1, "model": 8}`, of which the first spans the slices. Or, in
            place of `devices`, a mesh or a function that makes one once all hosts are known.
        axis_name: The axis, or the axes of `mesh`, along which the replicas lie.
        startup_timeout: Seconds to wait for all hosts to make their strategy.
        heartbeat_timeout: Seconds of silence after which a host counts as dead.
        stuck_timeout: Seconds to wait for a host that is alive and makes no progress.
        experimental_device_assignment: TensorFlow's spelling of `device_assignment`.
        experimental_spmd_xla_partitioning: TensorFlow's spelling of `spmd_xla_partitioning`.
    """

    def __init__(
        self,
        tpu_cluster_resolver: ClusterResolver | None = None,
        device_assignment: None = None,
        spmd_xla_partitioning: bool = False,
        *,
        devices: Iterable[DeviceLike] | None = None,
        variable_partitioner: AnyPartitioner | None = None,
        mesh: MeshLike | None = None,
        axis_name: AxisName = DEFAULT_AXIS_NAME,
        startup_timeout: float | None = None,
        heartbeat_timeout: float | None = None,
        stuck_timeout: float | None = None,
        experimental_device_assignment: None = None,
        experimental_spmd_xla_partitioning: bool = False,
    ) -> None:
        if device_assignment is not None or experimental_device_assignment is not None:
            raise ValueError(
                "JAX has no device assignment. To spread each replica over several chips, pass "
                "`mesh=` with a model axis, and the replicas' axis as `axis_name=`."
            )
        if devices is not None and not isinstance(mesh, Mapping | None):
            raise ValueError("Pass `devices` or `mesh`, not both: a mesh lists its devices.")
        require_partitioner(variable_partitioner, "variable_partitioner")
        timeouts = Timeouts.choose(
            startup=startup_timeout, heartbeat=heartbeat_timeout, stuck=stuck_timeout
        )
        given = None if devices is None else resolve_devices(devices)
        if isinstance(mesh, jax.sharding.Mesh):
            given = list(mesh.devices.flat)
        resolver, hosts = tpu_cluster_resolver, Hosts()
        if given is None:
            tpu.require_tpu()
            resolver = _default_resolver() if resolver is None else resolver
            hosts = startup.start(resolver, timeouts)
        elif jax_compat.backend_started() and _span_this_job(given):
            resolver = _default_resolver() if resolver is None else resolver
            hosts = startup.start(resolver, timeouts)
        if (platform := (given or jax.devices())[0].platform) != "tpu":
            raise RuntimeError(
                f"TPUStrategy needs TPU devices, but got {platform.upper()} devices. Use "
                "`rx.MirroredStrategy` or `rx.MultiWorkerMirroredStrategy` for those."
            )
        super().__init__(
            replicas_on_hosts(
                hosts, mesh, axis_name, lambda: in_chip_order(given or jax.devices())
            ),
            variable_partitioner=variable_partitioner,
            cluster_resolver=resolver,
        )


def _default_resolver() -> ClusterResolver:
    """The slice, unless only a launcher lists the hosts."""
    own = tpu.TPUClusterResolver()
    if own.cluster_spec() or jax.distributed.is_initialized():
        return own
    launched = startup.default_resolver()
    return launched if training_hosts(launched) else own


def _span_this_job(devices: Sequence[Device]) -> bool:
    """False for one host's own devices, and for those that exist only to compile for."""
    return set(devices) <= set(jax.devices()) and not set(devices) <= set(jax.local_devices())

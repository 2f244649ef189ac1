"""`MultiWorkerMirroredStrategy`: synchronous training on the devices of several processes."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from replicax.cluster.resolvers import ClusterResolver
from replicax.core.devices import Device
from replicax.core.enums import ReduceOp
from replicax.core.hosts import Hosts
from replicax.core.mesh import DEFAULT_AXIS_NAME, AxisName, ReplicaMesh
from replicax.core.named_mesh import AxisSizes
from replicax.core.values import ReplicaSpec
from replicax.cross_replica import combining, link
from replicax.multihost import startup
from replicax.multihost.timeouts import Timeouts
from replicax.strategies.base import Strategy
from replicax.strategies.mirrored import replicas_on
from replicax.variables.partitioners import AnyPartitioner, require_partitioner

MeshLike = AxisSizes | Mesh | Callable[[], AxisSizes | Mesh]

_COMMUNICATION = ("AUTO", "RING", "NCCL")


class MultiWorkerMirroredStrategy(Strategy):
    """One replica on each device of every host. All hosts run the same script.

    Make it before any other use of JAX, on every host: it waits for the others. With no cluster
    it spans this host's devices.

    Args:
        cluster_resolver: By default `TF_CONFIG`, or else what the launcher or the TPU pod says.
        communication_options: `CommunicationOptions`, or "auto", "ring" or "nccl". Only their
            `timeout_seconds` counts, as `stuck_timeout`: XLA picks the algorithm.
        variable_partitioner: Shards each Variable that has no partitioner of its own.
        mesh: Sizes such as `{"data": -1, "model": 8}`, of which the first spans the hosts. Or a
            mesh with devices of every host, or a function that makes one once they are known.
        axis_name: The axis, or the axes of `mesh`, along which the replicas lie.
        startup_timeout: Seconds to wait for all hosts to make their strategy.
        heartbeat_timeout: Seconds of silence after which a host counts as dead.
        stuck_timeout: Seconds to wait for a host that is alive and makes no progress.

    >>> rx.MultiWorkerMirroredStrategy()
    MultiWorkerMirroredStrategy(8 replicas on CPU)
    """

    def __init__(
        self,
        cluster_resolver: ClusterResolver | None = None,
        communication_options: object = None,
        *,
        variable_partitioner: AnyPartitioner | None = None,
        mesh: MeshLike | None = None,
        axis_name: AxisName = DEFAULT_AXIS_NAME,
        startup_timeout: float | None = None,
        heartbeat_timeout: float | None = None,
        stuck_timeout: float | None = None,
    ) -> None:
        _check_communication(communication_options)
        require_partitioner(variable_partitioner, "variable_partitioner")
        if stuck_timeout is None:
            stuck_timeout = getattr(communication_options, "timeout_seconds", None) or None
        timeouts = Timeouts.choose(
            startup=startup_timeout, heartbeat=heartbeat_timeout, stuck=stuck_timeout
        )
        resolver = startup.default_resolver() if cluster_resolver is None else cluster_resolver
        hosts = startup.start(resolver, timeouts)
        super().__init__(
            replicas_on_hosts(hosts, mesh, axis_name, jax.devices),
            variable_partitioner=variable_partitioner,
            cluster_resolver=resolver,
        )


def replicas_on_hosts(
    hosts: Hosts,
    mesh: MeshLike | None,
    axis_name: AxisName,
    devices: Callable[[], Sequence[Device]],
) -> ReplicaMesh:
    """The replicas of `mesh`, or else one on each of `devices()`, once all hosts agree on them."""
    if callable(mesh) and not isinstance(mesh, Mesh):
        mesh = mesh()
    needs_devices = mesh is None or isinstance(mesh, Mapping)
    replicas = replicas_on(devices() if needs_devices else None, mesh, axis_name, hosts)
    if hosts.count > 1:
        ids, shape = replicas.mesh.device_ids.ravel().tolist(), dict(replicas.mesh.shape)
        hosts.announce(f"make a strategy along {axis_name!r} of {shape} on the devices {ids}")
        present = {device.process_index for device in replicas.grid.flat}
        if absent := sorted(set(range(hosts.count)) - present):
            raise ValueError(
                f"The mesh has no device of the processes {absent}. Make it from `jax.devices()`, "
                "or use `rx.MirroredStrategy` for work on one host."
            )
        _connect_devices(replicas)
        if replicas.platform == "cpu" and replicas.size > 1:
            is_local = all(hosts.share("the job is on one machine", startup.is_on_loopback()))
            replicas.has_slow_link = not is_local and link.is_slow(replicas)
            if replicas.has_slow_link:
                replicas.has_like_processors = link.has_like_processors(replicas)
    return replicas


def _connect_devices(replicas: ReplicaMesh) -> None:
    """Runs a first collective while the hosts are in step.

    gloo connects at the first one and then waits only 30 s, which a host may spend compiling.
    """
    zeros = replicas.stack([np.zeros((), np.int32)] * len(replicas.local_devices))
    spec = ReplicaSpec.of(replicas, [()] * replicas.size, zeros.dtype)
    combining.reducer(spec, ReduceOp.SUM, None)(zeros).block_until_ready()


def _check_communication(options: object) -> None:
    """Takes a name, or TensorFlow's `CommunicationOptions` or enum."""
    implementation = getattr(options, "implementation", options)
    name = getattr(implementation, "name", implementation)
    if options is not None and not (isinstance(name, str) and name.upper() in _COMMUNICATION):
        raise ValueError(
            f"communication_options is {options!r:.80}. Use 'auto', 'ring' or 'nccl', or leave "
            "it out: XLA picks the algorithm."
        )

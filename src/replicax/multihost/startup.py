"""Joins this process to its job: the roll call, `jax.distributed`, and the checks between hosts."""

from __future__ import annotations

import signal
import socket
import threading
import time
from typing import Any

import jax

from replicax.cluster.address import Address, listen, parse_address
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.roles import Roster, read_roster
from replicax.cluster.slurm import SlurmClusterResolver, slurm_task_count
from replicax.cluster.tf_config import TFConfigClusterResolver
from replicax.core import jax_compat
from replicax.core.hosts import Hosts
from replicax.multihost.channel import Channel
from replicax.multihost.hosts import ClusterHosts
from replicax.multihost.hub import Hub
from replicax.multihost.hub_client import Link
from replicax.multihost.rendezvous import gather_hosts, report_to_chief
from replicax.multihost.timeouts import Timeouts, whole_seconds

_ROLL_CALL_KEY = "replicax/roll_call_port"


class _Job:
    roster: Roster | None = None  # None where JAX found the cluster.
    hosts: ClusterHosts | None = None
    has_devices = False


def default_resolver() -> ClusterResolver:
    """`TF_CONFIG` if it lists a cluster, else the Slurm step if it has several tasks."""
    resolver = TFConfigClusterResolver()
    if not resolver.cluster_spec() and resolver.task_type is None and slurm_task_count() > 1:
        return SlurmClusterResolver()
    return resolver


def current_hosts() -> Hosts:
    """The hosts that this process has joined, or else itself alone."""
    return _Job.hosts or Hosts()


def has_peers() -> bool:
    """Whether this process belongs to a synchronous job of several, joined yet or not."""
    if _Job.hosts is not None or jax.distributed.is_initialized():
        return jax_compat.distributed_job()[1] > 1
    resolver = default_resolver()
    return "ps" not in resolver.cluster_spec().jobs and read_roster(resolver) is not None


def start(resolver: ClusterResolver, timeouts: Timeouts) -> Hosts:
    """Connects to the other hosts, unless that is done already, and starts JAX on all devices."""
    hosts = connect(resolver, timeouts)
    if isinstance(hosts, ClusterHosts) and not _Job.has_devices:
        hosts.renumber(jax.process_index())
        if jax.default_backend() == "cpu":
            # gloo matches messages by a hash of the program, source lines and paths included, so
            # hosts that reached one function from different lines would wait for ever.
            jax.config.update("jax_traceback_in_locations_limit", 0)
        _Job.has_devices = True
    return hosts


def connect(resolver: ClusterResolver, timeouts: Timeouts) -> Hosts:
    """Like `start`, but leaves JAX's backend to start later."""
    if not isinstance(resolver, ClusterResolver):
        raise TypeError(
            f"The cluster resolver is {resolver!r:.80}, which is no resolver. Leave it out, or "
            "pass one such as `rx.SimpleClusterResolver(cluster_spec, task_type=, task_id=)`."
        )
    roster = read_roster(resolver)
    if _Job.hosts is not None:
        if roster and _Job.roster not in (None, roster):
            raise RuntimeError(
                f"This process is {_describe(_Job.roster)} already, and cannot also be "
                f"{_describe(roster)}. JAX joins one cluster in a process: start a new process."
            )
    elif jax.distributed.is_initialized():
        _adopt(roster, timeouts)
    elif roster:
        _join(roster, timeouts)
    return current_hosts()


def require_fresh_jax(job: str) -> None:
    if jax_compat.backend_started():
        raise RuntimeError(
            f"This process belongs to {job}, but JAX has already started on this host alone. Move "
            "the line that makes the strategy to the top of the script, before any jax.numpy call, "
            "jax.devices(), jax.random.key() or import that makes an array."
        )


def initialize_jax(timeouts: Timeouts, **job: Any) -> None:
    """`jax.distributed.initialize`, which leaves SIGTERM as it was."""
    handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        initialization_timeout=whole_seconds(max(timeouts.startup, 60)),
        heartbeat_timeout_seconds=whole_seconds(timeouts.heartbeat),
        **job,
    )
    # JAX takes the signal for itself, so a script with no checkpoints could not be stopped.
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _join(roster: Roster, timeouts: Timeouts) -> None:
    require_fresh_jax(f"a cluster of {len(roster.names)} processes")
    chief = roster.addresses[0]
    # Only the chief needs its port, but one in use shows a task that is running twice.
    with listen(roster.addresses[roster.index]) as listener:
        hosts, own_ip = _meet(listener, roster, timeouts)
    if roster.index:
        _await_service(chief, timeouts.startup)
    initialize_jax(
        timeouts,
        coordinator_address=str(chief),
        num_processes=len(roster.names),
        process_id=roster.index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=str(chief) if chief.is_loopback else None,
    )
    if own_ip:
        jax_compat.bind_cpu_collectives(own_ip)
    _Job.roster, _Job.hosts = roster, hosts


def _adopt(roster: Roster | None, timeouts: Timeouts) -> None:
    """Adds the checks between hosts to a `jax.distributed` job that is running already."""
    coordinator, count, index, store = jax_compat.distributed_job()
    if roster and len(roster.names) != count:
        raise RuntimeError(
            f"jax.distributed was started with {count} processes, but the cluster lists "
            f"{len(roster.names)}. Remove the call to `jax.distributed.initialize`: the strategy "
            "makes it."
        )
    if count == 1:
        return
    host = parse_address(coordinator).explicit().host
    with listen(Address(host, 0)) as listener:
        if index == 0:
            store.key_value_set(_ROLL_CALL_KEY, str(listener.getsockname()[1]))
        milliseconds = 1000 * whole_seconds(timeouts.startup)
        try:
            port = store.blocking_key_value_get(_ROLL_CALL_KEY, milliseconds)
        except RuntimeError:
            raise RuntimeError(
                f"Process 0 did not make its strategy within {timeouts.startup:g} s. Every "
                "process must make one."
            ) from None
        names = tuple(f"process {i}" for i in range(count))
        met = Roster(names, (Address(host, int(port)),), index)
        _Job.hosts, _ = _meet(listener, met, timeouts)


def _meet(
    listener: socket.socket, roster: Roster, timeouts: Timeouts
) -> tuple[ClusterHosts, str | None]:
    """Holds the roll call. Also returns an IP address at which all other hosts can reach this."""
    if roster.index:
        channel, received = report_to_chief(roster, timeouts.startup)
        sockets = [channel.socket]
    else:
        others = gather_hosts(listener, roster, timeouts.startup)
        channel, hub_end = map(Channel, socket.socketpair())
        received, sockets = [], [other.socket for other in others.values()]
        for other in others.values():
            other.send({"kind": "go"})
        hub = Hub([hub_end, *(others[i] for i in sorted(others))], roster.names, timeouts)
        threading.Thread(target=hub.serve, name="replicax-hub", daemon=True).start()
    ips = {Address(s.getsockname()[0].removeprefix("::ffff:"), 0) for s in sockets}
    all_local = roster.addresses[0].is_loopback
    own_ip = min((ip.host for ip in ips if all_local or not ip.is_loopback), default=None)
    return ClusterHosts(Link(channel, roster.names, roster.index, timeouts), received), own_ip


def _await_service(address: Address, timeout: float) -> None:
    """JAX's client would sleep for a second if its first attempt came too early."""
    deadline = time.monotonic() + min(timeout, 5)
    while time.monotonic() < deadline:
        try:
            socket.create_connection(address, 1).close()
        except OSError:
            time.sleep(0.01)
        else:
            return


def _describe(roster: Roster | None) -> str:
    assert roster is not None
    return f"{roster.list_hosts([roster.index])} of {len(roster.names)} processes"

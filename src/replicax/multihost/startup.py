"""Joins this process to its job: the rendezvous, `jax.distributed` and the side channel."""

import contextlib
import dataclasses
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from replicax.cluster import hardware
from replicax.cluster.address import Address, listen
from replicax.cluster.environment import first_set, is_set
from replicax.cluster.launchers import RankResolver, detect_launcher
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.roles import HostList, training_hosts
from replicax.cluster.tf_config import TFConfigClusterResolver
from replicax.cluster.tpu import TPUClusterResolver, listed_processes
from replicax.core import jax_compat
from replicax.core.hosts import Hosts
from replicax.multihost.hosts import ClusterHosts
from replicax.multihost.hub_client import HubClient
from replicax.multihost.side_channel import open_side_channel
from replicax.multihost.timeouts import Timeouts, whole_seconds

_PORT_KEY = "replicax/rendezvous_port"
_NO_PROXY = "no_grpc_proxy"


@dataclasses.dataclass
class Job:
    """The job of several processes that this one has joined. JAX allows one in a process."""

    hosts: ClusterHosts
    members: HostList | None  # None if `jax.distributed` was started without a resolver.
    resolver: ClusterResolver | None = None  # The one that listed the members.
    has_devices: bool = False


_job: Job | None = None


def default_resolver() -> ClusterResolver:
    """`TF_CONFIG` if it says anything, else the job that is running, else the launcher's."""
    resolver = TFConfigClusterResolver()
    if resolver.cluster_spec() or resolver.task_type is not None:
        return resolver
    if _job and _job.resolver:
        return _job.resolver
    if jax.distributed.is_initialized():
        coordinator, count, index, _ = jax_compat.distributed_job()
        return RankResolver("jax.distributed", _coordinator(coordinator), count, index)
    return detect_launcher() or resolver


def _coordinator(text: str) -> Address:
    host, _, port = text.rpartition(":")  # JAX leaves an IPv6 host without its brackets.
    return Address(host.rpartition("/")[2].strip("[]"), int(port)).explicit()


def is_on_loopback() -> bool:
    """Whether this process reaches the chief of its job with no network."""
    return _coordinator(jax_compat.distributed_job()[0]).is_loopback


def current_hosts() -> Hosts:
    """The hosts that this process has joined, or else itself alone."""
    return _job.hosts if _job else Hosts()


def started_hosts() -> Hosts | None:
    """The hosts of the job, once `start` has returned."""
    return _job.hosts if _job and _job.has_devices else None


def has_peers() -> bool:
    """Whether this process belongs to a synchronous job of several, joined yet or not."""
    if _job or jax.distributed.is_initialized():
        return jax_compat.distributed_job()[1] > 1
    resolver = default_resolver()
    return "ps" not in resolver.cluster_spec().jobs and training_hosts(resolver) is not None


def start(resolver: ClusterResolver, timeouts: Timeouts) -> Hosts:
    """Connects to the other hosts, unless that is done already, and starts JAX on all devices."""
    if (job := connect(resolver, timeouts)) and not job.has_devices:
        job.hosts.renumber(jax.process_index())
        if jax.default_backend() == "cpu":
            # gloo matches messages by a hash of the program, source lines and paths included, so
            # hosts that reached one function from different lines would wait for ever.
            jax.config.update("jax_traceback_in_locations_limit", 0)
            # The names of operations count too, and only some hosts may find a program cached.
            jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
        job.has_devices = True
    if job is None and jax.process_count() > 1:  # libtpu connects a pod's chips by itself.
        raise RuntimeError(
            f"JAX sees the devices of {jax.process_count()} processes, but this one cannot find "
            "the others, so each would act as the chief. Make the strategy before any other use of "
            "JAX, or set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        )
    return current_hosts()


def connect(resolver: ClusterResolver, timeouts: Timeouts) -> Job | None:
    """Joins the job, if there is one, and leaves JAX's backend to start later."""
    global _job
    if not isinstance(resolver, ClusterResolver):
        raise TypeError(
            f"The cluster resolver is {resolver!r:.80}, which is no resolver. Leave it out, or "
            "pass one such as `rx.SimpleClusterResolver(cluster_spec, task_type=, task_id=)`."
        )
    members = training_hosts(resolver)
    if members is None:
        _detect_pod(resolver, timeouts)
    if _job is None and jax.distributed.is_initialized():
        _job = _adopt(members, timeouts)
    elif _job is None and members:
        _require_fresh_jax(f"a cluster of {len(members.names)} processes")
        hardware.keep_gpus(resolver._gpu_share())
        _job = Job(_join(members, timeouts), members, resolver)
    elif _job and _job.members and members not in (None, _job.members):
        raise RuntimeError(
            f"This process is {_job.members} already, and cannot also be {members}. JAX joins "
            "one cluster in a process: start a new process."
        )
    return _job


def _detect_pod(resolver: ClusterResolver, timeouts: Timeouts) -> None:
    """Lets JAX find the other hosts, on a real TPU host whose environment does not list them."""
    unlisted = isinstance(resolver, TPUClusterResolver) and not resolver.cluster_spec()
    if not unlisted or not hardware.uses_tpu() or jax.distributed.is_initialized():
        return
    if jax_compat.backend_started() and jax.process_count() == 1:
        return  # One host, as in a notebook that has used JAX already.
    if "TPU_SKIP_MDS_QUERY" in os.environ and not listed_processes()[1]:
        return  # Neither the metadata server nor the environment can list the hosts.
    _require_fresh_jax("a TPU pod")
    _initialize_jax(timeouts)


def _require_fresh_jax(job: str) -> None:
    if jax_compat.backend_started():
        raise RuntimeError(
            f"This process belongs to {job}, but JAX has already started on this host alone. Move "
            "the line that makes the strategy to the top of the script, before any jax.numpy call, "
            "jax.devices(), jax.random.key() or import that makes an array."
        )


def _initialize_jax(timeouts: Timeouts, **job: Any) -> None:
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


def _join(members: HostList, timeouts: Timeouts) -> ClusterHosts:
    chief = members.addresses[0]
    with contextlib.nullcontext() if members.index else listen(chief) as listener:
        hosts, own_ip = _meet(listener, members, timeouts)
    if members.index:
        _await_service(chief, timeouts.startup)
    with _without_proxy(chief):
        _initialize_jax(
            timeouts,
            coordinator_address=str(chief),
            num_processes=len(members.names),
            process_id=members.index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=str(chief) if chief.is_loopback else None,
        )
    if own_ip:
        jax_compat.bind_cpu_collectives(own_ip)
    return hosts


@contextlib.contextmanager
def _without_proxy(chief: Address) -> Iterator[None]:
    """JAX would call the chief through `http_proxy` and hang, though all have just reached it."""
    if not is_set(_NO_PROXY) and first_set("grpc_proxy", "https_proxy", "http_proxy"):
        os.environ[_NO_PROXY] = chief.host
        try:
            yield
        finally:
            del os.environ[_NO_PROXY]
    else:
        yield


def _adopt(members: HostList | None, timeouts: Timeouts) -> Job | None:
    """Adds the side channel to a `jax.distributed` job that is running already."""
    coordinator, count, index, store = jax_compat.distributed_job()
    if members and len(members.names) != count:
        raise RuntimeError(
            f"jax.distributed was started with {count} processes, but the cluster lists "
            f"{len(members.names)}. Remove the call to `jax.distributed.initialize`: the strategy "
            "makes it."
        )
    if count == 1:
        return None
    host = _coordinator(coordinator).host
    with contextlib.nullcontext() if index else listen(Address(host, 0)) as listener:
        if listener:
            store.key_value_set(_PORT_KEY, str(listener.getsockname()[1]))
        milliseconds = 1000 * whole_seconds(timeouts.startup)
        try:
            port = store.blocking_key_value_get(_PORT_KEY, milliseconds)
        except RuntimeError:
            raise RuntimeError(
                f"Process 0 did not make its strategy within {timeouts.startup:g} s. Every "
                "process must make one."
            ) from None
        names = tuple(f"process {i}" for i in range(count))
        met = HostList(names, (Address(host, int(port)),), index)
        hosts, own_ip = _meet(listener, met, timeouts)
    if own_ip and not jax_compat.backend_started():
        jax_compat.bind_cpu_collectives(own_ip)
    return Job(hosts, None)


def _meet(
    listener: socket.socket | None, members: HostList, timeouts: Timeouts
) -> tuple[ClusterHosts, str | None]:
    """Holds the rendezvous. Also returns an IP address at which all other hosts can reach this."""
    jax_compat.let_each_process_cache_cpu_programs()
    channel, own_ip = open_side_channel(listener, members, timeouts)
    return ClusterHosts(HubClient(channel, members.names, members.index, timeouts)), own_ip


def _await_service(address: Address, timeout: float) -> None:
    """Waits for JAX's service, whose client sleeps for a second after a failed attempt."""
    deadline = time.monotonic() + min(timeout, 5)
    while time.monotonic() < deadline:
        try:
            socket.create_connection(address, 1).close()
        except OSError:
            time.sleep(0.01)
        else:
            return

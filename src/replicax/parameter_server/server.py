"""`Server`: one task of a parameter-server cluster."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from replicax.cluster import hardware
from replicax.cluster.address import LOOPBACK
from replicax.cluster.spec import ClusterSpec, parse_task_index
from replicax.core import jax_compat
from replicax.parameter_server.roster import TaskId, TaskRoster

if TYPE_CHECKING:
    from replicax.parameter_server.engine.hosting import TaskHost
    from replicax.parameter_server.engine.security import SecurityOptions


class Server:
    """Serves one task of a cluster at its address, on a background thread.

    Tasks may start in any order, and outlast their coordinator.

    Args:
        cluster: A `ClusterSpec`, or the dict for one.
        job_name: This task's job. It may be left out where the cluster has only one.
        task_index: This task's index. It may be left out where the job has only one task.
        protocol: Accepted for code written for TensorFlow. One that names TLS needs `security`.
        config: Accepted for code written for TensorFlow, and ignored.
        start: Whether to start listening now.
        security: The paths `ca_file`, `cert` and `key` for mutual TLS, as a dict, or a
            `distributed.Security`. An address that is not loopback needs it.
        insecure: Allows addresses other than loopback without TLS.

    >>> server = rx.Server.create_local_server()
    >>> server.target.startswith("tcp://127.0.0.1:")
    True
    >>> server.stop()
    """

    def __init__(
        self,
        cluster: ClusterSpec | Mapping[str, Any],
        job_name: str | None = None,
        task_index: int | None = None,
        protocol: str | None = None,
        config: object = None,
        start: bool = True,
        *,
        security: SecurityOptions = None,
        insecure: bool = False,
    ) -> None:
        from replicax.parameter_server.engine.security import resolve_access

        self._roster = TaskRoster.of(ClusterSpec(cluster))
        self._task = _choose_task(self._roster, job_name, task_index)
        role = "scheduler" if self._task == self._roster.scheduler else "worker"
        self._access = resolve_access(self._roster, security, insecure, role)
        if protocol and "tls" in protocol.lower() and self._access.scheme != "tls":
            raise ValueError(f"The protocol {protocol!r} needs certificates. Pass `security=`.")
        self._host: TaskHost | None = None
        self._lock = threading.Lock()
        self._url = self._access.url(self._roster.addresses[self._task])
        self._stopped = False
        if start:
            self.start()

    @staticmethod
    def create_local_server(config: object = None, start: bool = True) -> Server:
        """Returns the server of a cluster of one task, on a free port of 127.0.0.1.

        Args:
            config: Accepted for code written for TensorFlow, and ignored.
            start: Whether to start listening now.
        """
        return Server({"localhost": [f"{LOOPBACK}:0"]}, config=config, start=start)

    @property
    def target(self) -> str:
        """The address at which the task listens, such as `tcp://127.0.0.1:2222`."""
        return self._url

    def start(self) -> None:
        """Listens, and returns without waiting for other tasks. Does nothing if it is running."""
        from replicax.parameter_server.engine.hosting import TaskHost

        with self._lock:
            if self._host is None:
                if self._task.job == "ps":
                    _allow_cpu()
                self._host = TaskHost(self._task, self._roster, self._access)
                self._url, self._stopped = self._host.url, False

    def join(self) -> None:
        """Blocks until `stop` is called."""
        if host := self._host:
            host.join()
        elif not self._stopped:
            raise RuntimeError("This server has not been started. Call `start()` before `join()`.")

    def stop(self) -> None:
        """Ends the task and frees its port. A `ps` task's variables are lost."""
        with self._lock:
            if self._host:
                self._host.stop()
            self._host, self._stopped = None, True

    def __enter__(self) -> Server:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server: {self._task} at {self._url}>"


def _allow_cpu() -> None:
    """Servers compute on the CPU, whatever `JAX_PLATFORMS` they share with the workers."""
    if not hardware.platform_allowed("cpu") and not jax_compat.backend_started():
        has_own = hardware.usable_gpus() or hardware.uses_tpu()
        jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu" if has_own else "cpu")


def _choose_task(roster: TaskRoster, job: str | None, index: int | None) -> TaskId:
    spec = roster.spec
    if job is None:
        if len(spec.jobs) > 1:
            raise ValueError(f"The cluster has the jobs {spec.jobs}. Choose one with `job_name=`.")
        (job,) = spec.jobs
    if index is None:
        if spec.num_tasks(job) != 1:
            raise ValueError(
                f"The job {job!r} has {spec.num_tasks(job)} tasks. Choose one with `task_index=`."
            )
        (index,) = spec.task_indices(job)
    spec.task_address(job, index)
    task = TaskId(job, parse_task_index(index))
    if task not in roster.addresses:
        raise ValueError(f"The task {task} reads checkpoints, and needs no Server.")
    if roster.addresses[task].port == 0 and len(roster.addresses) > 1:
        raise ValueError(f"Other tasks could not find {task} at port 0. Give it a fixed port.")
    return task

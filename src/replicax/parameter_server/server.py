"""`Server`: one task of a parameter-server cluster."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from replicax.cluster.address import LOOPBACK
from replicax.cluster.spec import ClusterSpec, parse_task_index
from replicax.parameter_server.roster import Roster, Task

if TYPE_CHECKING:
    from replicax.parameter_server.engine.hosting import Host


class Server:
    """Serves one task of a cluster at its address, on a background thread.

    Tasks may start in any order, and outlast their coordinator. `job_name` and `task_index` may
    be left out where the cluster has only one job, or the job only one task. An address that is
    not loopback needs `security`, a dict of the paths `ca_file`, `cert` and `key` for mutual TLS
    (or a `distributed.Security`), unless `insecure` is true. `protocol` and `config` are accepted
    for code written for TensorFlow, and change nothing.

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
        config: Any = None,
        start: bool = True,
        *,
        security: Any = None,
        insecure: bool = False,
    ) -> None:
        from replicax.parameter_server.engine.security import resolve_access

        spec = ClusterSpec(cluster)
        self._roster = Roster.of(spec)
        self._task = _choose_task(spec, self._roster, job_name, task_index)
        role = "scheduler" if self._task == self._roster.scheduler else "worker"
        self._access = resolve_access(self._roster, security, insecure, [role])
        if protocol and "tls" in protocol.lower() and self._access.scheme != "tls":
            raise ValueError(f"The protocol {protocol!r} needs certificates. Pass `security=`.")
        self._host: Host | None = None
        self._lock = threading.Lock()
        self._url = self._access.url(self._roster.addresses[self._task])
        self._stopped = False
        if start:
            self.start()

    @staticmethod
    def create_local_server(config: Any = None, start: bool = True) -> Server:
        """A cluster of one task, on a free port of 127.0.0.1."""
        return Server({"localhost": [f"{LOOPBACK}:0"]}, config=config, start=start)

    @property
    def target(self) -> str:
        """The address at which the task listens, such as `tcp://127.0.0.1:2222`."""
        return self._url

    def start(self) -> None:
        """Listens, and returns without waiting for other tasks. Does nothing if it is running."""
        from replicax.parameter_server.engine.hosting import Host

        with self._lock:
            if self._host is None:
                self._host = Host(self._task, self._roster, self._access)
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


def _choose_task(spec: ClusterSpec, roster: Roster, job: str | None, index: int | None) -> Task:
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
    task = Task(job, parse_task_index(index))
    if task not in roster.addresses:
        raise ValueError(f"The task {task} reads checkpoints, and needs no Server.")
    if roster.addresses[task].port == 0 and len(roster.addresses) > 1:
        raise ValueError(f"Other tasks could not find {task} at port 0. Give it a fixed port.")
    return task

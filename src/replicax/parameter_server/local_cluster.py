"""`local_cluster`: worker and `ps` processes on this machine."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import socket
import threading
import time
import weakref
from collections.abc import Sequence

from replicax.cluster.address import LOOPBACK, free_addresses, listen, parse_address
from replicax.cluster.resolvers import SimpleClusterResolver
from replicax.cluster.spec import ClusterSpec
from replicax.cluster.tf_config import format_tf_config
from replicax.core.counts import require_count
from replicax.launcher import processes
from replicax.launcher.local_job import local_tasks
from replicax.parameter_server.protocol import python_path
from replicax.parameter_server.roster import TaskRoster

_START_SECONDS = 180


def local_cluster(
    workers: int = 2, ps: int = 1, *, ports: Sequence[int] | None = None
) -> LocalCluster:
    """Starts a parameter-server cluster as processes on 127.0.0.1.

    Args:
        workers: The number of workers.
        ps: The number of parameter servers.
        ports: The workers' ports and then the servers'. By default they are free ones.

    Returns:
        The cluster's resolver. Its `close()`, or the end of its `with` block, ends the processes.

    >>> with rx.local_cluster(workers=1, ps=1) as resolver:
    ...     resolver.cluster_spec().jobs
    ['worker', 'ps']
    """
    # If Dask is missing, this says how to install it before any process starts.
    from replicax.parameter_server import engine  # noqa: F401

    require_count("workers", workers)
    require_count("ps", ps)
    if ports is not None:
        if len(ports) != workers + ps:
            raise ValueError(
                f"{workers} workers and {ps} servers need {workers + ps} ports, but got {ports}."
            )
        for port in ports:
            listen(parse_address(f"{LOOPBACK}:{port}")).close()  # Raises if it is taken.
        return LocalCluster([f"{LOOPBACK}:{port}" for port in ports], workers)
    # Another program may take a free port before its task does.
    with contextlib.suppress(_TaskExitedError):
        return LocalCluster(free_addresses(workers + ps), workers)
    return LocalCluster(free_addresses(workers + ps), workers)


class LocalCluster(SimpleClusterResolver):
    """The resolver of a running local cluster. `kill` and `restart` are for trying out faults.

    Args:
        addresses: Those of the workers, and then those of the servers.
        workers: How many of the addresses are workers'.
    """

    def __init__(self, addresses: list[str], workers: int) -> None:
        jobs = {"worker": addresses[:workers], "ps": addresses[workers:]}
        super().__init__(ClusterSpec(jobs))
        path = os.pathsep.join(python_path())
        self._tasks = {}
        for task in local_tasks((), workers, ps=len(jobs["ps"])):
            if task.job in jobs:
                config = format_tf_config(jobs, task.job, task.index)
                env = {**task.env, "TF_CONFIG": config, "PYTHONPATH": path}
                self._tasks[task.job, task.index] = dataclasses.replace(task, env=env)
        self._processes: dict[str, _TaskProcess] = {}
        self._end_processes = weakref.finalize(self, _kill_all, self._processes)
        try:
            for task in self._tasks.values():
                self._processes[task.name] = _TaskProcess(task)
            for task in self._tasks.values():
                self._wait_until_listening(task)
        except BaseException:
            self.close()
            raise

    def pid(self, job_name: str, task_index: int) -> int | None:
        """Returns the id of a task's process, or `None` if it is not running.

        Args:
            job_name: `"worker"` or `"ps"`.
            task_index: The task's index in that job.
        """
        return self._processes[self._task(job_name, task_index).name].pid

    def kill(self, job_name: str, task_index: int) -> None:
        """Ends a task with SIGKILL, as the loss of its machine would.

        Args:
            job_name: `"worker"` or `"ps"`.
            task_index: The task's index in that job.
        """
        self._processes[self._task(job_name, task_index).name].kill()

    def restart(self, job_name: str, task_index: int) -> None:
        """Kills a task if it is running, starts it at the same address and waits for it.

        Args:
            job_name: `"worker"` or `"ps"`.
            task_index: The task's index in that job.
        """
        if not self._end_processes.alive:
            raise RuntimeError("This cluster is closed. Start another with `rx.local_cluster`.")
        self.kill(job_name, task_index)
        task = self._task(job_name, task_index)
        self._processes[task.name] = _TaskProcess(task)
        self._wait_until_listening(task)

    def close(self) -> None:
        """Ends the processes, and this process's connections to them."""
        from replicax.parameter_server.engine.session import close_sessions

        try:
            close_sessions(TaskRoster.of(self.cluster_spec()))
        finally:
            self._end_processes()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, tuple[ClusterSpec]]:
        return SimpleClusterResolver, (self.cluster_spec(),)

    def _task(self, job_name: str, task_index: int) -> processes.ProcessSpec:
        self.cluster_spec().task_address(job_name, task_index)
        return self._tasks[job_name, int(task_index)]

    def _wait_until_listening(self, task: processes.ProcessSpec) -> None:
        address = parse_address(self.cluster_spec().task_address(task.job, task.index))
        deadline = time.monotonic() + _START_SECONDS
        while self._processes[task.name].pid:
            with contextlib.suppress(OSError), socket.create_connection(address, 1):
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"{task.name} did not start in {_START_SECONDS} s.")
            time.sleep(0.05)
        raise _TaskExitedError(f"{task.name} exited while it started. Its output is above.")


class _TaskExitedError(RuntimeError):
    pass


class _TaskProcess:
    """A task's process, and a thread that relays its output.

    That thread starts it too, because Linux ends the process when its starting thread ends.
    """

    def __init__(self, task: processes.ProcessSpec) -> None:
        self.pid: int | None = None
        self._killed = threading.Event()
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, args=(task,), name=task.name, daemon=True)
        self._thread.start()
        self._started.result()

    def kill(self) -> None:
        self._killed.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, task: processes.ProcessSpec) -> None:
        with processes.ProcessGroup() as group:  # Leaving it kills the process.
            try:
                self.pid = group.start(task)
                self._started.set_result(None)
            except OSError as error:
                self._started.set_exception(error)
            while group.running and not self._killed.is_set():
                group.poll()
        self.pid = None


def _kill_all(running: dict[str, _TaskProcess]) -> None:
    for process in list(running.values()):
        process.kill()

"""Real multi-process jobs on 127.0.0.1 for the tests."""

import concurrent.futures
import contextlib
import functools
import json
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
import unittest.mock

import jax
import pytest
from cluster_tools import wait_until

import replicax as rx
from replicax.cluster.address import free_addresses
from replicax.cluster.tf_config import format_tf_config
from replicax.core.pickling import pickle_code


@pytest.fixture(autouse=True)
def no_cluster_in_the_environment():
    """Hides the cluster that the tests may be running on, and lets a test write `os.environ`."""
    prefixes = ("TF_CONFIG", "SLURM_", "TPU_WORKER_", "CUDA_VISIBLE", "REPLICAX_")
    prefixes += ("OMPI_", "PMI", "JOB_COMPLETION", "SM_", "JAX_COORDINATOR", "WORLD_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    with unittest.mock.patch.dict(os.environ, kept, clear=True):
        yield


def _serve(address):
    strategy = rx.MultiWorkerMirroredStrategy(stuck_timeout=30)
    with multiprocessing.connection.Client(address) as parent:
        parent.send(strategy.cluster_resolver.task_id)
        while call := parent.recv_bytes():
            try:
                answer = pickle.loads(call)(strategy), None
            except BaseException:  # pytest's failures are no Exceptions.
                answer = None, traceback.format_exc()
            parent.send_bytes(pickle_code(answer))


class Job:
    """Processes that stay up between tests, since starting them takes seconds."""

    def __init__(self, workers, devices_per_worker):
        self.workers, self.replicas = workers, workers * devices_per_worker
        self._devices_per_worker = devices_per_worker
        self._connections = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        address = os.path.join(self._folder.name, "socket")
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        with multiprocessing.connection.Listener(address, backlog=self.workers) as listener:
            self._ended = self._pool.submit(
                rx.launch,
                lambda: _serve(address),
                workers=self.workers,
                devices_per_worker=self._devices_per_worker,
            )
            accepted = [listener.accept() for _ in range(self.workers)]
        self._connections = sorted(accepted, key=lambda connection: connection.recv())

    def __call__(self, fn):
        """What `fn(strategy)` returns in each process."""
        if not self._connections:
            self._start()
        try:
            for connection in self._connections:
                connection.send_bytes(pickle_code(fn))
            answers = [pickle.loads(connection.recv_bytes()) for connection in self._connections]
            errors = [f"In worker {i}: {error}" for i, (_, error) in enumerate(answers) if error]
            assert not errors, "\n".join(errors)
        except BaseException:
            self._stop()  # The hosts may be out of step now.
            raise
        return [result for result, _ in answers]

    def _stop(self):
        while self._connections:
            self._connections.pop().close()
        self._pool.shutdown()
        self._folder.cleanup()

    def close(self):
        """Requires the job to end well."""
        if self._connections:
            for connection in self._connections:
                connection.send_bytes(b"")
            self._ended.result()
            self._stop()


class Interleaved:
    """A `Job` of 2 hosts with 2 devices each, in which the first holds the replicas 0 and 3."""

    def __init__(self, job):
        self._job, self.workers, self.replicas = job, job.workers, job.replicas

    def __call__(self, fn):
        return self._job(lambda _: fn(_interleaved_strategy()))


@functools.cache
def _interleaved_strategy():
    a, b, c, d = jax.devices()
    return rx.MultiWorkerMirroredStrategy(mesh=jax.sharding.Mesh([a, c, d, b], "replica"))


# Imports JAX once, which is most of a short task's time, and forks a process for each request. A
# task runs its script at the top level, so its errors and its exit are those of any script.
_FORK_SERVER = """
import json, os, pathlib, runpy, sys
import replicax as rx
rx.MultiWorkerMirroredStrategy
for line in sys.stdin:
    script, config, log = json.loads(line)
    if os.fork():
        continue
    if pid := os.fork():  # This process only waits for the task, and records how it ended.
        print(pid, flush=True)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        pathlib.Path(f"{log}.status").write_text(f"{status}\\n")
        os._exit(0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ["TF_CONFIG"] = config
    runpy.run_path(script, run_name="__main__")
    break
"""


def start_fork_server():
    """The process that `Tasks` starts its tasks from. It ends with its `with` block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-u", "-c", _FORK_SERVER], **pipes)


class Tasks:
    """A script started as each task of a cluster, with no launcher to end any of them."""

    PRELUDE = """
import os, signal, sys, time
import jax, jax.numpy as jnp, numpy as np
import replicax as rx
resolver = rx.TFConfigClusterResolver()
index = resolver.task_id
"""

    def __init__(self, fork_server, folder, script, counts, tasks=None):
        folder.mkdir(exist_ok=True)
        (path := folder / "task.py").write_text(self.PRELUDE + textwrap.dedent(script))
        addresses = iter(free_addresses(sum(counts.values())))
        self.cluster = {job: [next(addresses) for _ in range(n)] for job, n in counts.items()}
        self.pids, self._logs = [], []
        for job, index in tasks or [(job, i) for job, n in counts.items() for i in range(n)]:
            self._logs.append(folder / f"{job} {index}.log")
            request = str(path), format_tf_config(self.cluster, job, index), str(self._logs[-1])
            print(json.dumps(request), file=fork_server.stdin, flush=True)
            self.pids.append(int(fork_server.stdout.readline()))

    def _status(self, number):
        """None while the task runs."""
        file = self._logs[number].with_suffix(".log.status")
        return int(text) if file.exists() and (text := file.read_text()) else None

    def result(self, number):
        """The exit status and the output of one task."""
        wait_until(lambda: self._status(number) is not None, 150)
        return self._status(number), self._logs[number].read_text()

    def results(self):
        return [self.result(number) for number in range(len(self.pids))]

    def close(self):
        for number, pid in enumerate(self.pids):
            if self._status(number) is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

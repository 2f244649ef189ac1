"""Real multi-process jobs on 127.0.0.1 for the tests."""

import concurrent.futures
import json
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import traceback

import replicax as rx
from replicax.cluster.address import free_addresses
from replicax.core.pickling import pickle_code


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


class Tasks:
    """A script started by hand as each task of a cluster, with no launcher to end any of them."""

    PRELUDE = """
import os, signal, sys, time
import jax, jax.numpy as jnp, numpy as np
import replicax as rx
resolver = rx.TFConfigClusterResolver()
index = resolver.task_id
"""

    def __init__(self, folder, script, counts, tasks=None, **variables):
        folder.mkdir(exist_ok=True)
        (path := folder / "task.py").write_text(self.PRELUDE + textwrap.dedent(script))
        addresses = iter(free_addresses(sum(counts.values())))
        self.cluster = {job: [next(addresses) for _ in range(n)] for job, n in counts.items()}
        self.processes, self._logs = [], []
        for job, index in tasks or [(job, i) for job, n in counts.items() for i in range(n)]:
            config = json.dumps({"cluster": self.cluster, "task": {"type": job, "index": index}})
            env = {**os.environ, **variables, "TF_CONFIG": config, "PYTHONUNBUFFERED": "1"}
            self._logs.append(folder / f"{job} {index}.log")
            with self._logs[-1].open("w") as log:
                command = [sys.executable, str(path)]
                self.processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))

    def result(self, number):
        """The exit status and the output of one task."""
        return self.processes[number].wait(150), self._logs[number].read_text()

    def results(self):
        return [self.result(number) for number in range(len(self.processes))]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

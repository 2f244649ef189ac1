"""Starts a contender's processes and asks them for steps."""

import dataclasses
import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import Job

ROOT = Path(__file__).parent.parent


@dataclasses.dataclass(frozen=True)
class Hardware:
    platform: str
    replicas: int
    kind: str

    @classmethod
    def found(cls, cpu_replicas):
        """Asks another process, since one that has started JAX holds on to the accelerators."""
        code = "import jax; d = jax.devices(); print(d[0].platform, len(d), d[0].device_kind)"
        platform, count, kind = output_of("-c", code).split(maxsplit=2)
        return cls(platform, cpu_replicas if platform == "cpu" else int(count), kind.strip())


def output_of(*arguments, environment=None):
    """What this Python prints with these arguments."""
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=ROOT, text=True, env=os.environ | (environment or {})
    )


class Team:
    """The processes of one job. They sleep while it is another's turn."""

    def __init__(self, python, hardware, network, environment):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        addresses = network.new_addresses()
        self._processes = []
        for index in range(network.count):
            job = Job(hardware.platform, hardware.replicas, addresses, index, network.interface)
            command = [python, "-m", "benchmarks.contenders", json.dumps(vars(job))]
            self._processes.append(
                subprocess.Popen(
                    network.command_on(index, command),
                    cwd=ROOT,
                    env=os.environ | _sharing_devices(job) | environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    text=True,
                )
            )

    def request(self, trainer, workload, calls):
        for process in self._processes:
            print(json.dumps([trainer, workload, calls]), file=process.stdin, flush=True)

    def answer(self):
        """The slowest process's answer to the last request."""
        answers = []
        waiting = [process.stdout for process in self._processes]
        while waiting:  # If one process dies, the others may wait for it for ever.
            ready = select.select(waiting, [], [])[0][0]
            waiting.remove(ready)
            if not (line := ready.readline()):
                self._log.seek(0)
                raise RuntimeError(f"A contender's process ended:\n{self._log.read()[-4000:]}")
            answers.append(json.loads(line))
        return max(answers, key=lambda answer: answer["seconds"])

    def train(self, trainer, workload, calls):
        self.request(trainer, workload, calls)
        return self.answer()

    def timer(self, trainer, workload):
        return lambda calls: self.train(trainer, workload, calls)["seconds"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()
        self._log.close()


def _sharing_devices(job):
    """Settings that let several frameworks hold memory on the same GPUs."""
    if job.platform != "gpu":
        return {}
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    if job.processes > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(job.replicas)))
        settings["CUDA_VISIBLE_DEVICES"] = gpus[job.index]
    return settings

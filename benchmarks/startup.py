"""What comes before the steady state: imports and compiling. Each sample is a new process."""

import json
import sys
import time

from benchmarks.contenders import Job
from benchmarks.processes import output_of
from benchmarks.timing import summary
from benchmarks.workloads import WORKLOADS

_IMPORT = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import replicax
print(middle - start, time.perf_counter() - middle)
"""
_NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def measure_import(rounds):
    output_of("-c", _IMPORT, environment={"PYTHONDONTWRITEBYTECODE": ""})  # As installing does.
    of_jax, added = zip(*(map(float, output_of("-c", _IMPORT).split()) for _ in range(rounds)))
    return {"import": {"replicax": summary(added), "baseline": summary(of_jax)}}


def _sample(hardware, *what):
    arguments = [*what, hardware.platform, str(hardware.replicas)]
    return json.loads(output_of("-m", __name__, *arguments, environment=_NO_CACHE))


def measure_first_step(workload, hardware, rounds):
    """From the end of the imports to the first loss on the host."""
    names = {"replicax": "replicax", "baseline": "shard_map"}
    samples = [[_sample(hardware, n, workload) for n in names.values()] for _ in range(rounds)]
    return dict(zip(names, map(summary, zip(*samples))))


def measure_short_batch(workload, hardware, rounds):
    """The first step on a batch that is one row short, beside the first on a whole one."""
    even, short = zip(*(_sample(hardware, "short_batch", workload) for _ in range(rounds)))
    return {"replicax": summary(short), "baseline": summary(even)}


def _first_step(name, workload, job):
    from benchmarks.contenders import with_jax, with_replicax

    start = time.perf_counter()
    trainer = getattr(with_replicax if name == "replicax" else with_jax, name)(workload, job)
    trainer.finish(trainer.step())
    return time.perf_counter() - start


def _short_batch(workload, job):
    from benchmarks.contenders.with_replicax import strategy_for, training_step

    strategy = strategy_for(job)
    even, short = strategy.distribute_dataset([workload.batch(), workload.batch()[1:]])
    # What a process does only once must not count for the even batch.
    strategy.run(training_step(strategy, workload), (even,)).block_until_ready()
    step, times = training_step(strategy, workload), []
    for batch in (even, short):
        start = time.perf_counter()
        strategy.run(step, (batch,)).block_until_ready()
        times.append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    what, name, platform, replicas = sys.argv[1:]
    case = WORKLOADS[name], Job(platform, int(replicas), [""])
    print(json.dumps(_short_batch(*case) if what == "short_batch" else _first_step(what, *case)))

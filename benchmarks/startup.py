"""What comes before the steady state: imports and compiling. Each sample is a new process."""

import functools
import json
import sys
import time

from benchmarks.contenders import Job
from benchmarks.processes import output_of
from benchmarks.timing import ROUNDS, compare, comparison, summary
from benchmarks.workloads import MODELS, WORKLOADS

_IMPORT = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import replicax
print(middle - start, time.perf_counter() - middle)
"""
_NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
COMPILE_ROUNDS = 5


def imports(settings):
    output_of("-c", _IMPORT, environment={"PYTHONDONTWRITEBYTECODE": ""})  # As installing does.
    samples = (output_of("-c", _IMPORT).split() for _ in range(settings.rounds(ROUNDS)))
    of_jax, added = (summary(map(float, each)) for each in zip(*samples))
    return {"import": comparison(added, of_jax)}


def _sample(settings, what, workload, _calls=1):
    arguments = [what, workload, settings.platform, str(settings.replicas)]
    return json.loads(output_of("-m", __name__, *arguments, environment=_NO_CACHE))


def first_step(settings):
    """From the end of the imports to the first loss on the host."""

    def compared(workload):
        timers = (
            functools.partial(_sample, settings, n, workload) for n in ("replicax", "shard_map")
        )
        return compare(*timers, 1.2, rounds=settings.rounds(COMPILE_ROUNDS), calls=1)

    return {workload: compared(workload) for workload in settings.workloads(MODELS)}


def short_batch(settings):
    """The first step on a batch that is one row short, beside the first on a whole one."""

    def compared(workload):
        samples = (_sample(settings, "short_batch", workload) for _ in range(settings.rounds(3)))
        even, short = map(summary, zip(*samples))
        return comparison(short, even, 3.0)

    return {workload: compared(workload) for workload in settings.workloads(["deep"])}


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

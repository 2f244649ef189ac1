"""A contender's process. For each line `[trainer, workload, calls]` it gives a time and a loss."""

import functools
import json
import os
import pkgutil
import sys
import time

from benchmarks.contenders import Job
from benchmarks.workloads import workload_named


def serve(job, answers):
    @functools.cache
    def trainer_for(name, workload):
        make = pkgutil.resolve_name(f"{__package__}.{name.replace('.', ':')}")
        return make(workload_named(workload), job)

    for line in sys.stdin:
        name, workload, calls = json.loads(line)
        trainer = trainer_for(name, workload)
        start = time.perf_counter()
        for _ in range(calls):
            result = trainer.step()
        loss = trainer.finish(result)
        seconds = (time.perf_counter() - start) / calls
        answer = {"seconds": seconds, "loss": loss, "steps": trainer.steps}
        print(json.dumps(answer | {"version": trainer.version}), file=answers, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # Native libraries print to standard output.
        serve(Job(**json.loads(sys.argv[1])), answers)

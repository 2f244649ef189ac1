"""A contender's process. For each line `[name, steps]` it answers with the time and the loss."""

import importlib
import json
import os
import sys
import time

from benchmarks.contenders import CONTENDERS, Job
from benchmarks.workloads import WORKLOADS


def serve(workload, job, answers):
    trainers = {}
    for line in sys.stdin:
        name, steps = json.loads(line)
        if name not in trainers:
            file, _, function = name.rpartition(".")  # One that is not listed names its module.
            module = importlib.import_module(f"{__package__}.{file or CONTENDERS[name].module}")
            trainers[name] = getattr(module, function)(workload, job)
        trainer = trainers[name]
        start = time.perf_counter()
        for _ in range(steps):
            result = trainer.step()
        loss = trainer.finish(result)
        seconds = (time.perf_counter() - start) / steps
        answer = {"seconds": seconds, "loss": loss, "version": trainer.version}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # Native libraries print to standard output.
        serve(WORKLOADS[sys.argv[1]], Job(**json.loads(sys.argv[2])), answers)

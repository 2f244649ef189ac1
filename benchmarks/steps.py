"""The time of a training step in each framework."""

import contextlib
import math
import statistics
import sys

from benchmarks.contenders import CONTENDERS
from benchmarks.processes import Team
from benchmarks.timing import in_turns, summary
from benchmarks.workloads import WORKLOADS

CHECKED_STEPS = 10
LOSS_TOLERANCE = 2e-3


@contextlib.contextmanager
def teams_for(names, hardware, network, peers_python):
    """Starts each contender's processes, which serve one workload after another."""
    with contextlib.ExitStack() as stack:
        teams, shared = {}, None
        for name in names:
            contender = CONTENDERS[name]
            # Only one process can hold a TPU. Elsewhere each contender has a heap of its own.
            if hardware.platform != "tpu" or shared is None:
                python = sys.executable if contender.uses_jax else peers_python
                shared = stack.enter_context(Team(python, hardware, network, contender.environment))
            teams[name] = shared
        yield teams


def measure_steps(workload, teams, rounds):
    """For each contender: its seconds per step, and its loss after `CHECKED_STEPS`."""

    def all_train(calls, skipped=None):
        names = [name for name in teams if name != skipped]
        for name in names:
            teams[name].request(CONTENDERS[name].trainer, workload, calls)
        return {name: teams[name].answer() for name in names}

    # replicax times its link as it starts, which the others' start-up would slow down.
    leader = next(iter(teams))
    alone = {leader: teams[leader].train(CONTENDERS[leader].trainer, workload, 1)}
    first = alone | all_train(1, skipped=leader)
    steps = next(iter(first.values()))["steps"]
    last = all_train(math.ceil((CHECKED_STEPS - 1) / steps))
    require_same_loss(first, last)
    timers = {name: team.timer(CONTENDERS[name].trainer, workload) for name, team in teams.items()}
    times = in_turns(timers, rounds, calls=1 if steps > 1 else None)  # An epoch is a whole turn.
    return {
        name: last[name] | {"workload": workload, "seconds": per_step(each, steps)}
        for name, each in times.items()
    }


def per_step(seconds, steps):
    return summary([x / steps for x in seconds["rounds"]])


def require_same_loss(first, last):
    losses = {name: x["loss"] for name, x in last.items() if not CONTENDERS[name].is_limit}
    for name, loss in losses.items():
        if not loss < (1 - 10 * LOSS_TOLERANCE) * first[name]["loss"]:
            raise RuntimeError(
                f"{name} does not learn: its loss went {first[name]['loss']}, {loss}"
            )
        if not math.isclose(loss, next(iter(losses.values())), rel_tol=LOSS_TOLERANCE):
            raise RuntimeError(f"The losses after {CHECKED_STEPS} steps differ: {losses}")


def balanced_workload(hardware, network):
    """The name of `balanced` with the batch whose compute takes half a bare all-reduce."""
    environment = CONTENDERS["compute_alone"].environment
    with Team(sys.executable, hardware, network, environment) as team:

        def seconds(name, rows):
            timer = team.timer(CONTENDERS[name].trainer, f"balanced:{rows}")
            timer(2)
            return statistics.median(timer(2) for _ in range(3))

        rows = WORKLOADS["balanced"].batch_size
        wanted = seconds("all_reduce", rows) / 2
        for _ in range(3):  # The update takes the same time for any batch, so one try falls short.
            rows = 16 * max(1, round(rows * wanted / seconds("compute_alone", rows) / 16))
    return f"balanced:{rows}"

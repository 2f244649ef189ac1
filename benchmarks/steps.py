"""The time of a training step in each framework."""

import contextlib
import math
import sys

from benchmarks.contenders import CONTENDERS
from benchmarks.processes import Team
from benchmarks.timing import in_turns

CHECKED_STEPS = 10
LOSS_TOLERANCE = 2e-3


def measure_steps(workload, processes, hardware, names, peers_python, rounds):
    """For each contender: its seconds per step, and its loss after `CHECKED_STEPS`."""
    with contextlib.ExitStack() as stack:
        teams, shared = {}, None
        for name in names:
            contender = CONTENDERS[name]
            # Only one process can hold a TPU. Elsewhere each contender has a heap of its own.
            if hardware.platform != "tpu" or shared is None:
                python = sys.executable if contender.uses_jax else peers_python
                shared = stack.enter_context(Team(python, workload, hardware, processes))
            teams[name] = shared
        for name, team in teams.items():
            team.request(name, 1)
        first = {name: team.answer() for name, team in teams.items()}
        last = {name: team.train(name, CHECKED_STEPS - 1) for name, team in teams.items()}
        require_same_loss(first, last)
        timers = {
            name: lambda steps, name=name: teams[name].train(name, steps)["seconds"]
            for name in names
        }
        times = in_turns(timers, rounds)
    return {name: last[name] | {"seconds": times[name]} for name in names}


def require_same_loss(first, last):
    losses = {name: x["loss"] for name, x in last.items() if not CONTENDERS[name].is_limit}
    for name, loss in losses.items():
        if not loss < (1 - 10 * LOSS_TOLERANCE) * first[name]["loss"]:
            raise RuntimeError(
                f"{name} does not learn: its loss went {first[name]['loss']}, {loss}"
            )
        if not math.isclose(loss, next(iter(losses.values())), rel_tol=LOSS_TOLERANCE):
            raise RuntimeError(f"The losses after {CHECKED_STEPS} steps differ: {losses}")

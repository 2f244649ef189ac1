"""Times contenders in turns, so that a slow spell of the machine falls on all alike."""

import statistics
import time

ROUNDS = 9
ROUND_SECONDS = 0.3


def in_turns(timers, rounds=ROUNDS, round_seconds=ROUND_SECONDS):
    """The seconds per call of each `timer(calls)`, which it has warmed up: see `summary`."""
    calls = {name: max(3, round(round_seconds / timer(3))) for name, timer in timers.items()}
    samples = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            samples[name].append(timers[name](calls[name]))
        order.reverse()
    return {name: summary(each) for name, each in samples.items()}


def summary(samples):
    extremes = {"min": min(samples), "max": max(samples)}
    return {"median": statistics.median(samples), **extremes, "rounds": list(samples)}


def ratio(ours, theirs):
    """The median of the rounds' ratios, which holds even if the machine's speed drifts."""
    return statistics.median(a / b for a, b in zip(ours["rounds"], theirs["rounds"], strict=True))


def timer_of(fn, wait):
    """A timer for `in_turns`. `wait` blocks until the last call's result is ready."""

    def timer(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = fn()
        wait(result)
        return (time.perf_counter() - start) / calls

    timer(3)
    return timer

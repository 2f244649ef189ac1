"""Times contenders in turns, so that a slow spell of the machine falls on all alike."""

import statistics
import time

ROUNDS = 9
ROUND_SECONDS = 0.25
MANY_ROUNDS = 41  # For short turns, and for ratios that must be known to a few percent.


def in_turns(timers, rounds=ROUNDS, round_seconds=ROUND_SECONDS, calls=None):
    """The seconds per call of each `timer(calls)`, which its maker has warmed up: see `summary`.

    A turn has as many calls as fill `round_seconds`. Hosts that time together give `calls`.
    """
    counts = {
        name: calls or max(2, round(round_seconds / timer(2))) for name, timer in timers.items()
    }
    samples = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            samples[name].append(timers[name](counts[name]))
        order.reverse()
    return {name: summary(each) for name, each in samples.items()}


def compare(ours, theirs, bound=None, **options):
    """Two timers in turns, as a row of a table. `bound` is the target for their ratio."""
    return comparison(*in_turns({"ours": ours, "theirs": theirs}, **options).values(), bound)


def comparison(ours, theirs, bound=None):
    return {"ours": ours, "theirs": theirs, "bound": bound}


def summary(samples):
    """The median, the quartiles and the samples themselves."""
    samples = list(samples)
    low, median, high = statistics.quantiles(
        samples if len(samples) > 1 else samples * 2, method="inclusive"
    )
    return {"median": median, "low": low, "high": high, "rounds": samples}


def ratio(ours, theirs):
    """The `summary` of the rounds' ratios, which holds even if the machine's speed drifts."""
    return summary(a / b for a, b in zip(ours["rounds"], theirs["rounds"], strict=True))


def timer_of(fn, wait=lambda result: None, warm_up=3):
    """A timer for `in_turns`. `wait` blocks until the last call's result is ready."""

    def timer(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = fn()
        wait(result)
        return (time.perf_counter() - start) / calls

    if warm_up:
        timer(warm_up)
    return timer

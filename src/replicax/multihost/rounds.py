"""The values that hosts have given in one round, kept as runs of hosts that gave the same.

Usually all give the same, and then a round costs as little with a thousand hosts as with two.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

# The first host, the one after the last, and their value. It is a list, since it travels as JSON.
Run: TypeAlias = list[Any]


class Round:
    """Gathers runs in any order. `len` counts the hosts that they cover."""

    __slots__ = ("_count", "_hosts", "_runs")

    def __init__(self) -> None:
        self._runs: list[Run] = []
        self._count = 0
        self._hosts: set[int] = set()  # Filled when it is asked for.

    def add(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._runs.append(run)
            self._count += run[1] - run[0]

    def __len__(self) -> int:
        return self._count

    def __contains__(self, host: object) -> bool:
        if len(self._hosts) != self._count:
            self._hosts = set().union(*(range(start, stop) for start, stop, _ in self._runs))
        return host in self._hosts

    def runs(self) -> list[Run]:
        """In host order, with equal neighbours joined."""
        joined: list[Run] = []
        for start, stop, value in sorted(self._runs, key=lambda run: run[0]):
            if joined and joined[-1][1] == start and _are_same(joined[-1][2], value):
                joined[-1][1] = stop
            else:
                joined.append([start, stop, value])
        self._runs = joined
        return joined

    def take_runs(self) -> list[Run]:
        """The runs that have come since the last call. `len` goes on counting them."""
        runs, self._runs = self.runs(), []
        return runs


def spread(runs: Iterable[Run]) -> list[Any]:
    """A value for each host."""
    values = []
    for start, stop, value in runs:
        values += [value] * (stop - start)
    return values


def _are_same(a: object, b: object) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and True, and takes NaN for NaN."""
    return a == b if type(a) is str else repr(a) == repr(b)

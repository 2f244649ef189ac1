"""Call numbers, by which a server recognises a write that it has already applied."""

import threading
from typing import NamedTuple


class FinishedCalls(NamedTuple):
    """The calls that can never run again: all those below `limit` except the `unfinished`."""

    limit: int = 0
    unfinished: frozenset[int] = frozenset()

    def includes(self, call: int) -> bool:
        return call < self.limit and call not in self.unfinished


class CallLedger:
    """Hands out call numbers and remembers which are still in use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = 0
        self._unfinished: set[int] = set()

    def open(self) -> int:
        with self._lock:
            call, self._next = self._next, self._next + 1
            self._unfinished.add(call)
            return call

    def finish(self, *calls: int | None) -> None:
        """`None` stands for a call that was never sent, and so has no number."""
        with self._lock:
            self._unfinished.difference_update(calls)

    def finished(self) -> FinishedCalls:
        with self._lock:
            return FinishedCalls(self._next, frozenset(self._unfinished))

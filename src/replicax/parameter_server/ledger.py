"""Call numbers, by which a server knows a write that it has already applied."""

from __future__ import annotations

import threading
from typing import NamedTuple


class Horizon(NamedTuple):
    """The calls that can never run again: all those below `limit` except the `unfinished`."""

    limit: int = 0
    unfinished: frozenset[int] = frozenset()

    def has_settled(self, call: int) -> bool:
        return call < self.limit and call not in self.unfinished


class Ledger:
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

    def settle(self, call: int) -> None:
        with self._lock:
            self._unfinished.discard(call)

    def horizon(self) -> Horizon:
        with self._lock:
            return Horizon(self._next, frozenset(self._unfinished))

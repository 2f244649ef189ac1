"""A server's memory of the writes of unfinished calls."""

from __future__ import annotations

from replicax.parameter_server.ledger import Horizon
from replicax.parameter_server.storage.changes import Change, WriteId


class Journal:
    """Knows which writes were applied, and holds those that wait for another server's word.

    It forgets a call once the coordinator has its result, so it does not grow with the job.
    """

    def __init__(self) -> None:
        self._horizon = Horizon()
        self._applied: dict[tuple[int, int], int] = {}
        self._staged: dict[tuple[WriteId, str], Change] = {}

    def is_repeat(self, write: WriteId) -> bool:
        """Whether the write was applied, or comes from a worker that was given up for dead."""
        applied = self._applied.get((write.call, write.owner), 0)
        return write.ordinal < applied or self._horizon.has_settled(write.call)

    def record(self, write: WriteId) -> None:
        self._applied[write.call, write.owner] = write.ordinal + 1

    def stage(self, write: WriteId, attempt: str, change: Change) -> None:
        if not self.is_repeat(write):
            self._staged[write, attempt] = change

    def staged(self, write: WriteId, attempt: str) -> Change:
        return self._staged[write, attempt]

    def unstage(self, write: WriteId) -> None:
        """Drops what every attempt at the write has staged."""
        for entry in [entry for entry in self._staged if entry[0] == write]:
            del self._staged[entry]

    def forget(self, horizon: Horizon) -> None:
        self._horizon = horizon
        settled = horizon.has_settled
        self._applied = {key: n for key, n in self._applied.items() if not settled(key[0])}
        self._staged = {key: c for key, c in self._staged.items() if not settled(key[0].call)}

    def __len__(self) -> int:
        return len(self._applied) + len(self._staged)

"""A server's record of the writes of unfinished calls, which makes writes exactly-once."""

from replicax.parameter_server.ledger import FinishedCalls
from replicax.parameter_server.storage.changes import Change, WriteId


class WriteJournal:
    """Knows which writes were applied, and holds those that are staged for a commit.

    It forgets a call once the coordinator has its result, so it does not grow with the job.
    """

    def __init__(self) -> None:
        self._finished = FinishedCalls()
        self._applied: dict[tuple[int, int], int] = {}
        self._staged: dict[WriteId, dict[str, Change]] = {}

    def is_repeat(self, write: WriteId) -> bool:
        """Whether the write was applied, or comes from a worker that was given up for dead."""
        applied = self._applied.get((write.call, write.owner), 0)
        return write.ordinal < applied or self._finished.includes(write.call)

    def record(self, write: WriteId) -> None:
        self._applied[write.call, write.owner] = write.ordinal + 1
        self._staged.pop(write, None)

    def stage(self, write: WriteId, attempt: str, change: Change) -> None:
        if not self.is_repeat(write):
            self._staged.setdefault(write, {})[attempt] = change

    def staged(self, write: WriteId, attempt: str) -> Change:
        return self._staged[write][attempt]

    def forget(self, finished: FinishedCalls) -> None:
        self._finished = finished
        self._applied = {k: n for k, n in self._applied.items() if not finished.includes(k[0])}
        self._staged = {w: c for w, c in self._staged.items() if not finished.includes(w.call)}

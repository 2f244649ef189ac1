"""The state of one pass over each worker's dataset, from which the dispatcher takes batches."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Iterator

from replicax.parameter_server.call_queue import Call, PendingBatch
from replicax.parameter_server.engine.membership import Membership
from replicax.parameter_server.errors import TaskLostError
from replicax.parameter_server.ledger import CallLedger
from replicax.parameter_server.protocol import EpochPosition
from replicax.parameter_server.roster import TaskId


@dataclasses.dataclass(eq=False)
class _DatasetShare:
    worker: int
    host: TaskId | None = None
    results: list[bytes] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    """For the next items. They are kept through retries, so that their writes apply once."""
    is_running: bool = False


class Epoch:
    """Runs `call` on every item of every worker's share. A lost worker's share moves to another."""

    def __init__(
        self, call: Call, dataset: int, token: int, membership: Membership, ledger: CallLedger
    ) -> None:
        self.call, self.token = call, token
        self.error: Exception | None = None
        self.ended = asyncio.Event()
        self._dataset, self._membership, self._ledger = dataset, membership, ledger
        self._shares = [_DatasetShare(i) for i in range(len(membership.roster.workers))]
        self._unfinished = list(self._shares)
        self._last_active = time.monotonic()

    def results(self) -> list[bytes]:
        """The pickled results, share by share."""
        if self.error:
            raise self.error
        return [result for share in self._shares for result in share.results]

    def ready_batches(self, size: int) -> Iterator[PendingBatch]:
        """A batch for each share that has a worker, and no batch running."""
        try:
            self._membership.require_a_worker(self._last_active)
        except TaskLostError as error:
            self.error = self.error or error
        for share in [share for share in self._unfinished if not share.is_running]:
            if self.error:
                self._end(share)
            elif host := self._choose_host(share):
                share.is_running = True
                share.calls += [self._new_call() for _ in range(size - len(share.calls))]
                place = EpochPosition(self._dataset, self.token, share.worker, len(share.results))
                finish = functools.partial(self._finish, share)
                yield PendingBatch(f"epoch {self.token}", share.calls, finish, host, place)
        if not self._unfinished:
            self.ended.set()

    def _new_call(self) -> Call:
        call = self.call  # `copy.copy` would cost several times as much.
        return Call(call.function, call.arguments, call.nbytes, call.kind, call.outcome)

    def _finish(
        self, share: _DatasetShare, results: list[bytes], error: Exception | None, exhausted: bool
    ) -> None:
        self._ledger.finish(*(call.number for call in share.calls[: len(results)]))
        share.calls, share.is_running = share.calls[len(results) :], False
        share.results += results
        self.error, self._last_active = self.error or error, time.monotonic()
        if exhausted:
            self._end(share)

    def _end(self, share: _DatasetShare) -> None:
        self._ledger.finish(*(call.number for call in share.calls))
        self._unfinished.remove(share)

    def _choose_host(self, share: _DatasetShare) -> TaskId | None:
        """The share's own worker, or if that is lost, the live one with the fewest shares."""
        membership = self._membership
        own, live = membership.roster.workers[share.worker], membership.live_workers()
        if not live or (str(own) not in membership.ever_seen and membership.may_still_start()):
            return None
        if share.host not in live:
            busy = [other.host for other in self._unfinished]
            share.host = own if own in live else min(live, key=busy.count)
        return share.host

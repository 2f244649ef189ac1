"""The one loop that sends scheduled calls and epochs to the workers, in batches."""

import asyncio
import collections
import itertools
import math
import pickle
import time
from collections.abc import Awaitable, Hashable, Iterator
from typing import cast

from distributed import Client, KilledWorker

from replicax.parameter_server.call_queue import Call, CallQueue, PendingBatch
from replicax.parameter_server.engine.dask_compat import (
    MAX_LOST_WORKERS,
    MAX_SILENT_WORKERS,
    fell_silent,
)
from replicax.parameter_server.engine.epoch import Epoch
from replicax.parameter_server.engine.loop import first_of
from replicax.parameter_server.engine.membership import GIL_ADVICE, Membership
from replicax.parameter_server.engine.rpc import RpcClient
from replicax.parameter_server.engine.worker_node import RUNS_CALLS, run_batch
from replicax.parameter_server.errors import TaskLostError
from replicax.parameter_server.protocol import (
    BATCH_BYTES,
    BATCH_CALLS,
    BATCH_SECONDS,
    BatchResult,
    CallBatch,
    CallRequest,
    Notice,
    Request,
    SchedulerApi,
)
from replicax.parameter_server.roster import TaskId
from replicax.parameter_server.shipping import SharedPickle

_GRACE_SECONDS = 3
_RESTING_KEYS = 1024
"""Dask caches something for each task key, so keys are reused, after this many other tasks."""


class Dispatcher:
    """Runs each batch as one Dask task.

    Dask picks the worker for scheduled calls, and another if that one dies. There is one such
    batch in flight for each live worker, so a single worker runs calls in order.
    """

    def __init__(
        self, client: Client, rpc: RpcClient, membership: Membership, calls: CallQueue
    ) -> None:
        self.epochs: list[Epoch] = []
        self.allowed_workers: list[str] | None = None
        self._client, self._rpc, self._membership, self._calls = client, rpc, membership, calls
        self._new_keys = itertools.count()
        self._used_keys: collections.deque[int] = collections.deque()
        self._seconds: dict[Hashable, float] = {}
        self._in_flight: dict[asyncio.Task[None], TaskId | None] = {}
        self._silences = collections.Counter[object]()  # By the place in an epoch.
        self._publishing = asyncio.Lock()

    async def run(self) -> None:
        membership = self._membership
        # Workers that start with the script get their share of the first calls.
        until = time.monotonic() + min(_GRACE_SECONDS, membership.patience / 8)
        while membership.live_workers() != membership.roster.workers and time.monotonic() < until:
            await membership.changed.wait()
        try:
            while True:
                self._in_flight |= {
                    asyncio.create_task(self._dispatch(batch)): batch.worker
                    for batch in self._ready_batches()
                }
                changed = asyncio.create_task(membership.changed.wait())
                await asyncio.wait({changed, *self._in_flight}, return_when=asyncio.FIRST_COMPLETED)
                changed.cancel()
                for task in [task for task in self._in_flight if task.done()]:
                    del self._in_flight[task]
                    task.result()
        finally:
            for task in self._in_flight:
                task.cancel()

    def _ready_batches(self) -> Iterator[PendingBatch]:
        # With no live worker, one batch waits in Dask, so that its time-out runs.
        workers = max(1, len(self._membership.live_workers()))
        for _ in range(workers - list(self._in_flight.values()).count(None)):
            if self._calls.num_waiting:
                yield self._take_scheduled(workers)
        for epoch in self.epochs:
            size = int(BATCH_SECONDS / max(self._expected_seconds(epoch.call), 1e-6))
            yield from epoch.ready_batches(max(1, min(BATCH_CALLS, size)))
        self.epochs = [epoch for epoch in self.epochs if not epoch.ended.is_set()]

    def _take_scheduled(self, workers: int) -> PendingBatch:
        """As many calls as fill a batch, but no more than one worker's share of the queue."""
        share = min(BATCH_CALLS, math.ceil(self._calls.num_waiting / workers))
        count, seconds, nbytes = 0, 0.0, 0

        def fits(call: Call) -> bool:
            nonlocal count, seconds, nbytes
            count += 1
            seconds += self._expected_seconds(call)
            nbytes += call.nbytes
            return count == 1 or (
                count <= share and seconds <= BATCH_SECONDS and nbytes <= BATCH_BYTES
            )

        return self._calls.take(fits)

    def _expected_seconds(self, call: Call) -> float:
        """A call of a kind not seen before goes alone, because it may be a long one."""
        return self._seconds.get(call.kind, BATCH_SECONDS)

    async def _dispatch(self, batch: PendingBatch) -> None:
        error: Exception | None
        try:
            result = await self._submit(batch)
            error = result.error.rebuild() if result.error else None
        except TaskLostError as lost:
            result, error = BatchResult([], []), lost
        if len(self._seconds) > 1024:
            self._seconds.clear()
        for call, seconds in zip(batch.calls, result.seconds):
            self._seconds[call.kind] = 0.5 * (seconds + self._seconds.get(call.kind, seconds))
        if error:
            scheduler, notice = self._rpc.roster.scheduler, Notice(cancelled=batch.group)
            await self._rpc.call(Request(scheduler, SchedulerApi.broadcast, notice))
        batch.finish(result.results, error, result.exhausted)

    async def _submit(self, batch: PendingBatch) -> BatchResult:
        """The result is empty if the batch is for one worker, and that worker is lost."""
        requests = []
        for call in batch.calls:
            call.number = self._calls.ledger.open() if call.number is None else call.number
            requests.append(CallRequest(call.number, call.function.token, call.arguments.data))
        await self._publish([x for c in batch.calls for x in (c.function, *c.arguments.needs)])
        member = self._membership.members.get(str(batch.worker))
        if batch.worker and not member:
            return BatchResult([], [])
        has_rested = len(self._used_keys) > _RESTING_KEYS
        key = self._used_keys.popleft() if has_rested else next(self._new_keys)
        future = self._client.submit(
            run_batch,
            self._client.id,
            pickle.dumps(CallBatch(batch.group, requests, batch.position)),
            key=("replicax", self._client.id, key),
            resources=RUNS_CALLS,
            workers=[member.address] if member else self.allowed_workers,
        )
        # Dask merges concurrent gathers, so cancelling one would cancel the others.
        gathering = asyncio.ensure_future(cast(Awaitable[bytes], future.result()))
        gathering.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            result = await first_of(asyncio.shield(gathering), self._until_lost(batch.worker))
        except KilledWorker as error:
            if fell_silent(error):
                raise _silenced(error.last_worker.name) from None
            raise TaskLostError(
                f"{MAX_LOST_WORKERS} workers died while they ran this call, the last of them "
                f"{error.last_worker.name}. Look there for a crash or a lack of memory."
            ) from None
        finally:
            future.release()
        if result is None:
            if member and member.identity in self._membership.fell_silent:
                self._silences[batch.position] += 1
                if self._silences[batch.position] >= MAX_SILENT_WORKERS:
                    raise _silenced(batch.worker)
            return BatchResult([], [])
        self._used_keys.append(key)
        return pickle.loads(result)

    async def _publish(self, pending: list[SharedPickle]) -> None:
        """Stores on the scheduler the pickles that it lacks, and those that they refer to."""
        fresh: dict[int, SharedPickle] = {}
        while pending:
            shared = pending.pop()
            if not shared.published and shared.token not in fresh:
                fresh[shared.token] = shared
                pending += shared.needs
        if fresh:
            async with self._publishing:
                data = {token: p.data for token, p in fresh.items() if not p.published}
                scheduler = self._rpc.roster.scheduler
                await self._rpc.call(Request(scheduler, SchedulerApi.store_pickles, data))
                for shared in fresh.values():
                    shared.published, shared.data = True, b""

    async def _until_lost(self, worker: TaskId | None) -> None:
        """Returns when `worker` is lost, and raises when all workers have been lost for long."""
        membership, start = self._membership, time.monotonic()
        member = membership.members.get(str(worker))
        while not worker or membership.members.get(str(worker)) == member:
            membership.require_a_worker(start)
            await membership.changed.wait()


def _silenced(last_worker: object) -> TaskLostError:
    return TaskLostError(
        f"{MAX_SILENT_WORKERS} workers stopped answering while they ran this call, the last of "
        f"them {last_worker}. {GIL_ADVICE}"
    )

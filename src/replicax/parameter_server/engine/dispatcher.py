"""Sends calls to Dask in batches. Dask picks the worker, and another if that one dies."""

from __future__ import annotations

import asyncio
import collections
import itertools
import math
import pickle
import time
from collections.abc import Awaitable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, cast

from distributed import KilledWorker

from replicax.parameter_server.batch import (
    BATCH_BYTES,
    BATCH_CALLS,
    BATCH_SECONDS,
    Batch,
    Notice,
    Order,
    Report,
)
from replicax.parameter_server.call_queue import Call
from replicax.parameter_server.engine.loop import first_of
from replicax.parameter_server.engine.settings import MAX_LOST_WORKERS
from replicax.parameter_server.engine.worker_node import RUNS_CALLS, run_batch
from replicax.parameter_server.errors import TaskLostError
from replicax.parameter_server.roster import Task, names
from replicax.parameter_server.shipping import Parcel

if TYPE_CHECKING:
    from replicax.parameter_server.engine.session import Session

_GRACE_SECONDS = 3
_RESTING_KEYS = 1024
"""Dask caches something for each task key, so one is used again, long after its task is gone."""


class Dispatcher:
    """Keeps one batch in flight for each live worker, so that one worker runs calls in order."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._new_keys = itertools.count()
        self._used_keys: collections.deque[int] = collections.deque()
        self._seconds: dict[Hashable, float] = {}
        self._flying: set[asyncio.Task[None]] = set()
        self._publishing = asyncio.Lock()

    async def run(self) -> None:
        session = self._session
        # Workers that start with the script get their share of the first calls.
        deadline = time.monotonic() + min(_GRACE_SECONDS, session.patience / 8)
        while session.live_workers() != session.roster.workers and time.monotonic() < deadline:
            await session.changed.wait()
        try:
            while True:
                # With no worker, one batch waits in Dask, and its clock runs.
                workers = max(1, len(session.live_workers()))
                while len(self._flying) < workers and session.calls.num_waiting:
                    flight = self._fly(self._take(workers), session.calls.generation)
                    self._flying.add(asyncio.create_task(flight))
                changed = asyncio.create_task(session.changed.wait())
                either = {changed, *self._flying}
                done, _ = await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                changed.cancel()
                self._flying -= done
                for task in done:
                    task.result()
        finally:
            for task in self._flying:
                task.cancel()

    async def submit(
        self, batch: Batch, parcels: Iterable[Parcel], worker: Task | None = None
    ) -> Report | None:
        """Runs a batch as one Dask task. Gives `None` if `worker`, the one asked for, is lost."""
        session = self._session
        await self._publish(parcels)
        member = session.members.get(str(worker))
        if worker and not member:
            return None
        has_rested = len(self._used_keys) > _RESTING_KEYS
        key = self._used_keys.popleft() if has_rested else next(self._new_keys)
        future = session.client.submit(
            run_batch,
            session.client.id,
            pickle.dumps(batch),
            key=("replicax", session.client.id, key),
            resources=RUNS_CALLS,
            workers=[member.address] if member else session.allowed_workers,
        )
        # Dask merges concurrent gathers, so cancelling one would cancel the others.
        gathering = asyncio.ensure_future(cast(Awaitable[bytes], future.result()))
        gathering.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            report = await first_of(asyncio.shield(gathering), self._until_lost(worker))
        except KilledWorker as error:
            raise TaskLostError(
                f"{MAX_LOST_WORKERS} workers died while they ran this call, the last of them "
                f"{error.last_worker.name}. Look there for a crash or a lack of memory."
            ) from None
        finally:
            future.release()
        if report is None:
            return None
        self._used_keys.append(key)
        return pickle.loads(report)

    def expected_seconds(self, kind: Hashable) -> float:
        """A call of a kind not seen before goes alone, because it may be a long one."""
        return self._seconds.get(kind, BATCH_SECONDS)

    def learn(self, kinds: Iterable[Hashable], report: Report) -> None:
        if len(self._seconds) > 1024:
            self._seconds.clear()
        for kind, seconds in zip(kinds, report.seconds):
            self._seconds[kind] = 0.5 * (seconds + self._seconds.get(kind, seconds))

    def _take(self, workers: int) -> list[Call]:
        """As many calls as fill a batch, but no more than one worker's share of the queue."""
        share = min(BATCH_CALLS, math.ceil(self._session.calls.num_waiting / workers))
        count, seconds, nbytes = 0, 0.0, 0

        def fits(call: Call) -> bool:
            nonlocal count, seconds, nbytes
            count += 1
            seconds += self.expected_seconds(call.kind)
            nbytes += call.nbytes
            return count == 1 or (
                count <= share and seconds <= BATCH_SECONDS and nbytes <= BATCH_BYTES
            )

        return self._session.calls.take(fits)

    async def _fly(self, calls: list[Call], generation: int) -> None:
        session = self._session
        orders = []
        for call in calls:
            call.number = session.ledger.open() if call.number is None else call.number
            orders.append(Order(call.number, call.function.token, call.arguments.data))
        parcels = [parcel for call in calls for parcel in (call.function, *call.arguments.needs)]
        group = f"generation {generation}"
        error: Exception | None
        try:
            report = await self.submit(Batch(group, orders), parcels)
            assert report is not None
            self.learn((call.kind for call in calls), report)
            results, error = report.results, report.error and report.error.rebuild()
        except TaskLostError as lost:
            results, error = [], lost
        if error:
            await session.tell_all(Notice(cancelled=group))
        for call in session.calls.finish(generation, calls, results, error):
            if call.number is not None:
                session.ledger.settle(call.number)

    async def _publish(self, parcels: Iterable[Parcel]) -> None:
        fresh: dict[int, Parcel] = {}
        pending = list(parcels)
        while pending:
            parcel = pending.pop()
            if not parcel.published and parcel.token not in fresh:
                fresh[parcel.token] = parcel
                pending += parcel.needs
        if fresh:
            async with self._publishing:
                data = {token: p.data for token, p in fresh.items() if not p.published}
                scheduler = self._session.roster.scheduler
                await self._session.links.ask(scheduler, "publish_parcels", data)
                for parcel in fresh.values():
                    parcel.published, parcel.data = True, b""

    async def _until_lost(self, worker: Task | None) -> Any:
        """Returns when the one worker asked for is lost, and raises when all have been for long."""
        session, start = self._session, time.monotonic()
        member = session.members.get(str(worker))
        while not worker or session.members.get(str(worker)) == member:
            self.check_for_workers(start)
            await session.changed.wait()

    def check_for_workers(self, since: float) -> None:
        session = self._session
        waited = min(time.monotonic() - since, session.workers_silent_for)
        if waited > session.patience and not session.live_workers():
            raise TaskLostError(
                f"No worker is alive: nothing has been heard from {names(session.roster.workers)} "
                f"for {session.patience:.0f} s. Start them (`replicax server`) and schedule the "
                "calls again, or give the strategy a longer `timeout`."
            )

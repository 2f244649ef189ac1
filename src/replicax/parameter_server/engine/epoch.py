"""One pass over each worker's dataset."""

from __future__ import annotations

import asyncio
import contextlib
import time

from replicax.parameter_server.batch import BATCH_CALLS, BATCH_SECONDS, Batch, Notice, Order, Source
from replicax.parameter_server.call_queue import Call
from replicax.parameter_server.engine.session import Session
from replicax.parameter_server.roster import Task
from replicax.parameter_server.shipping import Parcel


class Epoch:
    """Runs `call` on every item of every worker's share. A lost worker's share moves to another."""

    def __init__(self, session: Session, call: Call, dataset: Parcel) -> None:
        self._session, self._call, self._dataset = session, call, dataset
        self._token = session.shipper.new_token()
        self._group = f"epoch {self._token}"
        self._hosts: dict[int, Task] = {}
        self._error: Exception | None = None

    async def run(self) -> list[bytes]:
        """The pickled results, share by share."""
        numbers = range(len(self._session.roster.workers))
        try:
            shares = await asyncio.gather(*map(self._run_share, numbers))
        finally:
            self._session.shipper.released.append(self._token)
        if self._error:
            raise self._error
        return [result for share in shares for result in share]

    async def _run_share(self, worker: int) -> list[bytes]:
        session, call = self._session, self._call
        results: list[bytes] = []
        # The next items keep their numbers until they have a result, through any number of tries.
        numbers: list[int] = []
        try:
            while not self._error:
                host = await self._host(worker)
                seconds = max(session.dispatcher.expected_seconds(call.kind), 1e-6)
                size = max(1, min(BATCH_CALLS, int(BATCH_SECONDS / seconds)))
                numbers += [session.ledger.open() for _ in range(size - len(numbers))]
                orders = [Order(n, call.function.token, call.arguments.data) for n in numbers]
                source = Source(self._dataset.token, self._token, worker, len(results))
                parcels = [self._dataset, call.function, *call.arguments.needs]
                batch = Batch(self._group, orders, source)
                report = await session.dispatcher.submit(batch, parcels, host)
                if report is None:
                    continue
                session.dispatcher.learn([call.kind] * len(report.seconds), report)
                results += report.results
                for _ in report.results:
                    session.ledger.settle(numbers.pop(0))
                if report.error:
                    raise report.error.rebuild()
                if report.exhausted:
                    break
        except Exception as error:
            self._error = self._error or error
            with contextlib.suppress(Exception):
                await session.tell_all(Notice(cancelled=self._group))
        finally:
            self._hosts.pop(worker, None)
            for number in numbers:
                session.ledger.settle(number)
        return results

    async def _host(self, worker: int) -> Task:
        """The share's own worker, or else the live one with the fewest shares."""
        session, start = self._session, time.monotonic()
        own = session.roster.workers[worker]
        while True:
            live = session.live_workers()
            still_starting = (
                str(own) not in session.ever_seen and session.waited() < session.patience
            )
            if live and not still_starting:
                break
            session.dispatcher.check_for_workers(start)
            await session.changed.wait()
        if self._hosts.get(worker) not in live:
            busy = list(self._hosts.values())
            self._hosts[worker] = own if own in live else min(live, key=busy.count)
        return self._hosts[worker]

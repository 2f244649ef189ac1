"""What a `ps` task answers."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from replicax.parameter_server.batch import Notice, Terms
from replicax.parameter_server.engine.links import Links
from replicax.parameter_server.engine.security import Access
from replicax.parameter_server.environment import coordinator_settings, extend_python_path
from replicax.parameter_server.errors import server_lost
from replicax.parameter_server.roster import Roster, Task
from replicax.parameter_server.storage.changes import Change, Messages, WriteId
from replicax.parameter_server.storage.journal import Journal
from replicax.parameter_server.storage.store import Key, ShardStore


class _Holdings:
    """All that a server keeps for one coordinator."""

    def __init__(self, terms: Terms, links: Links) -> None:
        self.terms = terms
        self.links = links
        self.store = ShardStore()
        self.journal = Journal()
        self.turns: dict[int, asyncio.Lock] = collections.defaultdict(asyncio.Lock)


class ShardService:
    """Serves the shard stores. One thread works on them, which leaves the loop free to talk."""

    def __init__(self, task: Task, roster: Roster, access: Access, role: str) -> None:
        self._task, self._address = task, roster.addresses[task]
        self._access, self._role = access, role
        self._sessions: dict[str, _Holdings] = {}
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "replicax-shards")
        self._last_job: concurrent.futures.Future[Any] | None = None

    async def open(self, session: str, terms: Terms) -> None:
        if session not in self._sessions:
            extend_python_path(terms)
            links = Links(session, terms.roster, terms.patience, self._access, self._role)
            self._sessions[session] = _Holdings(terms, await links.start())

    async def read(self, session: str, parts: list[tuple[Key, Any]]) -> list[np.ndarray]:
        held = self._holdings(session)
        return await self._work(held, lambda: [held.store.read(*part) for part in parts], True)

    async def execute(self, session: str, jobs: bytes) -> list[Any]:
        """Runs pickled functions of the store, such as the initializers of some shards."""
        held = self._holdings(session)
        return await self._work(held, lambda: [job(held.store) for job in pickle.loads(jobs)])

    async def stage(self, session: str, attempt: str, parts: list[tuple[WriteId, Change]]) -> None:
        for write, change in parts:
            self._holdings(session).journal.stage(write, attempt, change)

    async def commit(
        self, session: str, attempt: str, parts: list[tuple[WriteId, Change, list[int]]]
    ) -> None:
        """Decides writes, and sees them through on the other servers whatever the writer does."""
        held = self._holdings(session)
        for write, change, others in parts:
            # Taking turns gives all of an owner's servers its writes in the same order.
            async with held.turns[write.owner]:
                if not held.journal.is_repeat(write):
                    await self._carry_out(held, write, attempt, change, others)
                    held.journal.record(write)

    async def exchange_staged(
        self, session: str, write: WriteId, attempt: str, number: int, heard: Messages
    ) -> Messages:
        held = self._holdings(session)
        change = held.journal.staged(write, attempt)
        return await self._work(held, lambda: change.exchange(held.store, number, heard))

    async def apply_staged(
        self, session: str, write: WriteId, attempt: str, heard: Messages
    ) -> None:
        held = self._holdings(session)
        if not held.journal.is_repeat(write):
            change = held.journal.staged(write, attempt)
            held.journal.record(write)
            held.journal.unstage(write)
            await self._work(held, lambda: change.apply(held.store, heard), change.is_quick)

    async def journal_length(self, session: str) -> int:
        return len(self._holdings(session).journal)

    async def take_notice(self, session: str, notice: Notice) -> None:
        held = self._sessions.get(session)
        if held is None:
            return
        if notice.horizon:
            held.journal.forget(notice.horizon)
        for owner in notice.released:
            held.turns.pop(owner, None)
        if notice.released:
            self._last_job = self._thread.submit(held.store.release, *notice.released)
        if notice.closed:
            del self._sessions[session]
            await held.links.close(server_lost(self._task, self._address, "was closed"))

    async def close(self) -> None:
        for session in list(self._sessions):
            await self.take_notice(session, Notice(closed=True))
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    async def _carry_out(
        self, held: _Holdings, write: WriteId, attempt: str, change: Change, others: list[int]
    ) -> None:
        async def everywhere(own: Callable[..., Any], method: str, *args: Any) -> list[Any]:
            mine = self._work(held, lambda: own(held.store, *args), change.is_quick)
            if not others:
                return [await mine]
            tasks = [held.terms.roster.servers[server] for server in others]
            theirs = [held.links.ask(task, method, write, attempt, *args) for task in tasks]
            return await asyncio.gather(mine, *theirs)

        heard: Messages = {}
        rounds = 0
        if others:
            rounds = await self._work(held, lambda: change.rounds(held.store), change.is_quick)
        for number in range(rounds):
            for said in await everywhere(change.exchange, "exchange_staged", number, heard):
                heard = heard | said
        await everywhere(change.apply, "apply_staged", heard)

    def _holdings(self, session: str) -> _Holdings:
        if session not in self._sessions:
            raise server_lost(self._task, self._address, "was restarted and lost its variables")
        return self._sessions[session]

    async def _work(self, held: _Holdings, job: Callable[[], Any], is_quick: bool = False) -> Any:
        """Jobs run one at a time, in order. A quick one would cost less than the thread switch."""
        if is_quick and (self._last_job is None or self._last_job.done()):
            self._last_job = None
            return job()

        def with_settings() -> Any:
            with coordinator_settings(held.terms):
                return job()

        self._last_job = self._thread.submit(with_settings)
        return await asyncio.shield(asyncio.wrap_future(self._last_job))

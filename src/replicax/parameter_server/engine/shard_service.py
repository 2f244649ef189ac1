"""The RPC methods of a `ps` task."""

import asyncio
import collections
import concurrent.futures
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from replicax.core.jax_settings import using_settings
from replicax.parameter_server.engine.rpc import RpcClient
from replicax.parameter_server.engine.security import NetworkAccess
from replicax.parameter_server.protocol import Notice, R, Request, ServerApi, SessionConfig
from replicax.parameter_server.roster import TaskId, TaskRoster
from replicax.parameter_server.storage.changes import Change, Messages, WriteId
from replicax.parameter_server.storage.journal import WriteJournal
from replicax.parameter_server.storage.store import Index, ShardKey, ShardStore


class _ServerSession:
    """All that a server keeps for one coordinator."""

    def __init__(self, config: SessionConfig, rpc: RpcClient) -> None:
        self.config, self.rpc = config, rpc
        self.store = ShardStore()
        self.journal = WriteJournal()
        self.write_locks: dict[int, asyncio.Lock] = collections.defaultdict(asyncio.Lock)


class ShardService(ServerApi):
    """Serves the shard stores. One thread works on them, which leaves the event loop free."""

    def __init__(self, task: TaskId, roster: TaskRoster, access: NetworkAccess, role: str) -> None:
        self._task, self._roster, self._access, self._role = task, roster, access, role
        self._sessions: dict[str, _ServerSession] = {}
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "replicax-shards")
        self._last_job: concurrent.futures.Future[Any] | None = None

    async def open(self, session: str, config: SessionConfig) -> None:
        if session not in self._sessions:
            config.extend_python_path()
            rpc = RpcClient(session, config.roster, config.patience, self._access, self._role)
            await rpc.start()
            self._sessions[session] = _ServerSession(config, rpc)

    async def read(self, session: str, shards: list[tuple[ShardKey, Index]]) -> list[np.ndarray]:
        held = self._session(session)
        return await self._work(held, lambda store: [store.read(*x) for x in shards], True)

    async def execute(self, session: str, jobs: bytes) -> list[Any]:
        """Runs pickled functions of the store, such as the initializers of some shards."""
        held = self._session(session)
        return await self._work(held, lambda store: [job(store) for job in pickle.loads(jobs)])

    async def stage(self, session: str, attempt: str, changes: dict[WriteId, Change]) -> None:
        """The first phase of a two-phase commit: keeps changes until another server commits."""
        for write, change in changes.items():
            self._session(session).journal.stage(write, attempt, change)

    async def commit(
        self, session: str, attempt: str, changes: dict[WriteId, tuple[Change, list[int]]]
    ) -> None:
        """The second phase: applies each write here and on the listed servers, which staged it."""
        held = self._session(session)
        for write, (change, others) in changes.items():
            # The lock gives all of an owner's servers its writes in the same order.
            async with held.write_locks[write.owner]:
                if not held.journal.is_repeat(write):
                    await self._apply_everywhere(held, write, attempt, change, others)
                    held.journal.record(write)

    async def exchange_staged(
        self, session: str, write: WriteId, attempt: str, number: int, heard: Messages
    ) -> Messages:
        held = self._session(session)
        change = held.journal.staged(write, attempt)
        return await self._work(held, lambda store: change.exchange(store, number, heard))

    async def apply_staged(
        self, session: str, write: WriteId, attempt: str, heard: Messages
    ) -> None:
        held = self._session(session)
        if not held.journal.is_repeat(write):
            change = held.journal.staged(write, attempt)
            held.journal.record(write)
            await self._work(held, lambda store: change.apply(store, heard), change.is_quick)

    async def take_notice(self, session: str, notice: Notice) -> None:
        held = self._sessions.get(session)
        if held is None:
            return
        if notice.finished:
            held.journal.forget(notice.finished)
        for owner in notice.released:
            held.write_locks.pop(owner, None)
        if notice.released:
            self._last_job = self._thread.submit(held.store.release, *notice.released)
        if notice.closed:
            del self._sessions[session]
            await held.rpc.close(self._roster.lost(self._task, "was closed"))

    async def close(self) -> None:
        for session in list(self._sessions):
            await self.take_notice(session, Notice(closed=True))
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)

    async def _apply_everywhere(
        self, held: _ServerSession, write: WriteId, attempt: str, change: Change, others: list[int]
    ) -> None:
        async def everywhere(
            own: Callable[..., R], method: Callable[..., Awaitable[R]], *args: Any
        ) -> list[R]:
            mine = self._work(held, lambda store: own(store, *args), change.is_quick)
            if not others:
                return [await mine]
            tasks = [held.config.roster.servers[server] for server in others]
            theirs = [held.rpc.call(Request(task, method, write, attempt, *args)) for task in tasks]
            return await asyncio.gather(mine, *theirs)

        heard: Messages = {}
        rounds = await self._work(held, change.rounds, change.is_quick) if others else 0
        for number in range(rounds):
            for said in await everywhere(change.exchange, ServerApi.exchange_staged, number, heard):
                heard = heard | said
        await everywhere(change.apply, ServerApi.apply_staged, heard)

    def _session(self, session: str) -> _ServerSession:
        if session not in self._sessions:
            raise self._roster.lost(self._task, "was restarted and lost its variables")
        return self._sessions[session]

    async def _work(
        self, held: _ServerSession, job: Callable[[ShardStore], R], is_quick: bool = False
    ) -> R:
        """Runs jobs one at a time, in order. A quick job skips the switch of threads if it can."""
        if is_quick and (self._last_job is None or self._last_job.done()):
            self._last_job = None
            return job(held.store)

        def with_settings() -> R:
            with using_settings(held.config.jax_settings):
                return job(held.store)

        self._last_job = self._thread.submit(with_settings)
        return await asyncio.shield(asyncio.wrap_future(self._last_job))

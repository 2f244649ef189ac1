"""Dask's worker, as a `worker` task that runs calls or a `ps` task that serves shards."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from collections.abc import Callable
from typing import Any, cast

from distributed import Worker, get_worker
from distributed.comm import connect

from replicax.parameter_server.batch import Notice
from replicax.parameter_server.engine.links import HANDLER, Links, make_handler
from replicax.parameter_server.engine.scheduler_node import NOTICE
from replicax.parameter_server.engine.security import Access
from replicax.parameter_server.engine.shard_service import ShardService
from replicax.parameter_server.environment import extend_python_path
from replicax.parameter_server.errors import TaskLostError
from replicax.parameter_server.roster import Roster, Task
from replicax.parameter_server.runner import Runner

RUNS_CALLS = {"calls": 1.0}
"""The Dask resource that keeps calls off the servers."""


class WorkerNode(Worker):
    """Lives for one connection to a scheduler."""

    def __init__(
        self, task: Task, roster: Roster, access: Access, on_listening: Callable[[str], None]
    ) -> None:
        address = roster.addresses[task]
        super().__init__(
            access.url(roster.addresses[roster.scheduler]),
            host=access.url(address),
            port=address.port,
            name=str(task),
            nthreads=1,
            resources=RUNS_CALLS if task.job == "worker" else {},
            security=access.security,
            memory_limit=0,  # Dask would pause a worker whose model fills its memory.
            extensions={},
        )
        self._task, self._roster, self._access = task, roster, access
        self._on_listening = on_listening
        self._closing: asyncio.Task[None] | None = None
        self._shards = ShardService(task, roster, access, "worker")
        self._runners: dict[str, tuple[Runner, Links]] = {}
        self.handlers[HANDLER] = make_handler(task, self._shards)
        self.stream_handlers[NOTICE] = self._take_notice

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Opens no second port."""

    async def listen(self, *args: Any, **kwargs: Any) -> None:
        await super().listen(*args, **kwargs | {"allow_offload": False})
        self._on_listening(self.address)
        # Dask's own attempts to connect come up to half a minute apart.
        while True:
            with contextlib.suppress(OSError):
                comm = await connect(self.scheduler.address, timeout=1, **self.connection_args)
                return comm.abort()
            await asyncio.sleep(0.05)

    async def close(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Dask's own never ends if its first caller is cancelled, or the scheduler goes too."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close_once(kwargs.get("reason", "stopped")))
        await asyncio.shield(self._closing)

    async def _close_once(self, reason: str) -> None:
        try:
            for session in list(self._runners):
                await self._take_notice(session, pickle.dumps(Notice(closed=True)))
            await self._shards.close()
            # A call that is still running is run again elsewhere, so nobody waits for it.
            busy = bool(self.active_keys)
            with contextlib.suppress(Exception):
                async with asyncio.timeout(4):
                    await super().close(timeout=2, executor_wait=not busy, reason=reason)
        finally:
            self.executor.shutdown(wait=False)
            self.stop()
            self._event_finished.set()

    async def runner_for(self, session: str) -> Runner:
        if session not in self._runners:
            first = await Links(session, self._roster, 5, self._access, "worker").start()
            try:
                terms = await first.ask(self._roster.scheduler, "fetch_terms")
            finally:
                await first.close(TaskLostError())
            extend_python_path(terms)
            links = Links(session, terms.roster, terms.patience, self._access, "worker")
            self._runners[session] = (Runner(terms, self._task, links), await links.start())
        return self._runners[session][0]

    async def _take_notice(self, session: str, notice: bytes) -> None:
        content = pickle.loads(notice)
        await self._shards.take_notice(session, content)
        if session in self._runners:
            runner, links = self._runners[session]
            runner.take_notice(content)
            if content.closed:
                del self._runners[session]
                await links.close(TaskLostError("This worker has lost its coordinator."))


def run_batch(session: str, batch: bytes) -> bytes:
    """The Dask task. Dask sees only bytes, so it never looks into arguments or results."""
    node = cast(WorkerNode, get_worker())
    loop = node.loop.asyncio_loop  # type: ignore[attr-defined]
    runner = asyncio.run_coroutine_threadsafe(node.runner_for(session), loop).result()
    return pickle.dumps(runner.run(pickle.loads(batch)))

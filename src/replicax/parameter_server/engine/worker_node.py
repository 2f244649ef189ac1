"""Dask's worker, as a `worker` task that runs calls or a `ps` task that serves shards."""

import asyncio
import pickle
from collections.abc import Callable
from typing import cast

from distributed import get_worker

from replicax.parameter_server.engine.dask_compat import DaskWorker
from replicax.parameter_server.engine.rpc import RpcClient, make_handler
from replicax.parameter_server.engine.security import NetworkAccess
from replicax.parameter_server.engine.shard_service import ShardService
from replicax.parameter_server.errors import TaskLostError
from replicax.parameter_server.protocol import Notice, Request, SchedulerApi
from replicax.parameter_server.roster import TaskId, TaskRoster
from replicax.parameter_server.runner import CallRunner

RUNS_CALLS = {"calls": 1.0}
"""The Dask resource that keeps calls off the servers."""


class WorkerNode(DaskWorker):
    """Lives for one connection to a scheduler. It is made on its event loop."""

    def __init__(
        self,
        task: TaskId,
        roster: TaskRoster,
        access: NetworkAccess,
        on_listening: Callable[[str], None],
    ) -> None:
        self._task, self._roster, self._access = task, roster, access
        self._shards = ShardService(task, roster, access, "worker")
        self._runners: dict[str, tuple[CallRunner, RpcClient]] = {}
        self.event_loop = asyncio.get_running_loop()
        super().__init__(
            make_handler(task, self._shards, None),
            on_listening,
            scheduler_ip=access.url(roster.addresses[roster.scheduler]),
            host=access.url(roster.addresses[task]),
            port=roster.addresses[task].port,
            name=str(task),
            resources=RUNS_CALLS if task.job == "worker" else {},
            security=access.security,
        )

    async def runner_for(self, session: str) -> CallRunner:
        if session not in self._runners:
            rpc = RpcClient(session, self._roster, 5, self._access, "worker")
            await rpc.start()
            try:
                config = await rpc.call(Request(self._roster.scheduler, SchedulerApi.fetch_config))
            except BaseException:
                await rpc.close(TaskLostError())
                raise
            config.extend_python_path()
            rpc.roster, rpc.patience = config.roster, config.patience
            self._runners[session] = CallRunner(config, self._task, rpc), rpc
        return self._runners[session][0]

    async def take_notice(self, session: str, notice: bytes) -> None:
        content: Notice = pickle.loads(notice)
        await self._shards.take_notice(session, content)
        if session in self._runners:
            runner, rpc = self._runners[session]
            runner.take_notice(content)
            if content.closed:
                del self._runners[session]
                await rpc.close(TaskLostError("This worker has lost its coordinator."))

    async def before_closing(self) -> None:
        for session in list(self._runners):
            await self.take_notice(session, pickle.dumps(Notice(closed=True)))
        await self._shards.close()


def run_batch(session: str, batch: bytes) -> bytes:
    """The Dask task. Dask sees only bytes, so it never looks into arguments or results."""
    node = cast(WorkerNode, get_worker())
    runner = asyncio.run_coroutine_threadsafe(node.runner_for(session), node.event_loop).result()
    return pickle.dumps(runner.run(pickle.loads(batch)))

"""Dask's scheduler, with what coordinators and workers ask of it besides running tasks."""

import asyncio
import contextlib
import pickle
import time
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from replicax.parameter_server.engine.dask_compat import DaskScheduler
from replicax.parameter_server.engine.loop import ChangeEvent
from replicax.parameter_server.engine.rpc import make_handler
from replicax.parameter_server.engine.security import NetworkAccess
from replicax.parameter_server.engine.shard_service import ShardService
from replicax.parameter_server.protocol import (
    ConnectedTask,
    MembershipUpdate,
    Notice,
    SchedulerApi,
    SessionConfig,
)
from replicax.parameter_server.roster import TaskId, TaskRoster

_POLL_SECONDS = 0.5


class SchedulerNode(DaskScheduler):
    """Listens at one task's address. If that task is a `ps`, its shards are served there too."""

    def __init__(self, task: TaskId, roster: TaskRoster, access: NetworkAccess) -> None:
        address, registry = roster.addresses[task], SessionRegistryPlugin(self)
        self.shards = ShardService(task, roster, access, "scheduler")
        handler = make_handler(task, self.shards, registry)
        super().__init__(
            handler, host=access.url(address), port=address.port, security=access.security
        )
        self.add_plugin(registry, name="replicax")


class SessionRegistryPlugin(SchedulerPlugin, SchedulerApi):
    """Keeps each session's configuration and shared pickles, and reports which tasks are alive."""

    def __init__(self, node: SchedulerNode) -> None:
        self._node = node
        self._configs: dict[str, SessionConfig] = {}
        self._pickles: dict[str, dict[int, bytes]] = {}
        self._version = 0
        self._changed = ChangeEvent()
        self._heard_a_worker = 0.0

    async def register(self, session: str, config: SessionConfig, worker_ttl: float) -> None:
        self._configs[session] = config
        self._pickles.setdefault(session, {})
        self._node.set_worker_ttl(worker_ttl)

    async def fetch_config(self, session: str) -> SessionConfig:
        return self._configs[session]

    async def store_pickles(self, session: str, pickles: dict[int, bytes]) -> None:
        self._pickles[session].update(pickles)

    async def fetch_pickles(self, session: str, tokens: set[int]) -> dict[int, bytes]:
        return {token: self._pickles[session][token] for token in tokens}

    async def broadcast(self, session: str, notice: Notice) -> None:
        for token in notice.released:
            self._pickles.get(session, {}).pop(token, None)
        self._node.notify_workers(session, pickle.dumps(notice))
        await self._node.shards.take_notice(session, notice)

    async def poll_membership(self, session: str, known_version: int) -> MembershipUpdate:
        """Answers when a task comes or goes, or else after a short while."""
        if known_version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)
        states = self._node.workers.values()
        heard = [state.last_seen for state in states if state.resources]
        self._heard_a_worker = max([self._heard_a_worker, *heard])
        silence = time.time() - self._heard_a_worker
        if known_version == self._version:
            return MembershipUpdate(self._version, None, silence)
        members = {str(x.name): ConnectedTask(x.address, x.server_id) for x in states}
        return MembershipUpdate(self._version, members, silence, tuple(self._node.fell_silent))

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._node.send_promptly_to(worker)
        self._version += 1
        self._changed.notify()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._version += 1
        self._changed.notify()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """A coordinator has closed or died, so its Variables are freed."""
        if self._configs.pop(client, None):
            del self._pickles[client]
            self._node.loop.add_callback(self.broadcast, client, Notice(closed=True))

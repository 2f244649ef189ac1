"""Dask's scheduler, with what coordinators and workers ask of it besides running tasks."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import time
from typing import Any, NamedTuple

from distributed import Scheduler, SchedulerPlugin
from distributed.stealing import WorkStealing
from tornado.ioloop import PeriodicCallback

from replicax.parameter_server.batch import Notice, Terms
from replicax.parameter_server.engine.links import HANDLER, make_handler
from replicax.parameter_server.engine.security import Access
from replicax.parameter_server.engine.settings import SEND_INTERVAL
from replicax.parameter_server.engine.shard_service import ShardService
from replicax.parameter_server.roster import Roster, Task

NOTICE = "replicax-notice"
POLL_SECONDS = 0.5


class Member(NamedTuple):
    """A connected task. Its `identity` is new each time that it connects."""

    address: str
    identity: str


class Membership(NamedTuple):
    """The tasks that Dask counts as alive."""

    version: int
    members: dict[str, Member] | None
    """By task name; `None` if nothing has changed since the version that the asker has."""
    workers_silent_for: float


class SchedulerNode(Scheduler):
    """Listens at one task's address. If that task is a `ps`, its shards are served there too."""

    def __init__(self, task: Task, roster: Roster, access: Access) -> None:
        address = roster.addresses[task]
        super().__init__(
            host=access.url(address),
            port=address.port,
            security=access.security,
            dashboard=False,
            extensions={"stealing": WorkStealing},
        )
        self.shards = ShardService(task, roster, access, "scheduler")
        self.desk = _Desk(self)
        self.add_plugin(self.desk, name=HANDLER)
        self.handlers[HANDLER] = make_handler(task, self.desk, self.shards)
        self.handlers["register-worker"] = self._replace_worker
        self._last_check = time.monotonic()
        self.periodic_callbacks["worker-ttl"] = PeriodicCallback(self._drop_silent_workers, 500)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Opens no second port."""

    async def _replace_worker(self, comm: Any, **message: Any) -> None:
        """A machine that crashed and came back may be here before its old self has timed out."""
        old = self.aliases.get(message["name"])
        if old in self.workers:
            await self.remove_worker(old, close=False, stimulus_id=message["stimulus_id"])
        await self.add_worker(comm, **message)

    async def _drop_silent_workers(self) -> None:
        # After a stall of this process, the heartbeats that it has not read come first.
        previous, self._last_check = self._last_check, time.monotonic()
        if self._last_check - previous < 1:
            await self.check_worker_ttl()


class _Desk(SchedulerPlugin):
    """Keeps each coordinator's parcels, and passes its notices on to every task."""

    def __init__(self, node: SchedulerNode) -> None:
        self._node = node
        self._terms: dict[str, Terms] = {}
        self._parcels: dict[str, dict[int, bytes]] = {}
        self._version = 0
        self._changed = asyncio.Event()
        self._heard_a_worker = 0.0

    async def register(self, session: str, terms: Terms, silence_limit: float) -> None:
        self._terms[session] = terms
        self._parcels.setdefault(session, {})
        self._node.worker_ttl = silence_limit

    async def fetch_terms(self, session: str) -> Terms:
        return self._terms[session]

    async def publish_parcels(self, session: str, parcels: dict[int, bytes]) -> None:
        self._parcels[session].update(parcels)

    async def fetch_parcels(self, session: str, tokens: set[int]) -> dict[int, bytes]:
        return {token: self._parcels[session][token] for token in tokens}

    async def announce(self, session: str, notice: Notice) -> None:
        for token in notice.released:
            self._parcels.get(session, {}).pop(token, None)
        message = {"op": NOTICE, "session": session, "notice": pickle.dumps(notice)}
        for address in list(self._node.workers):
            self._node.worker_send(address, message)
        await self._node.shards.take_notice(session, notice)

    async def membership(self, session: str, known_version: int) -> Membership:
        """Answers when a task comes or goes, or else after a short while."""
        if known_version == self._version:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._changed.wait()
        states = self._node.workers.values()
        heard = [state.last_seen for state in states if state.resources]
        self._heard_a_worker = max([self._heard_a_worker, *heard])
        members = None
        if known_version != self._version:
            members = {str(state.name): Member(state.address, state.server_id) for state in states}
        return Membership(self._version, members, time.time() - self._heard_a_worker)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        scheduler.stream_comms[worker].interval = SEND_INTERVAL
        self._note_change()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._note_change()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """A coordinator has closed or died, so its variables go."""
        if self._terms.pop(client, None):
            del self._parcels[client]
            self._node.loop.add_callback(self.announce, client, Notice(closed=True))

    def _note_change(self) -> None:
        self._version += 1
        self._changed.set()
        self._changed = asyncio.Event()

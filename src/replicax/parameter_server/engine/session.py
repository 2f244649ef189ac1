"""A coordinator's connection to its cluster, and its watch on the tasks."""

from __future__ import annotations

import asyncio
import atexit
import collections
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from distributed import Client

from replicax.parameter_server.batch import Notice, Terms
from replicax.parameter_server.call_queue import CallQueue
from replicax.parameter_server.engine.chief import chief_scheduler
from replicax.parameter_server.engine.dispatcher import Dispatcher
from replicax.parameter_server.engine.links import CONNECT_SECONDS, Links
from replicax.parameter_server.engine.loop import LoopThread, first_of
from replicax.parameter_server.engine.scheduler_node import Member, Membership
from replicax.parameter_server.engine.security import Access
from replicax.parameter_server.engine.settings import SEND_INTERVAL, dask_settings
from replicax.parameter_server.environment import jax_options, python_path
from replicax.parameter_server.errors import TaskLostError, server_lost
from replicax.parameter_server.ledger import Horizon, Ledger
from replicax.parameter_server.roster import Roster, Task
from replicax.parameter_server.servers import Request, Servers
from replicax.parameter_server.shipping import Shipper

T = TypeVar("T")

logger = logging.getLogger("replicax")

_IDLE_SECONDS = 30
_open_sessions: set[Session] = set()


class Session:
    """Connects in the background, so tasks may start later. A lost server ends it for good."""

    client: Client
    links: Links

    def __init__(self, roster: Roster, access: Access, timeout: float) -> None:
        self.roster = roster
        self.shipper = Shipper(len(roster.workers))
        self.ledger = Ledger()
        self.servers = Servers(roster, self, self._own_call)
        self.members: dict[str, Member] = {}
        self.allowed_workers: list[str] | None = None
        self.ever_seen: set[str] = set()
        self.workers_silent_for = 0.0
        self.changed = asyncio.Event()
        self.dispatcher = Dispatcher(self)
        self.calls = CallQueue(lambda: self._thread.call_soon(self._wake))
        # Short of the time-out, so that the error has arrived by then.
        self.patience = 0.8 * timeout
        self._silence_limit = 2 / 3 * timeout
        self._access = access
        self._settings = (python_path(), jax_options())
        self._refusal: BaseException | None = None
        self._needed_since: float | None = None
        self._ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(chief_scheduler(roster, access))
        self._thread = LoopThread("replicax coordinator", self._main)
        _open_sessions.add(self)
        self._thread.start()

    def need(self) -> None:
        """Starts the clock for the tasks that have not come yet."""
        self._needed_since = self._needed_since or time.monotonic()

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        self.need()
        try:
            self._ready.result()
        except BaseException:
            coroutine.close()
            raise
        return self.links.wait(coroutine)

    def ask_all(self, requests: Sequence[Request]) -> list[Any]:
        async def ask() -> list[Any]:
            return await self.links.gather(requests)

        return self.wait(ask())

    def close(self, *, wait: bool = True) -> None:
        self._thread.stop(wait=wait)

    def live_workers(self) -> list[Task]:
        return [task for task in self.roster.workers if str(task) in self.members]

    def waited(self) -> float:
        """The seconds since the cluster was first needed."""
        return time.monotonic() - self._needed_since if self._needed_since else 0.0

    async def tell_all(self, notice: Notice) -> None:
        await self.links.ask(self.roster.scheduler, "announce", notice)

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[tuple[int, collections.Counter[int]]]:
        call = self.ledger.open()
        try:
            yield call, collections.Counter()
        finally:
            self.ledger.settle(call)

    def _wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def _main(self) -> None:
        reason: Exception = RuntimeError(
            "The connection to the cluster is closed. Make a new ParameterServerStrategy, and "
            "use it while its cluster runs."
        )
        try:
            await first_of(self._connect(), self._give_up_on_scheduler())
            await first_of(self._watch(), self._serve(), self._tidy())
        except Exception as error:
            reason = error
        finally:
            self.calls.close(reason)
            if not self._ready.done():
                self._ready.set_exception(reason)
            await self._disconnect(reason)

    async def _connect(self) -> None:
        url = self._access.url(self.roster.addresses[self.roster.scheduler])
        while True:
            with dask_settings():
                self.client = Client(
                    url,
                    security=self._access.security,
                    timeout=CONNECT_SECONDS,
                    asynchronous=True,
                    set_as_default=False,
                )
            try:
                await self.client
                break
            except OSError as error:
                self._refusal = error.__cause__ or error
                await asyncio.sleep(0.1)
        self.client.scheduler_comm.interval = SEND_INTERVAL
        session = self.client.id
        self._terms = Terms(session, self.roster, self.patience, *self._settings)
        self.links = Links(session, self.roster, self.patience, self._access, "client")
        await self.links.start()
        await self.links.ask(self.roster.scheduler, "register", self._terms, self._silence_limit)

    async def _give_up_on_scheduler(self) -> None:
        while self.waited() < self.patience:
            await asyncio.sleep(0.1)
        error = self._lost(self.roster.scheduler, f"did not answer in {self.patience:.0f} s")
        error.add_note("If it is running, check that it has the same TLS settings as this process.")
        raise error from self._refusal

    async def _serve(self) -> None:
        while missing := [task for task in self._other_servers() if str(task) not in self.members]:
            if self.waited() > self.patience:
                raise self._lost(missing[0], f"did not join in {self.patience:.0f} s")
            await self.changed.wait()
        await self.links.gather([(task, "open", (self._terms,)) for task in self.roster.servers])
        self._ready.set_result(None)
        await self.dispatcher.run()

    async def _watch(self) -> None:
        """Follows the scheduler's list of live tasks, which Dask's heartbeats keep."""
        version = -1
        while True:
            asking = self.links.ask(self.roster.scheduler, "membership", version, retry=False)
            news: Membership = await first_of(asking, self._scheduler_silence())
            if self.client.status != "running":
                raise self._lost(self.roster.scheduler, "is lost")
            version, self.workers_silent_for = news.version, news.workers_silent_for
            if news.members is not None:
                self._compare_members(news.members)
            self._wake()

    async def _scheduler_silence(self) -> None:
        # Counted in short waits, so that a stall of this process is not blamed on another.
        for _ in range(max(4, int(self._silence_limit * 2))):
            await asyncio.sleep(0.5)
        raise self._lost(self.roster.scheduler, "has stopped answering")

    def _compare_members(self, members: dict[str, Member]) -> None:
        gone = {name for name, member in self.members.items() if members.get(name) != member}
        for task in self._other_servers():
            if str(task) in gone and self._ready.done():
                raise self._lost(task, "is lost")
        for name in sorted(gone):
            logger.warning("The task %s is lost. Its calls run again on the others.", name)
        self.members = members
        self.ever_seen.update(members)
        if members.keys() - set(map(str, self.roster.addresses)):  # Tasks of which we know nothing.
            addresses = [self.roster.addresses[task] for task in self.roster.workers]
            self.allowed_workers = list(map(self._access.url, addresses))

    async def _tidy(self) -> None:
        """Tells the tasks what they may forget."""
        told, told_at = Horizon(), time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            horizon = self.ledger.horizon()
            released = [self.shipper.released.popleft() for _ in range(len(self.shipper.released))]
            if released or horizon != told:
                await self.tell_all(Notice(horizon, tuple(released)))
                told, told_at = horizon, time.monotonic()
            elif time.monotonic() - told_at > _IDLE_SECONDS and not horizon.unfinished:
                self.shipper.forget_recent()

    async def _disconnect(self, reason: Exception) -> None:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(2):
                await self.links.close(reason)
        with contextlib.suppress(Exception):
            async with asyncio.timeout(2):
                await self.client.close()
        await asyncio.to_thread(self._resources.close)
        _open_sessions.discard(self)

    def _other_servers(self) -> list[Task]:
        return [task for task in self.roster.servers if task != self.roster.scheduler]

    def _lost(self, task: Task, what: str) -> TaskLostError:
        return server_lost(task, self.roster.addresses[task], what)


def close_sessions(roster: Roster | None = None) -> None:
    """Closes this process's connections to a cluster, or to all."""
    for session in list(_open_sessions):
        if roster is None or session.roster.addresses == roster.addresses:
            session.close()


atexit.register(close_sessions)

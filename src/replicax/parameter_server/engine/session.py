"""A coordinator's connection to its cluster, and its watch on the tasks."""

import asyncio
import atexit
import collections
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from replicax.core.jax_settings import current_settings
from replicax.parameter_server.call_queue import Call, CallQueue
from replicax.parameter_server.engine.dask_compat import new_client, start_client
from replicax.parameter_server.engine.dispatcher import Dispatcher
from replicax.parameter_server.engine.epoch import Epoch
from replicax.parameter_server.engine.hosting import chief_scheduler
from replicax.parameter_server.engine.loop import LoopThread, close_within, first_of
from replicax.parameter_server.engine.membership import Membership
from replicax.parameter_server.engine.rpc import RpcClient
from replicax.parameter_server.engine.security import NetworkAccess
from replicax.parameter_server.errors import CallCancelledError
from replicax.parameter_server.ledger import FinishedCalls
from replicax.parameter_server.protocol import (
    ConnectedTask,
    MembershipUpdate,
    Notice,
    R,
    Request,
    SchedulerApi,
    ServerApi,
    SessionConfig,
    python_path,
)
from replicax.parameter_server.roster import TaskRoster
from replicax.parameter_server.servers import Servers
from replicax.parameter_server.shipping import SharedPickle, Shipper
from replicax.strategies.base import Strategy

logger = logging.getLogger("replicax")

_IDLE_SECONDS = 30
_open_sessions: set["Session"] = set()


class Session:
    """Connects in the background, so tasks may start later. A lost server ends it for good."""

    def __init__(
        self,
        roster: TaskRoster,
        access: NetworkAccess,
        timeout: float,
        on_worker: Callable[..., Strategy],
    ) -> None:
        # Waits end short of the time-out, so that their error has reached the user by then.
        patience, self._silence_limit = 0.8 * timeout, 2 / 3 * timeout
        self.roster, self._access = roster, access
        self.shipper = Shipper(len(roster.workers))
        self.servers = Servers(roster, self, self._own_call)
        self.membership = Membership(roster, patience)
        self.calls = CallQueue(lambda: self._thread.call_soon(self.membership.changed.notify))
        self._config = SessionConfig(roster, patience, python_path(), current_settings(), on_worker)
        self._other_servers = [task for task in roster.servers if task != roster.scheduler]
        self._refusal: BaseException | None = None
        self._ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(chief_scheduler(roster, access))
        self._thread = LoopThread("replicax coordinator", self._main)
        _open_sessions.add(self)
        self._thread.start()

    def need(self) -> None:
        """Starts the clock for the tasks that have not come yet."""
        self.membership.needed_since = self.membership.needed_since or time.monotonic()

    def call_all(self, requests: Sequence[Request[R]]) -> list[R]:
        return self._connected().call_all(requests)

    def run_epoch(self, call: Call, dataset: SharedPickle) -> list[bytes]:
        """Runs `call` on each item of each worker's dataset, and returns the pickled results."""
        call.arguments = call.arguments._replace(needs=[dataset, *call.arguments.needs])
        token = self.shipper.new_token()
        epoch = Epoch(call, dataset.token, token, self.membership, self.calls.ledger)
        return self._connected().wait(self._run_epoch(epoch))

    def close(self, *, wait: bool = True) -> None:
        self._thread.stop(wait=wait)

    def _connected(self) -> RpcClient:
        self.need()
        self._ready.result()
        return self._rpc

    @contextlib.contextmanager
    def _own_call(self) -> Iterator[tuple[int, collections.Counter[int]]]:
        """Each write that the coordinator makes by itself counts as a call."""
        call = self.calls.ledger.open()
        try:
            yield call, collections.Counter()
        finally:
            self.calls.ledger.finish(call)

    async def _run_epoch(self, epoch: Epoch) -> list[bytes]:
        self._dispatcher.epochs.append(epoch)
        self.membership.changed.notify()
        try:
            await epoch.ended.wait()
            return epoch.results()
        finally:
            # After a Ctrl-C, this keeps the dispatcher from sending any more of the epoch.
            epoch.error = CallCancelledError()
            self.shipper.released.append(epoch.token)

    async def _main(self) -> None:
        reason: Exception = RuntimeError(
            "The connection to the cluster is closed. Make a new ParameterServerStrategy, and "
            "use it while its cluster runs."
        )
        try:
            await first_of(self._connect(), self._give_up_on_scheduler())
            await first_of(self._watch(), self._serve(), self._collect_garbage())
        except Exception as error:
            reason = error
        finally:
            self.calls.close(reason)
            if not self._ready.done():
                self._ready.set_exception(reason)
            await close_within(2, lambda: self._rpc.close(reason))
            await close_within(2, lambda: self._client.close())
            await asyncio.to_thread(self._resources.close)
            _open_sessions.discard(self)

    async def _connect(self) -> None:
        roster, access, config = self.roster, self._access, self._config
        url = access.url(roster.addresses[roster.scheduler])
        while True:
            self._client = new_client(url, access.security)
            try:
                await start_client(self._client)
                break
            except OSError as error:
                self._refusal = error.__cause__ or error
                await asyncio.sleep(0.1)
        self._rpc = RpcClient(self._client.id, roster, config.patience, access, "client")
        self._dispatcher = Dispatcher(self._client, self._rpc, self.membership, self.calls)
        await self._rpc.start()
        register = Request(roster.scheduler, SchedulerApi.register, config, self._silence_limit)
        await self._rpc.call(register)

    async def _give_up_on_scheduler(self) -> None:
        while self.membership.may_still_start():
            await asyncio.sleep(0.1)
        what = f"did not answer in {self._config.patience:.0f} s"
        error = self.roster.lost(self.roster.scheduler, what)
        error.add_note("If it is running, check that it has the same TLS settings as this process.")
        raise error from self._refusal

    async def _serve(self) -> None:
        membership, servers = self.membership, self.roster.servers
        while missing := [x for x in self._other_servers if str(x) not in membership.members]:
            if not membership.may_still_start():
                raise self.roster.lost(missing[0], f"did not join in {membership.patience:.0f} s")
            await membership.changed.wait()
        await self._rpc.gather([Request(task, ServerApi.open, self._config) for task in servers])
        self._ready.set_result(None)
        await self._dispatcher.run()

    async def _watch(self) -> None:
        """Long-polls the scheduler for its list of live tasks, which Dask's heartbeats keep."""
        version = -1
        while True:
            poll = Request(self.roster.scheduler, SchedulerApi.poll_membership, version)
            polling = self._rpc.call(poll, retry=False)
            news: MembershipUpdate = await first_of(polling, self._scheduler_silence())
            if self._client.status != "running":
                raise self.roster.lost(self.roster.scheduler, "is lost")
            version, self.membership.workers_silent_for = news.version, news.workers_silent_for
            if news.members is not None:
                self.membership.fell_silent = news.fell_silent
                self._update_members(news.members)
            self.membership.changed.notify()

    async def _scheduler_silence(self) -> None:
        # Counted in short waits, so that a stall of this process is not blamed on another.
        for _ in range(max(4, int(self._silence_limit * 2))):
            await asyncio.sleep(0.5)
        raise self.roster.lost(self.roster.scheduler, "has stopped answering")

    def _update_members(self, members: dict[str, ConnectedTask]) -> None:
        gone = {name for name, old in self.membership.members.items() if members.get(name) != old}
        for task in self._other_servers:
            if str(task) in gone and self._ready.done():
                raise self.roster.lost(task, "is lost")
        for name in sorted(gone):
            logger.warning("The task %s is lost. Its calls run again on the others.", name)
        if gone:
            identities = {self.membership.members[name].identity for name in gone}
            self.membership.last_fell_silent = not identities.isdisjoint(
                self.membership.fell_silent
            )
        self.membership.members = members
        self.membership.ever_seen.update(members)
        # Workers that this strategy's cluster description leaves out get none of its calls.
        if members.keys() - set(map(str, self.roster.addresses)):
            addresses = [self.roster.addresses[task] for task in self.roster.workers]
            self._dispatcher.allowed_workers = list(map(self._access.url, addresses))

    async def _collect_garbage(self) -> None:
        """Tells the tasks which calls have finished, and which pickles and Variables are unused."""
        told, told_at = FinishedCalls(), time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            self.shipper.forget_dropped()
            finished = self.calls.ledger.finished()
            released = [self.shipper.released.popleft() for _ in range(len(self.shipper.released))]
            if released or finished != told:
                notice = Notice(finished, tuple(released))
                await self._rpc.call(Request(self.roster.scheduler, SchedulerApi.broadcast, notice))
                told, told_at = finished, time.monotonic()
            elif time.monotonic() - told_at > _IDLE_SECONDS and not finished.unfinished:
                self.shipper.forget_recent()


def close_sessions(roster: TaskRoster | None = None) -> None:
    """Closes this process's connections to a cluster, or to all."""
    for session in list(_open_sessions):
        if roster is None or session.roster.addresses == roster.addresses:
            session.close()


atexit.register(close_sessions)

"""Every use of Dask's private API, and every change to its defaults, for a long training job.

Before raising the upper bound on `distributed`, run `tests/parameter_server/test_dask_compat.py`.
"""

import asyncio
import collections
import contextlib
import logging
import pickle
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import dask
import distributed.utils
from distributed import Client, KilledWorker, Scheduler, Security, Worker
from distributed.comm import Comm, CommClosedError, connect
from distributed.core import ConnectionPool
from distributed.core import Server as DaskServer
from distributed.protocol.serialize import Pickled
from distributed.stealing import WorkStealing
from tornado.ioloop import PeriodicCallback

from replicax.cluster.address import address_to_bind, parse_address

MAX_LOST_WORKERS = 20
"""A call that was running on this many workers when they died is taken to be the cause."""

MAX_SILENT_WORKERS = 2
"""The same for workers that fell silent, which is rarer, and takes a time-out each to notice."""

_CONNECT_SECONDS = 2  # Dask's waits between attempts to connect grow to half of this.
_SEND_INTERVAL = 0.0005  # Dask would hold messages for up to 10 ms. Ours are batches already.
_RPC, _NOTICE, _FELL_SILENT = "replicax", "replicax-notice", "replicax-silent"

_SETTINGS = {
    "distributed.scheduler.allowed-failures": MAX_LOST_WORKERS - 1,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.work-stealing": True,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.log-length": 10,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.low-level-log-length": 100,
    "distributed.client.scheduler-info-interval": "1h",
}

RpcHandler = Callable[[Any], Awaitable[Pickled]]

# The settings hold only while our objects are made, so the user's own use of Dask is left alone.
_settings_lock = threading.Lock()
_threads_lock = threading.Lock()
_threads_using_dask: set[int] = set()

# Dask logs tracebacks for the lost workers and connections that are routine here.
if not dask.config.get("logging", None) and not dask.config.get("distributed.logging", None):
    for _name in ("distributed", "distributed.client", "distributed.worker", "distributed.core"):
        logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


class _TaskPort(DaskServer):
    """Listens at a task's address, which need not belong to an interface of this machine."""

    async def listen(
        self, port_or_addr: Any = None, allow_offload: bool = False, **kwargs: Any
    ) -> None:
        scheme, _, location = port_or_addr.partition("://")
        address = parse_address(location)
        own = await asyncio.to_thread(address_to_bind, address)
        # Dask gives others the default host in place of a wildcard.
        kwargs["default_host"] = address.host
        await super().listen(f"{scheme}://{own}", allow_offload=False, **kwargs)
        listener = self.listeners[-1]
        shake_hands = listener.on_connection

        async def turn_strangers_away(comm: Comm, *args: Any, **kwargs: Any) -> None:
            """Dask takes a health probe's first bytes for a length, and logs a traceback."""
            try:
                await shake_hands(comm, *args, **kwargs)
            except Exception as error:
                comm.abort()
                raise CommClosedError("The peer is not a task of this cluster.") from error

        listener.on_connection = turn_strangers_away  # type: ignore[method-assign]


class DaskScheduler(_TaskPort, Scheduler):
    """A scheduler on one port that answers our RPCs, and notices lost workers quickly."""

    def __init__(self, handler: RpcHandler, **options: Any) -> None:
        with _settings_lock, dask.config.set(_SETTINGS):
            super().__init__(dashboard=False, extensions={"stealing": WorkStealing}, **options)
        self.handlers[_RPC] = handler
        self.handlers["register-worker"] = self._replace_worker
        self._last_check = time.monotonic()
        self.fell_silent: collections.deque[str] = collections.deque(maxlen=256)  # Workers' ids.
        # When each call's workers were given up.
        self._silences = weakref.WeakKeyDictionary[Any, list[float]]()
        self.periodic_callbacks["worker-ttl"] = PeriodicCallback(self._drop_silent_workers, 500)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Opens no second port."""

    def set_worker_ttl(self, seconds: float) -> None:
        self.worker_ttl = seconds

    def send_promptly_to(self, worker: str) -> None:
        self.stream_comms[worker].interval = _SEND_INTERVAL

    def notify_workers(self, session: str, notice: bytes) -> None:
        for address in list(self.workers):
            self.worker_send(address, {"op": _NOTICE, "session": session, "notice": notice})

    async def _replace_worker(self, comm: Comm, **message: Any) -> None:
        """A machine that crashed may register again before its old connection has timed out."""
        old = self.aliases.get(message["name"])
        if old in self.workers:
            await self.remove_worker(old, close=False, stimulus_id=message["stimulus_id"])
        await self.add_worker(comm, **message)

    async def restart_workers(self, workers: Any = None, **options: Any) -> Any:
        """Dask calls this for workers whose heartbeats have stopped, and removes them."""
        for worker in [
            self.workers[address] for address in workers or () if address in self.workers
        ]:
            worker.extra[_FELL_SILENT] = True
            self.fell_silent.append(worker.server_id)
            for call in worker.processing:
                earlier = self._silences.setdefault(call, [])
                # A worker that was silent before it got the call says nothing about the call.
                if not earlier or worker.last_seen > earlier[-1] - (self.worker_ttl or 0) / 2:
                    earlier.append(time.time())
                if len(earlier) >= MAX_SILENT_WORKERS:
                    call.suspicious = MAX_LOST_WORKERS
        return await super().restart_workers(workers, **options)

    async def _drop_silent_workers(self) -> None:
        # If this process has stalled, it first reads the heartbeats that came meanwhile.
        previous, self._last_check = self._last_check, time.monotonic()
        if self._last_check - previous < 1:
            await self.check_worker_ttl()


class DaskWorker(_TaskPort, Worker):
    """A worker on one port that answers our RPCs, waits for its scheduler and always closes."""

    def __init__(
        self, handler: RpcHandler, on_listening: Callable[[str], None], **options: Any
    ) -> None:
        with _settings_lock, dask.config.set(_SETTINGS):
            # With a memory limit, Dask would pause a worker whose model fills its memory.
            super().__init__(nthreads=1, memory_limit=0, extensions={}, **options)
        self.handlers[_RPC] = handler
        self.stream_handlers[_NOTICE] = self.take_notice
        self._on_listening = on_listening
        self._closing: asyncio.Task[None] | None = None

    async def take_notice(self, session: str, notice: bytes) -> None:
        """Receives what `DaskScheduler.notify_workers` sends."""

    async def before_closing(self) -> None:
        """Runs once, before Dask closes the worker."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Opens no second port."""

    async def listen(self, *args: Any, **kwargs: Any) -> None:
        await super().listen(*args, **kwargs)
        self._on_listening(self.address)
        # Dask's own attempts to connect come up to half a minute apart.
        while True:
            with contextlib.suppress(OSError):
                comm = await connect(self.scheduler.address, timeout=1, **self.connection_args)
                return comm.abort()
            await asyncio.sleep(0.05)

    async def close(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Dask's `close` never ends if its first caller is cancelled, or the scheduler goes too."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close_once(kwargs.get("reason", "stopped")))
        await asyncio.shield(self._closing)

    async def _close_once(self, reason: str) -> None:
        try:
            await self.before_closing()
            # A call that is still running is run again elsewhere, so nobody waits for it.
            closing = super().close(timeout=2, executor_wait=not self.active_keys, reason=reason)
            with contextlib.suppress(Exception):
                await asyncio.wait_for(closing, 4)
        finally:
            self.executor.shutdown(wait=False)
            self.stop()
            self._event_finished.set()


class RpcConnections(ConnectionPool):
    """Connections to the RPC handlers of `DaskScheduler`s and `DaskWorker`s."""

    def __init__(self, security: Security, role: str) -> None:
        tls = security.get_connection_args(role)
        super().__init__(4096, allow_offload=False, connection_args=tls, timeout=_CONNECT_SECONDS)

    async def send(self, url: str, request: object) -> Any:
        return await getattr(self(url), _RPC)(request=pack(request))

    async def abort(self) -> None:
        """Closes at once. An orderly close would wait for a frozen peer to read."""
        for comm in [comm for comms in self.occupied.values() for comm in comms]:
            comm.abort()
        await self.close()


def fell_silent(error: KilledWorker) -> bool:
    """Whether the call's last worker stopped answering, and was not seen to die."""
    return _FELL_SILENT in error.last_worker.extra


def new_client(url: str, security: Security) -> Client:
    """A client that `start_client` has yet to connect."""
    with _settings_lock, dask.config.set(_SETTINGS):
        return Client(
            url,
            security=security,
            timeout=_CONNECT_SECONDS,
            asynchronous=True,
            set_as_default=False,
        )


async def start_client(client: Client) -> None:
    await client
    client.scheduler_comm.interval = _SEND_INTERVAL


def pack(value: object) -> Pickled:
    """A message that Dask unpickles on arrival. Large arrays go to the socket without a copy."""
    frames: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < 1 << 15:
            return True
        frames.append(raw)
        return False

    return Pickled({"pickled-obj": pickle.dumps(value, 5, buffer_callback=in_band)}, frames)


@contextlib.contextmanager
def using_dask() -> Iterator[None]:
    """Dask starts one thread for the whole process and never ends it. Its last user here does."""
    with _threads_lock:
        _threads_using_dask.add(threading.get_ident())
    try:
        yield
    finally:
        with _threads_lock:
            _threads_using_dask.remove(threading.get_ident())
            if not _threads_using_dask:
                used = distributed.utils._offload_executor
                distributed.utils._offload_executor = type(used)(1, "Dask-Offload")
                used.shutdown()

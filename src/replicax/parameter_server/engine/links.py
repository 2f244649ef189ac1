"""Calls to the services of other tasks, over Dask's connections."""

from __future__ import annotations

import asyncio
import concurrent.futures
import pickle
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from distributed.core import ConnectionPool
from distributed.protocol.serialize import Pickled

from replicax.parameter_server.engine.security import Access
from replicax.parameter_server.errors import RemoteError, TaskLostError, server_lost
from replicax.parameter_server.roster import Roster, Task
from replicax.parameter_server.servers import Request

T = TypeVar("T")

HANDLER = "replicax"
CONNECT_SECONDS = 2
"""Dask's waits between attempts to connect grow to half of this."""


def pack(value: Any) -> Pickled:
    """A message whose large arrays go to the socket without a copy."""
    frames: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < 1 << 15:
            return True
        frames.append(raw)
        return False

    return Pickled({"pickled-obj": pickle.dumps(value, 5, buffer_callback=in_band)}, frames)


def make_handler(task: Task, *services: object) -> Callable[..., Awaitable[Pickled]]:
    """The Dask handler that answers `Links.ask` with a method of one of the services."""

    async def handle(request: tuple[str, str, tuple[Any, ...]]) -> Pickled:
        session, method, args = request
        try:
            for service in services:
                if hasattr(service, method):
                    return pack(await getattr(service, method)(session, *args))
            raise RuntimeError(
                f"This port belongs to {task}, which has no {method!r}. Give every task the "
                "same cluster description."
            )
        except Exception as error:
            return pack(RemoteError.capture(error, task))

    return handle


class Links:
    """One session's connections from this process. Made and closed on its event loop."""

    def __init__(
        self, session: str, roster: Roster, patience: float, access: Access, role: str
    ) -> None:
        self._session, self._roster, self._patience = session, roster, patience
        self._access = access
        self._loop = asyncio.get_running_loop()
        self._pool = ConnectionPool(
            connection_args=access.security.get_connection_args(role),
            allow_offload=False,
            timeout=CONNECT_SECONDS,
            limit=4096,
        )
        self._lock = threading.Lock()
        self._waits: set[concurrent.futures.Future[Any]] = set()
        self._closed: Exception | None = None

    async def start(self) -> Links:
        await self._pool.start()
        return self

    async def ask(self, task: Task, method: str, *args: Any, retry: bool = True) -> Any:
        """Every method may be repeated, so a broken connection is tried again for a while."""
        address = self._roster.addresses[task]
        remote = getattr(self._pool(self._access.url(address)), HANDLER)
        deadline = None
        while True:
            try:
                answer = await remote(request=pack((self._session, method, args)))
                break
            except OSError as error:
                deadline = deadline or time.monotonic() + self._patience
                if not retry or time.monotonic() > deadline:
                    raise server_lost(task, address, "is lost") from error
                await asyncio.sleep(0.05)
        if isinstance(answer, RemoteError):
            raise answer.rebuild()
        return answer

    async def gather(self, requests: Sequence[Request]) -> list[Any]:
        if len(requests) == 1:
            task, method, args = requests[0]
            return [await self.ask(task, method, *args)]
        return await asyncio.gather(*(self.ask(task, name, *args) for task, name, args in requests))

    def ask_all(self, requests: Sequence[Request]) -> list[Any]:
        return self.wait(self.gather(requests))

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine from another thread, which is released if the session ends."""
        with self._lock:
            if self._closed:
                coroutine.close()
                raise self._closed
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            self._waits.add(future)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            if not future.cancelled():
                raise
            raise self._closed or TaskLostError("This task is shutting down.") from None
        finally:
            future.cancel()
            with self._lock:
                self._waits.discard(future)

    async def close(self, reason: Exception) -> None:
        with self._lock:
            self._closed = reason
            waits = list(self._waits)
        for future in waits:
            future.cancel()
        for comms in list(self._pool.occupied.values()):
            for comm in list(comms):
                comm.abort()  # A polite close would wait for a frozen peer to read.
        await self._pool.close()

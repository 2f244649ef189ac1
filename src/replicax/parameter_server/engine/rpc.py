"""Remote procedure calls between tasks, over Dask's connections."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from replicax.parameter_server.engine.dask_compat import RpcConnections, RpcHandler, pack
from replicax.parameter_server.engine.security import NetworkAccess
from replicax.parameter_server.errors import RemoteError, TaskLostError
from replicax.parameter_server.protocol import R, Request, SchedulerApi, ServerApi
from replicax.parameter_server.roster import TaskId, TaskRoster


def make_handler(task: TaskId, server: ServerApi, scheduler: SchedulerApi | None) -> RpcHandler:
    """The handler that answers an `RpcClient`, with the methods that the protocols declare."""
    services = dict.fromkeys(vars(SchedulerApi), scheduler) | dict.fromkeys(vars(ServerApi), server)

    async def handle(request: tuple[str, str, tuple[Any, ...], dict[str, Any]]) -> Any:
        session, method, args, kwargs = request
        try:
            if services.get(method) is None:
                raise RuntimeError(
                    f"This port belongs to {task}, which has no {method!r}. Give every task the "
                    "same cluster description."
                )
            return pack(await getattr(services[method], method)(session, *args, **kwargs))
        except Exception as error:
            return pack(RemoteError.capture(error, task))

    return handle


class RpcClient:
    """One session's connections from this process. It is made and closed on its event loop."""

    def __init__(
        self, session: str, roster: TaskRoster, patience: float, access: NetworkAccess, role: str
    ) -> None:
        self.roster, self.patience = roster, patience
        self._session, self._access = session, access
        self._loop = asyncio.get_running_loop()
        self._connections = RpcConnections(access.security, role)
        self._lock = threading.Lock()
        self._waits: set[concurrent.futures.Future[Any]] = set()
        self._closed: Exception | None = None

    async def start(self) -> None:
        await self._connections.start()

    async def call(self, request: Request[R], *, retry: bool = True) -> R:
        """Sends a request. If the connection breaks, it tries again for `patience` seconds."""
        url = self._access.url(self.roster.addresses[request.task])
        message = self._session, request.method, request.args, request.kwargs
        deadline = None
        while True:
            try:
                answer = await self._connections.send(url, message)
                break
            except OSError as error:
                deadline = deadline or time.monotonic() + self.patience
                if not retry or time.monotonic() > deadline:
                    raise self.roster.lost(request.task, "is lost") from error
                await asyncio.sleep(0.05)
        if isinstance(answer, RemoteError):
            raise answer.rebuild()
        return answer

    async def gather(self, requests: Sequence[Request[R]]) -> list[R]:
        if len(requests) == 1:
            return [await self.call(requests[0])]
        return await asyncio.gather(*map(self.call, requests))

    def call_all(self, requests: Sequence[Request[R]]) -> list[R]:
        return self.wait(self.gather(requests))

    def wait(self, coroutine: Coroutine[Any, Any, R]) -> R:
        """Runs a coroutine for another thread, which stops waiting if the session ends."""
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
        await self._connections.abort()

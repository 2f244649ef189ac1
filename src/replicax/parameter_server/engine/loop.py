"""An event loop on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from replicax.parameter_server.engine.dask_compat import using_dask


class LoopThread:
    """Runs `main` until it returns or is cancelled by `stop`. Leaves no task or thread behind."""

    def __init__(self, name: str, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(_ignore_lost_connections)
        self.ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._main = main
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call_soon(self, callback: Callable[[], Any]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(callback)

    def stop(self, *, wait: bool = True) -> None:
        self.call_soon(self._stopping.set)
        if wait and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(30)

    def _run(self) -> None:
        try:
            with using_dask(), asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                runner.run(first_of(self._main(), self._stopping.wait()))
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)


class ChangeEvent:
    """An event that can happen again and again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def wait(self) -> Coroutine[Any, Any, object]:
        """Ends at the first `notify` after this call, even if it is awaited only later."""
        return self._event.wait()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()


async def close_within(seconds: float, close: Callable[[], Awaitable[object]]) -> None:
    """Closes something whose peer may be dead or frozen, and ignores how that goes."""
    with contextlib.suppress(Exception):
        async with asyncio.timeout(seconds):
            await close()


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """The result of whichever ends first, once the others have been cancelled and have ended."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


def _ignore_lost_connections(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(context.get("exception"), OSError | asyncio.CancelledError):
        loop.default_exception_handler(context)

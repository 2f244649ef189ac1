"""Keeps one task's Dask node running."""

import asyncio
import concurrent.futures
import contextlib
import errno
import logging
import threading
from collections.abc import Iterator
from typing import Any

from replicax.cluster.address import Address
from replicax.parameter_server.engine.loop import LoopThread, close_within
from replicax.parameter_server.engine.scheduler_node import SchedulerNode
from replicax.parameter_server.engine.security import NetworkAccess
from replicax.parameter_server.engine.worker_node import WorkerNode
from replicax.parameter_server.roster import CHIEF_JOBS, TaskId, TaskRoster

logger = logging.getLogger("replicax")

_chiefs_lock = threading.Lock()
_chiefs: dict[Address, tuple["TaskHost", int]] = {}


class CannotListenError(RuntimeError):
    """The task's address is taken, or is not this machine's."""


class TaskHost:
    """Serves a task on a thread of its own, from the moment that it is made until `stop`."""

    def __init__(self, task: TaskId, roster: TaskRoster, access: NetworkAccess) -> None:
        self._task, self._roster, self._access = task, roster, access
        self._listening: concurrent.futures.Future[str] = concurrent.futures.Future()
        main = self._run_scheduler if task == roster.scheduler else self._run_worker
        self._thread = LoopThread(f"replicax {task}", main)
        self._thread.start()
        either: list[concurrent.futures.Future[Any]] = [self._listening, self._thread.ended]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        if not self._listening.done():
            self.stop()
            self.join()
        self.url = self._listening.result()

    def join(self) -> None:
        # A signal that another thread receives is handled only when the main thread wakes.
        while not self._thread.ended.done():
            concurrent.futures.wait([self._thread.ended], timeout=0.2)
        self._thread.ended.result()

    def stop(self) -> None:
        self._thread.stop()

    async def _run_scheduler(self) -> None:
        node = SchedulerNode(self._task, self._roster, self._access)
        try:
            await self._start(node)
            self._on_listening(node.address)
            await node.finished()
        finally:
            await node.shards.close()
            await _close(node)

    async def _run_worker(self) -> None:
        # A Dask worker closes with its scheduler. A task stays, for the next run of the script.
        while True:
            node = WorkerNode(self._task, self._roster, self._access, self._on_listening)
            try:
                await self._start(node)
                logger.info("%s has joined the cluster", self._task)
                await node.finished()
                logger.info("%s has lost its scheduler, and waits for the next", self._task)
            except CannotListenError:
                raise
            except Exception as error:
                if not self._listening.done():
                    raise
                logger.warning("%s could not join: %r", self._task, error.__cause__ or error)
                await asyncio.sleep(1)
            finally:
                await _close(node)

    async def _start(self, node: SchedulerNode | WorkerNode) -> None:
        try:
            await node.start()
        except RuntimeError as error:
            cause = error.__cause__
            if node.listeners or not isinstance(cause, OSError):
                raise
            advice = (
                "End the process that holds the port, or give this task another."
                if cause.errno == errno.EADDRINUSE
                else "Give the task an address of this machine."
            )
            address = self._roster.addresses[self._task]
            raise CannotListenError(
                f"The task {self._task} cannot listen on {address}: {cause.strerror}. {advice}"
            ) from None

    def _on_listening(self, url: str) -> None:
        if not self._listening.done():
            self._listening.set_result(url)


async def _close(node: SchedulerNode | WorkerNode) -> None:
    await close_within(5, node.close)
    node.stop()


@contextlib.contextmanager
def chief_scheduler(roster: TaskRoster, access: NetworkAccess) -> Iterator[None]:
    """Runs the scheduler at the chief's address, unless a `Server` does. Strategies share it."""
    address = roster.addresses[roster.scheduler]
    host = None
    if roster.scheduler.job in CHIEF_JOBS:
        with _chiefs_lock, contextlib.suppress(CannotListenError):
            host, users = _chiefs.get(address) or (TaskHost(roster.scheduler, roster, access), 0)
            _chiefs[address] = (host, users + 1)
    try:
        yield
    finally:
        if host:
            with _chiefs_lock:
                _, users = _chiefs.pop(address)
                if users > 1:
                    _chiefs[address] = (host, users - 1)
                else:
                    host.stop()

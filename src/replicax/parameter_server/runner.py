"""Runs one coordinator's calls on a worker."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import time
from collections.abc import Iterator
from typing import Any

from replicax.parameter_server import shipping
from replicax.parameter_server.batch import (
    BATCH_BYTES,
    BATCH_SECONDS,
    Batch,
    Notice,
    Order,
    Report,
    Source,
    Terms,
)
from replicax.parameter_server.environment import coordinator_settings
from replicax.parameter_server.errors import RemoteError
from replicax.parameter_server.remote_value import pickle_result
from replicax.parameter_server.roster import Task
from replicax.parameter_server.servers import Servers, Transport
from replicax.parameter_server.strategy import ParameterServerStrategy
from replicax.parameter_server.worker_context import WorkerContext, acting_as, current_worker

_END = object()


class Runner:
    """Keeps the functions and values that it has loaded, and runs one batch at a time."""

    def __init__(self, terms: Terms, task: Task, transport: Transport) -> None:
        self.terms = terms
        self.servers = Servers(terms.roster, transport, self._current_call)
        self.call = -1
        self._task = task
        self._number = terms.roster.workers.index(task)
        self._transport = transport
        self._writes: collections.Counter[int] = collections.Counter()
        self._fetched: dict[int, bytes] = {}
        self._loaded: dict[int, dict[Any, Any]] = {}
        self._cancelled: collections.deque[str] = collections.deque(maxlen=64)
        self._closed = False

    @functools.cached_property
    def strategy(self) -> ParameterServerStrategy:
        return ParameterServerStrategy._on_worker(self.terms.roster, self._task, self.servers)

    def run(self, batch: Batch) -> Report:
        results: list[bytes] = []
        seconds: list[float] = []
        nbytes = 0
        shipping.claimer.set(self._claim)
        try:
            with acting_as(WorkerContext(self, self._number)), coordinator_settings(self.terms):
                self._fetch({order.function for order in batch.orders} - self._loaded.keys())
                for order in batch.orders:
                    if self._closed or batch.group in self._cancelled:
                        break
                    start = time.perf_counter()
                    data = [self._next(batch.source, len(results))] if batch.source else []
                    if data and data[0] is _END:
                        return Report(results, seconds, exhausted=True)
                    results.append(self._run_call(order, data))
                    seconds.append(time.perf_counter() - start)
                    nbytes += len(results[-1])
                    if sum(seconds) > BATCH_SECONDS or nbytes > BATCH_BYTES:
                        break
        except BaseException as error:
            if self._closed:  # This task is stopping, which is not the call's fault.
                return Report(results, seconds)
            self._cancelled.append(batch.group)
            return Report(results, seconds, RemoteError.capture(error, self._task))
        finally:
            self._fetched.clear()
        return Report(results, seconds)

    def take_notice(self, notice: Notice) -> None:
        for token in notice.released:
            self._loaded.pop(token, None)
        if notice.cancelled is not None:
            self._cancelled.append(notice.cancelled)
        if notice.closed:
            self._closed = True
            self._loaded.clear()

    def _run_call(self, order: Order, data: list[Any]) -> bytes:
        fn = self._claim(order.function)
        args, kwargs = pickle.loads(order.arguments)
        self.call, self._writes = order.number, collections.Counter()
        try:
            with self.strategy.scope():
                return pickle_result(fn(*data, *args, **kwargs))
        finally:
            self.call = -1

    @contextlib.contextmanager
    def _current_call(self) -> Iterator[tuple[int, collections.Counter[int]]]:
        if self.call < 0:
            raise RuntimeError(
                "On a worker, only a scheduled call may write to a Variable. Move the write out "
                "of the dataset or per-worker function, and into the scheduled one."
            )
        yield self.call, self._writes

    def _claim(self, token: int) -> Any:
        loaded, number = self._loaded.setdefault(token, {}), current_worker().number
        if number not in loaded:
            self._fetch({token} - self._fetched.keys())
            try:
                loaded[number] = pickle.loads(self._fetched.pop(token))
            except ModuleNotFoundError as error:
                error.add_note(
                    f"A scheduled function uses {error.name!r}. Install it on the workers, or "
                    "send it along: `cloudpickle.register_pickle_by_value(module)`."
                )
                raise
        return loaded[number]

    def _fetch(self, tokens: set[int]) -> None:
        if tokens:
            request = (self.terms.roster.scheduler, "fetch_parcels", (tokens,))
            self._fetched.update(self._transport.ask_all([request])[0])

    def _next(self, source: Source, offset: int) -> Any:
        """The item at a place in a worker's share, from the iterator in hand where it is there."""
        wanted = source.position + offset
        cursors = self._loaded.setdefault(source.epoch, {})
        with acting_as(WorkerContext(self, source.worker)):
            iterator, position = cursors.pop(source.worker, (None, 0))
            if iterator is None or position > wanted:
                iterator, position = iter(self._claim(source.dataset)), 0
            for skipped in range(position, wanted):
                if next(iterator, _END) is _END:
                    raise RuntimeError(
                        f"The dataset of worker {source.worker} was built again after a fault, "
                        f"and ended after {skipped} batches where it had at least {wanted}. "
                        "Make the dataset function give the same batches each time."
                    )
            item = next(iterator, _END)
        if item is not _END:
            cursors[source.worker] = (iterator, wanted + 1)
        return item

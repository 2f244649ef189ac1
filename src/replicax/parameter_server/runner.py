"""Runs one coordinator's calls on a worker."""

import collections
import contextlib
import functools
import pickle
import time
from collections.abc import Iterator
from typing import Any

from replicax.core.jax_settings import using_settings
from replicax.inputs.options import InputContext
from replicax.parameter_server.errors import RemoteError
from replicax.parameter_server.protocol import (
    BATCH_BYTES,
    BATCH_SECONDS,
    BatchResult,
    CallBatch,
    CallRequest,
    EpochPosition,
    Notice,
    Request,
    SchedulerApi,
    SessionConfig,
    Transport,
)
from replicax.parameter_server.remote_value import pickle_result
from replicax.parameter_server.roster import TaskId
from replicax.parameter_server.servers import Servers
from replicax.parameter_server.worker_context import (
    WorkerContext,
    acting_as,
    get_current_worker_index,
)
from replicax.strategies.base import Strategy

_END = object()


class CallRunner:
    """Keeps the functions and values that it has loaded, and runs one batch at a time."""

    def __init__(self, config: SessionConfig, task: TaskId, transport: Transport) -> None:
        self._config, self._task, self._transport = config, task, transport
        self._number = config.roster.workers.index(task)
        self._call: int | None = None
        self._writes: collections.Counter[int] = collections.Counter()
        self._fetched: dict[int, bytes] = {}
        self._loaded: dict[int, dict[int, Any]] = {}  # By token, and then by worker.
        self._cancelled: collections.deque[str] = collections.deque(maxlen=64)
        self._closed = False

    @functools.cached_property
    def _strategy(self) -> Strategy:
        servers = Servers(self._config.roster, self._transport, self._current_call)
        return self._config.make_worker_strategy(self._config.roster, self._task, servers)

    def run(self, batch: CallBatch) -> BatchResult:
        results: list[bytes] = []
        seconds: list[float] = []
        nbytes = 0
        try:
            with using_settings(self._config.jax_settings), acting_as(self._context(self._number)):
                self._fetch({call.function for call in batch.calls} - self._loaded.keys())
                for call in batch.calls:
                    if self._closed or batch.group in self._cancelled:
                        break
                    start = time.perf_counter()
                    data = [self._item(batch.position, len(results))] if batch.position else []
                    if data and data[0] is _END:
                        return BatchResult(results, seconds, exhausted=True)
                    results.append(self._run_call(call, data))
                    seconds.append(time.perf_counter() - start)
                    nbytes += len(results[-1])
                    if sum(seconds) > BATCH_SECONDS or nbytes > BATCH_BYTES:
                        break
        except BaseException as error:
            if self._closed:  # This task is stopping, which is not the call's fault.
                return BatchResult(results, seconds)
            self._cancelled.append(batch.group)
            return BatchResult(results, seconds, RemoteError.capture(error, self._task))
        finally:
            self._fetched.clear()
        return BatchResult(results, seconds)

    def take_notice(self, notice: Notice) -> None:
        for token in notice.released:
            self._loaded.pop(token, None)
        if notice.cancelled is not None:
            self._cancelled.append(notice.cancelled)
        if notice.closed:
            self._closed = True
            self._loaded.clear()

    def _context(self, worker: int) -> WorkerContext:
        pipeline = InputContext(len(self._config.roster.workers), worker, 1)
        return WorkerContext(self._strategy, pipeline, self._load)

    def _run_call(self, call: CallRequest, data: list[Any]) -> bytes:
        fn = self._load(call.function)
        args, kwargs = pickle.loads(call.arguments)
        self._call, self._writes = call.number, collections.Counter()
        try:
            with self._strategy.scope():
                return pickle_result(fn(*data, *args, **kwargs))
        finally:
            self._call = None

    @contextlib.contextmanager
    def _current_call(self) -> Iterator[tuple[int, collections.Counter[int]]]:
        if self._call is None:
            raise RuntimeError(
                "On a worker, only a scheduled call may write to a Variable. Move the write out "
                "of the dataset or per-worker function, and into the scheduled one."
            )
        yield self._call, self._writes

    def _load(self, token: int) -> Any:
        loaded, number = self._loaded.setdefault(token, {}), get_current_worker_index()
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
            request = Request(self._config.roster.scheduler, SchedulerApi.fetch_pickles, tokens)
            self._fetched.update(self._transport.call_all([request])[0])

    def _item(self, start: EpochPosition, offset: int) -> Any:
        """An item of a worker's share of an epoch. After a fault, it skips ahead to that item."""
        wanted = start.offset + offset
        cursors = self._loaded.setdefault(start.epoch, {})
        with acting_as(self._context(start.worker)):
            iterator, position = cursors.pop(start.worker, (None, 0))
            if iterator is None or position > wanted:
                iterator, position = iter(self._load(start.dataset)), 0
            for skipped in range(position, wanted):
                if next(iterator, _END) is _END:
                    raise RuntimeError(
                        f"The dataset of worker {start.worker} was built again after a fault, "
                        f"and ended after {skipped} batches where it had at least {wanted}. "
                        "Make the dataset function give the same batches each time."
                    )
            item = next(iterator, _END)
        if item is not _END:
            cursors[start.worker] = (iterator, wanted + 1)
        return item

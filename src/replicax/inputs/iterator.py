"""One resumable pass over a distributed dataset."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax

from replicax.core import jax_compat
from replicax.core.context import current, warn
from replicax.core.mesh import ReplicaMesh
from replicax.inputs.batches import HostBatch
from replicax.inputs.distributors import BatchDistributor, InputStep
from replicax.inputs.element_spec import element_spec
from replicax.inputs.prefetch import Prefetcher
from replicax.inputs.sources import SourceReader
from replicax.jaxprs.markers import Note, mark

_STATE_VERSION = 1
_HOW_TO_SKIP = (
    "To go on without it, start the data afresh and restore only the other items: "
    "`manager.restore(items=[...])`."
)


class OptionalBatch:
    """A batch, or none at the end of the data."""

    def __init__(self, *value: Any) -> None:
        self._value = value

    def has_value(self) -> bool:
        return bool(self._value)

    def get_value(self) -> Any:
        if not self._value:
            raise ValueError("The data has ended, so there is no value. Check `has_value()` first.")
        return self._value[0]

    __bool__ = has_value


class DistributedIterator(Iterator[Any]):
    """Yields per-replica batches, which a background thread reads ahead from the first `next` on.

    The thread ends with the data, with `close`, or when the iterator is no longer referred to.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
    >>> dataset = strategy.distribute_dataset([np.array([1, 2]), np.array([3, 4])])
    >>> first, second = iter(dataset), iter(dataset)
    >>> _ = next(first)
    >>> second.set_state(first.get_state())
    >>> strategy.gather(next(second), axis=0).tolist()
    [3, 4]
    """

    def __init__(
        self,
        readers: Sequence[SourceReader],
        new_distributor: Callable[[Sequence[SourceReader]], BatchDistributor],
        buffer_size: int,
        replicas: ReplicaMesh,
        is_per_host: bool,
    ) -> None:
        """With `is_per_host`, the batches may depend on the host and on the replica count."""
        self._new_distributor, self._buffer_size = new_distributor, buffer_size
        self._replicas, self._hosts = replicas, replicas.hosts
        owner = {"host": self._hosts.index, "hosts": self._hosts.count, "replicas": replicas.size}
        self._owner = owner if is_per_host else None
        self._most_taken = 0  # The most steps that `run_steps` has taken at once.
        self._readers = readers
        self._last: list[HostBatch | None] = [None] * len(readers)  # The last used of each.
        self._distributor: BatchDistributor  # Made with the queue, when a step is first wanted.
        self._queue: Prefetcher | None = None

    def __next__(self) -> Any:
        steps, _ = self._peek(1)
        if not steps:
            self._finish()
        (step,) = steps
        assert step.layout
        value = step.layout.place(step.batches) if step.value is None else step.value
        self._consume(steps)
        return value

    @property
    def element_spec(self) -> Any:
        """A batch's structure, with each leaf's `shape` and `dtype` on one replica.

        The number of rows is None. It may read the next batch, which `next` still gives.
        """
        batches: Iterable[HostBatch | None] = self._last
        if self._queue is None and not any(batches):
            batches = map(SourceReader.peek, self._readers)
        elif self._queue is not None and not any(batches):
            batches = [batch for step in self._queue.peek(1) for batch in step.batches]
        return element_spec(batches, self._replicas.size, is_split=self._owner is None)

    def get_next(self) -> Any:
        """Returns the next batch, as `next(iterator)` does, or raises StopIteration at the end."""
        return next(self)

    def get_next_as_optional(self) -> OptionalBatch:
        """Returns the next batch, if any, in an object with `has_value()` and `get_value()`."""
        try:
            return OptionalBatch(next(self))
        except StopIteration:
            return OptionalBatch()

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last batch that you took, as data that JSON can hold."""
        positions = [reader.position_after(last) for reader, last in zip(self._readers, self._last)]
        return {
            "version": _STATE_VERSION,
            "read_by": self._owner and {**self._owner},
            "sources": positions,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position.

        A source whose iterator has `get_state` and `set_state`, as Grain's has, jumps there. Any
        other is read again from its start up to that position.

        Args:
            state: What `get_state` returned, on this or another iterator over the same data.
        """
        mismatch = self._check_state(state)
        self._pause()
        used = [position["batches"] for position in self.get_state()["sources"]]
        self._readers = [
            reader.moved_to(position, count, mismatch)
            for reader, position, count in zip(self._readers, state["sources"], used)
        ]
        self._last = [None] * len(self._readers)

    def close(self) -> None:
        """Ends the background thread. No batch is lost: a later `next` starts another."""
        self._pause()

    def _check_state(self, state: Any) -> str | None:
        """Raises if the state cannot fit. If it only may not fit, returns the message for that."""
        positions = state.get("sources") if isinstance(state, Mapping) else None
        if not isinstance(positions, list) or not all(map(_is_position, positions)):
            raise ValueError(f"Pass `set_state` what `get_state` returned, not {state!r:.80}.")
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"The iterator's state has version {state.get('version')}, but this replicax "
                f"reads version {_STATE_VERSION}. Upgrade replicax. {_HOW_TO_SKIP}"
            )
        then, now = state.get("read_by"), self._owner
        if then == now and len(positions) == len(self._readers):
            return None
        message = (
            f"The iterator's state is from {_in_words(then, len(positions))}, but this iterator "
            f"reads {_in_words(now, len(self._readers))}, so the batches are not the same. "
            f"{_HOW_TO_SKIP}"
        )
        same_host = then and now and then | {"replicas": 0} == now | {"replicas": 0}
        if not same_host or len(positions) != len(self._readers):
            raise ValueError(message)
        return message  # The batch size may or may not depend on the replica count.

    def _peek(self, count: int) -> tuple[list[InputStep], bool]:
        """Up to `count` next steps, which stay in the queue, and whether an error follows."""
        if current.trace_state is not None or not jax_compat.is_eager():
            _require_no_trace()
        if self._queue is None:
            self._distributor = self._new_distributor(self._readers)
            self._queue = Prefetcher(self._distributor.produce, self._buffer_size)
            self._stop = weakref.finalize(self, _stop, self._queue, self._distributor)
        steps = self._queue.peek(count)
        for index, step in enumerate(steps):
            if step.ticket is not None:
                self._distributor.agree_with_hosts(step)
            if step.layout is None:
                return steps[:index], step.error is not None
            if step.layout.warning:
                warn(step.layout.warning)
        return steps, False

    def _consume(self, steps: Sequence[InputStep]) -> None:
        last, readers = self._last, len(self._readers)
        for step in steps:
            for index, batch in enumerate(step.batches):
                if batch is not None:
                    last[index % readers] = batch
        assert self._queue
        self._queue.drop(len(steps))

    def _finish(self) -> NoReturn:
        """Raises what is at the front of the queue: an error, or the end of the data."""
        assert self._queue
        step = self._queue.items[0]
        if step.error is None:
            self._stop()
            raise StopIteration
        self._queue.drop(1)
        try:
            raise step.error
        finally:
            step.error = None  # Its traceback refers to the step, and the cycle would hold us.

    def _pause(self) -> None:
        """Stops the thread, and hands what it had read ahead back to the readers."""
        if self._queue is None:
            return
        self._queue.stop(timeout=None)
        self._stop()
        unused = [step.batches for step in self._queue.items] + [self._distributor.unfinished]
        for batches in reversed(unused):
            for index, batch in reversed(list(enumerate(batches))):
                if batch is not None:
                    self._readers[index % len(self._readers)].returned.appendleft(batch)
        self._queue = None
        del self._distributor

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A distributed iterator cannot be pickled or copied. Use `get_state` and `set_state`, "
            "or an `rx.CheckpointManager`."
        )


def _stop(queue: Prefetcher, distributor: BatchDistributor) -> None:
    queue.stop()
    distributor.close()


def _require_no_trace() -> None:
    if current.trace_state is not None or isinstance(mark([0], Note.TRACED)[0], jax.core.Tracer):
        raise RuntimeError(
            "`next` on a distributed iterator inside a compiled function would run only once, and "
            "the function would see that batch for ever. Call `next` outside and pass the batch "
            "in, pass the iterator to the `rx.function` as an argument, or use "
            "`strategy.run_steps`."
        )


def _is_position(position: object) -> bool:
    if not isinstance(position, Mapping) or "full_rows" not in position:
        return False
    return type(position.get("batches")) is int and position["batches"] >= 0


def _in_words(owner: Mapping[str, int] | None, sources: int) -> str:
    if not owner:
        return "global batches"
    datasets = "the dataset" if sources == 1 else f"the {sources} datasets"
    return (
        f"{datasets} of host {owner['host']} of {owner['hosts']} hosts with "
        f"{owner['replicas']} replicas"
    )

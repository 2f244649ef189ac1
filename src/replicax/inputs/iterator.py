"""One resumable pass over a distributed dataset."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax

from replicax.core import jax_compat
from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh
from replicax.inputs.batches import Batch
from replicax.inputs.dealers import Dealer, Step
from replicax.inputs.prefetch import Prefetcher
from replicax.inputs.sources import Reader
from replicax.jaxprs.markers import Note, mark

_STATE_VERSION = 1
_HOW_TO_SKIP = (
    "To go on without it, start the data afresh and restore only the other items: "
    "`manager.restore(items=[...])`."
)


class Optional:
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
        readers: Sequence[Reader],
        new_dealer: Callable[[Sequence[Reader]], Dealer],
        buffer_size: int,
        replicas: ReplicaMesh,
        is_per_host: bool,
    ) -> None:
        """With `is_per_host`, the batches may depend on the host and on the replica count."""
        self._new_dealer, self._buffer_size = new_dealer, buffer_size
        self._replicas, self._hosts = replicas, replicas.hosts
        owner = {"host": self._hosts.index, "hosts": self._hosts.count, "replicas": replicas.size}
        self._owner = owner if is_per_host else None
        self._most_taken = 0  # The most steps that `run_steps` has taken at once.
        self._readers = readers
        self._last: list[Batch | None] = [None] * len(readers)  # What the user last got of each.
        self._dealer: Any = None
        self._queue: Any = None

    def __next__(self) -> Any:
        steps, _ = self._peek(1)
        if not steps:
            self._finish()
        (step,) = steps
        value = step.layout.place(step.batches) if step.value is None else step.value
        self._consume(steps)
        return value

    def get_next(self) -> Any:
        """The same as `next(iterator)`: raises StopIteration at the end of the data."""
        return next(self)

    def get_next_as_optional(self) -> Optional:
        """The next batch in an object with `has_value()` and `get_value()`."""
        try:
            return Optional(next(self))
        except StopIteration:
            return Optional()

    def get_state(self) -> dict[str, Any]:
        """The place after the last batch that you took, as plain data that JSON can hold."""
        places = [reader.place_after(last) for reader, last in zip(self._readers, self._last)]
        return {
            "version": _STATE_VERSION,
            "read_by": self._owner and {**self._owner},
            "sources": places,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes to the place that `get_state` gave, on this or another iterator over the same data.

        A source whose iterator has `get_state` and `set_state`, as Grain's has, jumps there. Any
        other is read again from its start up to that place.
        """
        doubt = self._check_state(state)
        self._pause()
        used = [place["batches"] for place in self.get_state()["sources"]]
        self._readers = [
            reader.moved_to(place, count, doubt)
            for reader, place, count in zip(self._readers, state["sources"], used)
        ]
        self._last = [None] * len(self._readers)

    def close(self) -> None:
        """Ends the background thread. No batch is lost: a later `next` starts another."""
        self._pause()

    def _check_state(self, state: Any) -> str | None:
        """Refuses a state that cannot fit. Returns the error for one that may turn out not to."""
        places = state.get("sources") if isinstance(state, Mapping) else None
        if not isinstance(places, list) or not all(map(_is_place, places)):
            raise ValueError(f"Pass `set_state` what `get_state` returned, not {state!r:.80}.")
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"The iterator's state has version {state.get('version')}, but this replicax "
                f"reads version {_STATE_VERSION}. Upgrade replicax. {_HOW_TO_SKIP}"
            )
        then, now = state.get("read_by"), self._owner
        if then == now and len(places) == len(self._readers):
            return None
        message = (
            f"The iterator's state is from {_in_words(then, len(places))}, but this iterator "
            f"reads {_in_words(now, len(self._readers))}, so the batches are not the same. "
            f"{_HOW_TO_SKIP}"
        )
        if not then or not now or then | {"replicas": 0} != now | {"replicas": 0}:
            raise ValueError(message)
        if len(places) != len(self._readers):
            raise ValueError(message)
        return message  # The batch size may or may not depend on the replica count.

    def _peek(self, count: int) -> tuple[list[Any], bool]:
        """Up to `count` next steps, which stay in the queue, and whether an error follows."""
        if current.trace_state is not None or not jax_compat.is_eager():
            _require_no_trace()
        if self._queue is None:
            self._dealer = self._new_dealer(self._readers)
            self._queue = Prefetcher(self._dealer.produce, self._buffer_size)
            self._stop = weakref.finalize(self, _stop, self._queue, self._dealer)
        steps = self._queue.peek(count)
        for index, step in enumerate(steps):
            if step.ticket is not None:
                self._dealer.settle(step)
            if step.layout is None:
                return steps[:index], step.error is not None
        return steps, False

    def _consume(self, steps: Sequence[Step]) -> None:
        last, readers = self._last, len(self._readers)
        for step in steps:
            for index, batch in enumerate(step.batches):
                if batch is not None:
                    last[index % readers] = batch
        self._queue.drop(len(steps))

    def _finish(self) -> NoReturn:
        """Raises what is at the front of the queue: an error, or the end of the data."""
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
        unused = [step.batches for step in self._queue.items] + [self._dealer.unfinished]
        for batches in reversed(unused):
            for index, batch in reversed(list(enumerate(batches))):
                if batch is not None:
                    self._readers[index % len(self._readers)].returned.appendleft(batch)
        self._queue = self._dealer = None

    def __reduce__(self) -> Any:
        raise TypeError(
            "A distributed iterator cannot be pickled or copied. Use `get_state` and `set_state`, "
            "or an `rx.CheckpointManager`."
        )


def _stop(queue: Prefetcher, dealer: Dealer) -> None:
    queue.stop()
    dealer.close()


def _require_no_trace() -> None:
    if current.trace_state is not None or isinstance(mark([0], Note.TRACED)[0], jax.core.Tracer):
        raise RuntimeError(
            "`next` on a distributed iterator inside a compiled function would run only once, and "
            "the function would see that batch for ever. Call `next` outside and pass the batch "
            "in, pass the iterator to the `rx.function` as an argument, or use "
            "`strategy.run_steps`."
        )


def _is_place(place: Any) -> bool:
    if not isinstance(place, Mapping) or "full_rows" not in place:
        return False
    return type(place.get("batches")) is int and place["batches"] >= 0


def _in_words(owner: Mapping[str, int] | None, sources: int) -> str:
    if not owner:
        return "global batches"
    datasets = "the dataset" if sources == 1 else f"the {sources} datasets"
    return (
        f"{datasets} of host {owner['host']} of {owner['hosts']} hosts with "
        f"{owner['replicas']} replicas"
    )

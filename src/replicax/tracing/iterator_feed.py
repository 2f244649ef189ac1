"""Lets an `rx.function` call `next` on an iterator argument, as TensorFlow programs do.

The first call runs uncompiled and counts the items that it takes. Later calls take that many
ahead and pass them to the compiled function. Where the data ends early, or the function does
more with the iterator than `next`, it runs uncompiled again, so no item is lost or repeated.
So does a function that needs the value of an argument, as in `for _ in range(steps)`, and
one that starts a pass over a distributed dataset.
"""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from replicax.core.context import current
from replicax.core.values import with_own_memory
from replicax.tracing.arguments import Arguments

_may_run_as_python = contextvars.ContextVar("may_run_as_python", default=False)


class NeedsPython(BaseException):
    """The traced function reads data as it goes, so it must run uncompiled."""


@contextlib.contextmanager
def allowing_python() -> Iterator[None]:
    """Says that the caller handles `NeedsPython`."""
    token = _may_run_as_python.set(True)
    try:
        yield
    finally:
        _may_run_as_python.reset(token)


def leave_function_trace() -> None:
    """Makes the `rx.function` that is being traced, if any, run uncompiled instead."""
    if _may_run_as_python.get() and current.replica is None and not current.in_step:
        raise NeedsPython


class _NeedsSource(BaseException):
    """The traced function asks for more than the items that were taken ahead."""


@jax.tree_util.register_pytree_node_class
class _Items(Iterator[Any]):
    """Stands in for an iterator: the items taken ahead, then those of `source`, if given."""

    def __init__(self, items: Sequence[Any], source: Any = None) -> None:
        self.items = collections.deque(items)
        self.source = source
        self.taken = 0
        self.first: Any = None
        self.is_countable = True

    def __next__(self) -> Any:
        try:
            item = self.items.popleft() if self.items else with_own_memory(next(self._real()))
        except StopIteration:
            self.is_countable = False
            raise
        self.first = self.first if self.taken else item
        self.taken += 1
        return item

    get_next = __next__

    def get_next_as_optional(self) -> Any:
        self.is_countable = False
        return self._real().get_next_as_optional()

    def _real(self) -> Any:
        if self.source is None:
            raise _NeedsSource
        return self.source

    def tree_flatten(self) -> tuple[Sequence[Any], None]:
        return tuple(self.items), None

    @classmethod
    def tree_unflatten(cls, _: None, items: Sequence[Any]) -> "_Items":
        return cls(items)


class IteratorFeed:
    """Calls one function with iterators among its arguments."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._counts: dict[Any, list[int] | None] = {}  # None if it cannot be compiled.
        self._samples: dict[
            Any, list[list[Any]]
        ] = {}  # Items to trace with, until the second call.

        def taking_all(*args: Any, **kwargs: Any) -> Any:
            result = fn(*args, **kwargs)
            _require_all_taken([*args, *kwargs.values()])
            return result

        taking_all.__name__ = getattr(fn, "__name__", "function")
        self._taking_all = taking_all

    def call(self, traced: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`traced(fn, args, kwargs)` gives a program and what it takes."""
        values = [*args, *kwargs.values()]
        sources = {id(x): x for x in values if hasattr(type(x), "__next__")}
        position = {key: i for i, key in enumerate(sources)}

        def replaced(stand_ins: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
            new = [stand_ins[position[id(x)]] if id(x) in sources else x for x in values]
            return new[: len(args)], dict(zip(kwargs, new[len(args) :]))

        signature = Arguments(*replaced([None] * len(sources))).signature
        if signature in self._samples:  # Items that were taken ahead cannot be put back.
            try:
                traced(self._taking_all, *replaced(list(map(_Items, self._samples[signature]))))
            except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError):
                self._counts[signature] = None
            except NeedsPython:
                self._counts[signature] = None
            except _NeedsSource:
                pass
            del self._samples[signature]
        counts = self._counts.get(signature)
        ahead = [
            list(map(with_own_memory, itertools.islice(source, count)))
            for source, count in zip(sources.values(), counts or itertools.repeat(0))
        ]
        is_distinct = len(sources) == sum(id(x) in sources for x in values)
        if counts == [len(items) for items in ahead]:
            try:
                program, arrays = traced(self._taking_all, *replaced(list(map(_Items, ahead))))
                return program(arrays)
            except (_NeedsSource, NeedsPython):
                pass
        live = [_Items(items, source) for items, source in zip(ahead, sources.values())]
        new_args, new_kwargs = replaced(live)
        result = self._taking_all(*new_args, **new_kwargs)
        if is_distinct and all(items.is_countable for items in live):
            if signature not in self._counts:
                self._samples[signature] = [[items.first] * items.taken for items in live]
            elif counts is None:
                return result
            self._counts[signature] = [items.taken for items in live]
        return result


def _require_all_taken(values: Sequence[Any]) -> None:
    if any(isinstance(value, _Items) and value.items for value in values):
        raise RuntimeError(
            "This `rx.function` takes fewer items from its iterator than it did on its first "
            "call, so some would be lost. Call `next` outside it and pass the items in."
        )

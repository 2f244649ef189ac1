"""Takes several steps' batches from an iterator, stacked for one program that loops over them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from replicax.core.mesh import outside_user_mesh
from replicax.core.values import ReplicaSpec
from replicax.inputs.iterator import DistributedIterator
from replicax.tracing.arguments import Arguments


class Stretch(NamedTuple):
    """Consecutive steps whose batches have the same shapes."""

    example: Arguments  # The types of one step's arguments.
    size: int
    length: int  # The room in the stacks. It repeats from call to call, so one program serves.
    stacked: Callable[[], list[jax.Array]]  # Each array of all batches, along its `step_axis`.
    done: Callable[[], None]  # Tells the iterator that these batches are used.


# The steps, and what raises the source's error that follows them, if there is one.
Taken: TypeAlias = tuple[list[Stretch], Callable[[], None] | None]


def step_axis(kind: Any) -> int:
    """Steps are stacked after the replica axis, where an array has one."""
    return int(isinstance(kind, ReplicaSpec))


def take(iterator: Iterator[Any], count: int) -> Taken:
    """Up to `count` steps."""
    if isinstance(iterator, DistributedIterator):
        return _take_from_host_memory(iterator, count)
    batches = [Arguments((batch,), None) for batch in itertools.islice(iterator, count)]
    runs = (list(run) for _, run in itertools.groupby(batches, lambda each: each.signature))
    return [_placed_stretch(run, len(batches)) for run in runs], None


def _take_from_host_memory(iterator: DistributedIterator, count: int) -> Taken:
    steps, has_error = iterator._peek(count)
    iterator._most_taken = max(iterator._most_taken, len(steps))
    room = min(count, iterator._most_taken)

    def stretch(layout: Any, run: Sequence[Any]) -> Stretch:
        length = _length(len(run), room)
        stacked = functools.partial(layout.place_stacked, [step.batches for step in run], length)
        done = functools.partial(iterator._consume, run)
        return Stretch(Arguments((layout.abstract(),), None), len(run), length, stacked, done)

    runs = itertools.groupby(steps, operator.attrgetter("layout"))
    stretches = [stretch(layout, list(run)) for layout, run in runs]
    return stretches, iterator._finish if has_error or not steps else None


def _placed_stretch(run: Sequence[Arguments], room: int) -> Stretch:
    first, length = run[0], _length(len(run), room)

    @outside_user_mesh
    def stacked() -> list[jax.Array]:
        columns = zip(*[each.arrays for each in [*run, *[first] * (length - len(run))]])
        return [_stack(x, step_axis(kind)) for x, kind in zip(columns, first.array_kinds)]

    return Stretch(first, len(run), length, stacked, lambda: None)


def _length(size: int, room: int) -> int:
    """A batch on its own, as an epoch's short one is, gets no more room than it needs."""
    return room if size > 1 else 1


_stack = jax.jit(jnp.stack, static_argnums=1)

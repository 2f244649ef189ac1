"""Takes several steps' batches from an iterator, stacked for one program that loops over them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from replicax.core.host_columns import ColumnStandIn, HostColumn
from replicax.core.mesh import outside_user_mesh
from replicax.core.values import ReplicaSpec
from replicax.inputs.distributors import InputStep
from replicax.inputs.iterator import DistributedIterator
from replicax.inputs.layouts import StepLayout
from replicax.tracing.arguments import Arguments


class SameShapeSteps(NamedTuple):
    """Consecutive steps whose batches have the same shapes."""

    example: Arguments  # The types of one step's arguments.
    size: int  # The number of steps.
    length: int  # `size`, padded to the same length in each call so that one program serves all.
    stacked: Callable[[], list[jax.Array]]  # Each array of all batches, along its `step_axis`.
    done: Callable[[], None]  # Tells the iterator that these batches are used.
    columns: Callable[[int], list[HostColumn]]  # From a leaf's number to each step's column.


# The steps, and a function that raises the error or StopIteration that follows them, if any.
TakenSteps: TypeAlias = tuple[list[SameShapeSteps], Callable[[], None] | None]


def step_axis(kind: object) -> int:
    """Steps are stacked after the replica axis, where an array has one."""
    return int(isinstance(kind, ReplicaSpec))


def take(iterator: Iterator[Any], count: int) -> TakenSteps:
    """Takes up to `count` steps, grouped by their shapes."""
    if isinstance(iterator, DistributedIterator):
        return _take_from_host_memory(iterator, count)
    batches = [Arguments((batch,), None) for batch in itertools.islice(iterator, count)]
    runs = (list(run) for _, run in itertools.groupby(batches, lambda each: each.signature))
    return [_placed_group(run, len(batches)) for run in runs], None


def _take_from_host_memory(iterator: DistributedIterator, count: int) -> TakenSteps:
    steps, has_error = iterator._peek(count)
    iterator._most_taken = max(iterator._most_taken, len(steps))
    room = min(count, iterator._most_taken)

    def group(layout: StepLayout, run: Sequence[InputStep]) -> SameShapeSteps:
        length = _length(len(run), room)
        stacked = functools.partial(layout.place_stacked, [step.batches for step in run], length)
        done = functools.partial(iterator._consume, run)

        def columns(leaf: int) -> list[HostColumn]:
            return [layout._on_host(leaf, step.batches) for step in run]

        example = Arguments((layout.abstract(run[0].batches),), None)
        return SameShapeSteps(example, len(run), length, stacked, done, columns)

    runs = itertools.groupby(steps, operator.attrgetter("layout"))
    groups = [group(layout, list(run)) for layout, run in runs]
    return groups, iterator._finish if has_error or not steps else None


def _placed_group(run: Sequence[Arguments], room: int) -> SameShapeSteps:
    first, length = run[0], _length(len(run), room)

    @outside_user_mesh
    def stacked() -> list[jax.Array]:
        columns = zip(*[each.arrays for each in [*run, *[first] * (length - len(run))]])
        return [_stack(x, step_axis(kind)) for x, kind in zip(columns, first.array_kinds)]

    def columns(leaf: int) -> list[HostColumn]:
        return [each.leaves[leaf] for each in run]

    return SameShapeSteps(first, len(run), length, stacked, lambda: None, columns)


def with_columns(
    result: Any, groups: Sequence[SameShapeSteps], stack: Callable[[list[HostColumn]], Any]
) -> Any:
    """The steps' result, with the `stack` of their host columns where it has a stand-in."""

    def fill(leaf: Any) -> Any:
        if type(leaf) is not ColumnStandIn:
            return leaf
        return stack([column for group in groups for column in group.columns(leaf.leaf_number)])

    if not groups[0].example.has_columns:
        return result
    return jax.tree.map(fill, result, is_leaf=lambda node: type(node) is ColumnStandIn)


def _length(size: int, room: int) -> int:
    """A batch on its own, as an epoch's short one is, gets no more room than it needs."""
    return room if size > 1 else 1


_stack = jax.jit(jnp.stack, static_argnums=1)

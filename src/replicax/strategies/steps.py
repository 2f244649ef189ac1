"""`Strategy.run_steps`: a loop over steps inside one program."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from replicax.core import arrays
from replicax.core.host_columns import HostColumn, StackedColumn
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.values import PerReplica, ReplicaSpec
from replicax.inputs import stacks
from replicax.inputs.stacks import SameShapeSteps, step_axis
from replicax.tracing.arguments import Arguments
from replicax.tracing.cache import ProgramCache, function_name
from replicax.tracing.function import build_function
from replicax.tracing.program import Program


def run_steps(
    fn: Callable[[Any], Any],
    iterator: Iterator[Any],
    steps: int,
    step_program: Callable[[Callable[..., Any], Arguments], Program],
    loops: ProgramCache,
) -> Any:
    """Runs one loop, cached in `loops`, for each group of steps with the same shapes."""
    groups, raise_error = stacks.take(iterator, steps)
    # All are traced before any runs, so that a step that cannot be traced changes nothing.
    programs = [step_program(fn, group.example) for group in groups]
    kinds = [program.result_kinds_for(group.example) for program, group in zip(programs, groups)]
    types = list(map(_result_types, programs, kinds))
    for other in types[1:]:
        _require_same_results(types[0], other)
    parts = []
    for program, group in zip(programs, groups):
        parts.append(_run_group(loops, fn, program, group))
        group.done()
    if raise_error:
        raise_error()
    if not parts:
        raise StopIteration
    first, sizes = programs[0], tuple(group.size for group in groups)
    joined = parts[0] if sizes == (groups[0].length,) else _joiner(first.replicas)(parts, sizes)
    result = first.results.build(list(map(as_per_replica, joined, kinds[0])))
    return stacks.with_columns(result, groups, StackedColumn)


def stack_results(results: Sequence[Any]) -> Any:
    """What `run_steps` gives, from the results of separate calls."""

    def stack(*values: Any) -> Any:
        if isinstance(values[0], HostColumn):
            return StackedColumn(values)
        kind = values[0]._spec if isinstance(values[0], PerReplica) else None
        return as_per_replica(jnp.stack(list(map(_unwrap, values)), step_axis(kind)), kind)

    if not results:
        raise StopIteration
    return jax.tree.map(stack, *results)


def _run_group(
    loops: ProgramCache, fn: Callable[[Any], Any], step: Program, group: SameShapeSteps
) -> list[jax.Array]:
    """Each array of the results, stacked. Entries past the last step are zeros."""
    kinds, length = group.example.array_kinds, group.length
    inputs = list(map(_with_padding, group.stacked(), kinds))
    uneven = group.example.uneven() if step.assignment else None
    # The count is traced, so that data that ends early needs no program of its own.
    given = inputs, np.int32(group.size), [uneven.assignment.array] if uneven else []
    arguments = Arguments(given, None)

    def loop(inputs: Sequence[Any], count: jax.Array, assignment: list[jax.Array]) -> list[Any]:
        def batch(i: jax.Array) -> list[jax.Array]:
            return [
                lax.dynamic_index_in_dim(_unwrap(x), i, step_axis(kind), keepdims=False)
                for x, kind in zip(inputs, kinds)
            ] + assignment

        def keep(i: jax.Array, stacked: list[jax.Array], results: list[Any]) -> list[jax.Array]:
            return [
                lax.dynamic_update_index_in_dim(stack, x, i, step_axis(kind))
                for stack, x, kind in zip(stacked, results, step.result_kinds)
            ]

        empty = [_empty_stack(kind, length) for kind in step.result_kinds]
        return list(map(_with_padding, step.repeat(count, batch, keep, empty), step.result_kinds))

    def build(*_: object) -> Program:
        loop.__name__ = f"{function_name(fn)}_{length}_times"
        return build_function(loop, arguments)

    program = loops.program(fn, arguments, build, step, length)
    return list(map(_unwrap, program.call(arguments)))


def _with_padding(stack: jax.Array, kind: object) -> jax.Array | PerReplica:
    """Like `as_per_replica`, but even. Only the step needs to know which part is padding."""
    if not isinstance(kind, ReplicaSpec):
        return stack
    shapes = [stack.shape[1:]] * kind.replicas.size
    return ReplicaSpec.of(kind.replicas, shapes, kind.dtype).wrap(stack)


def _empty_stack(kind: Any, length: int) -> jax.Array:
    if not isinstance(kind, ReplicaSpec):
        return jnp.zeros((length, *kind.shape), kind.dtype)
    shape = (kind.replicas.size, length, *kind.padded_shape)
    return lax.with_sharding_constraint(jnp.zeros(shape, kind.dtype), kind.replicas.split)


def as_per_replica(stack: jax.Array, kind: object) -> jax.Array | PerReplica:
    """A stack of values of this kind, as a PerReplica if they are."""
    if not isinstance(kind, ReplicaSpec):
        return stack
    shapes = [(stack.shape[1], *shape) for shape in kind.shapes]
    return ReplicaSpec.of(kind.replicas, shapes, kind.dtype).wrap(stack)


def _unwrap(value: jax.Array | PerReplica) -> jax.Array:
    return value._array if isinstance(value, PerReplica) else value


@cached_per_mesh
def _joiner(replicas: ReplicaMesh) -> Callable[..., list[jax.Array]]:
    """Concatenates the used entries of several groups' results."""
    axis, sharding = (1, replicas.split) if replicas.size > 1 else (0, replicas.replicated)

    def join(parts: Sequence[Sequence[Any]], sizes: Sequence[int]) -> list[jax.Array]:
        return [
            jnp.concatenate([lax.slice_in_dim(x, 0, n, axis=axis) for x, n in zip(xs, sizes)], axis)
            for xs in zip(*parts)
        ]

    return outside_user_mesh(jax.jit(join, static_argnums=1, out_shardings=sharding))


def _require_same_results(one: tuple[Any, list[Any]], two: tuple[Any, list[Any]]) -> None:
    if one != two:
        raise ValueError(
            f"`run_steps` stacks the results, but the step returns {one[1]} for one batch and "
            f"{two[1]} for another. No step has run. Return sums and counts, whose shapes stay "
            "the same, use `drop_remainder=True`, or call `strategy.run` for each batch."
        )


def _result_types(program: Program, kinds: Sequence[Any]) -> tuple[Any, list[Any]]:
    results = program.results
    types = [
        str(kind) if isinstance(kind, ReplicaSpec) else arrays.describe(kind.shape, kind.dtype)
        for kind in kinds
    ]
    return results.tree, types + list(results.static_leaves.values())

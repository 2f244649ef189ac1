"""Builds the program that runs a step on every replica."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from replicax.core import jax_compat
from replicax.core.arrays import Shape
from replicax.core.context import ContextFields, warn
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.shape_assignment import ShapeSet, TracedAssignment
from replicax.core.values import ReplicaSpec
from replicax.tracing.arguments import Arguments
from replicax.tracing.cache import code_of, function_name
from replicax.tracing.checks import check_step
from replicax.tracing.program import Program, new_program
from replicax.tracing.safe_replay import safe_to_compile
from replicax.tracing.shard_uses import checked_shard_uses
from replicax.tracing.trace import Trace, record
from replicax.tracing.uneven import shape_classes
from replicax.variables import pack_sharing, shard_ops
from replicax.variables.layout import Layout
from replicax.variables.trace_state import TraceState


def warn_of_equal_weights(what: str) -> None:
    warn(
        f"{what} weighs replicas equally, but this batch is uneven, so the result differs from "
        "one device's. To weigh by rows, use `rx.compute_average_loss`, `ctx.moments` or "
        "`strategy.reduce(..., axis=0)`."
    )


@outside_user_mesh
def build_step(
    fn: Callable[..., Any],
    arguments: Arguments,
    replicas: ReplicaMesh,
    new_context: Callable[[], ContextFields],
) -> Program:
    """Traces and checks `fn`. `new_context` gives the fields of the context for each trace."""
    for kind in arguments.array_kinds:
        if isinstance(kind, ReplicaSpec):
            kind.on(replicas)  # Refuses another strategy's values.
    uneven = arguments.uneven()
    kinds = (uneven or arguments).array_kinds
    assignment = TracedAssignment(uneven.assignment.of_replica) if uneven else None
    per_replica = [isinstance(kind, ReplicaSpec | ShapeSet) for kind in kinds]
    per_replica += [False] * bool(uneven)
    found = []

    def trace_under_axis() -> None:
        found.append(
            _trace_step(fn, arguments, kinds, per_replica, assignment, replicas, new_context)
        )

    jax.eval_shape(replicas.shard_map(trace_under_axis, (), None))
    ((trace, shapes),) = found

    def spec_of(by_class: tuple[Shape, ...], dtype: Any) -> ReplicaSpec | None:
        if assignment:
            return assignment.spec(ShapeSet(replicas, by_class, dtype))
        return ReplicaSpec.of(replicas, by_class * replicas.size, dtype) if stacks else None

    stacks = replicas.size > 1
    wrappers = [spec_of(each, aval.dtype) for each, aval in zip(shapes, trace.jaxpr.out_avals)]
    body, on_buffers = (_mapped(trace, per_replica, replicas, flag) for flag in (False, True))
    return new_program(
        function_name(fn), body, trace, wrappers, arguments, replicas, on_buffers=on_buffers
    )


def _trace_step(
    fn: Callable[..., Any],
    arguments: Arguments,
    kinds: Sequence[Any],
    per_replica: Sequence[bool],
    assignment: TracedAssignment | None,
    replicas: ReplicaMesh,
    new_context: Callable[[], ContextFields],
) -> tuple[Trace, list[tuple[Shape, ...]]]:
    """The checked trace, and each result's shape in each shape class."""

    def call(values: Sequence[Any]) -> Any:
        args, kwargs = arguments.for_trace(values)
        with assignment.traced_as(values[-1]) if assignment else contextlib.nullcontext():
            return fn(*args, **kwargs)

    def record_for(avals: Sequence[Any], lengths: Any = None) -> Trace:
        trace, trace_state = record(
            call,
            avals,
            lambda: TraceState(
                replicas, is_step=True, lengths_on_replicas=lengths, assignment=assignment
            ),
            **new_context(),
        )
        if any(isinstance(wrapper, ReplicaSpec) for wrapper in trace.results.wrappers):
            raise TypeError("The step returns a PerReplica that it closed over. Pass it in `args`.")
        if lengths:
            equal_weights.extend(trace_state.equal_weights)
            equal_weights.extend(
                ["`lax.pmean`, or a `psum` divided by its count,"]
                * shape_classes.uses_pmean(trace, replicas)
            )
        return checked_shard_uses(trace, arguments, replicas)

    equal_weights: list[str] = []
    shapes: list[tuple[Shape, ...]]
    num_classes = max(assignment.of_replica) + 1 if assignment else 1
    avals = [tuple(_local_type(kind, number) for kind in kinds) for number in range(num_classes)]
    if assignment is None:
        trace = record_for(avals[0])
        shapes = [(aval.shape,) for aval in trace.split_outputs(trace.jaxpr.out_avals)[0]]
    else:
        last = jax_compat.array_type((replicas.size,), np.dtype(np.int32))
        classes = shape_classes.ShapeClasses([(*row, last) for row in avals], assignment)
        trace, shapes = shape_classes.trace_uneven(record_for, classes, replicas)
    if replicas.size > 1:
        check_step(trace, per_replica, replicas, assignment is not None)
    is_empty = any(flag and not x.size for row in avals for x, flag in zip(row, per_replica))
    trace = safe_to_compile(trace, per_replica, is_empty, replicas)
    if equal_weights and code_of(fn) not in (warned := _warned_steps(replicas)):
        warned.add(code_of(fn))
        warn_of_equal_weights(equal_weights[0])
    return trace, shapes


def _local_type(kind: Any, shape_class: int) -> jax.core.ShapedArray:
    """The type of an argument on the replicas of one shape class."""
    if isinstance(kind, ShapeSet):
        return jax_compat.array_type(kind.by_class[shape_class], kind.dtype)
    if isinstance(kind, ReplicaSpec):
        return jax_compat.array_type(kind.padded_shape, kind.dtype)
    return jax_compat.array_type(kind.shape, kind.dtype, kind.weak_type)


@cached_per_mesh
def _warned_steps(replicas: ReplicaMesh) -> set[object]:
    return set()


def _mapped(
    trace: Trace, per_replica: Sequence[bool], replicas: ReplicaMesh, on_buffers: bool
) -> Any:
    """The trace under `shard_map`, as a function of the stored arrays or their buffers."""
    replay: Any = trace.replay
    if on_buffers:
        replay = functools.partial(trace.replay_on_buffers, platform=replicas.platform)
    split, whole = replicas.split.spec, PartitionSpec()
    stacks_results, written_storages = replicas.size > 1, set(trace.written)
    count = len(trace.results.wrappers)

    def layouts(holder: Any) -> Sequence[Layout]:
        return holder.buffer_layouts if on_buffers else holder.layouts

    def specs(holders: Iterable[Any]) -> list[list[PartitionSpec]]:
        return [[layout.replica_spec(replicas) for layout in layouts(x)] for x in holders]

    def body(state: Mapping[Any, Sequence[Any]], args: Sequence[Any]) -> Any:
        holders = list(state)
        written = [x for x in holders if pack_sharing.is_written(x, written_storages)]

        def on_replica(stored: Sequence[Sequence[Any]], args: Sequence[Any]) -> Any:
            own = {
                holder: list(map(shard_ops.from_stored, values, layouts(holder)))
                for holder, values in zip(holders, stored)
            }
            results, final = replay(own, list(map(_own, args, per_replica)))
            stacked = [list(map(shard_ops.to_stored, final[x], layouts(x))) for x in written]
            return [_stacked(x, stacks_results) for x in results[:count]], results[count:], stacked

        mapped = replicas.shard_map(
            on_replica,
            (specs(holders), [split if flag else whole for flag in per_replica]),
            (split if stacks_results else whole, whole, specs(written)),
        )
        results, sums, final = mapped(list(map(list, state.values())), list(args))
        return results + sums, dict(zip(written, final))

    return body


def _own(x: Any, is_stacked: bool) -> Any:
    return lax.squeeze(x, (0,)) if is_stacked else x


def _stacked(x: Any, stack: bool) -> Any:
    return lax.expand_dims(x, (0,)) if stack else x

"""Builds the program that runs a step on every replica."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from replicax.core import jax_compat
from replicax.core.arrays import Shape
from replicax.core.context import ContextFields, warn
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.values import ReplicaSpec
from replicax.tracing.arguments import Arguments
from replicax.tracing.cache import code_of, function_name
from replicax.tracing.checks import check_step
from replicax.tracing.program import Program, new_program
from replicax.tracing.safe_replay import safe_to_compile
from replicax.tracing.shard_uses import checked_shard_uses
from replicax.tracing.trace import Trace, record
from replicax.tracing.uneven import shape_classes
from replicax.variables import shard_ops
from replicax.variables.storage import VariableStorage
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
    kinds = [k.on(replicas) if isinstance(k, ReplicaSpec) else k for k in arguments.array_kinds]
    found = []

    def trace_under_axis() -> None:
        found.append(_trace_step(fn, arguments, kinds, replicas, new_context))

    jax.eval_shape(replicas.shard_map(trace_under_axis, (), None))
    ((trace, shapes),) = found
    dtypes = [aval.dtype for aval in trace.jaxpr.out_avals]
    wrappers = [
        ReplicaSpec.of(replicas, each, dtype) if replicas.size > 1 else None
        for each, dtype in zip(shapes, dtypes)
    ]
    per_replica = [isinstance(kind, ReplicaSpec) for kind in kinds]
    body, on_buffers = (_mapped(trace, per_replica, replicas, flag) for flag in (False, True))
    return new_program(
        function_name(fn), body, trace, wrappers, arguments, replicas, on_buffers=on_buffers
    )


def _trace_step(
    fn: Callable[..., Any],
    arguments: Arguments,
    kinds: Sequence[Any],
    replicas: ReplicaMesh,
    new_context: Callable[[], ContextFields],
) -> tuple[Trace, list[list[Shape]]]:
    def call(values: Sequence[Any]) -> Any:
        args, kwargs = arguments.for_trace(values)
        return fn(*args, **kwargs)

    def avals_on(replica: int) -> tuple[Any, ...]:
        return tuple(
            jax_compat.array_type(kind.shapes[replica], kind.dtype)
            if isinstance(kind, ReplicaSpec)
            else jax_compat.array_type(kind.shape, kind.dtype, kind.weak_type)
            for kind in kinds
        )

    def record_for(avals: Sequence[Any], lengths: Any = None) -> Trace:
        trace, trace_state = record(
            call,
            avals,
            lambda: TraceState(replicas, is_step=True, lengths_on_replicas=lengths),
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
    is_even = all(kind.is_even for kind in kinds if isinstance(kind, ReplicaSpec))
    if is_even:
        trace = record_for(avals_on(0))
        results = trace.split_outputs(trace.jaxpr.out_avals)[0]
        shapes = [[aval.shape] * replicas.size for aval in results]
    else:
        classes = shape_classes.ShapeClasses([avals_on(i) for i in range(replicas.size)])
        trace, shapes = shape_classes.trace_uneven(record_for, classes, replicas)
    if replicas.size > 1:
        check_step(trace, [isinstance(kind, ReplicaSpec) for kind in kinds], replicas, not is_even)
    trace = safe_to_compile(trace, kinds, replicas)
    if equal_weights and code_of(fn) not in (warned := _warned_steps(replicas)):
        warned.add(code_of(fn))
        warn_of_equal_weights(equal_weights[0])
    return trace, shapes


@cached_per_mesh
def _warned_steps(replicas: ReplicaMesh) -> set[object]:
    return set()


def _mapped(
    trace: Trace, per_replica: Sequence[bool], replicas: ReplicaMesh, on_buffers: bool
) -> Any:
    """The trace under `shard_map`, as a function of the stored arrays or their buffers."""
    layouts = {
        storage: storage.buffer_layouts if on_buffers else storage.layouts
        for storage in trace.storages
    }
    replay = trace.replay_on_buffers if on_buffers else trace.replay
    split, whole = replicas.split.spec, PartitionSpec()
    stacks_results = replicas.size > 1

    def specs(storages: Sequence[VariableStorage]) -> list[list[PartitionSpec]]:
        return [
            [layout.replica_spec(replicas) for layout in layouts[storage]] for storage in storages
        ]

    def on_replica(stored: Sequence[Sequence[Any]], args: Sequence[Any]) -> Any:
        state = {
            storage: list(map(shard_ops.from_stored, values, layouts[storage]))
            for storage, values in zip(trace.storages, stored)
        }
        results, final = replay(state, list(map(_own, args, per_replica)))
        stacked = [
            list(map(shard_ops.to_stored, values, layouts[storage]))
            for storage, values in final.items()
        ]
        return [_stacked(x, stacks_results) for x in results], stacked

    mapped = replicas.shard_map(
        on_replica,
        (specs(trace.storages), [split if flag else whole for flag in per_replica]),
        (split if stacks_results else whole, specs(trace.written)),
    )

    def body(state: Mapping[VariableStorage, Sequence[Any]], args: Sequence[Any]) -> Any:
        results, final = mapped([list(state[storage]) for storage in trace.storages], list(args))
        return results, dict(zip(trace.written, final))

    return body


def _own(x: Any, is_stacked: bool) -> Any:
    return lax.squeeze(x, (0,)) if is_stacked else x


def _stacked(x: Any, stack: bool) -> Any:
    return lax.expand_dims(x, (0,)) if stack else x

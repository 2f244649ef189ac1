"""A step's program as it would be for abstract arguments, or on a pod's replicas."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from replicax.core.context import Relocation, entered
from replicax.core.mesh import ReplicaMesh, sharding_of
from replicax.core.state_tree import StateTree
from replicax.core.values import PerReplica, ReplicaSpec
from replicax.strategies.base import Strategy
from replicax.strategies.jit import JitStep
from replicax.strategies.jit_loops import jit_step_of
from replicax.strategies.merge_values import is_whole_leaf
from replicax.tracing.arguments import Arguments
from replicax.tracing.global_view.arguments import GlobalArguments, freeze
from replicax.tracing.program import Program
from replicax.variables.placed_trees import placed_types


def program_on(
    pod: ReplicaMesh | None, strategy: Strategy, fn: Callable[..., Any], args: Sequence[Any]
) -> Program:
    """The program of `fn(*args)`. With a `pod`, as if the strategy had those replicas."""
    if (step := jit_step_of(fn)) is not None:
        if step.strategy is not strategy:
            raise ValueError("The step was made by another strategy's `jit`. Pass that strategy.")
        bound = (fn.args, fn.keywords) if isinstance(fn, functools.partial) else ((), {})
        return _global_program(pod, strategy, step, (*bound[0], *args), bound[1])
    if pod is None:
        return strategy._program(fn, Arguments(args, None))
    moved = jax.tree.map(
        lambda x: _batch_on(pod, x._spec.padded_shape, x.dtype) if isinstance(x, PerReplica) else x,
        tuple(args),
        is_leaf=is_whole_leaf,
    )
    if strategy._as_current is None:
        return Strategy(pod)._build_program(fn, Arguments(moved, None))
    with _relocated(strategy, pod):
        return strategy._build_program(fn, Arguments(moved, None))


def _relocated(strategy: Strategy, pod: ReplicaMesh | None) -> Any:
    if pod is None:
        return contextlib.nullcontext()
    return entered(relocation=Relocation(strategy._replicas, pod, {}))


def _batch_on(replicas: ReplicaMesh, shape: Sequence[int], dtype: Any) -> PerReplica:
    stacked = jax.ShapeDtypeStruct((replicas.size, *shape), dtype)
    return ReplicaSpec.of(replicas, [tuple(shape)] * replicas.size, dtype).wrap(stacked)


def _global_program(
    pod: ReplicaMesh | None,
    strategy: Strategy,
    step: JitStep,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Program:
    own = strategy._replicas
    replicas = pod or own
    args, kwargs = freeze(step.options.static, args, kwargs)
    state = StateTree.of((*args, kwargs), is_whole_leaf)
    leaves, placed = list(state.leaves), []
    for i, leaf in enumerate(leaves):
        sharding, is_outer = sharding_of(leaf), i < state.form.outer.num_leaves
        is_abstract_batch = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.shape and not sharding
        if isinstance(leaf, PerReplica):
            leaves[i] = _batch_on(pod, leaf._spec.padded_shape, leaf.dtype) if pod else leaf
        elif is_outer and (is_abstract_batch or (own.size == 1 and sharding == own.split)):
            leaves[i] = _batch_on(replicas, leaf.shape, leaf.dtype)
        elif pod and isinstance(sharding, jax.NamedSharding):
            placed.append(i)
    for i, moved in zip(
        placed, placed_types(state, placed, strategy._variable_partitioner, replicas)
    ):
        leaves[i] = moved
    *args, kwargs = state.form.build(leaves)
    with _relocated(strategy, pod):
        arguments = GlobalArguments(tuple(args), kwargs, replicas, step.options.donated)
        return step.step(step.fn, arguments).build()

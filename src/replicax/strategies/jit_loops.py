"""`Strategy.run_steps` for a `strategy.jit` step: a `scan` over stacked batches."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from replicax.core.state_tree import StateTree
from replicax.inputs import stacks
from replicax.strategies.jit import JitStep
from replicax.strategies.steps import as_per_replica
from replicax.tracing.cache import function_name
from replicax.tracing.global_view.arguments import Frozen, Selection, freeze
from replicax.variables.variable import Variable

_loops: weakref.WeakKeyDictionary[JitStep, JitStep] = weakref.WeakKeyDictionary()


def jit_step_of(fn: Callable[..., Any]) -> JitStep | None:
    """The `strategy.jit` step that `fn` is, or that it is a `functools.partial` of."""
    step = fn.func if isinstance(fn, functools.partial) else fn
    return step if isinstance(step, JitStep) else None


def run_jit_steps(
    step: JitStep, fn: Callable[..., Any], iterator: Iterator[Any], steps: int
) -> Any:
    bound = (fn.args, fn.keywords) if isinstance(fn, functools.partial) else ((), {})
    args, kwargs = freeze(step.options.static, (*bound[0], None), bound[1])
    if step not in _loops:
        options = dataclasses.replace(step.options, donated=Selection(), row_axis=1)
        _loops[step] = JitStep(step.strategy, _looping(step.fn), options)
    loop, calls = _loops[step], []
    groups, raise_error = stacks.take(iterator, steps)
    for group in groups:
        stacked = list(map(as_per_replica, group.stacked(), group.example.array_kinds))
        calls.append((args[:-1], kwargs, group.example.with_arrays(stacked)[0], Frozen(group.size)))
    # All are traced before any runs, so that a step that cannot be traced changes nothing.
    if len(calls) > 1 and not step.strategy._runs_eagerly():
        _require_same_results([_result_types(loop, call) for call in calls])
    parts = []
    for call, group in zip(calls, groups):
        parts.append(loop.call_frozen(call, {}))
        group.done()
    if raise_error:
        raise_error()
    if not parts:
        raise StopIteration
    result = parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    return stacks.with_columns(result, groups, list)


def _looping(fn: Callable[..., Any]) -> Callable[..., Any]:
    def loop(args: Sequence[Any], kwargs: dict[str, Any], batches: Any, size: int) -> Any:
        bound = StateTree.of((args, kwargs), lambda node: isinstance(node, Variable))
        start, (leaves, tree) = bound.form.outer.num_leaves, jax.tree.flatten(batches)

        def one_step(carry: list[Any], arrays: list[Any]) -> tuple[list[Any], Any]:
            args, kwargs = made = bound.form.build(bound.leaves[:start] + carry)
            batch = tree.unflatten(x if y is None else y for x, y in zip(leaves, arrays))
            result = fn(*args, *batch, **kwargs)
            after = StateTree.of(made, lambda node: isinstance(node, Variable))
            if after.form != bound.form:
                raise ValueError(
                    "The step changes the structure or an attribute of an NNX object, which a "
                    "loop inside one program cannot carry. Call the step for each batch."
                )
            return after.leaves[start:], result

        arrays = [x[:size] if isinstance(x, jax.Array) else None for x in leaves]
        last, results = jax.lax.scan(one_step, bound.leaves[start:], arrays, length=size)
        bound.update(bound.leaves[:start] + last)
        return results

    loop.__name__ = f"{function_name(fn)}_in_a_loop"
    loop.__wrapped__ = fn  # type: ignore[attr-defined]  # Shows the cache which Variables it uses.
    return loop


def _result_types(loop: JitStep, call: Sequence[Any]) -> Any:
    program = loop.prepare(call, {})[1]
    kinds: list[Any] = program.result_kinds
    types = [f"{kind.dtype}{list(kind.shape[1:])}" for kind in kinds]
    form, leaves, *_ = program.results.build(types)
    return form.tree.unflatten(leaves)


def _require_same_results(types: Sequence[Any]) -> None:
    for other in types[1:]:
        if jax.tree.flatten(other) != jax.tree.flatten(types[0]):
            raise ValueError(
                f"`run_steps` stacks the results, but the step returns {types[0]} for one batch "
                f"and {other} for another. No step has run. Return sums and counts, whose shapes "
                "stay the same, use `drop_remainder=True`, or call the step for each batch."
            )

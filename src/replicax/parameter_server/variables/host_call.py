"""A call to Python from inside a compiled step, made in program order.

`io_callback` keeps order but is refused under `vmap` and `checkpoint`; `pure_callback` is allowed
there but keeps none. This primitive carries the effect of an ordered `jax.debug.callback`, which
does both, and unlike that it has results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core as jex
from jax.interpreters import batching, mlir, partial_eval

Type = tuple[tuple[int, ...], Any]

host_call_p = jex.Primitive("replicax_server_call")
host_call_p.multiple_results = True


def host_call(
    fn: Callable[..., Sequence[Any]], args: Sequence[Any], results: Sequence[Type]
) -> list[jax.Array]:
    """`fn(*args)` on NumPy arrays that are valid only until it returns. Not differentiable.

    A call with results is a read, and is dropped if none is used. Under `vmap`, the last
    argument and the results get the new axis in front.
    """
    return host_call_p.bind(*args, fn=fn, results=tuple(results))


@functools.cache
def _ordered_effect() -> Any:
    with jax.core.eval_context():
        (effect,) = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))().effects
    return effect


def _abstract(*args: Any, fn: Any, results: Sequence[Type]) -> tuple[list[Any], set[Any]]:
    return [jax.core.ShapedArray(*result) for result in results], {_ordered_effect()}


def _lower(ctx: Any, *args: Any, fn: Any, results: Any) -> Any:
    effect = _ordered_effect()
    outputs, token, _ = mlir.emit_python_callback(
        ctx,
        lambda *arrays: tuple(fn(*arrays)),
        ctx.tokens_in.get(effect),
        list(args),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return outputs


def _batch(_: Any, args: Any, dims: Any, *, fn: Any, results: Sequence[Type]) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return host_call(fn, args, results), [None] * len(results)
    if not results or any(dim is not None for dim in dims[:-1]):
        raise RuntimeError(
            "A Variable or Optimizer is written under `jax.vmap`, which would make many writes at "
            "once. Return the values from `vmap` and write after it."
        )
    last = jax.numpy.moveaxis(args[-1], dims[-1], 0)
    batched = [((len(last), *shape), dtype) for shape, dtype in results]
    return host_call(fn, [*args[:-1], last], batched), [0] * len(results)


def _drop_unused_read(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
    is_needed = any(used) or not used
    return [is_needed] * len(eqn.invars), eqn if is_needed else None


partial_eval.dce_rules[host_call_p] = _drop_unused_read
host_call_p.def_effectful_abstract_eval(_abstract)
batching.fancy_primitive_batchers[host_call_p] = _batch
mlir.register_lowering(host_call_p, _lower, cacheable=False)

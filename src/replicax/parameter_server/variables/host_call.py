"""A call to Python from inside a compiled step, made in program order.

`io_callback` keeps order but is refused under `vmap` and `checkpoint`; `pure_callback` is allowed
there but keeps none. This primitive carries the effect of an ordered `jax.debug.callback`, which
does both, and unlike that it has results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core as jex
from jax.interpreters import batching

from replicax.core import jax_compat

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


def _abstract(*args: Any, fn: Any, results: Sequence[Type]) -> tuple[list[Any], set[Any]]:
    return [jax.core.ShapedArray(*result) for result in results], {jax_compat.ordered_effect()}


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


host_call_p.def_effectful_abstract_eval(_abstract)
batching.fancy_primitive_batchers[host_call_p] = _batch
jax_compat.lower_as_ordered_callback(host_call_p)

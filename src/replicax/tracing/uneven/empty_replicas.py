"""Lets common code be traced for a replica that has no rows."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax.core import arrays, jax_compat

_patching = threading.RLock()


class EmptyReplicaAids:
    """Two changes to JAX, in this thread and for the traces of one uneven step.

    `x.reshape(len(x), -1)` has no answer for zero rows, so it takes the one that the same reshape
    had on the replicas with rows. And many of JAX's functions skip their work on empty arrays,
    which would drop the collectives behind an operand from this replica's backward pass alone. So
    their results are linked to the operands again.
    """

    def __init__(self) -> None:
        self._inferred: set[tuple[tuple[int, ...], int]] = set()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with _patching, contextlib.ExitStack() as stack:
            wrapped = jax_compat.wrapped_attribute
            stack.enter_context(wrapped(jax.core.Tracer, "reshape", self._reshape))
            stack.enter_context(jax_compat.after_library_jits(self._link_unused))
            for owner, name in jax_compat.unjitted_shortcuts():
                stack.enter_context(wrapped(owner, name, self._linking))
            yield

    def _reshape(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def reshape(x: Any, *args: Any, **options: Any) -> Any:
            shape = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
            is_inferred = all(isinstance(n, int) for n in shape) and list(shape).count(-1) == 1
            if threading.get_ident() != self._thread or not is_inferred:
                return original(x, *args, **options)
            pattern = (*x.shape, -2, *shape)
            if known := -math.prod(shape):
                self._inferred.add((pattern, x.size // known))
            elif len(lengths := self._lengths_for(pattern)) == 1:
                args = (arrays.with_length(shape, list(shape).index(-1), lengths.pop()),)
            return original(x, *args, **options)

        return reshape

    def _lengths_for(self, pattern: tuple[int, ...]) -> set[int]:
        """What -1 stood for in the reshapes that differ from this one only where it has zeros."""
        return {
            length
            for seen, length in self._inferred
            if len(seen) == len(pattern)
            and all(a == b or (a == 0 and b > 0) for a, b in zip(pattern, seen))
        }

    def _linking(self, original: Callable[..., Any]) -> Callable[..., Any]:
        # Under `vmap` a convolution skips an empty batch, which its operands' shapes do not show.
        always = isinstance(getattr(original, "__self__", None), jex.Primitive)

        @functools.wraps(original)
        def call(*args: Any, **options: Any) -> Any:
            result = original(*args, **options)
            if threading.get_ident() != self._thread:
                return result
            return _linked(result, [*args, *options.values()], always)

        return call

    def _link_unused(
        self, jaxpr: jax_compat.AnyJaxpr, operands: Sequence[Any], results: list[Any]
    ) -> list[Any]:
        is_empty = (0 in getattr(x, "shape", ()) for x in [*operands, *results])
        if threading.get_ident() != self._thread or not any(is_empty):
            return results
        is_used = jax_compat.without_dead_code(jaxpr, len(operands))[1]
        return [_linked(y, [x for x, used in zip(operands, is_used) if not used]) for y in results]


def _is_float_array(x: object) -> bool:
    return isinstance(x, jax.Array) and arrays.is_inexact(x.dtype)


def _linked(result: Any, operands: Sequence[Any], always: bool = False) -> Any:
    """`result` plus a sum of none of each operand's entries, where either of the two is empty."""
    for x in filter(_is_float_array, operands if _is_float_array(result) else ()):
        if isinstance(x, jax.core.Tracer) and (always or not (x.size and result.size)):
            nothing = lax.slice(lax.reshape(x, (x.size,)), (0,), (0,))
            nothing = lax.real(nothing) if jnp.iscomplexobj(x) else nothing
            # `full_like` keeps a weak type weak, as it is on the replicas that have rows.
            result = lax.add(result, lax.full_like(result, lax.reduce_sum(nothing, (0,))))
    return result

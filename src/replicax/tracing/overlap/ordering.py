"""Tells XLA's CPU runtime what to wait for, which buffers to keep, and what to run on the side.

It has no options for these, and a barrier is gone before memory is planned. So they are made of
operations that the compiler cannot see through. None changes a value.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from replicax.core import jax_compat

# With more than 8 operations ready at once, the runtime hands the later half to another thread.
# Where that is not safe, a collective blocks the thread that reaches it, and less overlaps.
_FILLERS = 12 if jax_compat.ORDERS_COLLECTIVES_ACROSS_THREADS else 0


def true_after(values: Sequence[jax.Array]) -> jax.Array:
    """True, from an operation that takes the values' buffers and does nothing with them."""

    def never_run(*xs: jax.Array) -> jax.Array:
        corners = [x[(0,) * x.ndim] != jnp.zeros((), x.dtype) for x in xs]
        # The barrier keeps XLA from turning the `cond` into a `select`.
        return lax.optimization_barrier(functools.reduce(lax.bitwise_or, corners))

    return lax.cond(_hidden(True), lambda *_: jnp.bool_(True), never_run, *values)


def after(true: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, which nothing can use before `true` is known."""
    return lax.select(true, x, lax.full_like(x, 0))


def in_background(
    collective: Callable[[jax.Array], jax.Array], x: jax.Array, *, skip: jax.Array | None = None
) -> tuple[jax.Array, list[jax.Array]]:
    """`collective(x)` on another thread, or zeros if all replicas `skip` it, and some scalars.

    Gloo blocks the thread that calls it, and with it all the work that is queued on that thread.
    Pass the scalars to `true_after` at the end of that work: whatever reuses their memory waits.
    """

    def run(operand: jax.Array, number: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        fillers = [number + i for i in range(1, _FILLERS + 1)]
        # This lists the collective after the fillers, and is gone when the program runs.
        operand, fillers = lax.optimization_barrier((operand, fillers))
        return collective(operand), fillers

    def zeros(_: jax.Array, number: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        like = jax.eval_shape(collective, x)
        return jnp.zeros(like.shape, like.dtype), [number] * _FILLERS

    skip = _hidden(False) if skip is None else skip
    number = skip.astype(jnp.int32)  # Also the `cond`'s own index, which is so kept alive.
    result, fillers = lax.cond(skip, zeros, run, x, number)
    return result, [number, *fillers]


def _hidden(constant: bool) -> jax.Array:
    return lax.optimization_barrier(jnp.asarray(constant))

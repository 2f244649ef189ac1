"""Computes a window of an initializer's result, without the rest of the array."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.sharding_rules import ShardedDim, elementwise_rule


class Window(NamedTuple):
    """`size` entries along `axis`, from `start`, which may be traced."""

    axis: int
    start: Any
    size: int


class Windows:
    """Pushes a window back through elementwise operations to the constants and random bits.

    The numbers are those of the whole array, so they do not depend on how it is sharded.
    """

    def __init__(self, window: Window) -> None:
        self._window = window
        self.made_a_whole = False
        """Whether an operation had to compute all of its result, for a window to be cut from it."""

    def evaluate(self, closed: AnyJaxpr, output: int) -> _Lazy:
        return self._call(closed, [])[output]

    def _call(self, closed: AnyJaxpr, operands: Sequence[_Lazy]) -> list[_Lazy]:
        return jaxprs.evaluate(closed, operands, self._equation, self._constant)

    def _constant(self, constant: Any) -> _Lazy:
        return self._cut_from(jnp.shape(constant), lambda: constant)

    def _cut_from(self, shape: arrays.Shape, whole: Callable[[], Any]) -> _Lazy:
        axis, start, size = self._window

        def part() -> jax.Array:
            self.made_a_whole = True
            return lax.dynamic_slice_in_dim(whole(), start, size, axis)

        return _Lazy(shape, whole, functools.cache(part))

    def _equation(self, eqn: jex.JaxprEqn, operands: list[_Lazy]) -> list[_Lazy]:
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self._call(body, operands)
        wholes = functools.cache(lambda: jaxprs.bind(eqn, [x.whole() for x in operands]))
        results = [
            self._cut_from(jaxprs.shape_of(var), functools.partial(lambda i: wholes()[i], i))
            for i, var in enumerate(eqn.outvars)
        ]
        if len(results) == 1 and len(results[0].shape) > self._window.axis:
            part = self._rule(eqn, operands, results[0].shape)
            return [results[0]._replace(part=functools.cache(part))] if part else results
        return results

    def _rule(
        self, eqn: jex.JaxprEqn, operands: list[_Lazy], shape: arrays.Shape
    ) -> Callable[[], Any] | None:
        name, params, (axis, _, size) = eqn.primitive.name, eqn.params, self._window
        cut = arrays.with_length(shape, axis, size)
        if rule := elementwise_rule(eqn, ShardedDim(axis)):
            needed = [x.part if is_cut else x.whole for x, is_cut in zip(operands, rule.operands)]
            return lambda: rule.apply(*(compute() for compute in needed))
        if name == "broadcast_in_dim":
            dims, (x,) = params["broadcast_dimensions"], operands
            if axis not in dims or x.shape[dims.index(axis)] == 1:
                return lambda: lax.broadcast_in_dim(x.whole(), cut, dims)
        has_short_rows = name == "random_bits" and math.prod(shape[1:]) < 2**32
        if has_short_rows and jax_compat.hashes_positions(jaxprs.type_of(eqn.invars[0])):
            return lambda: _random_bits(operands[0].whole(), params, self._window)
        return None


class _Lazy(NamedTuple):
    shape: arrays.Shape
    whole: Callable[[], Any]
    part: Callable[[], Any]


def _random_bits(key: jax.Array, params: dict[str, Any], window: Window) -> jax.Array:
    shape, width = params["shape"], params["bit_width"]
    cut = arrays.with_length(shape, window.axis, window.size)

    def index(axis: int) -> jax.Array:
        offset = window.start if axis == window.axis else 0
        return lax.broadcasted_iota(jnp.uint32, cut, axis) + jnp.asarray(offset).astype(jnp.uint32)

    # The position has 64 bits, which are kept in two halves because JAX may lack that dtype.
    in_row = sum(index(a) * jnp.uint32(math.prod(shape[a + 1 :])) for a in range(1, len(shape)))
    high, row_start = _wide_product(index(0), math.prod(shape[1:]))
    low = row_start + in_row
    high += (low < row_start).astype(jnp.uint32)
    return jax_compat.random_bits_at(key, high, low, width)


def _wide_product(x: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
    """The high and low 32 bits of a product, from products of 16-bit halves."""
    x_high, x_low = x >> 16, x & 0xFFFF
    f_high, f_low = jnp.uint32(factor >> 16), jnp.uint32(factor & 0xFFFF)
    first = x_high * f_low + ((x_low * f_low) >> 16)
    second = x_low * f_high + (first & 0xFFFF)
    return x_high * f_high + (first >> 16) + (second >> 16), x * jnp.uint32(factor)

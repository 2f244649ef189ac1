"""Sums with twice the bits of their dtype, since accelerators and JAX's default have only 32.

A wide number is a pair along the first axis, the high part first. The additions also take NumPy
arrays, which is what parameter servers hold.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _namespace(*values: Any) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in values) else np


def add_floats(a: Any, b: Any) -> Any:
    """Double-word addition. With float32 parts, whole numbers are exact up to 2**47."""
    xp = _namespace(a, b)
    high, error = _two_sum(a[0], b[0])
    rounded, low = _two_sum(high, error + (a[1] + b[1]))
    is_finite = xp.isfinite(high)  # The error of an infinite sum is a NaN.
    return xp.stack([xp.where(is_finite, rounded, high), xp.where(is_finite, low, 0)])


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Knuth's error-free addition: the rounded sum, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def widen_float(x: jax.Array) -> jax.Array:
    return jnp.stack([x, jnp.zeros_like(x)])


def widen_int32(x: jax.Array) -> jax.Array:
    """Exact, since neither the last byte nor the rest has more bits than a float32."""
    last_byte = x & 0xFF
    return jnp.stack(_two_sum((x - last_byte).astype(jnp.float32), last_byte.astype(jnp.float32)))


def float_value(pair: Any) -> Any:
    """The nearest float: of 64 bits on the host, and of the parts' dtype in a trace."""
    return pair[0] + pair[1] if isinstance(pair, jax.Array) else pair.sum(0, dtype=np.float64)


def add_integers(a: Any, b: Any) -> Any:
    """The sum of two int64s, each as two uint32 words."""
    # The words keep their axis, since NumPy warns when scalars wrap round.
    return _namespace(a, b).concatenate(_add_words((a[:1], a[1:]), (b[:1], b[1:])))


def _add_words(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < a[1]).astype(np.uint32), low


def to_words(x: Any) -> tuple[Any, Any]:
    """The two words of integers or bools. Those on the host may have 64 bits."""
    if x.dtype.itemsize == 8:
        return (x >> 32).astype(np.uint32), x.astype(np.uint32)
    return (-(x < 0).astype(np.int32)).astype(np.uint32), x.astype(np.uint32)


def multiply_words(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    """The product of two int64s, by long multiplication of the low words' halves."""
    (a_high, a_low), (b_high, b_low) = (map(jnp.asarray, words) for words in (a, b))
    a1, a0, b1, b0 = a_low >> 16, a_low & 0xFFFF, b_low >> 16, b_low & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16)
    carry = a1 * b1 + (middle >> 16) + ((middle & 0xFFFF) + a0 * b1 >> 16)
    return a_high * b_low + a_low * b_high + carry, a_low * b_low


def sum_words(high: jax.Array, low: jax.Array) -> jax.Array:
    zeros = np.uint32(0), np.uint32(0)
    return jnp.stack(lax.reduce((high, low), zeros, _add_words, range(low.ndim)))


def integer_value(words: Any) -> Any:
    """An int64, or in a trace that has none, the nearest float32."""
    if not isinstance(words, jax.Array) or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return words[0].astype(np.int32).astype(np.int64) << 32 | words[1].astype(np.int64)
    # With a signed low word, a small negative number is not the difference of two large ones.
    high, low = words[0].astype(jnp.int32), words[1].astype(jnp.int32)
    return (high + (low < 0)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)

"""Arrays as servers and checkpoints store them: a random key as its bits, all else as it is."""

from typing import Any

import jax
import numpy as np

from replicax.core.arrays import Shape, is_key


def to_bits(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(x.dtype) else x


def from_bits(bits: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(bits, dtype=dtype) if is_key(dtype) else bits


def bits_type(x: Any) -> tuple[Shape, np.dtype]:
    """The shape and dtype of `to_bits(x)`, for anything that has a shape and a dtype."""
    if is_key(x.dtype):
        x = jax.eval_shape(to_bits, jax.ShapeDtypeStruct(x.shape, x.dtype))
    return tuple(x.shape), np.dtype(x.dtype)

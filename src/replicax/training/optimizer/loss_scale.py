"""Dynamic loss scaling, which keeps float16 gradients from rounding to zero."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_DEFAULT_SCALE = 2.0**15
_STEPS_BEFORE_GROWTH = 2000


def initial_state(option: Any) -> dict[str, Any] | None:
    """The state for the `loss_scale` argument of an Optimizer."""
    if option is None or option is False:
        return None
    if option is True or (isinstance(option, str) and option.lower() == "dynamic"):
        option = _DEFAULT_SCALE
    if not isinstance(option, numbers.Real) or not 0 < float(option) < math.inf:
        raise ValueError(
            f"`loss_scale` is {option!r}. Use None, 'dynamic', or a positive number to start from."
        )
    return {"finite_steps": np.int32(0), "scale": np.float32(float(option))}


def unscaled(gradients: Sequence[Any], scale: Any) -> tuple[list[Any], Any]:
    """The true gradients, and whether all of them are finite."""
    with jax.numpy_dtype_promotion("standard"):
        results = [None if g is None else (g / scale).astype(g.dtype) for g in gradients]
    wrong = (jnp.sum(~jnp.isfinite(g), dtype=jnp.float32) for g in results if g is not None)
    return results, sum(wrong) == 0


def adjusted(finite_steps: Any, scale: Any, is_finite: Any) -> tuple[jax.Array, jax.Array]:
    """Halves the scale after an overflow, down to 1, and doubles it after many finite steps."""
    steps = jnp.where(is_finite, finite_steps + 1, 0)
    grows = steps >= _STEPS_BEFORE_GROWTH
    larger = jnp.where(grows & jnp.isfinite(2 * scale), 2 * scale, scale)
    smaller = jnp.maximum(scale / 2, jnp.minimum(scale, 1))
    return jnp.where(grows, 0, steps), jnp.where(is_finite, larger, smaller)

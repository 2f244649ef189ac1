"""Refuses an index that is known to lie outside a Variable. JAX would clamp it, or drop it."""

from typing import Any

import jax
import numpy as np

from replicax.core.arrays import Shape


def require_in_range(key: Any, shape: Shape, name: str) -> None:
    """Checks the integers of a NumPy index. An index of a wrong form is left for JAX to refuse."""
    parts = list(key) if type(key) is tuple else [key]
    widths = list(map(_axes_used, parts))
    if sum(widths) > len(shape):
        return
    axis = 0
    for part, width in zip(parts, widths):
        if part is Ellipsis:
            width = len(shape) - sum(widths)
        elif axis < len(shape) and (known := _known_integers(part)) is not None:
            length = shape[axis]
            require_between(known, -length, length, axis, name)
        axis += width


def require_between(known: np.ndarray, lowest: int, length: int, axis: int, name: str) -> None:
    if (wrong := known[(known < lowest) | (known >= length)]).size:
        raise OutOfRangeError(
            f"The index {wrong[0]} is out of range for axis {axis} of {name}, which has length "
            f"{length}. Use indices from 0 to {length - 1}."
        )


class OutOfRangeError(IndexError, ValueError):
    """Python raises the first for a bad index, and `embedding_lookup` the second."""


def _axes_used(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if getattr(part, "dtype", None) == np.dtype(bool) else 1


def _known_integers(part: Any) -> np.ndarray | None:
    if isinstance(part, jax.Array):
        if isinstance(part, jax.core.Tracer) or not part.is_fully_addressable:
            return None
    elif not isinstance(part, (int, list, tuple, np.integer, np.ndarray)):
        return None
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(part)):
        return None
    known = np.asarray(part)
    return known if known.dtype.kind in "iu" else None

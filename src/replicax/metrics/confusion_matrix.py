"""`ConfusionMatrix`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from replicax.core import arrays
from replicax.core.counts import require_count
from replicax.metrics import wide_numbers
from replicax.metrics.accumulator import Accumulator, Metric
from replicax.metrics.sums import real_array, weights_like


class ConfusionMatrix(Metric):
    """Counts how often each true class, a row of the matrix, was predicted as each class.

    Args:
        num_classes: The classes are 0 to `num_classes - 1`.

    >>> confusion = rx.metrics.ConfusionMatrix(2)
    >>> confusion.update_state([0, 1, 1], [0, 0, 1])
    >>> confusion.result().tolist()
    [[1, 0], [1, 1]]
    """

    _state_name = "counts"

    def __init__(self, num_classes: int) -> None:
        self._classes = classes = require_count("num_classes", num_classes)
        # The last cell counts what is no class, so that `result` can say so.
        shape, name = (2, classes**2 + 1), f"ConfusionMatrix({classes})"
        self._accumulator = Accumulator(name, shape, np.float32, wide_numbers.add_floats)

    def update_state(
        self, y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> None:
        """Counts predictions. Inside `strategy.run`, each replica counts its own.

        Args:
            y_true: The true classes, in an array of any shape. Take the `argmax` of one-hot labels.
            y_pred: The predicted classes, or scores on a further last axis, whose highest counts.
            sample_weight: A weight for each prediction, or for each row. Where it is 0, the
                classes may be anything, such as -100 for padding.
        """
        true, predicted = _aligned(
            _array(y_true, "`y_true`"), _array(y_pred, "`y_pred`"), self._classes
        )
        weights = jnp.ones(true.shape, bool)
        if sample_weight is not None:
            weights = _array(weights_like(true, sample_weight), "`sample_weight`")
        self._accumulator.add(self._counts, true, predicted, weights)

    def _counts(self, true: jax.Array, predicted: jax.Array, weights: jax.Array) -> jax.Array:
        classes = self._classes
        row, column = true.astype(jnp.int32), predicted.astype(jnp.int32)
        is_class = (row == true) & (column == predicted)
        is_class &= (jnp.minimum(row, column) >= 0) & (jnp.maximum(row, column) < classes)
        cells = jnp.where(is_class, row * classes + column, classes**2).ravel()
        weights = jnp.where(is_class, weights, weights != 0).ravel()

        def by_cell(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x, cells, classes**2 + 1)

        if arrays.is_inexact(weights.dtype):
            return wide_numbers.widen_float(by_cell(weights.astype(jnp.float32)))
        digits = _digits(weights)
        parts = [wide_numbers.widen_int32(by_cell(digit)) * scale for digit, scale in digits]
        return functools.reduce(wide_numbers.add_floats, parts)

    def result(self) -> Any:
        """Returns the matrix so far. On several hosts, all must call it.

        It is a NumPy array of exact int64s, or of float64s if weights have left fractions. Inside a
        step it is traced, of float32s, and all NaN where this would raise.

        Raises:
            ValueError: If something was counted that is no class.
        """
        cells = wide_numbers.float_value(self._accumulator.read())
        matrix, strays = cells[:-1].reshape(self._classes, self._classes), cells[-1]
        if isinstance(cells, jax.Array):
            return jnp.where(strays == 0, matrix, jnp.nan)
        if strays:
            raise ValueError(
                f"{self!r} was given {strays:.0f} labels or predictions that are no whole number "
                f"from 0 to {self._classes - 1}. Give padding a `sample_weight` of 0, or raise "
                "`num_classes`."
            )
        is_whole = np.isfinite(matrix).all() and (matrix == np.round(matrix)).all()
        return matrix.astype(np.int64) if is_whole else matrix


def _array(value: ArrayLike, what: str) -> jax.Array:
    return jnp.asarray(arrays.as_array(real_array(value, what), what))


def _aligned(true: jax.Array, predicted: jax.Array, classes: int) -> tuple[jax.Array, jax.Array]:
    """Both as classes, in one shape."""
    given = f"`y_true` has shape {true.shape} and `y_pred` {predicted.shape}"
    if true.ndim > 1 and true.shape[-1] == 1 and true.shape != predicted.shape[: true.ndim]:
        true = true[..., 0]
    if predicted.shape == (*true.shape, classes):
        predicted = jnp.argmax(predicted, axis=-1)
    elif predicted.shape == (*true.shape, 1):
        predicted = predicted[..., 0]
    if predicted.shape != true.shape:
        raise ValueError(
            f"{given}. Give one true class for each prediction, and a prediction as one class or "
            f"as {classes} scores."
        )
    return true, predicted


def _digits(weights: jax.Array) -> list[tuple[jax.Array, float]]:
    """Integer weights as digits and their place values, small enough that no sum overflows."""
    if weights.dtype == bool:
        return [(weights.astype(jnp.int32), 1.0)]
    bits, width = max(1, 30 - weights.size.bit_length()), 8 * weights.dtype.itemsize
    digits = []
    for shift in range(0, width, bits):
        digit = weights >> shift  # The highest keeps its sign.
        digit = digit if shift + bits >= width else digit & (2**bits - 1)
        digits.append((digit.astype(jnp.int32), 2.0**shift))
    return digits

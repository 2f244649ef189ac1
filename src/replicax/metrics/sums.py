"""`Sum` and `Mean`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from replicax.core import arrays
from replicax.metrics import wide_numbers
from replicax.metrics.accumulator import Accumulator, Metric
from replicax.strategies.replica_context import note_equal_weights
from replicax.training.losses import divide_or_zero, weighted, weights_for


def real_array(value: ArrayLike, what: str) -> Any:
    """An array of real numbers or bools. Host data keeps its 64 bits."""
    array = arrays.as_array(value, what, canonical=False)
    if arrays.is_key(array.dtype) or jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{what} has dtype {array.dtype}, but a metric takes only real numbers.")
    return array


def weights_like(values: Any, sample_weight: ArrayLike | None) -> Any:
    """A weight for each entry of `values`. Without `sample_weight`, True."""
    given = True if sample_weight is None else sample_weight
    weights = weights_for(values, real_array(given, "`sample_weight`"))
    return (jnp if isinstance(weights, jax.Array) else np).broadcast_to(weights, values.shape)


def _as_floats(values: Any, sample_weight: ArrayLike | None, dtype: DTypeLike) -> list[jax.Array]:
    if sample_weight is None:  # A large constant would be stored in the program.
        return [jnp.asarray(values.astype(dtype)), jnp.ones(values.shape, dtype)]
    return [jnp.asarray(x.astype(dtype)) for x in (values, weights_like(values, sample_weight))]


class Sum(Metric):
    """The weighted sum of all values, over all replicas and steps.

    Args:
        dtype: That of the result. With an integer dtype, the sum is an exact int64, also without
            `jax_enable_x64`. A float sum carries its rounding error along, so it never stalls.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> with strategy.scope():
    ...     tokens = rx.metrics.Sum("int64")
    >>> _ = strategy.run(lambda: tokens.update_state(2**30 + 1))
    >>> int(tokens.result())
    4294967300
    """

    _state_name = "sum"

    def __init__(self, dtype: DTypeLike = "float32") -> None:
        dtype = jnp.dtype(dtype)
        self._is_integer = jnp.issubdtype(dtype, jnp.integer)
        if not self._is_integer and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"A Sum has an integer or a float `dtype`, not {dtype}.")
        self._dtype = np.dtype(np.float64 if dtype == np.float64 else np.float32)
        self._part_dtype = jax.dtypes.canonicalize_dtype(self._dtype)
        if self._is_integer:
            self._accumulator = Accumulator(
                "Sum(int64)", (2,), np.uint32, wide_numbers.add_integers
            )
        else:
            name = f"Sum({self._dtype})"
            self._accumulator = Accumulator(name, (2,), self._part_dtype, wide_numbers.add_floats)

    def update_state(self, values: ArrayLike, sample_weight: ArrayLike | None = None) -> None:
        """Adds values. Inside `strategy.run`, each replica adds its own.

        Args:
            values: An array of any shape.
            sample_weight: A weight for each value, or for each row. A weight of 0 also hides a NaN.
        """
        values = real_array(values, "`values`")
        if not self._is_integer:
            self._accumulator.add(_float_sum, *_as_floats(values, sample_weight, self._part_dtype))
            return
        words = _exact_words(values, "`values`")
        if sample_weight is not None:
            weights = _exact_words(weights_like(values, sample_weight), "`sample_weight`")
            words = wide_numbers.multiply_words(words, weights)
        self._accumulator.add(wide_numbers.sum_words, *map(jnp.asarray, words))

    def result(self) -> Any:
        """Returns the sum so far, as a NumPy scalar. On several hosts, all must call it.

        Inside a step it is traced, and without `jax_enable_x64` a float32.
        """
        state = self._accumulator.read()
        if self._is_integer:
            return wide_numbers.integer_value(state)
        total = wide_numbers.float_value(state)
        return total if isinstance(total, jax.Array) else total.astype(self._dtype)


def _exact_words(x: Any, what: str) -> tuple[Any, Any]:
    if arrays.is_inexact(x.dtype) and x.size:
        raise TypeError(
            f"{what} has dtype {x.dtype}, which an integer Sum cannot hold. Convert it with "
            "`.astype(int)`, or use a float Sum."
        )
    return wide_numbers.to_words(x if x.size else x.astype(np.int32))


def _float_sum(values: jax.Array, weights: jax.Array) -> jax.Array:
    return wide_numbers.widen_float(jnp.sum(weighted(values, weights)))


class Mean(Metric):
    """The weighted mean of all values, over all replicas and steps.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope():
    ...     mean = rx.metrics.Mean()
    >>> for batch in strategy.distribute_dataset([np.array([1, 2, 3]), np.array([10])]):
    ...     strategy.run(mean.update_state, args=(batch,))
    >>> float(mean.result())
    4.0
    """

    _state_name = "sum_and_weight"

    def __init__(self) -> None:
        self._dtype = jnp.result_type(float)
        self._accumulator = Accumulator("Mean()", (2, 2), self._dtype, wide_numbers.add_floats)

    def update_state(self, values: ArrayLike, sample_weight: ArrayLike | None = None) -> None:
        """Adds values. Inside `strategy.run`, each replica adds its own.

        Args:
            values: An array of any shape, such as a loss for each row or token.
            sample_weight: A weight for each value, or for each row. A weight of 0 also hides a NaN.
        """
        values = real_array(values, "`values`")
        if not values.ndim and sample_weight is None:
            note_equal_weights("A `Mean` of one number from each replica")
        self._accumulator.add(_sum_and_weight, *_as_floats(values, sample_weight, self._dtype))

    def result(self) -> Any:
        """Returns the mean so far, or 0 with no weight. On several hosts, all must call it."""
        total, weight = wide_numbers.float_value(self._accumulator.read())
        if isinstance(total, jax.Array):
            return divide_or_zero(total, weight)
        return self._dtype.type(total / weight if weight else 0)


def _sum_and_weight(values: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.stack([_float_sum(values, weights), wide_numbers.widen_float(weights.sum())], axis=1)

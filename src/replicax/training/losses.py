"""Loss helpers whose gradients add up, over replicas, to those of one device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from replicax.collectives import ops
from replicax.core import arrays
from replicax.core.context import current, is_cross_replica, warn
from replicax.strategies.context import require_replica_context


def compute_average_loss(
    per_example_loss: ArrayLike,
    sample_weight: ArrayLike | None = None,
    global_batch_size: ArrayLike | None = None,
) -> jax.Array:
    """Returns this replica's share of the mean loss: its weighted sum over the global batch size.

    Sum the result over replicas to get the mean. A batch of no rows gives 0.

    Args:
        per_example_loss: An array with one entry, or one subarray, for each of this replica's rows.
        sample_weight: A weight for each row.
        global_batch_size: By default the true number of rows on all replicas, whatever the weights.
            Any real number will do, such as a count of tokens that is summed from a float mask.

    >>> float(rx.compute_average_loss(jnp.array([1.0, 2.0, 6.0])))
    3.0
    """
    losses = jnp.asarray(arrays.as_array(per_example_loss, "`per_example_loss`"))
    if not losses.ndim:
        raise ValueError(
            "`per_example_loss` is a scalar, but needs one entry for each row. Leave out the "
            "`mean` or `sum` over rows."
        )
    count = _global_rows(losses) if global_batch_size is None else _checked(global_batch_size)
    wide = losses.astype(ops.accumulator_dtype(losses.dtype))
    if sample_weight is not None:
        wide = wide * weights_for(wide, sample_weight).astype(wide.dtype)
    if not isinstance(count, jax.Array):
        average = jnp.sum(wide) / count if count else jnp.sum(jnp.where(False, wide, 0))
    else:
        average = jnp.where(count < 0, jnp.nan, divide_or_zero(jnp.sum(wide), count))
    return average.astype(ops.mean_dtype(losses.dtype))


def weighted_average_loss(losses: ArrayLike, weights: ArrayLike) -> jax.Array:
    """Returns this replica's share of the weighted mean of all replicas' losses.

    With a mask for `weights`, that is the mean over the real tokens of the global batch. Sum the
    result over replicas to get it. With no weight on any replica it is 0, and so are its gradients.

    Args:
        losses: This replica's losses, of any shape. One whose weight is 0 may be NaN.
        weights: A weight for each loss, of any real dtype. With fewer axes, one for each row,
            which counts for every loss in that row.

    >>> losses = jnp.array([[1.0, 2.0], [6.0, 99.0]])
    >>> float(rx.weighted_average_loss(losses, jnp.array([[1, 1], [1, 0]])))
    3.0
    """
    count_replicas("`weighted_average_loss`")
    _warn_in_microbatch("`weighted_average_loss`")
    given = jnp.asarray(arrays.as_array(losses, "`losses`"))
    wide = given.astype(ops.accumulator_dtype(given.dtype))
    dtype = jnp.finfo(wide.dtype).dtype
    weights = jnp.broadcast_to(weights_for(wide, weights, "`weights`").astype(dtype), wide.shape)
    total = require_replica_context().all_reduce("sum", jnp.sum(weights))
    average = divide_or_zero(jnp.sum(weighted(wide, weights)), total)
    return average.astype(ops.mean_dtype(given.dtype))


def weighted(values: jax.Array, weights: jax.Array) -> jax.Array:
    """The product, in which a weight of 0 also removes a NaN or an infinity."""
    return jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values) * weights


def divide_or_zero(total: jax.Array, count: jax.Array) -> jax.Array:
    """The quotient. Where `count` is 0 it is 0, with no NaN in the gradient."""
    count = count.astype(total.dtype)
    return jnp.where(count == 0, 0, total / jnp.where(count == 0, 1, count))


def scale_regularization_loss(regularization_loss: Any) -> jax.Array:
    """Returns this replica's share of a loss that all replicas compute alike.

    Args:
        regularization_loss: An array or a pytree, which is summed and divided by the replica count.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> shares = strategy.run(lambda: rx.scale_regularization_loss(jnp.array([1.0, 3.0])))
    >>> float(strategy.reduce("sum", shares, axis=None))
    4.0
    """
    count = count_replicas("`scale_regularization_loss`")
    terms = [arrays.as_array(x, "The loss") for x in jax.tree.leaves(regularization_loss)]
    return sum((jnp.sum(x) for x in terms), jnp.asarray(0.0)) / count


def count_replicas(what: str) -> int:
    if is_cross_replica():
        raise RuntimeError(
            f"{what} gives one replica's share, but is called in a cross-replica context. Call it "
            "inside `strategy.run`."
        )
    return current.replica.num_replicas_in_sync if current.replica else 1


def _warn_in_microbatch(what: str) -> None:
    if current.in_microbatch:
        warn(
            f"{what} is called inside `accumulate_gradients`, which does the averaging itself, so "
            "a loss made from it would be divided twice. Return the plain sum of the weighted "
            "losses, and the sum of the weights."
        )


def _global_rows(losses: jax.Array) -> int | jax.Array:
    count = count_replicas("Without `global_batch_size`, `compute_average_loss`")
    _warn_in_microbatch("`compute_average_loss`")
    total = None if current.trace_state is None else current.trace_state.total_length(losses)
    return len(losses) * count if total is None else total


def _checked(size: ArrayLike) -> float | jax.Array:
    array = arrays.as_array(size, "`global_batch_size`", canonical=False)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"`global_batch_size` must be a real number, but has dtype {array.dtype}.")
    if array.ndim:
        raise ValueError(f"`global_batch_size` must be one number, but has shape {array.shape}.")
    if isinstance(array, jax.core.Tracer):
        return array
    if not array >= 0:
        raise ValueError(f"`global_batch_size` must be at least 0, but is {array}.")
    return float(array)


def weights_for(values: Any, weights: ArrayLike, what: str = "`sample_weight`") -> Any:
    """Lines the weights up with the rows, where NumPy would line them up with the last axis."""
    given = arrays.as_array(weights, what, canonical=False)
    aligned = given[..., 0] if given.shape[values.ndim :] == (1,) else given
    fits = aligned.ndim <= values.ndim and all(
        have in (1, want) for have, want in zip(aligned.shape, values.shape)
    )
    if not fits:
        raise ValueError(
            f"{what} has shape {given.shape}, which does not match the {values.shape} of what it "
            "weighs. Give one weight for each of this replica's rows, or for each entry."
        )
    return aligned.reshape(aligned.shape + (1,) * (values.ndim - aligned.ndim))

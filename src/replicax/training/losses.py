"""Loss helpers whose gradients add up, over replicas, to those of one device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from replicax.collectives import ops
from replicax.core import arrays
from replicax.core.context import current, is_cross_replica
from replicax.strategies.replica_context import lengths_on_replicas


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
        wide = wide * _weights_for(wide, sample_weight)
    if isinstance(count, int):
        average = jnp.sum(wide) / count if count else jnp.sum(jnp.where(False, wide, 0))
    else:
        average = jnp.where(count == 0, 0, jnp.sum(wide) / jnp.maximum(count, 1))
        average = jnp.where(count < 0, jnp.nan, average)
    return average.astype(ops.mean_dtype(losses.dtype))


def scale_regularization_loss(regularization_loss: Any) -> jax.Array:
    """Returns this replica's share of a loss that all replicas compute alike.

    Args:
        regularization_loss: An array or a pytree, which is summed and divided by the replica count.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> shares = strategy.run(lambda: rx.scale_regularization_loss(jnp.array([1.0, 3.0])))
    >>> float(strategy.reduce("sum", shares, axis=None))
    4.0
    """
    count = _num_replicas("`scale_regularization_loss`")
    terms = [arrays.as_array(x, "The loss") for x in jax.tree.leaves(regularization_loss)]
    return sum((jnp.sum(x) for x in terms), jnp.asarray(0.0)) / count


def _num_replicas(what: str) -> int:
    if is_cross_replica():
        raise RuntimeError(
            f"{what} gives one replica's share, but is called in a cross-replica context. Call it "
            "inside `strategy.run`."
        )
    return current.replica.num_replicas_in_sync if current.replica else 1


def _global_rows(losses: jax.Array) -> int:
    count = _num_replicas("Without `global_batch_size`, `compute_average_loss`")
    return sum(lengths_on_replicas(losses) or [len(losses) * count])


def _checked(size: ArrayLike) -> int | jax.Array:
    array = arrays.as_array(size, "`global_batch_size`")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`global_batch_size` must be an int, but has dtype {array.dtype}.")
    if array.ndim:
        raise ValueError(f"`global_batch_size` must be one number, but has shape {array.shape}.")
    if isinstance(array, jax.core.Tracer):
        return array
    if array < 0:
        raise ValueError(f"`global_batch_size` must be at least 0, but is {array}.")
    return int(array)


def _weights_for(losses: jax.Array, sample_weight: ArrayLike) -> jax.Array:
    """Lines the weights up with the rows, where NumPy would line them up with the last axis."""
    given = jnp.asarray(arrays.as_array(sample_weight, "`sample_weight`"))
    weights = given[..., 0] if given.shape[losses.ndim :] == (1,) else given
    fits = weights.ndim <= losses.ndim and all(
        have in (1, want) for have, want in zip(weights.shape, losses.shape)
    )
    if not fits:
        raise ValueError(
            f"`sample_weight` has shape {given.shape}, which does not match the losses' "
            f"{losses.shape}. Give one weight for each of this replica's rows."
        )
    return weights.reshape(weights.shape + (1,) * (losses.ndim - weights.ndim)).astype(losses.dtype)

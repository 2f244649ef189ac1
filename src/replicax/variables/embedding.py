"""Embedding lookups, and gradients for just the rows that were looked up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.variables import rows
from replicax.variables.layout import whole_shape_of
from replicax.variables.shard import Shard, step_replicas
from replicax.variables.variable import Variable


@dataclasses.dataclass(frozen=True)
class IndexedSlices:
    """A table's gradient that is `values[i]` in row `indices[i]` and zero elsewhere.

    Args:
        values: One row for each index. Its shape starts with that of `indices`.
        indices: Row ids, of any shape. Repeated ones add up.
        dense_shape: The table's shape, as in TensorFlow: a sequence or an array. It is not needed.
            A step gives it back as a tuple, unless it is a traced value there.
    """

    values: Any
    indices: Any
    dense_shape: Any = None


def _flatten_slices(slices: IndexedSlices) -> tuple[list[tuple[Any, Any]], arrays.Shape | None]:
    """A shape whose numbers are known is static, so it is neither traced nor copied to replicas."""
    shape, names = slices.dense_shape, ["values", "indices"]
    if shape is not None and all(isinstance(n, int) for n in _entries(shape)):
        shape = tuple(map(int, _entries(shape)))
    elif shape is not None:
        shape, names = None, [*names, "dense_shape"]
    return [(jax.tree_util.GetAttrKey(name), getattr(slices, name)) for name in names], shape


def _entries(shape: Any) -> list[Any]:
    """The lengths in a `dense_shape`. What cannot be read now stays as it is."""
    if isinstance(shape, arrays.ARRAY_TYPES) and not isinstance(shape, jax.core.Tracer):
        return np.ravel(shape).tolist()
    if isinstance(shape, (list, tuple)):
        return [length for entry in shape for length in _entries(entry)]
    return [shape]


jax.tree_util.register_pytree_with_keys(
    IndexedSlices,
    _flatten_slices,
    lambda shape, children: IndexedSlices(*[*children, shape][:3]),
)


def flat_slices(slices: IndexedSlices) -> tuple[jax.Array, jax.Array]:
    """The values with one leading axis, and the indices as a vector."""
    values = jnp.asarray(arrays.as_array(slices.values, "The values of the IndexedSlices"))
    indices = jnp.asarray(arrays.as_array(slices.indices, "The indices of the IndexedSlices"))
    if values.shape[: indices.ndim] != indices.shape:
        raise ValueError(
            f"The IndexedSlices have values of shape {values.shape} and indices of shape "
            f"{indices.shape}. Give one row of values for each index."
        )
    return values.reshape(indices.size, *values.shape[indices.ndim :]), indices.reshape(
        indices.size
    )


def checked_ids(ids: Any, num_rows: int, what: str) -> jax.Array:
    """Row ids as signed integers. Those whose values are known must be in range."""
    ids = arrays.as_array(ids, what)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{what} have dtype {ids.dtype}, but row ids are integers. Convert them.")
    if ids.size and not isinstance(ids, jax.core.Tracer):
        known = np.asarray(ids)
        if (wrong := known[(known < 0) | (known >= num_rows)]).size:
            raise ValueError(
                f"{what} include {wrong[0]}, which is out of range for a table of {num_rows} "
                f"rows. Use ids from 0 to {num_rows - 1}."
            )
    return jnp.asarray(ids, jnp.result_type(int))


def embedding_lookup(variable: Any, ids: Any) -> jax.Array:
    """The rows `ids` of a table. If it is sharded, only those rows move between devices.

    To train a large table, differentiate with respect to the rows and give the `Optimizer` an
    `IndexedSlices`.

    Args:
        variable: A Variable of one array, a leaf of `Variable.local`, or a plain array.
        ids: Integers of any shape. One out of range raises; inside a step, where that is not
            possible, its row is NaN.

    Returns:
        An array with the shape of `ids` followed by the shape of a row.

    >>> table = rx.Variable(jnp.arange(6.0).reshape(3, 2))
    >>> rx.embedding_lookup(table, [2, 0]).tolist()
    [[4.0, 5.0], [0.0, 1.0]]
    """
    if isinstance(variable, Shard):
        replicas, dims = step_replicas("embedding_lookup"), variable.dims
        ids = checked_ids(ids, whole_shape_of(variable.shape, dims)[0], "The ids")
        return rows.take_own(variable.own_array(), dims, replicas, ids)
    if isinstance(variable, Variable):
        shape = variable._single_layout("`embedding_lookup`").shape
    else:
        variable = jnp.asarray(arrays.as_array(variable, "The table"))
        shape = variable.shape
    if not shape:
        raise ValueError("`embedding_lookup` needs a table with rows, but got a scalar.")
    ids = checked_ids(ids, shape[0], "The ids")
    return (
        variable._storage.read_rows(ids)
        if isinstance(variable, Variable)
        else rows.take(variable, ids)
    )

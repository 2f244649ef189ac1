"""A table's gradient as some rows: summed over replicas, and written into a shard."""

import dataclasses

import jax
import jax.numpy as jnp

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh
from replicax.strategies.replica_context import distinct_lengths
from replicax.training.optimizer.partitioning import LocalShard
from replicax.variables import rows, shard_ops
from replicax.variables.embedding import IndexedSlices
from replicax.variables.layout import DimShardings, Layout, shard_shape_of

_NO_ROW = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Rows:
    """A gradient summed over replicas, with each id once. Spare places have no row and hold 0."""

    ids: jax.Array
    values: jax.Array


def summed_rows(slices: IndexedSlices, group: Group) -> Rows:
    # With spare places, the program does not depend on which replica has how many rows.
    values, ids = slices.values, slices.indices
    longest = max(distinct_lengths(ids))
    values = arrays.pad_to(values, (longest, *values.shape[1:]))
    ids = jnp.pad(ids, (0, longest - len(ids)), constant_values=-1) if longest > len(ids) else ids
    values, ids = ops.all_gather(values, group), ops.all_gather(ids, group)
    if not len(ids):
        return Rows(ids, values)
    ids = jnp.where(ids < 0, _NO_ROW, ids)
    distinct, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=_NO_ROW)
    return Rows(distinct, jax.ops.segment_sum(values, places, len(ids)))


def with_rows(shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh, new: Rows) -> jax.Array:
    """This replica's shard of a table, with some rows replaced."""
    own = shard_ops.take(new.values, tuple(dim for dim in dims if dim.axis > 0), replicas)
    return shard.at[rows.local_ids(new.ids, dims, replicas)].set(own, mode="drop")


def as_dense(
    gradient: Rows, layout: Layout, dims: DimShardings, replicas: ReplicaMesh
) -> LocalShard | jax.Array:
    zeros = jnp.zeros(shard_shape_of(layout.shape, dims), layout.dtype)
    dense = with_rows(zeros, dims, replicas, gradient)
    return LocalShard(dense, dims) if dims else dense

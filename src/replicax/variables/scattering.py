"""Changes some entries of an array, sharded or not. Only the indices and the updates travel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core.enums import VariableAggregation
from replicax.core.mesh import ReplicaMesh, cached_per_mesh
from replicax.variables import rows, shard_ops
from replicax.variables.layout import DimShardings, Layout
from replicax.variables.storage import ScatterOp


class Updates(NamedTuple):
    """Row `i` of `indices` says where `values[i]` goes, along the array's first axes."""

    indices: jax.Array
    values: jax.Array


def scattered(op: ScatterOp, array: jax.Array, updates: Updates) -> jax.Array:
    """All updates for one place count, or if they replace it, the last. Strays are dropped."""
    indices, values = updates
    if not len(indices) or not array.size:
        return array
    at = array.at[tuple(indices.T)]
    options = {"mode": "drop", "wrap_negative_indices": False}
    if op not in ("update", "div"):
        return getattr(at, {"sub": "subtract", "mul": "multiply"}.get(op, op))(values, **options)
    # XLA may pick any of a place's updates, and each replica another. So all are made the same.
    count = len(indices)
    places = jnp.unique(indices, return_inverse=True, axis=0, size=count)[1].reshape(count)
    if op == "update":
        last = jnp.zeros(count, jnp.int32).at[places].max(jnp.arange(count, dtype=jnp.int32))
        return at.set(values[last[places]], **options)  # type: ignore[arg-type]
    divisors = jnp.ones_like(values).at[places].multiply(values)[places]
    return at.set(lax.div(at.get(mode="clip"), divisors), **options)  # type: ignore[arg-type]


def in_shard(
    op: ScatterOp, shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh, updates: Updates
) -> jax.Array:
    """Applies this replica's part of the updates, which all replicas share."""
    indices, values = updates
    depth = indices.shape[1]
    columns = [rows.local_ids(indices[:, axis], dims, replicas, axis) for axis in range(depth)]
    across = tuple(dataclasses.replace(d, axis=d.axis - depth + 1) for d in dims if d.axis >= depth)
    own = shard_ops.take(values, across, replicas)
    if op == "div" and any(dim.is_padded for dim in across):  # The padding must stay zero.
        own = jnp.where(shard_ops.take(jnp.ones(values.shape, bool), across, replicas), own, 1)
    return scattered(op, shard, Updates(jnp.stack(columns, axis=1), own))


def aggregated(
    aggregation: VariableAggregation,
    updates: Updates,
    group: Group,
    lengths: tuple[int, ...] | None,
) -> Updates:
    """All replicas' updates as one list, combined as TensorFlow combines `IndexedSlices`."""
    indices, values = (ops.all_gather(x, group, 0, lengths) for x in updates)
    if aggregation is VariableAggregation.ONLY_FIRST_REPLICA:
        count = lengths[0] if lengths else len(updates.indices)
        return Updates(indices[:count], values[:count])
    return Updates(indices, values / group.size if aggregation is aggregation.MEAN else values)


@functools.cache
def on_whole_array(op: ScatterOp) -> Callable[[jax.Array, Updates], jax.Array]:
    return jax.jit(functools.partial(scattered, op))


@cached_per_mesh
def on_stored_array(
    replicas: ReplicaMesh, layout: Layout, op: ScatterOp
) -> Callable[[jax.Array, Updates], jax.Array]:
    """Compiles a program in which each replica changes its own shard or copy."""

    def on_replica(stored: jax.Array, updates: Updates) -> jax.Array:
        shard = shard_ops.from_stored(stored, layout)
        changed = in_shard(op, shard, layout.sharded_dims, replicas, updates)
        return shard_ops.to_stored(changed, layout)

    spec = layout.replica_spec(replicas)
    mapped = replicas.shard_map(on_replica, (spec, PartitionSpec()), spec)
    return jax.jit(mapped, out_shardings=layout.stored_sharding(replicas))

"""Reads and writes some rows of a table, sharded or not, without moving the rest."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from replicax.collectives import ops
from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.variables import conversions, shard_ops
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import DimShardings, whole_shape_of
from replicax.variables.trace_state import active_trace


def take(table: jax.Array, ids: jax.Array, fill: int | None = None, axis: int = 0) -> jax.Array:
    """`table[ids]`, with `fill` (by default NaN) for an id that is negative or too large."""
    kept = [i for i in range(table.ndim) if i != axis]
    # Unlike `jnp.take`, this depends on the table even with no ids, so an empty replica's
    # backward pass has the same collectives as the others'.
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=tuple(i if i < axis else i + ids.ndim - 1 for i in kept),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
    )
    sizes = arrays.with_length(table.shape, axis, 1)
    return lax.gather(table, ids[..., None], dimensions, sizes, mode="fill", fill_value=fill)


def local_ids(
    ids: jax.Array, dims: DimShardings, replicas: ReplicaMesh, axis: int = 0
) -> jax.Array:
    """Each id's place in this replica's shard; past its end for an id that is not in it."""
    dim = next((dim for dim in dims if dim.axis == axis), None)
    if dim is None:
        return ids
    place = ids - shard_ops.first_index(dim, replicas)
    is_here = (place >= 0) & (place < dim.shard_length) & (ids < dim.length)
    return jnp.where(is_here, place, dim.shard_length)


def take_shared(
    shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh, ids: jax.Array, axis: int = 0
) -> jax.Array:
    """The rows for a vector of ids that all replicas share; zeros for an id out of range."""
    found = take(shard, local_ids(ids, dims, replicas, axis), 0, axis)
    along = tuple(dim for dim in dims if dim.axis == axis)
    found = shard_ops.all_reduce(ReduceOp.SUM, found, along, replicas).astype(shard.dtype)
    if across := tuple(dim for dim in dims if dim.axis != axis):
        return shard_ops.gather(found, across, replicas)
    return shard_ops.same_on_all(found, along, replicas)


def take_own(
    shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh, ids: jax.Array
) -> jax.Array:
    """The rows for this replica's own ids. Only ids and rows travel."""
    groups, flat = shard_ops.groups_of(dims, replicas), ids.reshape(ids.size)
    longest = max(active_trace().distinct_lengths(flat) or [flat.size])
    num_rows, *row_shape = whole_shape_of(shard.shape, dims)
    if longest == 0:
        return jnp.zeros((*ids.shape, *row_shape), shard.dtype)
    asked = arrays.pad_to(flat, (longest,))
    for _, group in groups:
        asked = ops.all_gather(asked, group)
    table = shard_ops.shared_by_copies(shard, dims, replicas)
    found = take(table, local_ids(asked, dims, replicas), 0)
    # The rows go back the way that the ids came.
    for axis, group in reversed(groups):
        if axis == 0:
            found = ops.reduce_scatter(ReduceOp.SUM, found, group).astype(shard.dtype)
        else:
            found = ops.all_to_all(found, group, 0, axis)
    own = arrays.crop_to(found, (flat.size, *row_shape))
    return _flag_missing(own, flat, num_rows).reshape(*ids.shape, *row_shape)


def _flag_missing(found: jax.Array, ids: jax.Array, num_rows: int) -> jax.Array:
    """Gives ids out of range what `take` gives them."""
    missing = take(jnp.zeros((1,), found.dtype), jnp.ones((), jnp.int32))
    is_valid = lax.broadcast_in_dim((ids >= 0) & (ids < num_rows), found.shape, (0,))
    return jnp.where(is_valid, found, missing)


def look_up(storage: BufferStorage, ids: jax.Array) -> jax.Array:
    """The rows `ids` of a Variable of one array, in any context."""
    (layout,), replicas = storage.layouts, storage.replicas
    if not layout.sharded_dims or replicas is None or current.global_view:
        return take(storage.read()[0], ids)
    if current.in_step:
        return take_own(storage.stored_arrays()[0], layout.sharded_dims, replicas, ids)
    flat = ids.reshape(ids.size)
    found = _flag_missing(_read_shared(storage, flat, 0), flat, layout.shape[0])
    return found.reshape(*ids.shape, *layout.shape[1:])


def read_shards(storage: BufferStorage) -> list[jax.Array]:
    """The partitioner's shards of a Variable of one array, in row-major order."""
    (layout,) = storage.layouts
    ranges = {
        axis: list(itertools.pairwise([0, *itertools.accumulate(arrays.balanced_sizes(length, n))]))
        for axis, (length, n) in enumerate(zip(layout.shape, layout.shard_counts))
        if n > 1
    }
    if not ranges:
        return storage.read()
    first, *rest = ranges
    shards = [_read_range(storage, first, *ends) for ends in ranges[first]]
    for axis in rest:
        shards = [lax.slice_in_dim(x, *ends, axis=axis) for x in shards for ends in ranges[axis]]
    return shards


def _read_range(storage: BufferStorage, axis: int, start: int, stop: int) -> jax.Array:
    if not storage.layouts[0].sharded_dims:
        return lax.slice_in_dim(storage.read()[0], start, stop, axis=axis)
    return _read_shared(storage, jnp.arange(start, stop), axis)


def _read_shared(storage: BufferStorage, ids: jax.Array, axis: int) -> jax.Array:
    (layout,), replicas = storage.layouts, storage.replicas
    assert replicas is not None
    (stored,) = storage.stored_arrays()
    if current.in_step:
        return take_shared(stored, layout.sharded_dims, replicas, ids, axis)
    if current.trace_state is None:
        replicas.hosts.announce(f"read {ids.size} rows of {storage.job_name}", [ids])
        ids = replicas.place(ids, replicas.replicated)
    return conversions.over_shards(replicas, take_shared, layout, axis=axis)(stored, ids)

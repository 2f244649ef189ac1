"""Reads and writes some rows of a table, sharded or not, without moving the rest."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.variables import conversions, shard_ops
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Split
from replicax.variables.trace_state import active_trace


def take(table: jax.Array, ids: jax.Array, fill: Any = None, axis: int = 0) -> jax.Array:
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


def local_ids(ids: jax.Array, split: Split | None, replicas: ReplicaMesh, axis: int = 0) -> Any:
    """Each id's place in this replica's block; past its end for an id that is not in it."""
    if split is None or split.axis != axis:
        return ids
    place = ids - shard_ops.first_row(split, replicas)
    is_here = (place >= 0) & (place < split.block_length) & (ids < split.length)
    return jnp.where(is_here, place, split.block_length)


def take_shared(
    block: jax.Array, split: Split | None, replicas: ReplicaMesh, ids: jax.Array, axis: int = 0
) -> jax.Array:
    """The rows for a vector of ids that all replicas share; zeros for an id out of range."""
    found = take(block, local_ids(ids, split, replicas, axis), 0, axis)
    if split is None:
        return found
    if split.axis != axis:
        return shard_ops.gather(found, split, replicas)
    group = Group.of(replicas, split.ways)
    return group.agreed(ops.all_reduce(ReduceOp.SUM, found, group).astype(block.dtype))


def take_own(block: jax.Array, split: Split, replicas: ReplicaMesh, ids: jax.Array) -> jax.Array:
    """The rows for this replica's own ids. Only ids and rows travel."""
    group = Group.of(replicas, split.ways)
    flat = ids.reshape(ids.size)
    longest = max(active_trace().lengths(flat) or [flat.size])
    row_shape = arrays.with_length(block.shape, split.axis, split.length)[1:]
    if longest == 0:
        return jnp.zeros((*ids.shape, *row_shape), block.dtype)
    asked = ops.all_gather(arrays.pad_to(flat, (longest,)), group)
    found = take(shard_ops.shared_by_copies(block, group), local_ids(asked, split, replicas), 0)
    if split.axis == 0:
        own = ops.reduce_scatter(ReduceOp.SUM, found, group).astype(block.dtype)
    else:
        own = ops.all_to_all(found, group, 0, split.axis)
    own = arrays.crop_to(own, (flat.size, *row_shape))
    num_rows = split.length if split.axis == 0 else block.shape[0]
    return _flag_missing(own, flat, num_rows).reshape(*ids.shape, *row_shape)


def _flag_missing(found: jax.Array, ids: jax.Array, num_rows: int) -> jax.Array:
    """Gives ids out of range what `take` gives them."""
    missing = take(jnp.zeros((1,), found.dtype), jnp.ones((), jnp.int32))
    is_valid = lax.broadcast_in_dim((ids >= 0) & (ids < num_rows), found.shape, (0,))
    return jnp.where(is_valid, found, missing)


def look_up(storage: BufferStorage, ids: jax.Array) -> jax.Array:
    """The rows `ids` of a Variable of one array, in any context."""
    (layout,), replicas = storage.layouts, storage.replicas
    split = layout.split
    if split is None or replicas is None:
        return take(storage.read()[0], ids)
    if current.in_step:
        return take_own(storage.stored_arrays()[0], split, replicas, ids)
    flat = ids.reshape(ids.size)
    found = _flag_missing(_read_shared(storage, flat, 0), flat, layout.shape[0])
    return found.reshape(*ids.shape, *layout.shape[1:])


def read_range(storage: BufferStorage, axis: int, start: int, size: int) -> jax.Array:
    """`size` entries from `start` along `axis`, of a Variable of one array."""
    if storage.layouts[0].split is None:
        return lax.slice_in_dim(storage.stored_arrays()[0], start, start + size, axis=axis)
    return _read_shared(storage, jnp.arange(start, start + size), axis)


def _read_shared(storage: BufferStorage, ids: jax.Array, axis: int) -> jax.Array:
    (layout,), replicas = storage.layouts, storage.replicas
    assert replicas is not None
    (stored,) = storage.stored_arrays()

    def read(block: jax.Array, ids: jax.Array) -> jax.Array:
        return take_shared(block, layout.split, replicas, ids, axis)

    if current.in_step:
        return read(stored, ids)
    if current.trace_state is None:
        replicas.hosts.announce(f"read {ids.size} rows of {storage.job_name}", [ids])
        ids = replicas.place(ids, replicas.replicated)
    return conversions.over_shards(read, layout, replicas, "rows", axis)(stored, ids)

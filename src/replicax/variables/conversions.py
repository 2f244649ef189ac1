"""Converts between whole arrays and a storage's stored arrays, outside any step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.variables import shard_ops
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage


def _relabel(array: jax.Array, shape: arrays.Shape, sharding: Any) -> jax.Array:
    """The same device buffers, seen as an array of another shape."""
    if array.shape == shape and array.sharding == sharding:
        return array
    pieces = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, pieces)


def padded_view(stored: jax.Array, layout: Layout, replicas: ReplicaMesh) -> jax.Array:
    """A sharded array with each block once, and its padding. No copy."""
    return _relabel(stored, layout.padded_shape, layout.sharding(replicas))


def from_padded_view(padded: jax.Array, layout: Layout, replicas: ReplicaMesh) -> jax.Array:
    return _relabel(padded, layout.stored_shape(replicas), layout.stored_sharding(replicas))


def over_shards(
    fn: Callable[..., jax.Array], layout: Layout, replicas: ReplicaMesh, *key: Any
) -> Callable[..., jax.Array]:
    """Compiles `fn(block, *args)`, which gives one result for all replicas, once for each key."""
    if (layout, *key) not in replicas.cache:

        def program(stored: jax.Array, *args: Any) -> jax.Array:
            specs = (layout.replica_spec(replicas), *[PartitionSpec()] * len(args))
            return replicas.shard_map(fn, specs, PartitionSpec())(stored, *args)

        compiled = jax.jit(program, out_shardings=replicas.replicated)
        replicas.cache[(layout, *key)] = outside_user_mesh(compiled)
    return replicas.cache[(layout, *key)]


def whole_of(stored: jax.Array, layout: Layout, storage: VariableStorage) -> jax.Array:
    """A mirrored or sharded array at its logical shape.

    It stays sharded unless it is padded, or spans hosts: one host could not use it alone.
    """
    split, replicas = layout.split, storage.replicas
    if split is None or replicas is None:
        return stored
    if current.trace_state is not None:
        if layout.stored_shape(replicas) == layout.shape:
            return stored
    elif not split.is_padded and replicas.hosts.count == 1:
        return padded_view(stored, layout, replicas)
    gather = functools.partial(shard_ops.gather, split=split, replicas=replicas)
    return over_shards(gather, layout, replicas, "gather")(stored)


@outside_user_mesh
def stored_from(
    whole: Any, layout: Layout, storage: VariableStorage, *, is_total: bool = False
) -> jax.Array:
    """An array as `storage` stores it, in buffers of its own.

    Per-replica copies each get `whole`, or if `is_total`, shares that add up to it.
    """
    replicas = storage.replicas
    if current.trace_state is not None:
        return _stored_in_function(arrays.strongly_typed(whole), layout, replicas, is_total)
    # A device buffer may share memory with the array that it was made from.
    whole = (
        np.array(whole) if isinstance(whole, np.ndarray) else arrays.strongly_typed(whole.copy())
    )
    if replicas is None:
        return jax.device_put(whole, storage.home)
    if layout.per_replica:
        whole = replicas.place(whole, replicas.replicated)
        return _copies(layout, replicas, is_total)(whole)
    padded = replicas.place(arrays.pad_to(whole, layout.padded_shape), layout.sharding(replicas))
    return from_padded_view(padded, layout, replicas)


def _stored_in_function(
    whole: jax.Array, layout: Layout, replicas: ReplicaMesh | None, is_total: bool
) -> jax.Array:
    if replicas is None or layout.is_mirrored:
        return whole
    if layout.split is None:
        return _copies(layout, replicas, is_total)(whole)
    padded = arrays.pad_to(whole, layout.padded_shape)
    return jnp.concatenate([padded] * (replicas.size // layout.split.ways), layout.split.axis)


def _copies(layout: Layout, replicas: ReplicaMesh, is_total: bool) -> Callable[[Any], jax.Array]:
    def own_copy(whole: jax.Array) -> jax.Array:
        if is_total:
            whole = shard_ops.exact_share(
                whole, jax.lax.axis_index(replicas.axis_name), replicas.size
            )
        return whole[None]

    key = ("copies", layout.model_spec, is_total)
    if key not in replicas.cache:
        mapped = replicas.shard_map(own_copy, PartitionSpec(), replicas.split.spec)
        replicas.cache[key] = jax.jit(mapped, out_shardings=layout.stored_sharding(replicas))
    return replicas.cache[key]


@outside_user_mesh
def computed(
    fn: Callable[..., Sequence[Any]], storage: VariableStorage, *args: Any
) -> list[jax.Array]:
    """Stored arrays from `fn(*args)`, compiled so that each device makes only its own blocks."""
    replicas, layouts = storage.replicas, storage.layouts
    if replicas is None:
        return [stored_from(x, layout, storage) for x, layout in zip(jax.jit(fn)(*args), layouts)]

    def initialize(*args: Any) -> list[jax.Array]:
        return [
            _stored_in_function(arrays.strongly_typed(x), layout, replicas, False)
            if layout.split is None
            else arrays.pad_to(arrays.strongly_typed(x), layout.padded_shape)
            for x, layout in zip(fn(*args), layouts)
        ]

    shardings = [layout.sharding(replicas) for layout in layouts]
    replicas.hosts.announce(f"initialise {storage.job_name}")
    results = jax.jit(initialize, out_shardings=shardings)(*args)
    return [from_padded_view(x, layout, replicas) for x, layout in zip(results, layouts)]


@outside_user_mesh
def replicated(array: jax.Array) -> jax.Array:
    """The whole array on every device that holds a part of it."""
    sharding: Any = array.sharding
    return jax.device_put(array, jax.NamedSharding(sharding.mesh, PartitionSpec()))

"""Converts between whole arrays and a storage's stored arrays, outside any step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from replicax.core import arrays, jax_compat
from replicax.core.context import current
from replicax.core.mesh import (
    ReplicaMesh,
    axis_names_in,
    cached_per_mesh,
    outside_user_mesh,
    own_copy,
)
from replicax.variables import shard_ops, zero_arrays
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage


def _relabel(array: jax.Array, shape: arrays.Shape, sharding: NamedSharding) -> jax.Array:
    """The same device buffers, seen as an array of another shape."""
    if array.shape == shape and array.sharding == sharding:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def padded_view(stored: jax.Array, layout: Layout, replicas: ReplicaMesh) -> jax.Array:
    """A sharded array with each shard once, and its padding. No copy."""
    return _relabel(stored, layout.padded_shape, layout.sharding(replicas))


def from_padded_view(padded: jax.Array, layout: Layout, replicas: ReplicaMesh) -> jax.Array:
    return _relabel(padded, layout.stored_shape(replicas), layout.stored_sharding(replicas))


def local_shards(stored: jax.Array, layout: Layout, replicas: ReplicaMesh) -> list[jax.Array]:
    """What each local replica holds of a mirrored or sharded array, without padding."""
    if layout.uses_other_axes and not layout.sharded_dims:
        return [arrays.crop_to(stored, layout.shape)] * len(replicas.local_devices)
    held = replicas.local_shards(stored)
    if not layout.is_padded:
        return held
    indices = layout.sharding(replicas).devices_indices_map(layout.padded_shape)
    return [
        arrays.crop_to(x, tuple(len(range(n)[at]) for n, at in zip(layout.shape, indices[device])))
        for x, (device, *_) in zip(held, replicas.local_devices.values())
    ]


@cached_per_mesh
def over_shards(
    replicas: ReplicaMesh, fn: Callable[..., jax.Array], layout: Layout, **static: int
) -> Callable[..., jax.Array]:
    """Compiles `fn(shard, dims, replicas, *args)`, which gives one result for all replicas."""

    def on_replica(stored: jax.Array, args: Sequence[jax.Array]) -> jax.Array:
        shard = shard_ops.from_stored(stored, layout)
        return fn(shard, layout.sharded_dims, replicas, *args, **static)

    specs = (layout.replica_spec(replicas), PartitionSpec())
    mapped = replicas.shard_map(on_replica, specs, PartitionSpec())
    compiled = jax.jit(lambda x, *args: mapped(x, args), out_shardings=replicas.replicated)
    return outside_user_mesh(compiled)


def whole_of(stored: jax.Array, layout: Layout, storage: VariableStorage) -> jax.Array:
    """A mirrored or sharded array at its logical shape.

    It stays sharded unless it is padded, or spans hosts: one host could not use it alone.
    """
    replicas = storage.replicas
    if replicas is None or layout.is_stored_whole:
        return stored
    if current.trace_state is not None:
        if layout.is_stored_as_padded(replicas):
            return arrays.crop_to(stored, layout.shape)
        if current.global_view:
            return arrays.crop_to(_retiled(stored, layout, replicas, True), layout.shape)
    elif not (layout.is_padded or replicas.hosts.count > 1 or current.global_view):
        return padded_view(stored, layout, replicas)
    return over_shards(replicas, shard_ops.gather, layout)(stored)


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
        return jax.device_put(own_copy(whole), storage.home)
    if layout.per_replica:
        whole = replicas.place(whole, replicas.replicated)
        return _distributor(replicas, layout, is_total)(whole)
    padded = replicas.place(arrays.pad_to(whole, layout.padded_shape), layout.sharding(replicas))
    return from_padded_view(padded, layout, replicas)


def _stored_in_function(
    whole: jax.Array, layout: Layout, replicas: ReplicaMesh | None, is_total: bool
) -> jax.Array:
    if replicas is None or layout.is_stored_as_padded(replicas):
        return arrays.pad_to(whole, layout.padded_shape)
    if current.global_view and not layout.per_replica:
        return _retiled(arrays.pad_to(whole, layout.padded_shape), layout, replicas, False)
    return _distributor(replicas, layout, is_total)(whole)


def _retiled(x: jax.Array, layout: Layout, replicas: ReplicaMesh, is_stored: bool) -> jax.Array:
    """Like `_relabel` inside a trace: from the stored array to the padded one, or back."""
    padded = layout.sharding(replicas)
    finer = tuple(name for name in padded.mesh.axis_names if name not in replicas.other_axes)
    finer = replicas.axes if padded.mesh == replicas.mesh else finer
    entries = map(axis_names_in, layout.stored_sharding(replicas).spec)
    stored = PartitionSpec(
        *(
            finer + e[len(replicas.axes) :] if e[:1] == replicas.axes[:1] else e or None
            for e in entries
        )
    )
    given, wanted = (stored, padded.spec) if is_stored else (padded.spec, stored)
    anywhere = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * x.ndim)
    with jax.sharding.use_abstract_mesh(padded.mesh.abstract_mesh):
        x = jax.lax.with_sharding_constraint(x, anywhere)  # This gives it the finer mesh's type.
        x = jax.shard_map(lambda x: x, in_specs=given, out_specs=wanted, check_vma=False)(x)
    return jax.lax.with_sharding_constraint(x, NamedSharding(replicas.mesh, anywhere))


@cached_per_mesh
def _distributor(
    replicas: ReplicaMesh, layout: Layout, is_total: bool
) -> Callable[[jax.Array], jax.Array]:
    """Compiles a program in which each replica takes its own shard, copy or share of an array."""

    def take_own(whole: jax.Array) -> jax.Array:
        if is_total:
            replica = jax.lax.axis_index(replicas.axis_name)
            whole = shard_ops.exact_share(whole, replica, replicas.size)
        return shard_ops.to_stored(shard_ops.take(whole, layout.sharded_dims, replicas), layout)

    mapped = replicas.shard_map(take_own, PartitionSpec(), layout.replica_spec(replicas))
    return jax.jit(mapped, out_shardings=layout.stored_sharding(replicas))


@outside_user_mesh
def computed(
    fn: Callable[..., Sequence[Any]], storage: VariableStorage, *args: Any
) -> list[jax.Array]:
    """Stored arrays from `fn(*args)`, compiled so that each device makes only its own shards."""
    replicas, layouts = storage.replicas, storage.layouts
    if replicas is None:
        return [stored_from(x, layout, storage) for x, layout in zip(jax.jit(fn)(*args), layouts)]

    def initialize(*args: Any) -> list[jax.Array]:
        return [
            _distributor(replicas, layout, False)(arrays.strongly_typed(x))
            if layout.per_replica
            else arrays.pad_to(arrays.strongly_typed(x), layout.padded_shape)
            for x, layout in zip(fn(*args), layouts)
        ]

    shardings = [layout.sharding(replicas) for layout in layouts]
    replicas.hosts.announce(f"initialise {storage.job_name}")
    compiled = jax.jit(initialize, out_shardings=shardings)
    if replicas.platform == "cpu" and jax_compat.is_eager():
        jaxpr = compiled.trace(*args).jaxpr
        if (zeros := zero_arrays.if_all_zeros(jaxpr, layouts, replicas)) is not None:
            return zeros
    results = compiled(*args)
    return [from_padded_view(x, layout, replicas) for x, layout in zip(results, layouts)]


@outside_user_mesh
def replicated(array: jax.Array) -> jax.Array:
    """The whole array on every device that holds a shard of it."""
    sharding: Any = array.sharding
    return jax.device_put(array, NamedSharding(sharding.mesh, PartitionSpec()))

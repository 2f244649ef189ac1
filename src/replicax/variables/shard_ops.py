"""Moves between a whole array and one replica's shard of it, inside a step."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import Note, mark
from replicax.variables.layout import (
    DimSharding,
    DimShardings,
    Layout,
    shard_shape_of,
    whole_shape_of,
)


def from_stored(stored: jax.Array, layout: Layout) -> jax.Array:
    """What a step sees of what `shard_map` gives it. The other mesh axes' padding is hidden."""
    if layout.per_replica:
        return lax.squeeze(stored, (0,))
    return arrays.crop_to(stored, layout.shard_shape)


def to_stored(shard: jax.Array, layout: Layout) -> jax.Array:
    """Undoes `from_stored`."""
    if layout.per_replica:
        return lax.expand_dims(shard, (0,))
    return arrays.pad_to(shard, shard_shape_of(layout.padded_shape, layout.sharded_dims))


def groups_of(dims: Iterable[DimSharding], replicas: ReplicaMesh) -> list[tuple[int, Group]]:
    """Each sharded axis of an array, with each group that shards it, the slowest first."""
    return [(dim.axis, Group.along(replicas, axis)) for dim in dims for axis in dim.mesh_axes]


def _copies(dims: DimShardings, replicas: ReplicaMesh) -> tuple[Group, ...]:
    """The groups within which replicas hold the same shard."""
    rest = replicas.complement(axis for dim in dims for axis in dim.mesh_axes)
    return tuple(Group.along(replicas, axis) for axis in rest)


def _padded(whole: jax.Array, dims: DimShardings) -> jax.Array:
    lengths = {dim.axis: dim.padded_length for dim in dims}
    return arrays.pad_to(whole, [lengths.get(i, n) for i, n in enumerate(whole.shape)])


def first_index(dim: DimSharding, replicas: ReplicaMesh) -> jax.Array:
    """Where this replica's shard starts along one dimension of the whole array."""
    slowest, *rest = (group for _, group in groups_of([dim], replicas))
    shard = slowest.rank()
    for group in rest:
        shard = shard * group.size + group.rank()
    return shard * dim.shard_length


def take(whole: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """This replica's shard of an array that all replicas hold."""
    x = _padded(whole, dims)
    for dim in dims:
        x = lax.dynamic_slice_in_dim(x, first_index(dim, replicas), dim.shard_length, dim.axis)
    return x


def with_zero_padding(shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """The shard as it is stored, whatever has been computed in its padding."""
    for dim in dims:
        if dim.is_padded:
            real = dim.length - first_index(dim, replicas)
            shard = ops.without_padding(ReduceOp.SUM, shard, dim.axis, real)
    return shard


def gather(shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """The whole array. The gradient of `shard` is summed over all replicas."""
    if not dims:
        return shard
    x = shared_by_copies(shard, dims, replicas)
    for axis, group in reversed(groups_of(dims, replicas)):
        x = ops.all_gather(x, group, axis)
    return same_on_all(arrays.crop_to(x, whole_shape_of(shard.shape, dims)), dims, replicas)


def sum_and_take(whole: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """This replica's shard of the sum of all replicas' arrays."""
    x = _padded(whole, dims)
    for axis, group in groups_of(dims, replicas):
        if replicas.platform == "cpu" and replicas.hosts.count > 1:
            # The same bytes travel, but gloo does this faster than its own reduce-scatter.
            terms = ops.all_to_all(x, group, axis, axis)
            x = functools.reduce(lax.add, jnp.split(terms, group.size, axis))
        else:
            x = ops.reduce_scatter(ReduceOp.SUM, x, group, axis)
    return _sum_over(_copies(dims, replicas), x)


def all_reduce(op: ReduceOp, x: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """Combines the values of the replicas that hold different shards along `dims`."""
    for _, group in groups_of(dims, replicas):
        x = ops.all_reduce(op, x, group)
    return x


def same_on_all(x: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """Notes that a result made from all shards of an array is the same on all replicas.

    The replication check sees that by itself only after a collective of all replicas.
    """
    is_seen = all(group.size == replicas.size for _, group in groups_of(dims, replicas))
    return x if is_seen else mark([x], Note.SAME)[0]


def shared_by_copies(shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
    """`shard`, with its gradient summed over the replicas that hold the same shard."""
    copies = _copies(dims, replicas)
    return _summing_gradient(copies, shard) if copies else shard


def _sum_over(groups: tuple[Group, ...], x: jax.Array) -> jax.Array:
    for group in groups:
        x = ops.all_reduce(ReduceOp.SUM, x, group)
    return x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summing_gradient(copies: tuple[Group, ...], shard: jax.Array) -> jax.Array:
    return shard


_summing_gradient.defvjp(
    lambda copies, shard: (shard, None), lambda copies, _, gradient: (_sum_over(copies, gradient),)
)


def exact_share(total: jax.Array, replica: jax.Array, count: int) -> jax.Array:
    """About `total / count`, such that all replicas' shares add up to exactly `total`."""
    if jnp.issubdtype(total.dtype, jnp.complexfloating):
        parts = (exact_share(part, replica, count) for part in (total.real, total.imag))
        return lax.complex(*parts)
    if not arrays.is_inexact(total.dtype):
        wide = total.astype(jnp.int32) if total.dtype.itemsize < 4 else total
        extra = replica < (wide % count).astype(jnp.int32)
        return (wide // count + extra.astype(wide.dtype)).astype(total.dtype)
    # Shares that are whole multiples of the total's last bit add up without rounding.
    bits = jnp.finfo(total.dtype).nmant + 1
    fraction, exponent = jnp.frexp(total.astype(ops.accumulator_dtype(total.dtype)))
    units = (fraction * 2.0**bits).astype(jnp.int64 if bits > 31 else jnp.int32)
    own = exact_share(units, replica, count).astype(fraction.dtype)
    with jax.numpy_dtype_promotion("standard"):
        share = jnp.ldexp(own / 2.0**bits, exponent)
    return jnp.where(jnp.isfinite(total), share.astype(total.dtype), total)

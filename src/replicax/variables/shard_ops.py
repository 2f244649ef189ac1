"""Moves between a whole array and one replica's block of it, inside a step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.variables.layout import Split


def _padded(whole: jax.Array, split: Split) -> jax.Array:
    return arrays.pad_to(whole, arrays.with_length(whole.shape, split.axis, split.padded_length))


def first_row(split: Split, replicas: ReplicaMesh) -> jax.Array:
    """Where this replica's block starts in the whole array."""
    return Group.of(replicas, split.ways).rank() * split.block_length


def take(whole: jax.Array, split: Split, replicas: ReplicaMesh) -> jax.Array:
    """This replica's block of an array that all replicas hold."""
    start = first_row(split, replicas)
    return lax.dynamic_slice_in_dim(_padded(whole, split), start, split.block_length, split.axis)


def gather(block: jax.Array, split: Split, replicas: ReplicaMesh) -> jax.Array:
    """The whole array. The gradient of `block` is summed over all replicas."""
    group = Group.of(replicas, split.ways)
    whole = ops.all_gather(shared_by_copies(block, group), group, split.axis)
    return group.agreed(lax.slice_in_dim(whole, 0, split.length, axis=split.axis))


def sum_and_take(whole: jax.Array, split: Split, replicas: ReplicaMesh) -> jax.Array:
    """This replica's block of the sum of all replicas' arrays."""
    group = Group.of(replicas, split.ways)
    padded = _padded(whole, split)
    if replicas.platform == "cpu" and replicas.hosts.count > 1:
        # The same bytes travel, but gloo does this faster than its own reduce-scatter.
        parts = ops.all_to_all(padded, group, split.axis, split.axis)
        block = functools.reduce(lax.add, jnp.split(parts, split.ways, split.axis))
    else:
        block = ops.reduce_scatter(ReduceOp.SUM, padded, group, split.axis)
    return ops.all_reduce(ReduceOp.SUM, block, group.across())


def shared_by_copies(block: jax.Array, group: Group) -> jax.Array:
    """`block`, with its gradient summed over the replicas that hold the same block."""
    return block if group.size == group.total else _summing_gradient(group.across(), block)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summing_gradient(copies: Group, block: jax.Array) -> jax.Array:
    return block


def _forward(copies: Group, block: jax.Array) -> tuple[jax.Array, None]:
    return block, None


def _backward(copies: Group, _: Any, gradient: jax.Array) -> tuple[jax.Array]:
    return (ops.all_reduce(ReduceOp.SUM, gradient, copies),)


_summing_gradient.defvjp(_forward, _backward)


def exact_share(total: jax.Array, replica: Any, count: int) -> jax.Array:
    """About `total / count`, such that all replicas' shares add up to exactly `total`."""
    if jnp.issubdtype(total.dtype, jnp.complexfloating):
        parts = (exact_share(part, replica, count) for part in (total.real, total.imag))
        return lax.complex(*parts)
    if not arrays.is_inexact(total.dtype):
        wide = total.astype(jnp.int32) if total.dtype.itemsize < 4 else total
        extra = replica < (wide % count).astype(jnp.int32)
        return (wide // count + extra).astype(total.dtype)
    # Shares that are whole multiples of the total's last bit add up without rounding.
    bits = jnp.finfo(total.dtype).nmant + 1
    fraction, exponent = jnp.frexp(total.astype(ops.accumulator_dtype(total.dtype)))
    units = (fraction * 2.0**bits).astype(jnp.int64 if bits > 31 else jnp.int32)
    share = jnp.ldexp(exact_share(units, replica, count) / 2.0**bits, exponent)
    return jnp.where(jnp.isfinite(total), share, total).astype(total.dtype)

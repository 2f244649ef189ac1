"""Sums many arrays with few collectives."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core.enums import ReduceOp

# Above this size, copying an array into a bucket costs more than a collective of its own.
SMALL_BYTES = 256 << 10
# A full bucket can be on the wire while the backward pass computes the next one.
BUCKET_BYTES = 4 << 20


def buckets_of(values: Sequence[jax.Array]) -> list[list[int]]:
    """Groups the indices of small arrays of one dtype, last first, as gradients become ready."""
    buckets: list[list[int]] = []
    filling: dict[jnp.dtype, tuple[list[int], int]] = {}
    for index, x in reversed(list(enumerate(values))):
        size = x.size * x.dtype.itemsize
        if size > SMALL_BYTES:
            buckets.append([index])
            continue
        bucket, held = filling.get(x.dtype, ([], 0))
        if not bucket or held + size > BUCKET_BYTES:
            bucket, held = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[x.dtype] = bucket, held + size
    return buckets


def pack(values: Sequence[jax.Array]) -> jax.Array:
    return lax.concatenate([lax.reshape(x, (x.size,)) for x in values], 0)


def unpack(
    packed: jax.Array, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]
) -> list[jax.Array]:
    ends = itertools.accumulate(sizes)
    return [
        lax.reshape(lax.slice(packed, (end - size,), (end,)), shape)
        for shape, size, end in zip(shapes, sizes, ends)
    ]


def sum_all(values: Sequence[jax.Array], group: Group) -> list[jax.Array]:
    """The all-reduced sum of each array."""
    mesh = jax.sharding.get_abstract_mesh()
    # Packing would gather arrays that the compiler keeps sharded over the mesh's other axes.
    if group.size == 1 or len(mesh.manual_axes) < len(mesh.axis_names):
        return [ops.all_reduce(ReduceOp.SUM, x, group) for x in values]
    sums = list(values)
    for bucket in buckets_of(values):
        members = [values[i] for i in bucket]
        if len(members) == 1:
            results = [ops.all_reduce(ReduceOp.SUM, members[0], group)]
        else:
            total = ops.all_reduce(ReduceOp.SUM, pack(members), group)
            results = unpack(total, [x.shape for x in members], [x.size for x in members])
        for index, result in zip(bucket, results):
            sums[index] = result
    return sums

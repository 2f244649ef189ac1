"""Sums many arrays with few collectives."""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core.arrays import Shape
from replicax.core.enums import ReduceOp

# From this size on, copying an array into a bucket costs more than handling it on its own.
LARGE_BYTES = 256 << 10
# A full bucket can be on the wire while the backward pass computes the next one.
BUCKET_BYTES = 4 << 20


def bytes_of(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def buckets_of(numbered: Iterable[tuple[int, Any]]) -> list[list[int]]:
    """Groups the numbers of small arrays of one dtype, last first, as gradients become ready."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, x in reversed(list(numbered)):
        size = bytes_of(x)
        if not 0 < size < LARGE_BYTES:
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
    return lax.concatenate([lax.reshape(x, (np.size(x),)) for x in values], 0)


def unpack(packed: jax.Array, shapes: Sequence[Shape]) -> list[jax.Array]:
    return list(map(lax.reshape, lax.split(packed, list(map(math.prod, shapes))), shapes))


def member(packed: jax.Array, start: int, shape: Shape, platform: str) -> jax.Array:
    """One array of a pack."""
    size = math.prod(shape)
    if platform != "cpu" or not size:
        return lax.reshape(lax.slice(packed, (start,), (start + size,)), shape)
    # XLA compiles equal kernels once. With the offset in its code, each layer's would differ.
    hidden = lax.optimization_barrier(np.uint32(start))
    return lax.reshape(lax.dynamic_slice(packed, (hidden,), (size,)), shape)


def starts_of(shapes: Sequence[Shape]) -> list[int]:
    return [0, *itertools.accumulate(map(math.prod, shapes[:-1]))]


def sum_all(
    values: Sequence[jax.Array], group: Group, whole_on_devices: Container[int] = ()
) -> list[jax.Array]:
    """The all-reduced sum of each array.

    A bucket would gather an array that the compiler shards over the mesh's other axes. On such a
    mesh, only scalars and the arrays whose numbers are in `whole_on_devices` share buckets.
    """
    if group.size == 1:
        return [ops.all_reduce(ReduceOp.SUM, x, group) for x in values]
    sums, has_other_axes = list(values), ops.has_automatic_axes()
    shared = {
        i: x
        for i, x in enumerate(values)
        if not has_other_axes or not x.ndim or i in whole_on_devices
    }
    for bucket in buckets_of(shared.items()) + [[i] for i in range(len(sums)) if i not in shared]:
        members = [values[i] for i in bucket]
        if len(members) == 1:
            results = [ops.all_reduce(ReduceOp.SUM, members[0], group)]
        else:
            total = ops.all_reduce(ReduceOp.SUM, pack(members), group)
            results = unpack(total, [x.shape for x in members])
        for index, result in zip(bucket, results):
            sums[index] = result
    return sums

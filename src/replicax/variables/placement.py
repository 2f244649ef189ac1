"""Chooses an array's layout from its partitioner and from the sharding that it came with."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.context import warn
from replicax.core.devices import DeviceLike, resolve_devices
from replicax.core.mesh import MeshAxis, ReplicaMesh
from replicax.variables import partitioners
from replicax.variables.layout import Layout
from replicax.variables.partitioners import (
    AnyPartitioner,
    Choice,
    ChosenSpec,
    FullyShardedPartitioner,
)

_NO_SPEC = PartitionSpec()


def choose_layout(
    path: jax.tree_util.KeyPath,
    shape: Shape,
    dtype: np.dtype,
    partitioner: AnyPartitioner | Choice,
    replicas: ReplicaMesh | None,
    given: PartitionSpec = _NO_SPEC,
) -> Layout:
    """The layout of the array at `path` of a pytree, which came sharded as `given`.

    It keeps `given`, except that a partitioner's own counts decide the sharding over replicas.
    For an array that cannot be padded, use `unpadded(layout, choice).sharding(replicas)`.
    """
    name = partitioners.path_text(path)
    partitioner = partitioners.choice_for(partitioner, name, shape, dtype)
    if isinstance(partitioner, ChosenSpec):
        (given, name), partitioner = partitioner, None
    if replicas is None:
        counts = partitioners.shard_counts(partitioner, shape, dtype, 1)
        return Layout(shape, dtype, shard_counts=counts)
    layout = Layout.of(shape, dtype, given, replicas, repr(name) if name else "the array")
    takes_any_axis = partitioner is None or (
        isinstance(partitioner, FullyShardedPartitioner) and partitioner.num_shards is None
    )
    if layout.sharded_dims and takes_any_axis and 0 not in shape and not arrays.is_key(dtype):
        return layout
    layout = Layout.of(shape, dtype, replicas.on_other_axes(given), replicas)
    taken = [axis for axis, axes in enumerate(layout.spec) if axes]
    counts = partitioners.shard_counts(partitioner, shape, dtype, replicas.size, taken)
    if 0 not in shape:
        layout = layout.sharded_over(_sub_axes_for(counts, replicas))
    return dataclasses.replace(layout, shard_counts=counts)


def unpadded(layout: Layout, choice: Choice) -> Layout:
    """`layout.without_padding()`, with a warning if that departs from a rule."""
    nearest = layout.without_padding()
    if isinstance(choice, ChosenSpec) and layout.is_padded:
        warn(
            f"{choice.spec} does not divide the shape {layout.shape} of {choice.path!r}, so the "
            f"array gets fewer shards and takes more memory. Give it the shape "
            f"{layout.padded_shape}, or shard another dimension."
        )
    return nearest


def per_replica_layout(
    shape: Shape, dtype: np.dtype, replicas: ReplicaMesh | None, given: PartitionSpec
) -> Layout:
    """The layout of an array of which each replica has its own, whole copy."""
    layout = Layout(shape, dtype)
    if replicas is not None:
        layout = Layout.of(shape, dtype, replicas.on_other_axes(given), replicas).without_padding()
    return dataclasses.replace(layout, per_replica=True)


def _sub_axes_for(counts: Shape, replicas: ReplicaMesh) -> dict[int, MeshAxis]:
    """Turns shard counts into sub-axes of the replicas, so that any device count will do.

    In turn, each dimension takes the smallest divisor of the replicas that are left that has room
    for its shards, or else all of them. Neighbours hold the array once, and the rest hold copies.
    """
    sizes, left = [], replicas.size
    for count in counts:
        sizes.append(next((n for n in range(count, left) if left % n == 0), left))
        left //= sizes[-1]
    return {
        axis: replicas.sub_axis(size, stride=math.prod(sizes[axis + 1 :]))
        for axis, size in enumerate(sizes)
        if size > 1
    }


def sharding_for(
    partitioner: AnyPartitioner,
    shape: Sequence[int],
    dtype: DTypeLike,
    devices: Iterable[DeviceLike] | None = None,
) -> NamedSharding:
    """The partitioner's choice as a sharding for plain JAX code.

    Args:
        partitioner: Gives the shard counts.
        shape: The array's shape.
        dtype: The array's dtype.
        devices: By default all devices.

    Returns:
        A sharding with exactly the partitioner's shards.

    Raises:
        ValueError: If the shards do not divide the devices or the array.

    >>> rx.sharding_for(rx.FixedShardsPartitioner(2), (8, 16), jnp.float32).shard_shape((8, 16))
    (4, 16)
    """
    partitioners.require_partitioner(partitioner, "partitioner")
    replicas = ReplicaMesh.over(jax.devices() if devices is None else resolve_devices(devices))
    layout = choose_layout((), tuple(shape), arrays.as_dtype(dtype), partitioner, replicas)
    count = math.prod(layout.shard_counts)
    if replicas.size % count:
        raise ValueError(
            f"{count} shards do not divide {replicas.size} devices. Pass a multiple of {count} "
            "devices, or use an `rx.Variable`, which takes any count."
        )
    for dim in layout.sharded_dims:
        if dim.is_padded:
            raise ValueError(
                f"{dim.num_shards} shards do not divide the length {dim.length} of axis "
                f"{dim.axis}. Pad the array, or use an `rx.Variable`, which pads it inside."
            )
    return layout.sharding(replicas)

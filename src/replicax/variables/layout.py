"""How one array of a Variable lies on the replicas."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.devices import DeviceLike, resolve_devices
from replicax.core.mesh import ReplicaMesh
from replicax.variables import partitioners


@dataclasses.dataclass(frozen=True)
class Split:
    """An axis of `length`, padded at its end and cut into `ways` equal blocks.

    Replica i holds block `i % ways`, so each run of `ways` replicas holds the array once.
    """

    axis: int
    length: int
    ways: int

    @property
    def block_length(self) -> int:
        return -(-self.length // self.ways)

    @property
    def padded_length(self) -> int:
        return self.block_length * self.ways

    @property
    def is_padded(self) -> bool:
        return self.padded_length != self.length

    def rows_of(self, replica: int) -> range:
        """The real indices, along the axis, in this replica's block."""
        start = replica % self.ways * self.block_length
        return range(min(start, self.length), min(start + self.block_length, self.length))


@dataclasses.dataclass(frozen=True)
class Layout:
    """One array's logical shape, and whether replicas hold it whole, in blocks, or each their own.

    A storage stores the blocks of all replicas as one array: side by side along a split axis, or
    stacked on a new leading axis if `per_replica`.
    """

    shape: Shape
    dtype: Any
    split: Split | None = None
    per_replica: bool = False
    model_spec: tuple[Any, ...] = ()  # Sharding over the mesh axes that are left to the compiler.
    shard_axis: int = 0  # With `num_shards`: the partitioner's answer, whatever the devices.
    num_shards: int = 1
    # Arrays with the same label ask to share a buffer. With no labels, sizes decide.
    pack: Any = dataclasses.field(default=None, compare=False)

    @property
    def is_mirrored(self) -> bool:
        return self.split is None and not self.per_replica

    @property
    def block_shape(self) -> Shape:
        """The shape that one replica sees."""
        return self._with_blocks(1)

    @property
    def padded_shape(self) -> Shape:
        return self._with_blocks(self.split.ways) if self.split else self.shape

    def stored_shape(self, replicas: ReplicaMesh) -> Shape:
        return (
            (replicas.size, *self.shape) if self.per_replica else self._with_blocks(replicas.size)
        )

    def _with_blocks(self, count: int) -> Shape:
        if self.split is None:
            return self.shape
        return arrays.with_length(self.shape, self.split.axis, self.split.block_length * count)

    def _spec(self, axes: tuple[str, ...], model_spec: Sequence[Any]) -> PartitionSpec:
        entries = list(model_spec)
        if self.per_replica:
            return PartitionSpec(axes, *entries)
        if self.split:
            entries += [None] * (self.split.axis + 1 - len(entries))
            model = entries[self.split.axis] or ()
            entries[self.split.axis] = axes + ((model,) if isinstance(model, str) else model)
        return PartitionSpec(*entries)

    def replica_spec(self, replicas: ReplicaMesh) -> PartitionSpec:
        """The stored array's spec for `shard_map`."""
        return self._spec(replicas.axes, ())

    def stored_sharding(self, replicas: ReplicaMesh) -> NamedSharding:
        if self.is_mirrored and not self.model_spec:
            return replicas.replicated
        return NamedSharding(replicas.mesh, self._spec(replicas.axes, self.model_spec))

    def sharding(self, replicas: ReplicaMesh) -> NamedSharding:
        """The same placement, described for an array of `padded_shape`."""
        if self.split is None or self.split.ways == replicas.size:
            return self.stored_sharding(replicas)
        grid = replicas.grid.reshape(-1, self.split.ways, *replicas.grid.shape[1:])
        mesh = Mesh(grid, ("copy", "shard", *replicas.other_axes))
        return NamedSharding(mesh, self._spec(("shard",), self.model_spec))


def plan_layout(
    shape: Shape,
    dtype: Any,
    partitioner: Any,
    replicas: ReplicaMesh | None,
    model_spec: tuple[Any, ...],
) -> Layout:
    """Splits an array over the smallest divisor of the replica count with room for its shards."""
    taken = [axis for axis, entry in enumerate(model_spec) if entry]
    size = replicas.size if replicas else 1
    axis, count = partitioners.choose_shards(partitioner, shape, dtype, size, taken)
    ways = next((n for n in range(count, size) if size % n == 0), size)
    split = Split(axis, shape[axis], ways) if ways > 1 and 0 not in shape else None
    layout = Layout(shape, dtype, split, False, model_spec, axis, count)
    if replicas and split and axis in taken:
        try:
            layout.stored_sharding(replicas).shard_shape(layout.stored_shape(replicas))
        except ValueError:
            raise ValueError(
                f"Axis {axis} of shape {shape} is sharded over {model_spec[axis]!r}, and cannot "
                f"also be split {ways} ways. Partition another axis."
            ) from None
    return layout


def sharding_for(
    partitioner: partitioners.Partitioner,
    shape: Sequence[int],
    dtype: Any,
    devices: Iterable[DeviceLike] | None = None,
) -> NamedSharding:
    """The partitioner's choice as a sharding for plain JAX code, over `devices` or all devices.

    It is exact: the shard count must divide both the device count and the axis.

    >>> rx.sharding_for(rx.FixedShardsPartitioner(2), (8, 16), jnp.float32).shard_shape((8, 16))
    (4, 16)
    """
    partitioners.require_partitioner(partitioner, "partitioner")
    replicas = ReplicaMesh.over(jax.devices() if devices is None else resolve_devices(devices))
    dtype = dtype if hasattr(dtype, "name") else np.dtype(dtype)
    layout = plan_layout(tuple(shape), dtype, partitioner, replicas, ())
    count = layout.num_shards
    if replicas.size % count:
        raise ValueError(
            f"{count} shards do not divide {replicas.size} devices. Pass a multiple of {count} "
            "devices, or use an `rx.Variable`, which takes any count."
        )
    if layout.split and layout.split.is_padded:
        raise ValueError(
            f"{count} shards do not divide the length {layout.split.length} of axis "
            f"{layout.split.axis}. Pad the array, or use an `rx.Variable`, which pads it inside."
        )
    return layout.sharding(replicas)

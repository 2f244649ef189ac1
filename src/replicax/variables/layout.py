"""Where an array lies on a mesh: a PartitionSpec, with padding where a length does not divide."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.mesh import MeshAxis, ReplicaMesh, axis_names_in
from replicax.variables.partitioners import require_rank


@dataclasses.dataclass(frozen=True)
class DimSharding:
    """What a step must know of a dimension that is sharded over the replicas."""

    axis: int
    length: int
    shard_length: int  # With padding, which lies at the end of the whole dimension.
    mesh_axes: tuple[MeshAxis, ...]  # Sub-axes of the replicas, the slowest first.

    @property
    def num_shards(self) -> int:
        return math.prod(axis.size for axis in self.mesh_axes)

    @property
    def padded_length(self) -> int:
        return self.shard_length * self.num_shards

    @property
    def is_padded(self) -> bool:
        return self.padded_length != self.length

    def indices_on(self, replica: int) -> range:
        """The indices that this replica holds, without padding."""
        shard = 0
        for axis in self.mesh_axes:
            shard = shard * axis.size + replica // axis.stride % axis.size
        return range(self.length)[shard * self.shard_length : (shard + 1) * self.shard_length]


DimShardings: TypeAlias = tuple[DimSharding, ...]


def shard_shape_of(shape: Shape, dims: DimShardings) -> Shape:
    """The shape of one replica's shard of an array."""
    lengths = {dim.axis: dim.shard_length for dim in dims}
    return tuple(lengths.get(axis, length) for axis, length in enumerate(shape))


def whole_shape_of(shard_shape: Shape, dims: DimShardings) -> Shape:
    """Undoes `shard_shape_of`."""
    lengths = {dim.axis: dim.length for dim in dims}
    return tuple(lengths.get(axis, length) for axis, length in enumerate(shard_shape))


@dataclasses.dataclass(frozen=True)
class Layout:
    """One array's shape and dtype, and the mesh axes over which each dimension is sharded.

    `spec` is a PartitionSpec whose names are resolved to sizes. The library shards over the
    replicas itself, and the compiler over any other axes. So the array has four shapes:

    - `shape`, which users see.
    - `padded_shape`, which divides evenly over the devices. It goes with `sharding`.
    - `shard_shape`, which one replica sees in a step.
    - `stored_shape`, which programs take. It goes with `stored_sharding`. `shard_map` cannot name
      a sub-axis, so all replicas' shards lie end to end along the first sharded dimension, in the
      same device buffers as the padded array's. `per_replica` copies are stacked on a new axis.
    """

    shape: Shape
    dtype: np.dtype
    spec: tuple[tuple[MeshAxis, ...], ...] = ()
    per_replica: bool = False
    # The partitioner's answer, which fixes `Variable.shards` whatever the devices.
    shard_counts: Shape = ()
    # Arrays with the same label ask to share a buffer. With no labels, sizes decide.
    pack: Hashable = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        shape: Shape,
        dtype: DTypeLike,
        spec: PartitionSpec,
        replicas: ReplicaMesh,
        name: str = "the array",
    ) -> "Layout":
        """Resolves a spec. Within one dimension, the replicas' axes become the slowest."""
        names = [axis for entry in spec for axis in axis_names_in(entry)]
        require_rank(spec, shape, name)
        known = replicas.mesh.axis_names
        for axis in names:
            if axis not in known or names.count(axis) > 1:
                fault = "repeats the axis" if axis in known else "names the unknown axis"
                raise ValueError(
                    f"{spec} does not fit the mesh for {name}: it {fault} {axis!r}. Use each of "
                    f"the mesh's axes {known} at most once, or add an axis to the strategy's "
                    "`mesh`, where its size may be 1."
                )
        resolved = tuple(replicas.resolve(axis_names_in(entry)) for entry in spec)
        layout = cls(shape, dtype, resolved if any(resolved) else ())  # type: ignore[arg-type]
        counts = {dim.axis: min(dim.num_shards, dim.length) for dim in layout.sharded_dims}
        shard_counts = tuple(counts.get(axis, 1) for axis in range(len(shape))) if counts else ()
        return dataclasses.replace(layout, shard_counts=shard_counts)

    def axes_of(self, axis: int) -> tuple[MeshAxis, ...]:
        """The mesh axes over which one dimension is sharded."""
        return self.spec[axis] if axis < len(self.spec) else ()

    def sharded_over(self, replica_axes: dict[int, MeshAxis]) -> "Layout":
        """This layout, with some dimensions sharded over sub-axes of the replicas as well."""
        spec = tuple(
            ((replica_axes[axis],) if axis in replica_axes else ()) + self.axes_of(axis)
            for axis in range(max(len(self.spec), max(replica_axes, default=-1) + 1))
        )
        return dataclasses.replace(self, spec=spec)

    def without_padding(self) -> "Layout":
        """The nearest layout that needs no padding: it has fewer shards where it must."""
        spec = []
        for length, axes in zip(self.shape, self.spec):
            kept: list[MeshAxis] = []
            for axis in reversed(axes):
                size = math.gcd(axis.size, length // math.prod(each.size for each in kept))
                if size == axis.size or (size > 1 and axis.counts_replicas):
                    kept.insert(0, dataclasses.replace(axis, size=size))
            spec.append(tuple(kept))
        return dataclasses.replace(self, spec=tuple(spec) if any(spec) else ())

    @functools.cached_property
    def padded_shape(self) -> Shape:
        counts = (math.prod(x.size for x in self.axes_of(i)) for i in range(len(self.shape)))
        return tuple(-(-length // count) * count for length, count in zip(self.shape, counts))

    @functools.cached_property
    def sharded_dims(self) -> DimShardings:
        """The dimensions that are sharded over the replicas."""
        return tuple(
            DimSharding(i, self.shape[i], self.padded_shape[i] // math.prod(x.size for x in on), on)
            for i, axes in enumerate(self.spec)
            if (on := tuple(axis for axis in axes if axis.counts_replicas))
        )

    @property
    def shard_shape(self) -> Shape:
        return shard_shape_of(self.shape, self.sharded_dims)

    @property
    def is_padded(self) -> bool:
        return self.padded_shape != self.shape

    @property
    def is_mirrored(self) -> bool:
        """Whether all replicas hold the same. The other mesh axes may still shard it."""
        return not self.sharded_dims and not self.per_replica

    @property
    def is_stored_whole(self) -> bool:
        """Whether the stored array is the value itself."""
        return self.is_mirrored and not self.is_padded

    @property
    def uses_other_axes(self) -> bool:
        return any(not axis.counts_replicas for axes in self.spec for axis in axes)

    def is_stored_as_padded(self, replicas: ReplicaMesh) -> bool:
        """Whether the stored array and the padded one are the same."""
        sizes = [axis.size for dim in self.sharded_dims for axis in dim.mesh_axes]
        return sizes in ([], [replicas.size]) and not self.per_replica

    def stored_shape(self, replicas: ReplicaMesh) -> Shape:
        shape = shard_shape_of(self.padded_shape, self.sharded_dims)
        if self.per_replica:
            return (replicas.size, *shape)
        for dim in self.sharded_dims[:1]:
            shape = arrays.with_length(shape, dim.axis, dim.shard_length * replicas.size)
        return shape

    def replica_spec(self, replicas: ReplicaMesh) -> PartitionSpec:
        """The stored array's spec for `shard_map`."""
        if self.is_mirrored:
            return PartitionSpec()
        first = 0 if self.per_replica else self.sharded_dims[0].axis
        return PartitionSpec(*[None] * first, replicas.axes)

    def stored_sharding(self, replicas: ReplicaMesh) -> NamedSharding:
        if not self.spec and not self.per_replica:
            return replicas.replicated
        others = [tuple(x.name for x in axes if not x.counts_replicas) for axes in self.spec]
        entries = itertools.zip_longest(
            self.replica_spec(replicas), [()] * self.per_replica + others
        )
        spec = (axis_names_in(manual) + axis_names_in(other) or None for manual, other in entries)
        return NamedSharding(replicas.mesh, PartitionSpec(*spec))

    def sharding(self, replicas: ReplicaMesh) -> NamedSharding:
        """The placement of an array of `padded_shape`, or of stacked `per_replica` copies."""
        if self.per_replica or self.is_stored_as_padded(replicas):
            return self.stored_sharding(replicas)
        sub_axes = [axis for dim in self.sharded_dims for axis in dim.mesh_axes]
        mesh, names = _mesh_that_names(sub_axes, replicas)
        spec = (sum((names.get(x, (x.name,)) for x in axes), ()) or None for axes in self.spec)
        return NamedSharding(mesh, PartitionSpec(*spec))


def _mesh_that_names(
    sub_axes: list[MeshAxis], replicas: ReplicaMesh
) -> tuple[Mesh, dict[MeshAxis, tuple[str, ...]]]:
    """A mesh with names for these sub-axes: the replicas' own, or a finer one on its devices."""
    own = {name: replicas.resolve((name,)) for name in replicas.axes}
    names = {
        sub: tuple(
            name
            for name, axes in own.items()
            if axes and sub.stride <= axes[0].stride < sub.stride * sub.size
        )
        for sub in sub_axes
    }
    if all(replicas.resolve(names[sub]) == (sub,) for sub in sub_axes):
        return replicas.mesh, names
    factors = sorted([*sub_axes, *replicas.complement(sub_axes)], key=lambda axis: -axis.stride)
    names = {axis: (f"{'_'.join(replicas.axes)}_{i}",) for i, axis in enumerate(factors)}
    # One program needs one order of devices, so the new axes take the place of the replicas'.
    at, others = min(map(replicas.mesh.axis_names.index, replicas.axes)), replicas.other_axes
    grid = np.moveaxis(replicas.grid, 0, at)
    grid = grid.reshape(*grid.shape[:at], *(x.size for x in factors), *grid.shape[at + 1 :])
    return Mesh(grid, (*others[:at], *sum(names.values(), ()), *others[at:])), names

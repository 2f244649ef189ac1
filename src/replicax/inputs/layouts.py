"""Which rows of a step's batches go to which replica, and how they get there."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.core.values import ReplicaSpec
from replicax.inputs.batches import HostBatch, LeafTypes, leaf_paths

Batches = Sequence[HostBatch | None]


class StepLayout:
    """The structure of one step's input, and each leaf's shape on each replica."""

    def __init__(
        self, replicas: ReplicaMesh, tree: PyTreeDef, specs: Sequence[ReplicaSpec]
    ) -> None:
        self.replicas, self.tree, self.specs = replicas, tree, specs

    def _shards(self, leaves: Sequence[Any], axis: int) -> Callable[[int], Any]:
        """A function from a replica's id to its shard. `leaves` has one leaf of each batch."""
        raise NotImplementedError

    @outside_user_mesh
    def place(self, batches: Batches) -> Any:
        """One step's input on the devices: PerReplicas, or plain arrays with one replica."""
        placed = []
        for index, spec in enumerate(self.specs):
            shards = self._shards([batch and batch.leaves[index] for batch in batches], 0)
            array = self._on_devices(shards, spec.padded_shape, spec.dtype)
            placed.append(spec.wrap(array) if self.replicas.size > 1 else array)
        return self.tree.unflatten(placed)

    @outside_user_mesh
    def place_stacked(self, steps: Sequence[Batches], length: int) -> list[jax.Array]:
        """Each leaf of several steps, with an axis of `length` steps after the replica axis."""
        placed = []
        for index, spec in enumerate(self.specs):
            stacks = [
                each[0] and _stack([batch.leaves[index] for batch in each]) for each in zip(*steps)
            ]
            shards = self._shards(stacks, 1)
            placed.append(self._on_devices(shards, (length, *spec.padded_shape), spec.dtype))
        return placed

    def abstract(self) -> Any:
        """Like `place`, with no data."""
        types = [jax.ShapeDtypeStruct(spec.padded_shape, spec.dtype) for spec in self.specs]
        if self.replicas.size > 1:
            return self.tree.unflatten([spec.wrap(x) for spec, x in zip(self.specs, types)])
        return self.tree.unflatten(types)

    def _on_devices(
        self, shard_of: Callable[[int], Any], shape: arrays.Shape, dtype: Any
    ) -> jax.Array:
        def padded(replica: int) -> Any:
            shard = shard_of(replica)
            if shard is None or not shard.size:
                return (jnp if arrays.is_key(dtype) else np).zeros(shape, dtype)
            return shard if shard.shape == shape else arrays.pad_to(shard, shape)

        replicas = self.replicas
        if replicas.size == 1:
            # Either sharding is whole. That of rows tells `strategy.jit` that this is a batch.
            return jax.make_array_from_callback(shape, replicas.split, lambda _: padded(0))

        def on_device(index: Any) -> Any:
            return padded(index[0].start)[None]

        return jax.make_array_from_callback((replicas.size, *shape), replicas.split, on_device)


def _stack(leaves: Sequence[Any]) -> Any:
    if all(type(leaf) is np.ndarray for leaf in leaves):
        return np.concatenate(leaves).reshape(len(leaves), *leaves[0].shape)
    return jnp.stack(leaves)


class SplitLayout(StepLayout):
    """One global batch, whose rows are split in order and as evenly as possible."""

    def __init__(self, replicas: ReplicaMesh, tree: PyTreeDef, types: LeafTypes) -> None:
        sizes = arrays.balanced_sizes(types[0][0][0], replicas.size)
        specs = [
            ReplicaSpec.of(replicas, [(size, *shape[1:]) for size in sizes], dtype)
            for shape, dtype in types
        ]
        super().__init__(replicas, tree, specs)
        ends = itertools.accumulate(sizes)
        self._rows = [slice(end - size, end) for size, end in zip(sizes, ends)]

    def _shards(self, leaves: Sequence[Any], axis: int) -> Callable[[int], Any]:
        (leaf,), rows = leaves, self._rows
        if axis:
            return lambda replica: leaf[:, rows[replica]]
        return lambda replica: leaf[rows[replica]]


class WholeLayout(StepLayout):
    """A whole batch for each replica. A replica whose types are None gets a batch of no rows."""

    def __init__(
        self, replicas: ReplicaMesh, tree: PyTreeDef, types: Sequence[LeafTypes | None]
    ) -> None:
        first = next(each for each in types if each)
        empty = tuple(((0, *shape[1:]), dtype) for shape, dtype in first)
        specs = []
        for index, on_replicas in enumerate(zip(*[each or empty for each in types])):
            if len({(len(shape), dtype) for shape, dtype in on_replicas}) > 1:
                found = dict.fromkeys(arrays.describe(*each) for each in on_replicas)
                raise ValueError(
                    f"In one step {leaf_paths(tree)[index]} is {' and '.join(found)} on different "
                    "replicas. Lengths may differ, but give all the same dtype and number of axes."
                )
            shapes = [shape for shape, _ in on_replicas]
            specs.append(ReplicaSpec.of(replicas, shapes, first[index][1]))
        super().__init__(replicas, tree, specs)
        self.is_even = all(spec.is_even for spec in specs)

    def _shards(self, leaves: Sequence[Any], axis: int) -> Callable[[int], Any]:
        return dict(zip(self.replicas.local_devices, leaves)).__getitem__

"""Which rows of a step's batches go to which replica, and how they get there."""

import ast
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from replicax.core import arrays, jax_compat
from replicax.core.host_columns import CommonName, HostColumn
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.core.values import PerReplica, ReplicaSpec
from replicax.inputs.batches import HostBatch, LeafTypes, leaf_paths, rows_of
from replicax.inputs.leaves import HOST_COLUMN, HostType, LeafType

Batches = Sequence[HostBatch | None]
_FLAGS = {HostType("True"), HostType("False")}
# The single numbers of batches that were dealt whole, and which replicas had a batch.
dealt_numbers: weakref.WeakKeyDictionary[PerReplica, Sequence[bool]] = weakref.WeakKeyDictionary()


class StepLayout:
    """The structure of one step's input, and each leaf's shape on each replica.

    A leaf that stays on the host, or goes whole to every replica, has None for its spec.
    """

    warning: str | None = None  # For the user who takes a step with this layout.

    def __init__(
        self, replicas: ReplicaMesh, tree: PyTreeDef, specs: Sequence[ReplicaSpec | None]
    ) -> None:
        self.replicas, self.tree, self.specs = replicas, tree, specs
        self._placers: dict[tuple[arrays.Shape, Any], _Placer] = {}

    def _shards(self, leaves: Sequence[Any], axis: int, dtype: Any) -> Callable[[int], Any]:
        """A function from a replica's id to its shard. `leaves` has one leaf of each batch."""
        raise NotImplementedError

    def _on_host(self, index: int, batches: Batches) -> Any:
        """The value of a leaf that has no spec."""
        raise NotImplementedError

    @outside_user_mesh
    def place(self, batches: Batches) -> Any:
        """One step's input on the devices: PerReplicas, or plain arrays with one replica."""
        placed = []
        for index, spec in enumerate(self.specs):
            if spec is None:
                placed.append(self._on_host(index, batches))
                continue
            shards = self._shards(
                [batch and batch.leaves[index] for batch in batches], 0, spec.dtype
            )
            array = self._on_devices(shards, spec.padded_shape, spec.dtype)
            placed.append(spec.wrap(array) if self.replicas.size > 1 else array)
        return self.tree.unflatten(placed)

    @outside_user_mesh
    def place_stacked(self, steps: Sequence[Batches], length: int) -> list[jax.Array]:
        """Each array of several steps, with an axis of `length` steps after any replica axis."""
        placed = []
        for index, spec in enumerate(self.specs):
            if spec is None and not self._is_number(index):
                continue
            stacks = [
                each[0] and _stack([batch.leaves[index] for batch in each]) for each in zip(*steps)
            ]
            if spec is None:
                numbers = arrays.pad_to(arrays.as_array(stacks[0], "A number"), (length,))
                placed.append(self.replicas.place(numbers, self.replicas.replicated))
            else:
                shards = self._shards(stacks, 1, spec.dtype)
                placed.append(self._on_devices(shards, (length, *spec.padded_shape), spec.dtype))
        return placed

    def _is_number(self, index: int) -> bool:
        """Whether a leaf that has no spec is traced."""
        return False

    def abstract(self, batches: Batches) -> Any:
        """Like `place`, with no data on the devices."""
        values = []
        for index, spec in enumerate(self.specs):
            if spec is None:
                values.append(self._on_host(index, batches))
                continue
            array = jax.ShapeDtypeStruct(spec.padded_shape, spec.dtype)
            values.append(spec.wrap(array) if self.replicas.size > 1 else array)
        return self.tree.unflatten(values)

    def _on_devices(
        self, shard_of: Callable[[int], Any], shape: arrays.Shape, dtype: Any
    ) -> jax.Array:
        def padded(replica: int) -> Any:
            shard = shard_of(replica)
            if shard is None or not shard.size:
                return (jnp if arrays.is_key(dtype) else np).zeros(shape, dtype)
            return shard if shard.shape == shape else arrays.pad_to(shard, shape)

        if (placer := self._placers.get((shape, dtype))) is None:
            placer = self._placers[shape, dtype] = _Placer(self.replicas, shape)
        return placer(padded)


class _Placer:
    """Puts shards of one shape and dtype on their replicas.

    JAX's checks take longer than a small transfer, so only the first array goes through them.
    """

    def __init__(self, replicas: ReplicaMesh, shape: arrays.Shape) -> None:
        self._is_stacked = replicas.size > 1
        self._shape = (replicas.size, *shape) if self._is_stacked else shape
        # On one replica either is whole. That of rows tells `strategy.jit` that this is a batch.
        self._sharding = replicas.split if self._shape else replicas.replicated
        indices = self._sharding.addressable_devices_indices_map(self._shape)
        self._devices = list(indices)
        self._replica_ids = list(map(self._replica_at, indices.values()))
        self._put: Callable[[Sequence[np.ndarray]], jax.Array] | None = None

    def _replica_at(self, index: Any) -> int:
        return index[0].start if self._is_stacked else 0

    def __call__(self, shard_of: Callable[[int], Any]) -> jax.Array:
        shards = {
            i: shard_of(i)[None] if self._is_stacked else shard_of(i) for i in self._replica_ids
        }
        # Whether a wider type is kept depends on a setting that may differ between threads.
        is_plain = all(type(x) is np.ndarray and x.itemsize <= 4 for x in shards.values())
        if self._put and is_plain:
            return self._put([shards[i] for i in self._replica_ids])
        array = jax.make_array_from_callback(
            self._shape,
            self._sharding,
            lambda index: shards[self._replica_at(index)],
        )
        self._put = jax_compat.device_put_like(array, self._devices)
        return array


def _stack(leaves: Sequence[Any]) -> Any:
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return jnp.stack(leaves)
    if not np.ndim(leaves[0]):
        return np.array(leaves)
    return np.concatenate(leaves).reshape(len(leaves), *leaves[0].shape)


class SplitLayout(StepLayout):
    """One global batch, whose rows are split in order and as evenly as possible."""

    def __init__(self, replicas: ReplicaMesh, tree: PyTreeDef, types: LeafTypes) -> None:
        sizes = arrays.balanced_sizes(rows_of(types) or 0, replicas.size)
        specs = [
            ReplicaSpec.of(replicas, [(size, *shape[1:]) for size in sizes], dtype)
            if shape and dtype is not HOST_COLUMN
            else None
            for shape, dtype in types
        ]
        super().__init__(replicas, tree, specs)
        ends = itertools.accumulate(sizes)
        self._rows = [slice(end - size, end) for size, end in zip(sizes, ends)]
        self._dtypes = [dtype for _, dtype in types]

    def _shards(self, leaves: Sequence[Any], axis: int, dtype: Any) -> Callable[[int], Any]:
        (leaf,), rows = leaves, self._rows
        if axis:
            return lambda replica: leaf[:, rows[replica]]
        return lambda replica: leaf[rows[replica]]

    def _on_host(self, index: int, batches: Batches) -> Any:
        assert batches[0]
        leaf = batches[0].leaves[index]
        if self._dtypes[index] is not HOST_COLUMN:
            return leaf
        return HostColumn(self.replicas, {i: leaf[rows] for i, rows in enumerate(self._rows)})

    def _is_number(self, index: int) -> bool:
        return not isinstance(self._dtypes[index], HostType)


class WholeLayout(StepLayout):
    """A whole batch for each replica. A replica whose types are None gets a batch of no rows."""

    def __init__(
        self, replicas: ReplicaMesh, tree: PyTreeDef, types: Sequence[LeafTypes | None]
    ) -> None:
        super().__init__(replicas, tree, [])
        self._has_batch = [each is not None for each in types]
        self._by_leaf = list(zip(*filter(None, types)))  # Each leaf's types in the real batches.
        self._common: dict[int, bool | str] = {}  # Flags and names that all batches agree on.
        self.specs = [self._spec(index, found) for index, found in enumerate(self._by_leaf)]
        self._numbers = [i for i, spec in enumerate(self.specs) if spec and not spec.padded_shape]
        self.is_even = all(self._has_batch) and all(s is None or s.is_even for s in self.specs)
        if not all(self._has_batch) and not any(found[0][0] for found in self._by_leaf):
            self.warning = (
                "The data has ended for some replicas, and its batches are scalars, which cannot "
                "be empty. As in TensorFlow, those replicas get zeros, which a mean would count. "
                "Yield `x[None]`, or a multiple of the number of replicas."
            )

    def place(self, batches: Batches) -> Any:
        placed = super().place(batches)
        if self._numbers and self.replicas.size > 1:
            leaves = self.tree.flatten_up_to(placed)
            dealt_numbers.update({leaves[i]: self._has_batch for i in self._numbers})
        return placed

    def _spec(self, index: int, found: Sequence[LeafType]) -> ReplicaSpec | None:
        dtypes = {dtype for _, dtype in found}
        if all(isinstance(dtype, HostType) and not shape for shape, dtype in found):
            is_whole_batch = self.tree.num_nodes == 1
            name = found[0][1].name
            if len(dtypes) == 1 and not is_whole_batch and (dtypes <= _FLAGS or name[0] in "'\""):
                self._common[index] = ast.literal_eval(name)
            if index in self._common or not dtypes <= _FLAGS:
                return None
            return ReplicaSpec.of(self.replicas, [()] * self.replicas.size, np.dtype(bool))
        if len({(len(shape), dtype) for shape, dtype in found}) > 1:
            described = dict.fromkeys(arrays.describe(*each) for each in found)
            raise ValueError(
                f"In one step {leaf_paths(self.tree)[index]} is {' and '.join(described)} on "
                "different replicas. Lengths may differ, but give all the same dtype and number "
                "of axes."
            )
        shape, dtype = found[0]
        if dtype is HOST_COLUMN:
            return None
        if shape and not all(self._has_batch):
            shape = arrays.with_length(shape, int(self._is_edge_index(index)), 0)
        real = iter(found)
        shapes = [next(real)[0] if has_batch else shape for has_batch in self._has_batch]
        return ReplicaSpec.of(self.replicas, shapes, dtype)

    def _is_edge_index(self, index: int) -> bool:
        """Whether the leaf is a graph's edges as `[2, edges]`, which is empty as `[2, 0]`.

        To take two rows of tokens for that would make an idle replica count two rows. So it takes
        unrelated lengths, and either a telling name or numbers of nodes and edges that vary.
        """
        shapes = {shape for shape, _ in self._by_leaf[index]}
        is_pairs = all(len(shape) == 2 == shape[0] for shape in shapes)
        if not is_pairs or not jnp.issubdtype(self._by_leaf[index][0][1], jnp.integer):
            return False
        others = [
            {shape[0] for shape, _ in found}
            for i, found in enumerate(self._by_leaf)
            if i != index and found[0][0]
        ]
        name = leaf_paths(self.tree)[index].lower()
        if re.search("edge_?index", name):
            return True
        if re.search("edge|index", name) and shapes != {(2, 2)}:
            return any(lengths != {2} for lengths in others)
        return len(shapes) > 1 and {2} not in others and any(len(each) > 1 for each in others)

    def _shards(self, leaves: Sequence[Any], axis: int, dtype: Any) -> Callable[[int], Any]:
        by_replica = dict(zip(self.replicas.local_devices, leaves))

        def shard_of(replica: int) -> Any:
            x = by_replica[replica]
            # A Python number has no dtype yet, and a stack of them has 64 bits.
            return x if x is None or isinstance(x, jax.Array) else np.asarray(x, dtype)

        return shard_of

    def _on_host(self, index: int, batches: Batches) -> Any:
        common = self._common.get(index)
        if isinstance(common, bool):
            return common
        if common is not None:
            names = {i: [common] * has_batch for i, has_batch in enumerate(self._has_batch)}
            return CommonName.of(common, HostColumn(self.replicas, names))
        rows: dict[int, Any] = {}
        for replica, batch in zip(self.replicas.local_devices, batches):
            if batch is None:
                rows[replica] = []
            else:
                leaf = batch.leaves[index]
                rows[replica] = leaf if batch.types[index][1] is HOST_COLUMN else [leaf]
        return HostColumn(self.replicas, rows)

"""The arrays of a Variable, a pytree or an NNX object under their keys in a safetensors file."""

import abc
import collections
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from replicax.checkpoints.safetensors_files import row_spans
from replicax.core import arrays, nnx_graph
from replicax.core.array_paths import without_box_keys
from replicax.core.arrays import Shape
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.state_tree import StateTree
from replicax.core.trees import path_names
from replicax.multihost.startup import current_hosts
from replicax.variables import conversions
from replicax.variables.buffers import BufferStorage
from replicax.variables.storage import Region, SavedArray, state_lock
from replicax.variables.variable import Variable, is_stateful

# Gives the values of a region of one array, in its dtype and in memory of their own.
ReadRegion: TypeAlias = Callable[[Region], np.ndarray]

_ARRAYS = (*arrays.ARRAY_TYPES, jax.ShapeDtypeStruct)
# An array that spans hosts is gathered in parts of this size, since each device then holds one.
_GATHERED_BYTES = 512 << 20


class KeyedArrays(abc.ABC):
    """Arrays that are read and replaced together. Random keys appear as their bits."""

    keys: list[str]
    types: list[tuple[Shape, np.dtype]]
    hosts: Hosts

    @abc.abstractmethod
    def sources(self) -> Sequence[Callable[[], Iterable[np.ndarray]]]:
        """For each array, what brings it to the host, in consecutive parts."""

    @abc.abstractmethod
    def load(self, readers: Sequence[ReadRegion | None]) -> Callable[[], None]:
        """Reads those that have a reader. The function returned makes them take effect."""


class _VariableArrays(KeyedArrays):
    def __init__(self, path: KeyPath, variable: Variable) -> None:
        self._variable, storage = variable, variable._storage
        self.keys = [_key((*path, *p)) or variable.name for p in variable._structure.plain_paths]
        self.types = list(map(bits_type, storage.layouts))
        self.hosts = storage.owner.hosts if storage.owner else Hosts()

    def sources(self) -> Sequence[Callable[[], Iterable[np.ndarray]]]:
        storage = self._variable._storage
        if not isinstance(storage, BufferStorage):
            return [functools.partial(_assembled, x) for x in storage.snapshot(self.hosts, 0)]
        replicas = storage.replicas
        if replicas is None or any(layout.per_replica for layout in storage.layouts):
            values = storage.read()
        else:
            pairs = zip(storage.lend(), storage.layouts)
            values = [conversions.padded_view(x, layout, replicas) for x, layout in pairs]
        return [functools.partial(_parts, x, shape) for x, (shape, _) in zip(values, self.types)]

    def load(self, readers: Sequence[ReadRegion | None]) -> Callable[[], None]:
        storage = self._variable._storage
        skipped = [i for i, reader in enumerate(readers) if reader is None]
        if not skipped:
            return storage.load(lambda wanted: (readers[i](at) for i, at in wanted))  # type: ignore[misc]
        # A storage loads all its arrays. On devices the skipped ones are put back afterwards.
        on_devices = storage if isinstance(storage, BufferStorage) else None
        if on_devices and not on_devices.has_value and on_devices.deferred is None:
            raise ValueError(
                f"{self._variable.name} was made from shapes alone, so the skipped keys "
                f"{[self.keys[i] for i in skipped]!s:.200} would have no value. Give it an initial "
                "value, or keep those arrays in a Variable of their own."
            )
        old: Any = on_devices.lend() if on_devices else storage.snapshot(self.hosts, 0)

        def read(i: int, region: Region) -> np.ndarray:
            if reader := readers[i]:
                return reader(region)
            if on_devices:
                return np.zeros([span.stop - span.start for span in region], self.types[i][1])
            return old[i].read(region)

        replace = storage.load(lambda wanted: (read(*each) for each in wanted))

        def replace_all_but_skipped() -> None:
            with state_lock:
                replace()
                if on_devices:
                    pairs = enumerate(zip(old, on_devices.lend()))
                    on_devices.store([was if i in skipped else new for i, (was, new) in pairs])

        return replace_all_but_skipped


class _PlainArray(KeyedArrays):
    def __init__(self, path: KeyPath, leaves: list[Any], index: int) -> None:
        self._leaves, self._index = leaves, index
        self.keys, self.types = [_key(path)], [bits_type(leaves[index])]
        sharding = getattr(leaves[index], "sharding", None)
        self.hosts = current_hosts() if sharding and not sharding.is_fully_addressable else Hosts()

    def sources(self) -> Sequence[Callable[[], Iterable[np.ndarray]]]:
        if isinstance(x := self._leaves[self._index], jax.ShapeDtypeStruct):
            raise TypeError(f"{self.keys[0]!r} has a shape but no values. Give it some to save.")
        return [functools.partial(_parts, x, self.types[0][0])]

    def load(self, readers: Sequence[ReadRegion | None]) -> Callable[[], None]:
        (read,), old, (shape, _) = readers, self._leaves[self._index], self.types[0]
        assert read is not None
        sharding = getattr(old, "sharding", None)
        if sharding is None or not getattr(old, "committed", True):
            new: Any = read(tuple(slice(0, length) for length in shape))
            if not isinstance(old, np.ndarray | np.generic):
                new = from_bits(jax.device_put(new), old.dtype)
        else:
            holders, shards = collections.defaultdict(list), []
            for device, index in sharding.addressable_devices_indices_map(old.shape).items():
                spans = (*index, *[slice(None)] * (len(shape) - len(index)))
                holders[tuple(span.indices(n)[:2] for span, n in zip(spans, shape))].append(device)
            for bounds, devices in holders.items():
                values = read(tuple(slice(*ends) for ends in bounds))
                shards += [from_bits(jax.device_put(values, d), old.dtype) for d in devices]
                jax.block_until_ready(shards[-len(devices) :])  # Or host copies would pile up.
            new = jax.make_array_from_single_device_arrays(old.shape, sharding, shards)
        return functools.partial(self._leaves.__setitem__, self._index, new)


class KeyedTree:
    """Finds the arrays of what the user has passed, and gives it back with new ones."""

    def __init__(self, tree: Any, prefix: KeyPath = ()) -> None:
        self._tree, self._state = tree, StateTree.of(tree, is_stateful)
        self._leaves = list(self._state.leaves)
        self.groups: list[KeyedArrays] = []
        paths = without_box_keys(self._state.paths(), self._state.form.outer)
        for index, (path, leaf) in enumerate(zip(paths, self._leaves)):
            if isinstance(leaf, Variable):
                self.groups.append(_VariableArrays((*prefix, *path), leaf))
            elif is_stateful(leaf):
                self.groups += KeyedTree(dict(leaf.state_variables()), (*prefix, *path)).groups
            elif isinstance(leaf, _ARRAYS) and index not in self._random_state:
                self.groups.append(_PlainArray((*prefix, *path), self._leaves, index))

    @functools.cached_property
    def _random_state(self) -> set[int]:
        """The leaves of `nnx.Rngs`, which are no weights."""
        nnx, state = nnx_graph.loaded_nnx(), self._state
        if nnx is None:
            return set()
        boxes = state.enclosing(lambda node: isinstance(node, nnx.RngState))
        if state.graph is not None:
            holders = map(state.graph.holders.__getitem__, state.value_numbers())
            boxes[state.form.outer.num_leaves :] = holders
        return {i for i, box in enumerate(boxes) if isinstance(box, nnx.RngState)}

    @property
    def hosts(self) -> Hosts:
        return max((group.hosts for group in self.groups), key=lambda hosts: hosts.count)

    def types(self) -> dict[str, tuple[Shape, np.dtype]]:
        """Each array's shape and dtype, by its key."""
        found: dict[str, tuple[Shape, np.dtype]] = {}
        for group in self.groups:
            for key, kind in zip(group.keys, group.types):
                if key in found or key in ("", "__metadata__"):
                    raise ValueError(
                        f"The key {key!r} cannot name one array in a safetensors file. Put the "
                        "arrays in a dict, under keys that differ when they are joined by dots."
                    )
                found[key] = kind
        if not found:
            raise TypeError(
                f"{self._tree!r:.80} has no array. Pass a Variable, a pytree or an NNX object."
            )
        return found

    def updated(self) -> Any:
        """The tree with its loaded arrays: the same object, unless it is immutable."""
        tree, new = self._tree, self._state.update(self._leaves)
        if not isinstance(tree, MutableMapping | list):
            return new
        if any(isinstance(group, _PlainArray) for group in self.groups):
            _write_into(tree, new)
        return tree


def _write_into(old: Any, new: Any) -> None:
    for key in range(len(old)) if isinstance(old, list) else list(old):
        if type(old[key]) in (dict, list):
            _write_into(old[key], new[key])
        else:
            old[key] = new[key]


def _key(path: KeyPath) -> str:
    return ".".join(path_names(path))


def _assembled(saved: SavedArray) -> Iterator[np.ndarray]:
    whole = np.empty(saved.shape, saved.dtype)
    for region in saved.regions():
        whole[region] = saved.read(region)
    yield whole


def _parts(array: Any, shape: Shape) -> Iterator[np.ndarray]:
    """`array` on the host, cut to `shape`. If it spans hosts, all must take each part."""
    array = to_bits(array)
    if not isinstance(array, jax.Array):
        yield np.asarray(array, array.dtype.newbyteorder("="))
    elif array.is_fully_addressable or array.is_fully_replicated:
        # An array keeps the host copy that is made of it, so make it of a passing alias.
        shards = [shard.data for shard in array.addressable_shards]
        alias = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
        whole = np.asarray(alias)
        if whole.shape == shape:
            yield whole
        else:  # Row by row, since cropping all at once would copy it.
            cropped = whole[tuple(map(slice, shape))]
            yield from (
                cropped[start:stop] for start, stop in row_spans(shape, array.dtype, 1 << 20)
            )
    else:
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        gather = jax.jit(jax.lax.slice, static_argnums=(1, 2), out_shardings=everywhere)
        for start, stop in row_spans(shape, array.dtype, _GATHERED_BYTES):
            yield np.asarray(gather(array, (start, *[0] * len(shape[1:])), (stop, *shape[1:])))

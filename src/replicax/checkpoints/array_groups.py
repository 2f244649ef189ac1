"""Arrays that are saved and replaced together: those of a Variable, or those of a plain tree."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.core.enums import VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.key_bits import from_bits
from replicax.core.mesh import in_new_buffers, outside_user_mesh
from replicax.multihost.startup import current_hosts
from replicax.variables import snapshots
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.storage import ReadRegions, Region, SavedArray
from replicax.variables.variable import Variable

# The item's name, then the keys down to one array. An int is a place in a list or tuple.
ArrayPath: TypeAlias = tuple[str | int, ...]
Change: TypeAlias = Callable[[], None]

NUMBER_TYPES = (bool, int, float)


def array_name(path: ArrayPath) -> str:
    """Orbax's name for an array."""
    return ".".join(map(str, path))


def folder_name(name: str) -> str:
    """The folder of the array `name`. Orbax and TensorStore read a backslash as a slash."""
    return name.replace("\\", "/")


def path_of(keys: Iterable[Any]) -> ArrayPath:
    return tuple(
        key.idx
        if isinstance(key, jax.tree_util.SequenceKey)
        else jax.tree_util.keystr((key,), simple=True)
        for key in keys
    )


class ArrayGroup(abc.ABC):
    """`paths` and `layouts` have an entry for each array."""

    paths: Sequence[ArrayPath]
    layouts: Sequence[Layout]
    hosts: Hosts | None = None  # The processes that hold the arrays, where the arrays tell.

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """Each array's dtype and logical shape, by its name."""
        return {array_name(path): self._type(i) for i, path in enumerate(self.paths)}

    def _type(self, number: int) -> str:
        return arrays.describe(self.layouts[number].shape, self.layouts[number].dtype)

    @abc.abstractmethod
    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        """The present arrays, whatever is written or donated later."""

    @abc.abstractmethod
    def load(self, read: ReadRegions, numbers: Sequence[int]) -> Change:
        """Reads the arrays with these numbers. The function returned makes them take effect."""


class ArraysOfVariable(ArrayGroup):
    """The arrays of one Variable."""

    def __init__(self, path: ArrayPath, variable: Variable) -> None:
        self._variable, self._storage = variable, variable._storage
        self.paths = [path + path_of(inner) for inner in variable._structure.paths]
        self.layouts = self._storage.layouts
        self.hosts = self._storage.owner.hosts if self._storage.owner else None
        has_copies = snapshots.has_replica_copies(self._storage)
        if has_copies and variable.aggregation is VariableAggregation.NONE:
            raise ValueError(
                f"Item {path[0]!r} has a value on each replica and no aggregation, so there is "
                "no single value to save. Give the Variable an `aggregation`."
            )

    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        return self._storage.snapshot(hosts, turn)

    def load(self, read: ReadRegions, numbers: Sequence[int]) -> Change:
        storage = self._storage
        if len(numbers) == len(self.paths):
            return storage.load(read)
        if isinstance(storage, BufferStorage):
            return snapshots.load(storage, read, numbers)
        # A remote storage replaces all its arrays at once, so the others are loaded from itself.
        present, chosen = storage.snapshot(Hosts(), 0), set(numbers)

        def read_either(wanted: Iterable[tuple[int, Region]]) -> Iterator[np.ndarray]:
            wanted = list(wanted)
            saved = read(each for each in wanted if each[0] in chosen)
            return (next(saved) if i in chosen else present[i].read(at) for i, at in wanted)

        return storage.load(read_either)

    def tied_names(self) -> dict[str, str]:
        """For each later place of a tied weight, its first place, as names inside the Variable."""
        structure = self._variable._structure
        if structure.ties is None:
            return {}
        numbered = structure.treedef.unflatten(range(structure.treedef.num_leaves))
        names = [array_name(path_of(keys)) for keys, _ in jax.tree.leaves_with_path(numbered)]
        return {names[later]: names[first] for later, first in structure.ties.leaves.items()}

    def replica_copies(self) -> "ReplicaCopies | None":
        storage = self._storage
        if isinstance(storage, BufferStorage) and snapshots.has_replica_copies(storage):
            return ReplicaCopies(self.paths, storage)
        return None


class ReplicaCopies(ArrayGroup):
    """Each replica's own value of a sync-on-read Variable, stacked on a new axis."""

    def __init__(self, paths: Sequence[ArrayPath], storage: BufferStorage) -> None:
        replicas = storage.replicas
        assert replicas is not None
        self.paths, self._storage = paths, storage
        self.layouts = [Layout(x.stored_shape(replicas), x.dtype) for x in storage.layouts]
        self._shardings = [x.stored_sharding(replicas) for x in storage.layouts]

    def _type(self, number: int) -> str:
        return f"{self._storage.aggregation.name.lower()} of {super()._type(number)}"

    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        return snapshots.snapshot_arrays(self._storage.lend(), hosts, turn)

    def load(self, read: ReadRegions, numbers: Sequence[int]) -> Change:
        loaded = dict(enumerate(self._storage.lend())) if len(numbers) < len(self.paths) else {}
        targets = {i: (self.layouts[i], self._shardings[i]) for i in numbers}
        loaded |= snapshots.load_arrays(targets, read)
        return functools.partial(self._storage.store, [loaded[i] for i in sorted(loaded)])


class _HostArray:
    """A `SavedArray` of host data, which only the chief writes."""

    def __init__(self, value: Any, hosts: Hosts) -> None:
        self._values, self._is_writer = np.array(value), hosts.index == 0
        self.shape = self.region_shape = self._values.shape
        self.dtype = self._values.dtype

    def regions(self) -> Iterable[Region]:
        return [tuple(slice(0, length) for length in self.shape)] * self._is_writer

    def read(self, region: Region) -> np.ndarray:
        return self._values


class PlainArrays(ArrayGroup):
    """Arrays and Python numbers of the user's own. `put_back` takes new ones by their numbers."""

    def __init__(
        self,
        paths: Sequence[ArrayPath],
        values: Sequence[Any],
        put_back: Callable[[Mapping[int, Any]], None],
    ) -> None:
        self.paths, self._values, self._put_back = paths, values, put_back
        typed = (np.asarray(x) if isinstance(x, NUMBER_TYPES) else x for x in values)
        self.layouts = [Layout(tuple(x.shape), x.dtype) for x in typed]
        for path, layout in zip(paths, self.layouts):
            if isinstance(layout.dtype, np.dtype) and layout.dtype.kind in "OSUMm":
                raise TypeError(
                    f"{array_name(path)} has the dtype {layout.dtype}, but a checkpoint's arrays "
                    "hold numbers. Pass other values to `save` as `metadata=`."
                )
        shardings = (getattr(x, "sharding", None) for x in values)
        if any(sharding and not sharding.is_fully_addressable for sharding in shardings):
            self.hosts = current_hosts()

    def _type(self, number: int) -> str:
        kind = type(self._values[number])
        return kind.__name__ if kind in NUMBER_TYPES else super()._type(number)

    @outside_user_mesh
    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        for path, value in zip(self.paths, self._values):
            fix = f"Set `manager.items[{path[0]!r}]` to the step's latest result before each save."
            if isinstance(value, jax.ShapeDtypeStruct):
                raise ValueError(f"{array_name(path)} has a shape but no value yet. {fix}")
            if isinstance(value, jax.Array) and value.is_deleted():
                raise ValueError(f"{array_name(path)} has been donated to a step or deleted. {fix}")
        # The next step may donate the arrays themselves.
        copies = in_new_buffers([x for x in self._values if isinstance(x, jax.Array)])
        on_devices = iter(snapshots.snapshot_arrays(copies, hosts, turn))
        return [
            next(on_devices) if isinstance(x, jax.Array) else _HostArray(x, hosts)
            for x in self._values
        ]

    @outside_user_mesh
    def load(self, read: ReadRegions, numbers: Sequence[int]) -> Change:
        targets = {
            i: (self.layouts[i], sharding)
            for i in numbers
            if (sharding := _fixed_sharding(self._values[i])) and not _is_weak(self._values[i])
        }
        loaded: dict[int, Any] = snapshots.load_arrays(targets, read)
        others = [i for i in numbers if i not in targets]
        for i, bits in zip(others, snapshots.read_whole(self.layouts, others, read)):
            loaded[i] = _like(self._values[i], bits)
        return functools.partial(self._put_back, loaded)


def _fixed_sharding(value: Any) -> Any:
    """None for an array that JAX may still move to where it is used."""
    if isinstance(value, jax.Array) and not value.committed:
        return None
    return getattr(value, "sharding", None)


def _is_weak(value: Any) -> bool:
    """True for a scalar made from a Python number. A strong type would change later dtypes."""
    is_weak = getattr(value, "weak_type", False) and value.shape == ()
    return is_weak and jnp.result_type(type(value.dtype.type(0).item())) == value.dtype


def _like(old: Any, bits: np.ndarray) -> Any:
    """The values as the same kind of object as `old`."""
    if isinstance(old, (np.ndarray, np.generic)):
        return bits if isinstance(old, np.ndarray) else bits[()]
    if isinstance(old, NUMBER_TYPES):
        return bits.item()
    if not _is_weak(old):
        return from_bits(jax.device_put(bits).block_until_ready(), old.dtype)
    if (sharding := _fixed_sharding(old)) is None:
        return jnp.asarray(bits.item())
    copies = [jax.device_put(bits.item(), device) for device in sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays((), sharding, copies)

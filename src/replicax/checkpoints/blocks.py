"""Moves a Variable's arrays to and from a checkpoint a block at a time.

Blocks are in the array's logical coordinates, without padding, and random keys go as their bits.
A Variable whose arrays are not on this job's devices has `_snapshot`, `_blank` and `_adopt`.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.enums import VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.mesh import outside_user_mesh
from replicax.variables import access, conversions
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage
from replicax.variables.variable import Variable

# A slice with a start and a stop for each axis.
Block: TypeAlias = tuple[slice, ...]
# From the number of one of a Variable's arrays and a block of it to the values, for many in order.
ReadBlocks: TypeAlias = Callable[[Iterable[tuple[int, Block]]], Iterator[np.ndarray]]


class SavedArray(Protocol):
    """One array as it was at `save`. Its blocks lie on a grid of `block_shape`."""

    shape: Shape
    dtype: np.dtype
    block_shape: Shape

    def blocks(self) -> Iterable[Block]:
        """Those that this host writes."""

    def read(self, block: Block) -> np.ndarray: ...


class Snapshot(NamedTuple):
    """A Variable's arrays, which last as long as this object, whatever is written later."""

    arrays: Sequence[SavedArray]


def block_lengths(block: Block) -> Shape:
    return tuple(part.stop - part.start for part in block)


def _holders(sharding: Any, layout: Layout) -> list[tuple[Block, list[Any]]]:
    """Each distinct block under `sharding`, and the devices that hold it."""
    shape, _ = bits_type(layout)
    found = collections.defaultdict(list)
    for device, index in sharding.devices_indices_map(layout.padded_shape).items():
        parts = (*index, *[slice(None)] * (len(shape) - len(index)))
        found[tuple(part.indices(length)[:2] for part, length in zip(parts, shape))].append(device)
    return [(tuple(slice(*ends) for ends in key), devices) for key, devices in found.items()]


def _shard_shape(sharding: Any, layout: Layout) -> Shape:
    return sharding.shard_shape(layout.padded_shape) + bits_type(layout)[0][len(layout.shape) :]


class _DeviceArray:
    """A `SavedArray` in device buffers. Hosts take turns to write the blocks that several hold."""

    def __init__(
        self, array: jax.Array, layout: Layout, storage: VariableStorage, hosts: Hosts, turn: int
    ):
        sharding = array.sharding
        if layout.split and storage.replicas:
            sharding = layout.sharding(storage.replicas)
        self.shape, self.dtype = bits_type(layout)
        self.block_shape = _shard_shape(sharding, layout)
        bits = to_bits(array)
        held = {shard.device: shard.data for shard in bits.addressable_shards}
        self._own: list[tuple[Block, jax.Array]] = []
        if hosts.index == 0 or not sharding.is_fully_addressable:
            for block, devices in _holders(sharding, layout):
                if (writer := devices[turn % len(devices)]) in held:
                    self._own.append((block, held[writer]))

    def blocks(self) -> Iterable[Block]:
        return [block for block, _ in self._own]

    def read(self, block: Block) -> np.ndarray:
        data = next(data for own, data in self._own if own == block)
        # An array keeps the host copy that is made of it, so make it of a passing alias.
        alias = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
        return np.asarray(np.asarray(alias)[tuple(map(slice, block_lengths(block)))])


@outside_user_mesh
def snapshot(variable: Variable, hosts: Hosts, turn: int) -> Snapshot:
    """The present value. It copies nothing and waits for no device."""
    if hasattr(type(variable), "_snapshot"):
        return variable._snapshot()
    storage = variable._storage
    if any(layout.per_replica for layout in storage.layouts):
        values = access.read(storage, variable.aggregation)
    else:
        values = storage.lend()
    pairs = enumerate(zip(values, storage.layouts), turn)
    return Snapshot([_DeviceArray(x, layout, storage, hosts, i) for i, (x, layout) in pairs])


@outside_user_mesh
def load(variable: Variable, read: ReadBlocks) -> Callable[[], None]:
    """Reads a new value to where the Variable lives. The function returned makes it take effect."""
    if hasattr(type(variable), "_blank"):
        copy = variable._blank()
        wanted = [(i, block) for i, array in enumerate(copy.arrays) for block in array.blocks()]
        for (i, block), values in zip(wanted, read(wanted)):
            copy.arrays[i].write(block, values)
        return functools.partial(variable._adopt, copy)
    storage = variable._storage
    if storage.replicas is None or any(layout.per_replica for layout in storage.layouts):
        return _load_whole(storage, read, variable.aggregation is VariableAggregation.SUM)
    return functools.partial(storage.store, _load_shards(storage, read))


def _load_whole(storage: VariableStorage, read: ReadBlocks, is_total: bool) -> Callable[[], None]:
    shapes = [bits_type(layout)[0] for layout in storage.layouts]
    values = list(read((i, tuple(slice(0, n) for n in shape)) for i, shape in enumerate(shapes)))

    def store() -> None:
        pairs = [(from_bits(x, layout.dtype), layout) for x, layout in zip(values, storage.layouts)]
        storage.store(
            [conversions.stored_from(*pair, storage, is_total=is_total) for pair in pairs]
        )

    return store


def _load_shards(storage: VariableStorage, read: ReadBlocks) -> list[jax.Array]:
    replicas, layouts = storage.replicas, storage.layouts
    assert replicas is not None
    shardings = [layout.sharding(replicas) for layout in layouts]
    wanted = [
        (i, block, local)
        for i, sharding in enumerate(shardings)
        for block, devices in _holders(sharding, layouts[i])
        if (local := [device for device in devices if device in sharding.addressable_devices])
    ]
    pieces: list[list[jax.Array]] = [[] for _ in layouts]
    for (i, _, devices), values in zip(wanted, read((i, block) for i, block, _ in wanted)):
        padded = arrays.pad_to(values, _shard_shape(shardings[i], layouts[i]))
        pieces[i] += [
            from_bits(jax.device_put(padded, device), layouts[i].dtype) for device in devices
        ]
    return [
        jax.make_array_from_single_device_arrays(layout.stored_shape(replicas), sharding, parts)
        for layout, sharding, parts in zip(layouts, storage.shardings(), pieces)
    ]

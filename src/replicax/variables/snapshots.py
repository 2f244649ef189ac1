"""Moves arrays between devices and a checkpoint, a shard at a time."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.enums import VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.mesh import outside_user_mesh
from replicax.variables import conversions
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.storage import Block, ReadBlocks, SavedArray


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
        self, array: jax.Array, layout: Layout, storage: BufferStorage, hosts: Hosts, turn: int
    ):
        sharding = array.sharding
        if layout.sharded_dims and storage.replicas:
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
def snapshot(storage: BufferStorage, hosts: Hosts, turn: int) -> list[SavedArray]:
    """The present value. It copies nothing and waits for no device."""
    has_copies = any(layout.per_replica for layout in storage.layouts)
    pairs = enumerate(zip(storage.read() if has_copies else storage.lend(), storage.layouts), turn)
    return [_DeviceArray(x, layout, storage, hosts, i) for i, (x, layout) in pairs]


@outside_user_mesh
def load(storage: BufferStorage, read: ReadBlocks) -> Callable[[], None]:
    if storage.replicas is None or any(layout.per_replica for layout in storage.layouts):
        return _load_whole(storage, read, storage.aggregation is VariableAggregation.SUM)
    return functools.partial(storage.store, _load_shards(storage, read))


def _load_whole(storage: BufferStorage, read: ReadBlocks, is_total: bool) -> Callable[[], None]:
    shapes = [bits_type(layout)[0] for layout in storage.layouts]
    values = list(read((i, tuple(slice(0, n) for n in shape)) for i, shape in enumerate(shapes)))

    def store() -> None:
        pairs = [(from_bits(x, layout.dtype), layout) for x, layout in zip(values, storage.layouts)]
        storage.store(
            [conversions.stored_from(*pair, storage, is_total=is_total) for pair in pairs]
        )

    return store


def _load_shards(storage: BufferStorage, read: ReadBlocks) -> list[jax.Array]:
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
        jax.make_array_from_single_device_arrays(
            layout.stored_shape(replicas), layout.stored_sharding(replicas), parts
        )
        for layout, parts in zip(layouts, pieces)
    ]

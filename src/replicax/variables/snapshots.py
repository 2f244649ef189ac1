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
from replicax.variables.storage import ReadRegions, Region, SavedArray


def region_lengths(region: Region) -> Shape:
    return tuple(span.stop - span.start for span in region)


def _holders(sharding: Any, layout: Layout) -> list[tuple[Region, list[Any]]]:
    """Each distinct region under `sharding`, and the devices that hold it."""
    shape, _ = bits_type(layout)
    found = collections.defaultdict(list)
    for device, index in sharding.devices_indices_map(layout.padded_shape).items():
        each = (*index, *[slice(None)] * (len(shape) - len(index)))
        found[tuple(span.indices(length)[:2] for span, length in zip(each, shape))].append(device)
    return [(tuple(slice(*ends) for ends in key), devices) for key, devices in found.items()]


def _shard_shape(sharding: Any, layout: Layout) -> Shape:
    return sharding.shard_shape(layout.padded_shape) + bits_type(layout)[0][len(layout.shape) :]


class _DeviceArray:
    """A `SavedArray` in device buffers. Hosts take turns to write the regions that several hold."""

    def __init__(
        self, array: jax.Array, layout: Layout, storage: BufferStorage, hosts: Hosts, turn: int
    ):
        sharding = array.sharding
        if layout.sharded_dims and storage.replicas:
            sharding = layout.sharding(storage.replicas)
        self.shape, self.dtype = bits_type(layout)
        self.region_shape = _shard_shape(sharding, layout)
        bits = to_bits(array)
        held = {shard.device: shard.data for shard in bits.addressable_shards}
        self._own: list[tuple[Region, jax.Array]] = []
        if hosts.index == 0 or not sharding.is_fully_addressable:
            for region, devices in _holders(sharding, layout):
                if (writer := devices[turn % len(devices)]) in held:
                    self._own.append((region, held[writer]))

    def regions(self) -> Iterable[Region]:
        return [region for region, _ in self._own]

    def read(self, region: Region) -> np.ndarray:
        data = next(data for own, data in self._own if own == region)
        # An array keeps the host copy that is made of it, so make it of a passing alias.
        alias = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
        return np.asarray(np.asarray(alias)[tuple(map(slice, region_lengths(region)))])


@outside_user_mesh
def snapshot(storage: BufferStorage, hosts: Hosts, turn: int) -> list[SavedArray]:
    """The present value. It copies nothing and waits for no device."""
    has_copies = any(layout.per_replica for layout in storage.layouts)
    pairs = enumerate(zip(storage.read() if has_copies else storage.lend(), storage.layouts), turn)
    return [_DeviceArray(x, layout, storage, hosts, i) for i, (x, layout) in pairs]


@outside_user_mesh
def load(storage: BufferStorage, read: ReadRegions) -> Callable[[], None]:
    if storage.replicas is None or any(layout.per_replica for layout in storage.layouts):
        return _load_whole(storage, read, storage.aggregation is VariableAggregation.SUM)
    return functools.partial(storage.store, _load_shards(storage, read))


def _load_whole(storage: BufferStorage, read: ReadRegions, is_total: bool) -> Callable[[], None]:
    shapes = [bits_type(layout)[0] for layout in storage.layouts]
    values = list(read((i, tuple(slice(0, n) for n in shape)) for i, shape in enumerate(shapes)))

    def store() -> None:
        pairs = [(from_bits(x, layout.dtype), layout) for x, layout in zip(values, storage.layouts)]
        storage.store(
            [conversions.stored_from(*pair, storage, is_total=is_total) for pair in pairs]
        )

    return store


def _load_shards(storage: BufferStorage, read: ReadRegions) -> list[jax.Array]:
    replicas, layouts = storage.replicas, storage.layouts
    assert replicas is not None
    shardings = [layout.sharding(replicas) for layout in layouts]
    wanted = [
        (i, region, local)
        for i, sharding in enumerate(shardings)
        for region, devices in _holders(sharding, layouts[i])
        if (local := [device for device in devices if device in sharding.addressable_devices])
    ]
    shards: list[list[jax.Array]] = [[] for _ in layouts]
    for (i, _, devices), values in zip(wanted, read((i, region) for i, region, _ in wanted)):
        padded = arrays.pad_to(values, _shard_shape(shardings[i], layouts[i]))
        shards[i] += [
            from_bits(jax.device_put(padded, device), layouts[i].dtype) for device in devices
        ]
    return [
        jax.make_array_from_single_device_arrays(
            layout.stored_shape(replicas), layout.stored_sharding(replicas), each
        )
        for layout, each in zip(layouts, shards)
    ]

"""Moves arrays between devices and a checkpoint, a shard at a time."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.enums import VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.mesh import outside_user_mesh, shards_by_device
from replicax.variables import conversions
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.storage import ReadRegions, Region, SavedArray, VariableStorage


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

    def __init__(self, array: jax.Array, layout: Layout, sharding: Any, hosts: Hosts, turn: int):
        self.shape, self.dtype = bits_type(layout)
        self.region_shape = _shard_shape(sharding, layout)
        bits = to_bits(array)
        held = shards_by_device(bits)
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
    replicas, saved = storage.replicas, list[SavedArray]()
    values = storage.read() if has_replica_copies(storage) else storage.lend()
    for i, (x, layout) in enumerate(zip(values, storage.layouts), turn):
        sharding = layout.sharding(replicas) if layout.sharded_dims and replicas else x.sharding
        saved.append(_DeviceArray(x, layout, sharding, hosts, i))
    return saved


@outside_user_mesh
def snapshot_arrays(values: Sequence[jax.Array], hosts: Hosts, turn: int) -> list[SavedArray]:
    """Plain arrays, which nobody may donate until they are written."""
    return [
        _DeviceArray(x, Layout(x.shape, x.dtype), x.sharding, hosts, i)
        for i, x in enumerate(values, turn)
    ]


def has_replica_copies(storage: VariableStorage) -> bool:
    return any(layout.per_replica for layout in storage.layouts)


@outside_user_mesh
def load(
    storage: BufferStorage, read: ReadRegions, numbers: Sequence[int] | None = None
) -> Callable[[], None]:
    """Reads all arrays, or those with these numbers. The function returned stores them."""
    numbers = range(len(storage.layouts)) if numbers is None else numbers
    replicas, layouts = storage.replicas, storage.layouts
    loaded = dict(enumerate(storage.lend())) if len(numbers) < len(layouts) else {}
    if replicas is not None and has_replica_copies(storage):
        # Dealing a value out runs a program on all hosts, so it waits until all have read theirs.
        wholes = dict(zip(numbers, read_whole(layouts, numbers, read)))
        return functools.partial(_deal_out, storage, wholes, loaded)
    if replicas is None:
        for i, bits in zip(numbers, read_whole(layouts, numbers, read)):
            loaded[i] = from_bits(_put(bits, storage.home), layouts[i].dtype)
    else:
        targets = {i: (layouts[i], layouts[i].sharding(replicas)) for i in numbers}
        for i, shards in _read_shards(targets, read).items():
            loaded[i] = jax.make_array_from_single_device_arrays(
                layouts[i].stored_shape(replicas), layouts[i].stored_sharding(replicas), shards
            )
    return functools.partial(storage.store, [loaded[i] for i in range(len(layouts))])


@outside_user_mesh
def load_arrays(
    targets: Mapping[int, tuple[Layout, Any]], read: ReadRegions
) -> dict[int, jax.Array]:
    """Plain arrays by number, each with the type and the sharding that it is given with."""
    return {
        i: jax.make_array_from_single_device_arrays(targets[i][0].shape, targets[i][1], shards)
        for i, shards in _read_shards(targets, read).items()
    }


def read_whole(
    layouts: Sequence[Layout], numbers: Iterable[int], read: ReadRegions
) -> Iterator[np.ndarray]:
    return read((i, tuple(slice(0, n) for n in bits_type(layouts[i])[0])) for i in numbers)


def _deal_out(
    storage: BufferStorage, wholes: Mapping[int, np.ndarray], kept: Mapping[int, jax.Array]
) -> None:
    is_total = storage.aggregation is VariableAggregation.SUM
    storage.store(
        [
            conversions.stored_from(from_bits(wholes[i], x.dtype), x, storage, is_total=is_total)
            if i in wholes
            else kept[i]
            for i, x in enumerate(storage.layouts)
        ]
    )


def _put(values: np.ndarray, device: Any) -> jax.Array:
    """Waits for the transfer, so that host copies do not pile up."""
    return jax.device_put(values, device).block_until_ready()


def _read_shards(
    targets: Mapping[int, tuple[Layout, Any]], read: ReadRegions
) -> dict[int, list[jax.Array]]:
    wanted = [
        (i, region, local)
        for i, (layout, sharding) in targets.items()
        for region, devices in _holders(sharding, layout)
        if (local := [device for device in devices if device in sharding.addressable_devices])
    ]
    shards: dict[int, list[jax.Array]] = {i: [] for i in targets}
    for (i, _, devices), values in zip(wanted, read((i, region) for i, region, _ in wanted)):
        layout, sharding = targets[i]
        padded = arrays.pad_to(values, _shard_shape(sharding, layout))
        shards[i] += [from_bits(_put(padded, device), layout.dtype) for device in devices]
    return shards

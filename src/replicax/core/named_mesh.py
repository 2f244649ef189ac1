"""Makes a mesh from the names and sizes of its axes, such as `{"data": -1, "model": 2}`."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jax.sharding import Mesh

from replicax.core.devices import Device

AxisSizes: TypeAlias = Mapping[str, int]

# What `mesh_utils` raises for chips that are no whole block, or for a shape that it cannot fit.
_NO_ARRANGEMENT = (AssertionError, NotImplementedError, ValueError)


def mesh_of(sizes: AxisSizes, devices: Sequence[Device]) -> Mesh:
    """A mesh on all the devices. The later an axis, the faster the links along it."""
    shape = resolve_sizes(sizes, len(devices))
    if devices[0].platform == "tpu":
        return Mesh(_on_chips(shape, devices), tuple(sizes))
    # Within a node all links are alike, so it is enough to keep each node's devices together.
    by_node = sorted(devices, key=lambda device: (_slice_of(device), device.process_index))
    return Mesh(np.reshape(np.array(by_node), shape), tuple(sizes))


def check_sizes(sizes: AxisSizes) -> None:
    """Checks all that can be known without the devices."""
    if not sizes:
        raise ValueError("`mesh` has no axis. Give their sizes, as in {'data': -1, 'model': 2}.")
    for name, size in sizes.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"`mesh` has the key {name!r}. Name each axis with a string.")
        is_int = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not is_int or (size < 1 and size != -1):
            raise (ValueError if is_int else TypeError)(
                f"The mesh axis {name!r} has the size {size!r}. Give an int of at least 1, or -1 "
                "for the devices that the other axes leave."
            )
    if len(open_axes := [name for name, size in sizes.items() if size == -1]) > 1:
        raise ValueError(f"The mesh axes {open_axes} all have the size -1. Give it to only one.")


def resolve_sizes(sizes: AxisSizes, num_devices: int) -> tuple[int, ...]:
    """The mesh's shape, with a size in the place of -1."""
    check_sizes(sizes)
    fixed = math.prod(int(size) for size in sizes.values() if size != -1)
    shape = tuple(num_devices // fixed if size == -1 else int(size) for size in sizes.values())
    if math.prod(shape) != num_devices:
        if -1 in sizes.values():
            need, fix = f"a multiple of {fixed}", f"Choose sizes that divide {num_devices}"
        else:
            need, fix = str(fixed), f"Choose sizes whose product is {num_devices}, or give one -1"
        raise ValueError(
            f"The mesh {dict(sizes)} does not divide the devices: it needs {need}, and there are "
            f"{num_devices}. {fix}. On a CPU, `rx.set_cpu_device_count` makes more devices."
        )
    return shape


def in_chip_order(devices: Sequence[Device]) -> list[Device]:
    """Slice by slice, and in each the order that JAX advises for its topology."""
    from jax.experimental import mesh_utils

    ordered: list[Device] = []
    for _, group in itertools.groupby(sorted(devices, key=_position), _slice_of):
        chips = list(group)
        try:
            ordered.extend(mesh_utils.create_device_mesh((len(chips),), chips))
        except _NO_ARRANGEMENT:
            ordered.extend(chips)
    return ordered


def _on_chips(shape: Sequence[int], devices: Sequence[Device]) -> np.ndarray:
    from jax.experimental import mesh_utils

    # The earliest axes take the slow links between slices.
    slices, between = len(set(map(_slice_of, devices))), []
    for size in shape:
        between.append(math.gcd(size, slices))
        slices //= between[-1]
    within = [size // count for size, count in zip(shape, between)]
    chips = sorted(devices, key=_position)
    for may_split in (False, True):  # An axis is fastest as a whole ring of the torus.
        try:
            if math.prod(between) == 1:
                return mesh_utils.create_device_mesh(
                    shape, chips, allow_split_physical_axes=may_split
                )
            return mesh_utils.create_hybrid_device_mesh(
                within, between, chips, allow_split_physical_axes=may_split
            )
        except _NO_ARRANGEMENT:
            continue
    return np.reshape(np.array(in_chip_order(devices)), shape)


def _slice_of(device: Device) -> int:
    """The number of a TPU's slice, or of a GPU's node."""
    return getattr(device, "slice_index", 0)


def _position(device: Device) -> tuple[int, Sequence[int], int]:
    return _slice_of(device), device.coords[::-1], device.core_on_chip

"""Where a strategy's replicas are, and how arrays and functions get onto them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from replicax.core import jax_compat
from replicax.core.arrays import describe, is_key
from replicax.core.devices import Device
from replicax.core.hosts import Hosts

AxisName: TypeAlias = str | tuple[str, ...]

DEFAULT_AXIS_NAME = "replica"


class ReplicaMesh:
    """A device mesh in which some axes count replicas; any others are left to the compiler."""

    def __init__(self, mesh: Mesh, axis_name: AxisName, hosts: Hosts | None = None) -> None:
        self.axis_name = axis_name
        self.axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
        known = all(axis in mesh.axis_names for axis in self.axes)
        if not known or not self.axes or len(set(self.axes)) < len(self.axes):
            raise ValueError(
                f"axis_name is {axis_name!r}, but the mesh has the axes {mesh.axis_names}. Pass "
                "the axis to split batches over as `axis_name=`, or a tuple of distinct axes."
            )
        automatic = (AxisType.Auto,) * len(mesh.axis_names)
        self.mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=automatic)
        self.given_mesh = mesh
        self.hosts = hosts or Hosts()
        self.other_axes = tuple(axis for axis in mesh.axis_names if axis not in self.axes)
        self.size = math.prod(mesh.shape[axis] for axis in self.axes)
        order = [mesh.axis_names.index(axis) for axis in self.axes + self.other_axes]
        other_sizes = [mesh.shape[axis] for axis in self.other_axes]
        self.grid = mesh.devices.transpose(order).reshape(self.size, *other_sizes)
        self.platform: str = self.grid.flat[0].platform
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(axis_name))
        self.cache: dict[Any, Any] = {}  # Whatever is worked out once for these replicas.

    @classmethod
    def over(
        cls,
        devices: Sequence[Device],
        axis_name: str = DEFAULT_AXIS_NAME,
        hosts: Hosts | None = None,
    ) -> "ReplicaMesh":
        """One replica on each device, in the order given."""
        return cls(Mesh(np.array(devices), (axis_name,)), axis_name, hosts)

    @functools.cached_property
    def local_devices(self) -> dict[int, list[Device]]:
        """This process's devices, by the id of the replica that they belong to."""
        mine = self.replicated.addressable_devices
        rows = ([d for d in row if d in mine] for row in self.grid.reshape(self.size, -1))
        return {replica: devices for replica, devices in enumerate(rows) if devices}

    def shard_map(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        # With check_vma, JAX would sum gradients over replicas unasked.
        return jax.shard_map(
            fn,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=frozenset(self.axes),
            check_vma=False,
        )

    def place(self, array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
        """Puts an array on devices. Across hosts, each takes its parts from its own `array`."""
        if isinstance(array, jax.core.Tracer):
            return jax.device_put(array, sharding)
        array = own_copy(array)
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return self._move_between_hosts(array, sharding)
        parts = sharding.addressable_devices_indices_map(array.shape)
        pieces = [jax.device_put(array[index], device) for device, index in parts.items()]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, pieces)

    def _move_between_hosts(self, array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
        if not array.sharding.is_equivalent_to(sharding, array.ndim):
            self.hosts.announce(f"move {describe(array.shape, array.dtype)} between the hosts")
        return jax.device_put(array, sharding)

    def stack(self, blocks: Sequence[Any]) -> jax.Array:
        """One array with a leading replica axis, from an equal block for each local replica."""
        pieces = [
            jax.device_put(own_copy(block)[None], device)
            for block, devices in zip(blocks, self.local_devices.values())
            for device in devices
        ]
        shape = (self.size, *blocks[0].shape)
        return jax.make_array_from_single_device_arrays(shape, self.split, pieces)

    def local_shards(self, array: jax.Array) -> list[jax.Array]:
        """What each local replica's first device holds of `array`."""
        held = {shard.device: shard.data for shard in array.addressable_shards}
        return [held[devices[0]] for devices in self.local_devices.values()]

    def model_spec(self, array: Any) -> tuple[Any, ...]:
        """How `array` is sharded over the axes that are left to the compiler, by dimension."""
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        if not self.other_axes or not isinstance(sharding, NamedSharding):
            return ()
        spec = []
        for entry in sharding.spec:
            names = entry if isinstance(entry, tuple) else (entry,)
            kept = tuple(name for name in names if name in self.other_axes)
            spec.append(kept[0] if len(kept) == 1 else kept or None)
        return tuple(spec) if any(spec) else ()


def own_copy(array: Any) -> Any:
    """This host's copy of an array that several hosts hold whole. Any other stays as it is."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    if is_concrete and not array.is_fully_addressable and array.is_fully_replicated:
        return array.addressable_data(0)
    return array


def in_new_buffers(arrays: list[jax.Array]) -> list[jax.Array]:
    """Copies, on the same devices. Each host copies its own parts, and may do so alone."""
    if all(array.is_fully_addressable for array in arrays):
        return jax.device_put(arrays, may_alias=False)
    return list(map(_copy_own_parts, arrays))


def _copy_own_parts(array: jax.Array) -> jax.Array:
    if is_key(array.dtype):
        data = _copy_own_parts(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    parts = jax.device_put([shard.data for shard in array.addressable_shards], may_alias=False)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)


def outside_user_mesh(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Shields `fn` from a mesh set with `jax.set_mesh`, which would clash with the replicas'."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty or not jax_compat.is_eager():
            return fn(*args, **kwargs)
        with jax.set_mesh(None):
            return fn(*args, **kwargs)

    return call


@functools.cache
def default_replicas() -> ReplicaMesh:
    """The one replica of code that uses no strategy."""
    return ReplicaMesh.over(jax.local_devices()[:1])

"""Where a strategy's replicas are, and how arrays and functions get onto them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from replicax.core import jax_compat
from replicax.core.arrays import describe, is_key
from replicax.core.devices import Device
from replicax.core.hosts import Hosts

AxisName: TypeAlias = str | tuple[str, ...]

DEFAULT_AXIS_NAME = "replica"

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class MeshAxis:
    """A mesh axis that is left to the compiler, or a sub-axis of the replicas, as in Shardy.

    Along a sub-axis, replica `i` has the position `i // stride % size`.
    """

    name: AxisName
    size: int
    stride: int = 1
    counts_replicas: bool = False


def axis_names_in(entry: object) -> tuple[str, ...]:
    """The names in one entry of a PartitionSpec."""
    return (entry,) if isinstance(entry, str) else entry if isinstance(entry, tuple) else ()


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
        self.has_slow_link = False  # Between CPU hosts. Their strategy measures it as it starts.
        self.has_like_processors = False  # Whether they round alike. Measured on a slow link.
        self.other_axes = tuple(axis for axis in mesh.axis_names if axis not in self.axes)
        self.size = math.prod(mesh.shape[axis] for axis in self.axes)
        order = [mesh.axis_names.index(axis) for axis in self.axes + self.other_axes]
        other_sizes = [mesh.shape[axis] for axis in self.other_axes]
        self.grid = mesh.devices.transpose(order).reshape(self.size, *other_sizes)
        self.platform: str = self.grid.flat[0].platform
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(axis_name))
        # One table for each function under `cached_per_mesh`, which knows its types.
        self._results: dict[Hashable, dict[Hashable, Any]] = collections.defaultdict(dict)

    @classmethod
    def over(
        cls,
        devices: Sequence[Device],
        axis_name: str = DEFAULT_AXIS_NAME,
        hosts: Hosts | None = None,
    ) -> "ReplicaMesh":
        """One replica on each device, in the order given."""
        return cls(Mesh(np.array(devices), (axis_name,)), axis_name, hosts)

    @property
    def is_data_parallel_on_cpus(self) -> bool:
        """Whether there are several replicas, and each is one CPU device on no further axis."""
        return self.platform == "cpu" and self.size > 1 and not self.other_axes

    @functools.cached_property
    def local_devices(self) -> dict[int, list[Device]]:
        """This process's devices, by the id of the replica that they belong to."""
        mine = self.replicated.addressable_devices
        rows = ([d for d in row if d in mine] for row in self.grid.reshape(self.size, -1))
        return {replica: devices for replica, devices in enumerate(rows) if devices}

    def sub_axis(self, size: int, stride: int = 1) -> MeshAxis:
        return MeshAxis(self.axis_name, size, stride, counts_replicas=True)

    def resolve(self, names: Sequence[str]) -> tuple[MeshAxis, ...]:
        """The axes of these names. Those of the replicas come first, merged where they adjoin."""
        sizes, subs = self.mesh.shape, list[MeshAxis]()
        for name in names:
            if name in self.axes and (size := sizes[name]) > 1:
                stride = math.prod(sizes[x] for x in self.axes[self.axes.index(name) + 1 :])
                if subs and subs[-1].stride == size * stride:
                    size *= subs.pop().size
                subs.append(self.sub_axis(size, stride))
        return (*subs, *(MeshAxis(name, sizes[name]) for name in names if name not in self.axes))

    def complement(self, sub_axes: Iterable[MeshAxis]) -> list[MeshAxis]:
        """The rest of the replicas' sub-axes. Along them, the shards of an array are copies."""
        spans = sorted((axis.stride, axis.stride * axis.size) for axis in sub_axes)
        ends = [1, *(end for span in spans for end in span), self.size]
        return [self.sub_axis(b // a, a) for a, b in zip(ends[::2], ends[1::2]) if b > a]

    def spec_of(self, sharding: object) -> PartitionSpec:
        """What a sharding says of this mesh's axes. Another strategy's replicas do not count."""
        if not isinstance(sharding, NamedSharding):
            return PartitionSpec()
        same = [
            axis for axis in self.axes if sharding.mesh.shape.get(axis) == self.mesh.shape[axis]
        ]
        return _restricted(sharding.spec, [*same, *self.other_axes])

    def on_other_axes(self, spec: PartitionSpec) -> PartitionSpec:
        """`spec` without the replicas' axes."""
        return _restricted(spec, self.other_axes)

    def shard_map(self, fn: Callable[..., _T], in_specs: Any, out_specs: Any) -> Callable[..., _T]:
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
        """Puts an array on devices. Across hosts, each takes its shards from its own `array`."""
        if isinstance(array, jax.core.Tracer):
            return jax.device_put(array, sharding)
        array = own_copy(array)
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return self._move_between_hosts(array, sharding)
        indices = sharding.addressable_devices_indices_map(array.shape)
        shards = [jax.device_put(array[index], device) for device, index in indices.items()]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

    def _move_between_hosts(self, array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
        if not array.sharding.is_equivalent_to(sharding, array.ndim):
            self.hosts.announce(f"move {describe(array.shape, array.dtype)} between the hosts")
        return jax.device_put(array, sharding)

    def stack(self, values: Sequence[Any]) -> jax.Array:
        """One array with a leading replica axis, from the local replicas' values of one shape."""
        shards = [
            jax.device_put(own_copy(value)[None], device)
            for value, devices in zip(values, self.local_devices.values())
            for device in devices
        ]
        shape = (self.size, *values[0].shape)
        return jax.make_array_from_single_device_arrays(shape, self.split, shards)

    def local_shards(self, array: jax.Array) -> list[jax.Array]:
        """What each local replica's first device holds of `array`."""
        held = shards_by_device(array)
        return [held[devices[0]] for devices in self.local_devices.values()]


def _restricted(spec: PartitionSpec, axes: Sequence[str]) -> PartitionSpec:
    kept = [tuple(x for x in axis_names_in(entry) if x in axes) or None for entry in spec]
    return PartitionSpec(*kept) if any(kept) else PartitionSpec()


def sharding_of(array: object) -> jax.sharding.Sharding | None:
    """None for host data and for a traced value."""
    return None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)


def cached_per_mesh(
    fn: Callable[Concatenate[ReplicaMesh, _P], _T],
) -> Callable[Concatenate[ReplicaMesh, _P], _T]:
    """Like `functools.cache`, but the results are freed with the replicas that come first."""

    @functools.wraps(fn)
    def cached(replicas: ReplicaMesh, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        results, key = replicas._results[fn], (*args, *kwargs.items())
        try:
            return results[key]
        except KeyError:
            pass
        return results.setdefault(key, fn(replicas, *args, **kwargs))

    return cached


def shards_by_device(array: jax.Array) -> dict[Device, jax.Array]:
    """What each of this host's devices holds of `array`."""
    held = {shard.device: shard.data for shard in array.addressable_shards}
    if array.size:
        return held
    # JAX 0.10 gives each shard of an empty result the shape of the whole.
    shape = array.sharding.shard_shape(array.shape)
    return {device: x.reshape(shape) for device, x in held.items()}


def own_copy(array: Any) -> Any:
    """This host's copy of an array that several hosts hold whole. Any other stays as it is."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    if is_concrete and not array.is_fully_addressable and array.is_fully_replicated:
        return array.addressable_data(0)
    return array


def in_new_buffers(arrays: list[jax.Array]) -> list[jax.Array]:
    """Copies, on the same devices. Each host copies its own shards, and may do so alone."""
    if all(array.is_fully_addressable for array in arrays):
        return jax.device_put(arrays, may_alias=False)
    return list(map(_copy_own_shards, arrays))


def _copy_own_shards(array: jax.Array) -> jax.Array:
    if is_key(array.dtype):
        data = _copy_own_shards(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    shards = jax.device_put(list(shards_by_device(array).values()), may_alias=False)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def outside_user_mesh(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Shields `fn` from a mesh set with `jax.set_mesh`, which would clash with the replicas'."""

    @functools.wraps(fn)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if jax_compat.jits_plainly():
            return fn(*args, **kwargs)
        if jax_compat.is_jit_disabled():  # Our own programs need `jit` to place their results.
            with jax.disable_jit(False):
                return call(*args, **kwargs)
        if not jax_compat.is_eager():
            return fn(*args, **kwargs)
        with jax.set_mesh(None):
            return fn(*args, **kwargs)

    return call


@functools.cache
def default_replicas() -> ReplicaMesh:
    """The one replica of code that uses no strategy."""
    return ReplicaMesh.over(jax.local_devices()[:1])

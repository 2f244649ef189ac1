"""Values that are spread over replicas."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.context import current
from replicax.core.devices import Device
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh, shards_by_device
from replicax.core.operators import ArrayOperators
from replicax.core.views import per_replica_html


class ReplicaSpec:
    """The shape on each replica and the dtype of a PerReplica.

    Equal specs are one object, so that a step finds its program by identity.
    """

    __slots__ = (
        "__weakref__",
        "dtype",
        "is_even",
        "padded_shape",
        "programs",
        "replicas",
        "shapes",
    )

    def __init__(self, replicas: ReplicaMesh, shapes: tuple[Shape, ...], dtype: Any) -> None:
        self.replicas = replicas
        self.shapes = shapes
        self.dtype = dtype
        self.padded_shape = arrays.bounding_shape(shapes)
        self.is_even = len(set(shapes)) == 1
        self.programs: dict[Any, Any] = {}  # Compiled reductions of even values.

    @classmethod
    def of(cls, replicas: ReplicaMesh, shapes: Sequence[Shape], dtype: Any) -> "ReplicaSpec":
        if len(set(shapes)) == 1:
            return _even_spec(replicas, tuple(shapes), dtype)
        known, key = _uneven_specs(replicas), (tuple(shapes), dtype)
        return known.get(key) or known.setdefault(key, ReplicaSpec(replicas, *key))

    def wrap(self, array: Any) -> "PerReplica":
        """A PerReplica over `array`, which is padded and has the leading replica axis."""
        value = object.__new__(PerReplica)
        value._array = array
        value._spec = self
        value._sum = None
        return value

    def on(self, replicas: ReplicaMesh) -> "ReplicaSpec":
        """The same spec for another strategy's replicas, which must be on the same devices."""
        if replicas is self.replicas:
            return self
        if not replicas.split.is_equivalent_to(self.replicas.split, 1):
            raise ValueError(
                f"This PerReplica belongs to another strategy: it has {self.replicas.size} "
                f"values on other devices than these {replicas.size} replicas. Make it with the "
                "strategy that uses it, or `gather` it and distribute it again."
            )
        return ReplicaSpec.of(replicas, self.shapes, self.dtype)

    def __str__(self) -> str:
        if self.is_even or len(self.shapes) <= 8:
            shapes = self.shapes[:1] if self.is_even else self.shapes
            return " | ".join(arrays.describe(shape, self.dtype) for shape in shapes)
        runs = ((len(list(run)), shape) for shape, run in itertools.groupby(self.shapes))
        return " | ".join(f"{n} x {arrays.describe(shape, self.dtype)}" for n, shape in runs)


_even_spec = cached_per_mesh(ReplicaSpec)


@cached_per_mesh
def _uneven_specs(replicas: ReplicaMesh) -> weakref.WeakValueDictionary[Any, ReplicaSpec]:
    """Batches in length buckets may bring a new one with every step, so these do not last."""
    return weakref.WeakValueDictionary()


class PerReplica:
    """One array for each replica: what `Strategy.run` returns and distributed batches hold.

    Pass it to `run`, `reduce`, `gather` or `local_results`. The replicas' shapes may differ.
    Made directly, it belongs to the strategy in scope, or else lies on the first devices.

    Args:
        values: One array for each replica in this process.

    >>> value = rx.PerReplica([[1, 2], [3, 4]])
    >>> value.array.tolist()
    [[1, 2], [3, 4]]
    """

    __slots__ = ("__weakref__", "_array", "_spec", "_sum")
    _array: Any
    _spec: ReplicaSpec
    _sum: jax.Array | None  # If the step has computed it, until `reduce` gives it away.

    def __init__(self, values: Sequence[Any]) -> None:
        values = list(values)
        if current.strategy is not None:
            replicas = current.strategy._replicas
        else:
            replicas = ReplicaMesh.over(jax.local_devices()[: max(len(values), 1)])
        if len(values) != (count := len(replicas.local_devices)):
            raise ValueError(
                f"A PerReplica needs one value for each replica, but got {len(values)} for "
                f"{count}. Use `strategy.distribute_values_from_function`."
            )
        made = per_replica_from(replicas, with_own_memory(values), "A PerReplica's value")
        self._array, self._spec, self._sum = made._array, made._spec, None

    @staticmethod
    @outside_user_mesh
    def from_array(array: Any, strategy: Any) -> "PerReplica":
        """Returns a PerReplica of `array[i]` on replica i. A `jax.pmap` result is not copied.

        Args:
            array: Has a leading axis with one entry for each replica.
            strategy: Whose replicas get the entries.
        """
        replicas: ReplicaMesh = strategy._replicas
        array = with_own_memory(arrays.as_array(array, "The array"))
        if array.shape[:1] != (replicas.size,):
            raise ValueError(
                f"`from_array` needs a leading axis of {replicas.size}, one entry for each "
                f"replica, but the shape is {array.shape}. To split rows, use "
                "`strategy.distribute_dataset`."
            )
        _note_use_of(replicas)
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        if sharding != replicas.split:
            array = replicas.place(array, replicas.split)
        return ReplicaSpec.of(replicas, [array.shape[1:]] * replicas.size, array.dtype).wrap(array)

    @property
    def array(self) -> jax.Array:
        """All values as one array with a leading replica axis, as `jax.pmap` takes it. No copy."""
        if not self._spec.is_even:
            raise ValueError(
                f"The replicas' shapes differ ({self._spec}), so they make no single array. Use "
                "`strategy.gather(value, axis=0)` or `strategy.local_results(value)`."
            )
        return self._array

    @property
    @outside_user_mesh
    def values(self) -> tuple[jax.Array, ...]:
        """The value of each replica in this process, on its device."""
        replicas, shapes = self._spec.replicas, self._spec.shapes
        if isinstance(self._array, jax.core.Tracer):
            return tuple(arrays.crop_to(self._array[i], shape) for i, shape in enumerate(shapes))
        own = zip(replicas.local_devices, replicas.local_shards(self._array))
        return tuple(arrays.crop_to(jax.lax.squeeze(x, (0,)), shapes[i]) for i, x in own)

    @property
    def dtype(self) -> Any:
        """The dtype, which all replicas share."""
        return self._spec.dtype

    def block_until_ready(self) -> "PerReplica":
        """Returns this value once it is computed."""
        self._array.block_until_ready()
        return self

    def __copy__(self) -> "PerReplica":
        return self._spec.wrap(self._array)  # Only one of the two may give the sum away.

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A PerReplica holds one value for each replica, so it cannot act as one number or "
            "array. Combine them first with `strategy.reduce('sum', value, axis=None)` or "
            "`strategy.gather(value, axis=0)`, or pass it to `strategy.run` in `args`."
        )

    __float__ = __int__ = __bool__ = __array__ = _refuse
    __jax_array__ = property(_refuse)  # JAX only asks whether it is there, and has its own error.
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = (
        _refuse
    )
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse

    def __format__(self, spec: str) -> str:
        return self._refuse() if spec else repr(self)

    def __repr__(self) -> str:
        return f"PerReplica({self._spec} on {self._spec.replicas.size} replicas)"

    def _repr_html_(self) -> str | None:
        return per_replica_html(self._array, self._spec)


def with_own_memory(tree: Any) -> Any:
    """The pytree with copies of its host arrays, which the caller may refill at once.

    A CPU device may share a NumPy array's memory for good, and any device may read it late.
    """
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, ArrayOperators))
    return structure.unflatten(copy.deepcopy(x) if _is_host_array(x) else x for x in leaves)


def _is_host_array(leaf: object) -> bool:
    """True for NumPy's arrays, and for those of pandas and PyTorch."""
    can_copy = hasattr(type(leaf), "__array__") and hasattr(type(leaf), "__deepcopy__")
    return can_copy and not isinstance(leaf, jax.Array | np.generic)


def _note_use_of(replicas: ReplicaMesh) -> None:
    if current.trace_state is not None:
        current.trace_state.use(replicas)


@outside_user_mesh
def per_replica_from(replicas: ReplicaMesh, values: Sequence[Any], what: str) -> PerReplica:
    """A PerReplica from the value of each local replica. All hosts must call it."""
    own = [arrays.as_array(value, what) for value in values]
    mine = [[i, x.shape, str(x.dtype)] for i, x in zip(replicas.local_devices, own)]
    by_id = {i: rest for host in replicas.hosts.share("values", mine) for i, *rest in host}
    shapes = [tuple(by_id[i][0]) for i in range(replicas.size)]
    dtype = own[0].dtype
    if any(name != str(dtype) for _, name in by_id.values()):
        # An empty list has no dtype of its own.
        filled = [name for shape, name in by_id.values() if 0 not in shape]
        dtype = jnp.result_type(*(filled or [by_id[0][1]]))
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(
            f"{what} has the shapes {shapes} on the replicas. Lengths may differ, but give each "
            "the same number of axes."
        )
    spec = ReplicaSpec.of(replicas, shapes, dtype)
    typed = (x if x.dtype == dtype else x.astype(dtype) for x in own)
    padded = [arrays.pad_to(x, spec.padded_shape) for x in typed]
    if current.trace_state is not None or any(isinstance(x, jax.core.Tracer) for x in padded):
        if replicas.hosts.count > 1:
            raise RuntimeError(
                f"{what} is made inside a compiled function, which cannot hold other hosts' "
                "values. Distribute the values outside it and pass them in."
            )
        _note_use_of(replicas)
        return spec.wrap(jnp.stack(padded))
    return spec.wrap(replicas.stack(padded))


class Mirrored(ArrayOperators):
    """An array that is the same on several devices, as `extended.reduce_to` returns it."""

    __slots__ = ("_array", "_devices")

    def __init__(self, array: Any, devices: Sequence[Device]) -> None:
        self._array = array
        self._devices = tuple(devices)

    @property
    def values(self) -> tuple[jax.Array, ...]:
        """The copy on each device of this process."""
        if isinstance(self._array, jax.core.Tracer) or current.trace_state is not None:
            return (self._array,) * len(self._devices)
        held = shards_by_device(self._array)
        # The result of an `rx.function` lies on its replicas, which may be other devices.
        return tuple(
            held[d] if d in held else jax.device_put(self._array.addressable_data(0), d)
            for d in self._devices
            if d in held or d.process_index == jax.process_index()
        )

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return self._array.shape

    @property
    def dtype(self) -> Any:
        """The array's dtype."""
        return self._array.dtype

    def __jax_array__(self) -> jax.Array:
        return self._array

    def __repr__(self) -> str:
        return (
            f"Mirrored({arrays.describe(self.shape, self.dtype)} on {len(self._devices)} devices)"
        )


# Any JAX function sees the plain array.
jax.tree_util.register_pytree_node(
    Mirrored, lambda value: ((value._array,), None), lambda _, children: next(iter(children))
)


@dataclasses.dataclass(frozen=True)
class ValueContext:
    """Tells the function given to `distribute_values_from_function` which replica it serves.

    Args:
        replica_id_in_sync_group: The replica's number, from 0.
        num_replicas_in_sync: The number of replicas on all hosts.
    """

    replica_id_in_sync_group: int = 0
    num_replicas_in_sync: int = 1

"""`VariableStorage`: the protocol between a `Variable` and the place where its arrays are."""

import abc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

from replicax.core import jax_compat
from replicax.core.arrays import Shape
from replicax.core.context import Relocation
from replicax.core.devices import Device
from replicax.core.enums import VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import Note, mark
from replicax.variables.layout import Layout
from replicax.variables.packs import Packing
from replicax.variables.structure import Structure

# From the old value and the argument to the new value. None replaces the old value.
Update: TypeAlias = Callable[[Any, Any], Any] | None
ScatterOp: TypeAlias = Literal["add", "sub", "mul", "div", "min", "max", "update"]
# A slice with a start and a stop for each axis, in the array's own coordinates, with no padding.
Region: TypeAlias = tuple[slice, ...]
# From the number of one of a Variable's arrays and a region of it to the values, for many in order.
ReadRegions: TypeAlias = Callable[[Iterable[tuple[int, Region]]], Iterator[np.ndarray]]

# Held from handing buffers to a program until its results are stored, so that no other thread
# reads a donated buffer.
state_lock = threading.RLock()

_T = TypeVar("_T")


class CallbackSteps:
    """Orders the writes to Variables that a step with a callback writes.

    Such a step cannot hold `state_lock` while it runs, since its callback may read a Variable. It
    holds `lock`, for which only other writers of such Variables wait. Take it before `state_lock`.
    """

    lock = threading.RLock()
    have_run = False
    writing_now: Sequence["VariableStorage"] = ()


class SavedArray(Protocol):
    """One array as it was when a checkpoint was taken. Random keys appear as their bits."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def region_shape(self) -> Shape: ...

    def regions(self) -> Iterable[Region]:
        """Those that this host writes. They lie on a grid of `region_shape`."""

    def read(self, region: Region) -> np.ndarray: ...


class VariableStorage(abc.ABC):
    """Holds a Variable's arrays, as a flat list. The strategy in scope makes it.

    Compiled programs hold storages and never Variables, so dropping a Variable frees its memory.
    """

    releases = 0  # Counts the storages that lost their Variable, so that programs notice in O(1).
    variables_made = 0  # Likewise: a function can only mean a new Variable if one has been made.
    is_written_beside_callbacks = False
    home: Device | None = None  # The one device that holds the arrays between steps, if any.
    packing: Packing | None = None

    def __init__(
        self,
        name: str,
        layouts: Sequence[Layout],
        owner: ReplicaMesh | None,
        aggregation: VariableAggregation = VariableAggregation.NONE,
    ) -> None:
        self.name = name
        self.job_name = owner.hosts.name_variable(name) if owner else name
        self.layouts = tuple(layouts)
        self.aggregation = aggregation
        self.owner = owner  # The replicas of the strategy that made the Variable.
        self.replicas = owner  # Those on which the arrays lie as `layouts` says, if any.
        self.released = False

    @abc.abstractmethod
    def read(self) -> list[jax.Array]:
        """The whole arrays, as the calling context sees them."""

    @abc.abstractmethod
    def read_to_host(self) -> list[Any]:
        """`read` as NumPy arrays. Random keys stay JAX arrays."""

    def read_local(self) -> list[Any]:
        """Like `read`, but inside a step a sharded array may stay this replica's `Shard`."""
        return self.read()

    @abc.abstractmethod
    def read_rows(self, ids: jax.Array) -> jax.Array:
        """Some rows of the only array, without moving the rest."""

    @abc.abstractmethod
    def read_shards(self) -> list[jax.Array]:
        """The shards that the partitioner cut the only array into, in order."""

    def read_item(self, key: Any) -> jax.Array:
        """The only array, indexed by `key`."""
        return self.read()[0][key]

    @abc.abstractmethod
    def write(self, values: Sequence[Any], update: Update) -> None:
        """Applies checked, whole `values`, by the rules of the calling context."""

    @abc.abstractmethod
    def scatter(self, op: ScatterOp, indices: Any, values: Any) -> None:
        """Changes the only array, by `values[i]` where row `i` of `indices` points."""

    @abc.abstractmethod
    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        """The present arrays, whatever is written later. `turn` spreads the writing over hosts."""

    @abc.abstractmethod
    def load(self, read: ReadRegions) -> Callable[[], None]:
        """Reads new arrays to where they belong. The function returned makes them take effect."""

    @abc.abstractmethod
    def public_shardings(self) -> list[Any]:
        """What `Variable.sharding` gives for each array."""

    @abc.abstractmethod
    def describe_placement(self) -> str:
        """Such as "mirrored on 4 replicas"."""

    @abc.abstractmethod
    def html(self, name: str, structure: Structure) -> str | None:
        """The Variable's view in a notebook."""

    def relocated(self, relocation: Relocation) -> "VariableStorage":
        """What stands for this storage while steps are traced for other devices."""
        return self

    def release(self) -> None:
        """Frees the arrays of a Variable that is gone, even if programs still hold this."""
        self.released = True
        VariableStorage.releases += 1

    @property
    def buffer_layouts(self) -> Sequence[Layout]:
        """The layouts of what programs take: the arrays, or the packs that hold them."""
        return self.packing.layouts if self.packing else self.layouts

    def to_buffers(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Packs traced arrays."""
        return self.packing.to_buffers(arrays) if self.packing else arrays

    def to_arrays(self, buffers: Sequence[Any]) -> Sequence[Any]:
        """Unpacks traced buffers."""
        return self.packing.to_arrays(buffers) if self.packing else buffers


def while_writing(storages: Sequence[VariableStorage], write: Callable[..., _T], *args: Any) -> _T:
    """Calls `write(*args)` while no other thread reads or writes these storages."""
    with state_lock:
        if not (CallbackSteps.have_run and any(s.is_written_beside_callbacks for s in storages)):
            return write(*args)
        if is_own_callback(storages):
            return write(*args)
    with CallbackSteps.lock, state_lock:
        return write(*args)


def is_own_callback(storages: Sequence[VariableStorage]) -> bool:
    """Whether the writer is a callback of the step that holds the lock, so it must not wait."""
    if not (CallbackSteps.writing_now and jax_compat.is_in_callback()):
        return False
    for storage in set(storages).intersection(CallbackSteps.writing_now):
        raise RuntimeError(
            f"{storage.name} is written by a callback while a step that writes it is running, so "
            "one write would be lost. Return the value from the callback and assign it in the step."
        )
    return True


def require_no_bare_jit(name: str) -> None:
    """Refuses a trace that replicax does not own, which would keep today's value for ever."""
    if not jax_compat.is_eager() and isinstance(mark([0], Note.TRACED)[0], jax.core.Tracer):
        raise RuntimeError(
            f"{name} is used under `jax.jit`, `pmap` or `lax` control flow outside replicax, "
            "which would freeze its value. Use `rx.function` or `strategy.run` instead, or pass "
            "`variable.value` in as an argument."
        )


def require_concrete(values: Sequence[Any], name: str, note: Note) -> list[Any]:
    """The values of a read or write outside any trace of ours, which happens once and at once."""
    require_no_bare_jit(name)
    if not jax_compat.is_eager():
        values = mark(jax.lax.stop_gradient(list(values)), note, name)
    if any(isinstance(x, jax.core.Tracer) for x in values):
        raise RuntimeError(
            f"{name} is given a traced value outside replicax. Use it inside `rx.function` or "
            "`strategy.run`."
        )
    return list(values)

"""The device buffers of one Variable, and who else may hold them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from replicax.core.devices import Device
from replicax.core.mesh import ReplicaMesh
from replicax.variables.layout import Layout
from replicax.variables.packs import Packing

# Held from handing buffers to a program until its results are stored, so that no other thread
# reads a donated buffer.
state_lock = threading.RLock()


class VariableStorage:
    """A Variable's arrays as they are stored. Compiled programs hold storages, never Variables.

    With `replicas`, the arrays lie on them as the layouts say. Without, they are whole, and each
    program brings them to its own replicas: from `home` and back if there is one, else for good.

    Programs take and replace the `buffers`. Those are the arrays, unless there is a `packing`:
    then either form is made from the other when it is needed.
    """

    __slots__ = (
        "buffers",
        "deferred",
        "home",
        "job_name",
        "layouts",
        "lent",
        "name",
        "owner",
        "packing",
        "released",
        "replicas",
        "unpacked",
        "visiting",
    )
    releases = 0  # Counts all storages that lost their Variable, so that programs notice in O(1).
    program_class: Any = None  # For a storage whose arrays a plain Program could not reach.

    def __init__(
        self,
        name: str,
        layouts: Sequence[Layout],
        owner: ReplicaMesh | None,
        home: Device | None = None,
    ) -> None:
        self.name = name
        self.job_name = owner.hosts.name_variable(name) if owner else name
        self.layouts = tuple(layouts)
        self.owner = owner  # The replicas of the strategy that made the Variable.
        self.home = home
        self.replicas = owner if home is None else None
        self.visiting: ReplicaMesh | None = None
        can_pack = self.replicas is not None and self.program_class is None
        self.packing = Packing.of(self.layouts, owner) if owner and can_pack else None
        self.buffers: Any = None
        self.unpacked: Any = None  # With a `packing`: the arrays, if they have been made.
        self.deferred: Callable[[], list[jax.Array]] | None = None  # Makes them on first use.
        self.lent = False  # Someone else may hold the buffers, so they must not be donated.
        self.released = False

    @property
    def arrays(self) -> Any:
        """One for each layout. None until the Variable has a value."""
        if self.packing is None:
            return self.buffers
        with state_lock:
            if self.unpacked is None and self.buffers is not None:
                self.unpacked = self.packing.unpacked(self.buffers)
            return self.unpacked

    @arrays.setter
    def arrays(self, arrays: Any) -> None:
        if self.packing is None:
            self.buffers = arrays
        else:
            self.unpacked, self.buffers = arrays, None

    @property
    def buffer_layouts(self) -> Sequence[Layout]:
        return self.layouts if self.packing is None else self.packing.layouts

    @property
    def has_value(self) -> bool:
        return self.buffers is not None or self.unpacked is not None

    def pack(self) -> None:
        """Makes the buffers of a storage with a `packing`, if it has only its arrays."""
        with state_lock:
            if self.buffers is None and self.packing is not None:
                self.buffers, self.unpacked = self.packing.packed(self.unpacked), None

    def to_buffers(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Inside a trace."""
        return self.packing.to_buffers(arrays) if self.packing else arrays

    def to_arrays(self, buffers: Sequence[Any]) -> Sequence[Any]:
        """Inside a trace."""
        return self.packing.to_arrays(buffers) if self.packing else buffers

    def require_value(self) -> None:
        if not self.has_value and self.deferred is not None:
            with jax.core.eval_context():
                self.arrays, self.deferred = self.deferred(), None
        if not self.has_value:
            raise RuntimeError(
                f"{self.name} was made from shapes alone and has no value yet. Assign one, or "
                "restore it from a checkpoint."
            )

    def lend(self) -> list[jax.Array]:
        """The arrays, which stay valid whatever is written later."""
        with state_lock:
            self.require_value()
            self.lent = True
            return list(self.arrays)

    def store(self, arrays: Sequence[jax.Array]) -> None:
        """Replaces the arrays with ones that already lie as `shardings` says."""
        with state_lock:
            self.arrays, self.lent, self.visiting = list(arrays), True, None

    def shardings(self) -> list[Any]:
        """Where each array is stored between steps; None if it goes wherever it is used."""
        if self.replicas is not None:
            return [layout.stored_sharding(self.replicas) for layout in self.layouts]
        at_home = self.home and jax.sharding.make_single_device_sharding(self.home)
        return [at_home] * len(self.layouts)

    def bring_to(self, replicas: ReplicaMesh) -> list[jax.Array]:
        """The arrays of a storage without `replicas` of its own, on each of these."""
        if self.visiting is replicas:
            return self.arrays
        agreed = replicas.hosts.from_chief(self.job_name, self.arrays)
        copies = [replicas.place(array, replicas.replicated) for array in agreed]
        if self.home is None:
            self.arrays, self.visiting = copies, replicas
        return copies

    def release(self) -> None:
        """Frees the buffers of a Variable that is gone, even if programs still hold this."""
        self.arrays, self.released = None, True
        VariableStorage.releases += 1

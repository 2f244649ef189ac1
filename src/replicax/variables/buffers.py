"""The device buffers of one Variable, and who else may hold them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh, in_new_buffers
from replicax.variables.shared_packs import SharedPack
from replicax.variables.storage import (
    VariableStorage,
    require_no_bare_jit,
    state_lock,
    while_writing,
)
from replicax.variables.trace_state import active_trace


class BufferStorage(VariableStorage):
    """A storage whose buffers a program takes as arguments, and replaces by its results.

    A program donates the buffers that it writes. If a reader may still hold them, it gets copies.
    Once the storage is in a `shared_pack`, it has no buffers, and programs take the pack.
    """

    buffers: Any = None  # None until the Variable has a value.
    deferred: Callable[[], list[jax.Array]] | None = None  # Makes the arrays on first use.
    lent = False
    shared_pack: SharedPack | None = None

    @property
    def arrays(self) -> Any:
        """One for each layout, as it is stored."""
        with state_lock:
            return self.shared_pack.arrays_of(self) if self.shared_pack else self._own_arrays()

    def _own_arrays(self) -> Any:
        return self.buffers

    def set_arrays(self, arrays: list[jax.Array]) -> None:
        if self.shared_pack:
            self.shared_pack.assign(self, arrays)
        else:
            self._set_own_arrays(arrays)

    def _set_own_arrays(self, arrays: list[jax.Array] | None) -> None:
        self.buffers = arrays

    def held_arrays(self) -> list[jax.Array]:
        """All that it holds which a reader may have been given. It computes nothing."""
        return self.shared_pack.loose_arrays(self) if self.shared_pack else self.buffers or []

    @property
    def has_value(self) -> bool:
        return self.shared_pack is not None or self.buffers is not None

    def move_into(self, pack: SharedPack) -> None:
        """Hands its value to the pack, under `state_lock`. It has one wherever Ctrl-C strikes."""
        old = self.shared_pack
        pack.assign(self, self.arrays)
        self.shared_pack = pack
        self._set_own_arrays(None)
        if old:
            old.remove(self)

    def require_value(self) -> None:
        if not self.has_value and self.deferred is not None:
            with jax.core.eval_context():
                self.set_arrays(self.deferred())
            self.deferred = None
        if not self.has_value:
            raise RuntimeError(
                f"{self.name} was made from shapes alone and has no value yet. Assign one, or "
                "restore it from a checkpoint."
            )

    def stored_arrays(self) -> list[jax.Array]:
        """This replica's shards inside a step, and the stored arrays anywhere else."""
        if current.trace_state is not None:
            return active_trace().read(self)
        require_no_bare_jit(self.name)
        return self.lend()

    def lend(self) -> list[jax.Array]:
        """The arrays, which stay valid whatever is written later."""
        with state_lock:
            self.require_value()
            self.lent = True
            return list(self.arrays)

    def store(self, arrays: Sequence[jax.Array]) -> None:
        """Replaces the arrays with ones that already lie as they are stored."""
        while_writing([self], self._store, arrays, True)

    def _store(self, arrays: Sequence[jax.Array], is_lent: bool) -> None:
        self.lent = True  # First, so that an interrupt leaves nothing of the user's to donate.
        self.set_arrays(list(arrays))
        self.lent = is_lent

    def buffers_to_read(self, replicas: ReplicaMesh) -> list[jax.Array]:
        """What a program on these replicas takes."""
        return self.buffers

    def buffers_to_donate(self, replicas: ReplicaMesh) -> list[jax.Array]:
        buffers = self.buffers_to_read(replicas)
        return in_new_buffers(buffers) if self.lent else buffers

    def take_results(self, buffers: list[jax.Array]) -> None:
        """Stores what a program gave for the donated buffers."""
        self.buffers, self.lent = buffers, False

    def release(self) -> None:
        if pack := self.shared_pack:
            self.shared_pack = None
            pack.remove(self)
        self._set_own_arrays(None)
        super().release()

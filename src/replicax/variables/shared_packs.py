"""One buffer that holds the small arrays of many Variables between steps.

A program takes the buffer whole, so a call costs the same however many Variables lie in it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from replicax.collectives import packing
from replicax.core.arrays import Shape
from replicax.core.mesh import ReplicaMesh, in_new_buffers
from replicax.variables import packs
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage, state_lock


class SharedPack:
    """The values of its members: each is in `_assigned`, or else in its slot of the buffer.

    The slots never move, even when a member is gone. All hosts must compile the same programs,
    and their garbage collectors do not agree. Each change is a single assignment, or can be
    repeated, so Ctrl-C loses nothing.
    """

    moves = 0  # Counts the times that storages have joined a pack, so that programs notice in O(1).

    def __init__(
        self, slots: Sequence[VariableStorage], replicas: ReplicaMesh, is_trained: bool
    ) -> None:
        self.slots, self.replicas = tuple(slots), replicas
        self.is_trained = is_trained  # It is laid out like the gradients of an Optimizer.
        # Within a slot too the last array comes first, as in a bucket of gradients.
        self._shapes = {s: tuple(layout.shape for layout in reversed(s.layouts)) for s in slots}
        sizes = [sum(map(math.prod, shapes)) for shapes in self._shapes.values()]
        self._starts = dict(zip(slots, itertools.accumulate(sizes, initial=0)))
        self.layout = Layout((sum(sizes),), slots[0].layouts[0].dtype)
        self.buffer: Any = None
        self.lent = False  # Whether a running program may still read the buffer.
        self._members: set[VariableStorage] = set()
        self._assigned: dict[VariableStorage, list[jax.Array]] = {}
        self._copies: dict[VariableStorage, list[jax.Array]] = {}  # What was read since a step.

    def arrays_of(self, member: VariableStorage) -> list[jax.Array]:
        """The member's value, in buffers that no program will overwrite."""
        with state_lock:
            if not (arrays := self.loose_arrays(member)):
                arrays = self._copies[member] = self._copied_from(self.buffer, member)
            return arrays

    def loose_arrays(self, member: VariableStorage) -> list[jax.Array]:
        """What the pack holds of the member outside its buffer, if anything."""
        return self._assigned.get(member) or self._copies.get(member) or []

    def _copied_from(self, buffer: jax.Array, member: VariableStorage) -> list[jax.Array]:
        start, shapes, replicas = self._starts[member], self._shapes[member], self.replicas
        # A program compiles for each shape, and pays only where it gives many arrays at once.
        is_few = len(shapes) < packs.SMALLEST_PACK
        is_quicker = is_few and packs.are_in_host_memory([buffer], replicas)
        if is_quicker or packs.can_run_no_program(replicas):
            return packs.copied_out(buffer, start, shapes, replicas)[::-1]
        return packs.on_this_host(replicas, _copy_out, (buffer, np.uint32(start)), shapes)[::-1]

    def assign(self, member: VariableStorage, arrays: list[jax.Array]) -> None:
        self._members.add(member)
        self._assigned[member] = arrays

    def remove(self, member: VariableStorage) -> None:
        """The garbage collector may call this at any time, so it needs no lock and no device."""
        self._members.discard(member)
        self._assigned.pop(member, None)
        self._copies.pop(member, None)
        if not self._members:
            self.buffer = None

    def buffer_to_read(self) -> jax.Array:
        """The buffer, with all that was assigned since the last step."""
        if self._assigned:
            self.buffer = self._with(self._assigned.copy())
            self._copies = {}
            self._assigned = {}
        return self.buffer

    def buffer_to_donate(self) -> jax.Array:
        buffer = self.buffer_to_read()
        return in_new_buffers([buffer])[0] if self.lent else buffer

    def _with(self, assigned: Mapping[VariableStorage, list[jax.Array]]) -> jax.Array:
        buffer = self.buffer
        runs = [(self._starts[member], arrays[::-1]) for member, arrays in assigned.items()]
        inputs = itertools.chain([buffer], *assigned.values())
        if buffer is not None and packs.are_in_host_memory(inputs, self.replicas):
            return packs.copied_in(buffer, runs, self.replicas)  # One copy, however many runs.
        if buffer is not None and len(assigned) <= len(self.slots) // 2:
            for start, run in runs:
                (buffer,) = packs.on_this_host(
                    self.replicas, _copy_in, (buffer, np.uint32(start), run)
                )
            return buffer

        def arrays_in(slot: VariableStorage) -> Sequence[Any]:
            if slot in assigned:
                return assigned[slot]
            if buffer is not None:
                return self._copied_from(buffer, slot)
            return [np.zeros(layout.shape, layout.dtype) for layout in slot.layouts]

        members = [x for slot in self.slots for x in reversed(arrays_in(slot))]
        return packs.pack_now([members], self.replicas)[0]

    def take_result(self, buffer: jax.Array) -> None:
        """Stores what a program made of the present buffer."""
        self._copies, self.buffer, self.lent = {}, buffer, False

    def merge_result(
        self, given: jax.Array, result: jax.Array, written: Iterable[VariableStorage]
    ) -> None:
        """Like `take_result`, for a program beside which others may have written other members."""
        if self.buffer is given:
            self.take_result(result)
            return
        for member in written:
            if member in self._members:
                self.assign(member, self._copied_from(result, member))

    def to_arrays(
        self, buffer: Any, unpack: Callable[..., Any] = packing.unpack
    ) -> dict[VariableStorage, list[Any]]:
        """Each slot's arrays, inside a trace."""
        arrays = iter(unpack(buffer, [x for shapes in self._shapes.values() for x in shapes]))
        return {slot: [next(arrays) for _ in shapes][::-1] for slot, shapes in self._shapes.items()}

    def to_buffer(
        self,
        old: Any,
        written: Mapping[VariableStorage, Sequence[Any]],
        pack: Callable[..., Any] = packing.pack,
    ) -> Any:
        """`old` with new arrays in some or all slots, inside a trace."""
        for is_written, group in itertools.groupby(self.slots, written.__contains__):
            if is_written:
                run = list(group)
                new = pack([x for slot in run for x in reversed(written[slot])])
                if len(run) == len(self.slots):
                    return new
                old = lax.dynamic_update_slice(old, new, (self._starts[run[0]],))
        return old


def _copy_out(inputs: tuple[jax.Array, jax.Array], shapes: Sequence[Shape]) -> list[jax.Array]:
    buffer, start = inputs
    size = sum(map(math.prod, shapes))
    return packing.unpack(lax.dynamic_slice(buffer, (start,), (size,)), shapes)


def _copy_in(inputs: tuple[jax.Array, jax.Array, Sequence[jax.Array]]) -> list[jax.Array]:
    buffer, start, arrays = inputs
    return [lax.dynamic_update_slice(buffer, packing.pack(arrays), (start,))]

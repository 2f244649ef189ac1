"""Hands the Variables' buffers to a compiled program, and stores the ones that it gives back."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from replicax.core.mesh import ReplicaMesh
from replicax.variables.buffers import BufferStorage
from replicax.variables.pack_sharing import Holder, PackUse


class Exchange:
    """One `jax.jit` of (buffers to write, to read, *arguments). Use it under `state_lock`."""

    def __init__(
        self,
        to_write: Sequence[Holder],
        to_read: Sequence[Holder],
        replicas: ReplicaMesh,
        compiled: Any,
    ) -> None:
        self.holders = to_write, to_read
        self.compiled = compiled
        self._replicas = replicas
        on_devices = BufferStorage | PackUse
        self._to_read = [x for x in to_read if isinstance(x, on_devices)]
        self._to_write = [(x, at) for x, at in places(to_write) if isinstance(x, on_devices)]

    def run(self, args: list[Any]) -> tuple[list[Any], list[Any]]:
        """Donates the buffers to write. Returns the new ones, and the results."""
        replicas = self._replicas
        # Flat lists: one for each of many storages would keep the garbage collector busy.
        to_read: list[jax.Array] = []
        for holder in self._to_read:
            to_read += holder.buffers_to_read(replicas)
        if not self._to_write:
            return self.compiled([], to_read, *args)
        to_write: list[jax.Array] = []
        for holder, _ in self._to_write:
            to_write += holder.buffers_to_donate(replicas)
        done: list[Any] = []
        try:
            # With no Python code between the call and the append, Ctrl-C cannot drop the result,
            # which by then is the only copy of the state.
            done.extend(itertools.starmap(self.compiled, [(to_write, to_read, *args)]))
            self._store(done[0][0])
        except BaseException:
            if done:
                self._store(done[0][0])
            raise
        return done[0]

    def _store(self, final: list[jax.Array]) -> None:
        for holder, place in self._to_write:
            holder.take_results(final[place])

    def borrow(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """The buffers to write and to read, taken as a reader does: nobody will donate them."""
        to_write = [holder for holder, _ in self._to_write]
        for holder in (*to_write, *self._to_read):
            (holder.pack if isinstance(holder, PackUse) else holder).lent = True
        written, read = (
            [x for holder in holders for x in holder.buffers_to_read(self._replicas)]
            for holders in (to_write, self._to_read)
        )
        return written, read

    def give_back(self, borrowed: list[jax.Array], final: list[jax.Array]) -> None:
        """Stores what the program made of the borrowed buffers to write."""
        try:
            self._merge(borrowed, final)
        except BaseException:  # Ctrl-C must not leave some Variables a step behind.
            self._merge(borrowed, final)
            raise

    def _merge(self, borrowed: list[jax.Array], final: list[jax.Array]) -> None:
        for holder, place in self._to_write:
            if isinstance(holder, PackUse):
                holder.pack.merge_result(borrowed[place.start], final[place.start], holder.written)
            else:
                holder.take_results(final[place])


def places(holders: Sequence[Holder]) -> list[tuple[Holder, slice]]:
    """Where each holder's buffers are in a list of them all."""
    ends = [0, *itertools.accumulate(len(holder.buffer_layouts) for holder in holders)]
    return list(zip(holders, map(slice, ends, ends[1:])))

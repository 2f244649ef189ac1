"""Decides which Variables share a pack, and gives a program its storages by way of the packs.

Variables join a pack when an Optimizer gets its state, or when a program first runs on them. All
hosts do those together, whereas one host may trace or read alone.
"""

import collections
import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from replicax.collectives import packing
from replicax.core.mesh import ReplicaMesh
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.packs import SMALLEST_PACK, can_pack, default_packs
from replicax.variables.shared_packs import SharedPack
from replicax.variables.storage import VariableStorage, state_lock


@dataclasses.dataclass(frozen=True)
class PackUse:
    """A shared pack as one program uses it. To the program it is a storage with one buffer."""

    pack: SharedPack
    used: tuple[VariableStorage, ...] = dataclasses.field(hash=False)
    written: tuple[VariableStorage, ...] = dataclasses.field(hash=False)

    @property
    def replicas(self) -> ReplicaMesh:
        return self.pack.replicas

    @property
    def buffer_layouts(self) -> Sequence[Layout]:
        return (self.pack.layout,)

    @property
    def is_whole(self) -> bool:
        """Whether the program writes all of the pack, or reads all of it and writes none."""
        return len(self.written or self.used) == len(self.pack.slots)

    def buffers_to_read(self, replicas: ReplicaMesh) -> list[jax.Array]:
        return [self.pack.buffer_to_read()]

    def buffers_to_donate(self, replicas: ReplicaMesh) -> list[jax.Array]:
        return [self.pack.buffer_to_donate()]

    def take_results(self, buffers: list[jax.Array]) -> None:
        self.pack.take_result(buffers[0])


# What gives a program some of its buffers.
Holder: TypeAlias = VariableStorage | PackUse
Arrays: TypeAlias = Mapping[VariableStorage, Sequence[Any]]


def share_packs(storages: Iterable[VariableStorage], *, is_trained: bool = False) -> None:
    """Moves the storages into shared packs where that pays. They must have values."""
    with state_lock:
        for pack in new_packs(storages, is_trained=is_trained):
            SharedPack.moves += 1
            for storage in pack.slots:
                assert isinstance(storage, BufferStorage)
                storage.move_into(pack)


def new_packs(storages: Iterable[VariableStorage], *, is_trained: bool = False) -> list[SharedPack]:
    """The packs that these storages would form. They are the buckets of their arrays' gradients."""
    by_replicas = collections.defaultdict(list)
    for storage in storages:
        if isinstance(storage, BufferStorage) and storage.replicas is not None:
            by_replicas[storage.replicas].append(storage)
    packs: list[SharedPack] = []
    for replicas, group in by_replicas.items():
        left = [storage for storage in group if _may_join(storage, is_trained)]
        # No pack may be left to form, or a host that traces the step again would form it alone.
        while found := [x for x in _buckets(left) if len(x) >= SMALLEST_PACK]:
            packs += [SharedPack(slots, replicas, is_trained) for slots in found]
            taken = {storage for slots in found for storage in slots}
            left = [storage for storage in left if storage not in taken]
    return packs


def _may_join(storage: BufferStorage, is_trained: bool) -> bool:
    """An Optimizer's order replaces that of an earlier program. No other pack is ever left."""
    pack = storage.shared_pack
    is_free = pack is None or (is_trained and not pack.is_trained)
    # A step with a callback holds no lock, and may be running on the storage's buffers.
    is_idle = not storage.is_written_beside_callbacks and not storage.released
    return is_free and is_idle and all(map(can_pack, storage.layouts))


def _buckets(storages: Sequence[BufferStorage]) -> list[list[BufferStorage]]:
    """For each bucket of the arrays, the storages that lie wholly in it."""
    owners = [storage for storage in storages for _ in storage.layouts]
    buckets = default_packs([layout for storage in storages for layout in storage.layouts])
    counts = (collections.Counter(owners[i] for i in bucket) for bucket in buckets)
    return [[s for s, count in each.items() if count == len(s.layouts)] for each in counts]


def holders_of(
    written: Sequence[VariableStorage],
    read: Sequence[VariableStorage],
    planned: Iterable[SharedPack] = (),
    only_whole_packs: bool = False,
) -> tuple[list[Holder], list[Holder]]:
    """What a program writes, and what it only reads, if the `planned` packs were formed too."""
    pack_of = {storage: pack for pack in planned for storage in pack.slots}
    members = collections.defaultdict(list)
    for storage in (*written, *read):
        if pack := pack_of.get(storage) or getattr(storage, "shared_pack", None):
            members[pack].append(storage)
    is_written, use_of = set(written), dict[VariableStorage, Holder]()
    for pack, used in members.items():
        use = PackUse(pack, tuple(used), tuple(s for s in used if s in is_written))
        if use.is_whole or not only_whole_packs:
            use_of.update(dict.fromkeys(used, use))
    to_write = dict.fromkeys(use_of.get(storage, storage) for storage in written)
    to_read = dict.fromkeys(use_of.get(storage, storage) for storage in read)
    return list(to_write), [holder for holder in to_read if holder not in to_write]


def is_written(holder: Holder, written: Container[VariableStorage]) -> bool:
    return bool(holder.written) if isinstance(holder, PackUse) else holder in written


def unpacked(
    state: Mapping[Holder, Sequence[Any]], unpack: Callable[..., Any] = packing.unpack
) -> dict[VariableStorage, Sequence[Any]]:
    """From each holder's buffers to each storage's arrays, inside a trace."""
    arrays: dict[VariableStorage, Sequence[Any]] = {}
    for holder, buffers in state.items():
        if isinstance(holder, PackUse):
            slots = holder.pack.to_arrays(buffers[0], unpack)
            arrays.update((storage, slots[storage]) for storage in holder.used)
        else:
            arrays[holder] = (
                holder.packing.to_arrays(buffers, unpack) if holder.packing else buffers
            )
    return arrays


def packed(
    holder: Holder, old: Sequence[Any], arrays: Arrays, pack: Callable[..., Any] = packing.pack
) -> Sequence[Any]:
    """The holder's buffers with these `arrays` in them, inside a trace. `old` fills any rest."""
    if isinstance(holder, PackUse):
        own = {storage: arrays[storage] for storage in holder.used if storage in arrays}
        return [holder.pack.to_buffer(old[0] if old else None, own, pack)]
    return holder.packing.to_buffers(arrays[holder], pack) if holder.packing else arrays[holder]

"""The changes that a write makes on each server that it touches."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from replicax.parameter_server.storage.store import Key, ShardStore

Messages = dict[int, Any]


class Change:
    """One server's part of a write.

    Where the servers need figures from each other first, as for a global norm, there are
    `rounds` of `exchange`, and each sees what all servers said in the rounds before it.
    """

    is_quick = False
    """Whether it takes no longer than it took to arrive."""

    def rounds(self, store: ShardStore) -> int:
        return 0

    def exchange(self, store: ShardStore, number: int, heard: Messages) -> Messages:
        return {}

    def apply(self, store: ShardStore, heard: Messages) -> None:
        raise NotImplementedError


@dataclasses.dataclass
class Assignment(Change):
    """`assign`, `assign_add` or `assign_sub` on the shards that one server holds."""

    is_quick = True

    method: str
    operands: dict[Key, np.ndarray]

    def apply(self, store: ShardStore, heard: Messages) -> None:
        for key, operand in self.operands.items():
            if self.method == "assign":
                store.put(key, operand)
            else:
                store.combine(key, np.add if self.method == "assign_add" else np.subtract, operand)


@dataclasses.dataclass
class BlockAssignment(Change):
    """Sets parts of shards, each given by a NumPy index."""

    blocks: list[tuple[Key, Any, np.ndarray]]

    def apply(self, store: ShardStore, heard: Messages) -> None:
        for block in self.blocks:
            store.put_part(*block)


@dataclasses.dataclass
class Adoption(Change):
    """Makes the shards that were uploaded under `donor` those of `owner`."""

    owner: int
    donor: int

    def apply(self, store: ShardStore, heard: Messages) -> None:
        store.adopt(self.owner, self.donor)


class WriteId(NamedTuple):
    """Names a write in a way that holds when its call runs again on another worker."""

    call: int
    owner: int
    ordinal: int
    """How many writes the call made to the same owner before this one."""


class Write(NamedTuple):
    """A change to one Variable or Optimizer. All its servers apply it, or none does."""

    owner: int
    changes: dict[int, Change]

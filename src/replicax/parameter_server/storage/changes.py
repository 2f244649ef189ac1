"""The changes that a write makes on each server that it touches."""

import dataclasses
from typing import NamedTuple

import numpy as np

from replicax.parameter_server.storage.store import Index, ShardKey, ShardStore

Messages = dict[int, np.ndarray]
"""The values that servers have sent each other for one write, by the number of their node."""


class Change:
    """One server's part of a write.

    The servers may first need values from each other, as for a global norm. Then they run some
    `rounds` of `exchange`, each of which is given all messages of the earlier rounds.
    """

    is_quick = False
    """Whether it is cheap enough to apply on the event loop, with no switch of threads."""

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
    operands: dict[ShardKey, np.ndarray]

    def apply(self, store: ShardStore, heard: Messages) -> None:
        for key, operand in self.operands.items():
            if self.method == "assign":
                store.put(key, operand)
            else:
                store.combine(key, np.add if self.method == "assign_add" else np.subtract, operand)


@dataclasses.dataclass
class RegionAssignment(Change):
    """Sets parts of shards, each given by a NumPy index."""

    regions: list[tuple[ShardKey, Index, np.ndarray]]

    def apply(self, store: ShardStore, heard: Messages) -> None:
        for region in self.regions:
            store.put_part(*region)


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

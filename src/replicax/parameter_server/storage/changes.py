"""The changes that a write makes on each server that it touches."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replicax.parameter_server.storage.store import ShardStore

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
class StoreCalls(Change):
    """A change that needs nothing from other servers, as calls of the store's methods."""

    calls: list[operator.methodcaller]
    is_quick: bool = False

    def apply(self, store: ShardStore, heard: Messages) -> None:
        for call in self.calls:
            call(store)


class WriteId(NamedTuple):
    """The idempotency key of a write. It is the same when its call runs again on another worker."""

    call: int
    owner: int
    ordinal: int
    """How many writes the call made to the same owner before this one."""


class Write(NamedTuple):
    """A change to one Variable or Optimizer. All its servers apply it, or none does."""

    owner: int
    changes: Mapping[int, Change]

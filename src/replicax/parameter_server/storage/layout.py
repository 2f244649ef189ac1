"""Where the shards of an array live."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replicax.parameter_server.storage.store import Index


class ShardLayout(NamedTuple):
    """Consecutive shards along `axis`, each on one server. With no axis, one whole shard."""

    servers: tuple[int, ...]
    axis: int | None = None
    sizes: tuple[int, ...] = ()

    def bounds(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise([0, *itertools.accumulate(self.sizes)]))

    def indices(self) -> Iterator[Index]:
        """The NumPy index of each shard in the whole array."""
        if self.axis is None:
            yield ...
            return
        for start, stop in self.bounds():
            yield (slice(None),) * self.axis + (slice(start, stop),)

    def shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        if self.axis is None:
            return [shape]
        return [(*shape[: self.axis], size, *shape[self.axis + 1 :]) for size in self.sizes]

    def join(self, shards: list[np.ndarray]) -> np.ndarray:
        return shards[0] if len(shards) == 1 else np.concatenate(shards, self.axis)


class StoredArray(NamedTuple):
    """One array as it is stored: a random key is stored as its bits."""

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: ShardLayout
    copies: tuple[int, ...] = ()
    """Further servers that hold all of it, as they do an optimizer's step count."""

    def holders(self, shard: int) -> tuple[int, ...]:
        return (self.layout.servers[shard], *self.copies)

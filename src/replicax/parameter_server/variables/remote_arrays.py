"""The arrays of one Variable or Optimizer, as shards on the servers."""

import collections
import math
import threading
from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from replicax.core import arrays
from replicax.parameter_server.servers import Read, Servers
from replicax.parameter_server.storage.changes import StoreCalls, Write
from replicax.parameter_server.storage.layout import ShardLayout, StoredArray
from replicax.parameter_server.storage.store import ShardKey


class RemoteArrays(NamedTuple):
    """Says where the arrays are, and builds the reads and writes for them."""

    owner: int
    leaves: tuple[StoredArray, ...]

    def assignment(self, operation: np.ufunc | None, *values: np.ndarray) -> Write:
        """Replaces the arrays with `values`, or with `operation(array, value)`."""
        method, args = ("combine", [operation]) if operation else ("put", [])
        calls = collections.defaultdict(list)
        for number, (leaf, value) in enumerate(zip(self.leaves, values, strict=True)):
            for shard, index in enumerate(leaf.layout.indices()):
                key = ShardKey(self.owner, number, shard)
                for server in leaf.holders(shard):
                    calls[server].append(methodcaller(method, key, value[index], *args))
        return Write(self.owner, {s: StoreCalls(c, is_quick=True) for s, c in calls.items()})

    def rows(self, servers: Servers, ids: np.ndarray) -> np.ndarray:
        """Rows of the first array, for ids that are in range. Each travels once."""
        leaf = self.leaves[0]
        distinct, places = np.unique(ids.ravel(), return_inverse=True)
        if not distinct.size:
            return np.zeros((*ids.shape, *leaf.shape[1:]), leaf.dtype)
        reads = [
            Read(server, ShardKey(self.owner, 0, shard), local)
            for shard, (server, _, local) in enumerate(rows_by_shard(leaf.layout, distinct))
            if local.size
        ]
        found = leaf.layout.join(servers.read(reads))
        return found[places].reshape(*ids.shape, *leaf.shape[1:])

    def region(self, servers: Servers, number: int, index: Sequence[slice]) -> np.ndarray:
        """A region of one array, given by a slice with a start and a stop for each axis."""
        leaf = self.leaves[number]
        reads = [
            Read(server, ShardKey(self.owner, number, shard), (*inside, ...))
            for shard, server, inside in overlaps(leaf, index)
        ]
        if not reads:
            return np.zeros([part.stop - part.start for part in index], leaf.dtype)
        return leaf.layout.join(servers.read(reads))

    def shards(self) -> Iterator[tuple[int, ShardKey, arrays.Shape]]:
        """The server, key and shape of everything that is stored."""
        for number, leaf in enumerate(self.leaves):
            for shard, shape in enumerate(leaf.layout.shapes(leaf.shape)):
                for server in leaf.holders(shard):
                    yield server, ShardKey(self.owner, number, shard), shape


def pull(servers: Servers, wanted: Sequence[tuple[RemoteArrays, int]]) -> list[np.ndarray]:
    """Whole arrays, each given by its number in its owner, with one request to each server."""
    layouts = [remote.leaves[number].layout for remote, number in wanted]
    reads = [
        Read(server, ShardKey(remote.owner, number, shard))
        for (remote, number), layout in zip(wanted, layouts)
        for shard, server in enumerate(layout.servers)
    ]
    shards = iter(servers.read(reads))
    return [layout.join([next(shards) for _ in layout.servers]) for layout in layouts]


def check_rows(ids: np.ndarray, num_rows: int, what: str) -> None:
    if (wrong := ids[(ids < 0) | (ids >= num_rows)]).size:
        raise ValueError(
            f"{what} include {wrong[0]}, which is out of range for a table of {num_rows} rows. "
            f"Use ids from 0 to {num_rows - 1}."
        )


def rows_by_shard(layout: ShardLayout, ids: np.ndarray) -> list[tuple[int, slice, np.ndarray]]:
    """For each shard: its server, the span of the sorted `ids` that it has, and their places."""
    if layout.axis != 0:
        return [(server, slice(None), ids) for server in layout.servers]
    spans = [slice(*np.searchsorted(ids, bounds)) for bounds in layout.bounds()]
    return [
        (server, span, ids[span] - start)
        for server, span, (start, _) in zip(layout.servers, spans, layout.bounds())
    ]


def overlaps(leaf: StoredArray, index: Sequence[slice]) -> list[tuple[int, int, list[slice]]]:
    """For each shard that a region reaches: its number, its server and the region's part of it."""
    layout = leaf.layout
    if layout.axis is None:
        return [(0, layout.servers[0], list(index))]
    found, wanted = [], index[layout.axis]
    for shard, (server, (start, stop)) in enumerate(zip(layout.servers, layout.bounds())):
        if max(start, wanted.start) < min(stop, wanted.stop):
            inside = list(index)
            inside[layout.axis] = slice(
                max(wanted.start - start, 0), min(wanted.stop, stop) - start
            )
            found.append((shard, server, inside))
    return found


class ShardPlacer:
    """Gives each new array the servers that hold the fewest bytes."""

    def __init__(self, num_servers: int) -> None:
        self._loads = [0] * num_servers
        self._lock = threading.RLock()

    def place(
        self, shape: arrays.Shape, dtype: np.dtype, axis: int, count: int, near: int | None
    ) -> StoredArray:
        """The shards of one array go to different servers, as far as there are enough."""
        with self._lock:
            order = sorted(range(len(self._loads)), key=lambda s: (s != near, self._loads[s]))
            servers = tuple(order[shard % len(order)] for shard in range(count))
            layout = ShardLayout(servers)
            if count > 1:
                layout = ShardLayout(
                    servers, axis, tuple(arrays.balanced_sizes(shape[axis], count))
                )
            leaf = StoredArray(shape, np.dtype(dtype), layout)
            self.account([leaf])
            return leaf

    def account(self, leaves: Sequence[StoredArray], sign: int = 1) -> None:
        with self._lock:
            for leaf in leaves:
                for server, shape in zip(leaf.layout.servers, leaf.layout.shapes(leaf.shape)):
                    self._loads[server] += sign * math.prod(shape) * leaf.dtype.itemsize

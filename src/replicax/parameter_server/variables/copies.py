"""Copies of a Variable on its servers, through which a checkpoint passes a region at a time."""

import collections
import itertools
import math
from collections.abc import Iterable
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from replicax.parameter_server.servers import Servers
from replicax.parameter_server.shipping import SharedPickle, Shipper
from replicax.parameter_server.storage.changes import StoreCalls, Write
from replicax.parameter_server.storage.layout import StoredArray
from replicax.parameter_server.storage.store import ShardKey
from replicax.parameter_server.variables.remote_arrays import RemoteArrays, overlaps
from replicax.variables.storage import Region

_SMALL_REGION_BYTES = 1 << 20
_LARGE_REGION_BYTES = 16 << 20


class ServerArray(NamedTuple):
    """One array of a `ServerCopy`. A region has a slice with a start and a stop for each axis."""

    servers: Servers
    remote: RemoteArrays
    number: int
    lease: SharedPickle  # The servers keep the copy for as long as this lives.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._leaf.shape

    @property
    def dtype(self) -> np.dtype:
        return self._leaf.dtype

    @property
    def _leaf(self) -> StoredArray:
        return self.remote.leaves[self.number]

    @property
    def region_shape(self) -> tuple[int, ...]:
        """At most a shard, and small enough that the regions in flight take little memory."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        limit = min(max(nbytes // 256, _SMALL_REGION_BYTES), _LARGE_REGION_BYTES)
        shape = [max(1, length) for length in self._leaf.layout.shapes(self.shape)[0]]
        for axis in range(len(shape)):
            row_bytes = math.prod(shape[axis + 1 :]) * self.dtype.itemsize
            shape[axis] = min(shape[axis], max(1, limit // row_bytes))
        return tuple(shape)

    def regions(self) -> Iterable[Region]:
        """A regular grid of `region_shape` that covers the array."""
        axes = [
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(self.shape, self.region_shape)
        ]
        return itertools.product(*axes)

    def read(self, region: Region) -> np.ndarray:
        return self.remote.region(self.servers, self.number, region)

    def write(self, region: Region, values: np.ndarray) -> None:
        leaf, owner = self._leaf, self.remote.owner
        found, parts = overlaps(leaf, region), [np.asarray(values, leaf.dtype)]
        if (axis := leaf.layout.axis) is not None:
            lengths = [inside[axis].stop - inside[axis].start for _, _, inside in found]
            parts = np.split(parts[0], np.cumsum(lengths[:-1], dtype=int), axis)
        calls = collections.defaultdict(list)
        for (shard, _, inside), part in zip(found, parts):
            key = ShardKey(owner, self.number, shard)
            for server in leaf.holders(shard):
                calls[server].append(methodcaller("put_part", key, (*inside, ...), part))
        self.servers.write([Write(owner, {s: StoreCalls(c) for s, c in calls.items()})])


class ServerCopy:
    """Arrays that are sharded like a Variable's. The servers free them once they are dropped."""

    def __init__(self, servers: Servers, shipper: Shipper, original: RemoteArrays) -> None:
        lease, numbers = shipper.reserve(), range(len(original.leaves))
        self._servers, self._original = servers, original
        self._remote = original._replace(owner=lease.token)
        self._holders = sorted({server for server, _, _ in original.shards()})
        self.arrays = [ServerArray(servers, self._remote, number, lease) for number in numbers]

    def fill_from_original(self) -> None:
        job = methodcaller("snapshot", self._remote.owner, self._original.owner)
        self._servers.execute(dict.fromkeys(self._holders, (job,)))

    def fill_with_zeros(self) -> None:
        jobs, leaves = collections.defaultdict(list), self._remote.leaves
        for server, key, shape in self._remote.shards():
            jobs[server].append(methodcaller("allocate", key, shape, leaves[key.leaf].dtype))
        self._servers.execute(jobs)

    def replace_original(self) -> None:
        """Moves these arrays into the Variable, on all servers or on none."""
        owner = self._original.owner
        change = StoreCalls([methodcaller("adopt", owner, self._remote.owner)])
        self._servers.write([Write(owner, dict.fromkeys(self._holders, change))])

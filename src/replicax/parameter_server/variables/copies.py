"""Copies of a Variable on its servers, through which a checkpoint passes a block at a time."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple, Self

import numpy as np

from replicax.parameter_server.servers import Servers
from replicax.parameter_server.shipping import Parcel, Pickled, Shipper
from replicax.parameter_server.storage.changes import Adoption, BlockAssignment, Write
from replicax.parameter_server.storage.layout import Leaf
from replicax.parameter_server.storage.store import Key
from replicax.parameter_server.variables.remote_arrays import RemoteArrays, overlaps
from replicax.variables.storage import Block

_SMALL_BLOCK_BYTES = 1 << 20
_LARGE_BLOCK_BYTES = 16 << 20


class ServerArray(NamedTuple):
    """One array of a `ServerCopy`. A block has a slice with a start and a stop for each axis."""

    servers: Servers
    remote: RemoteArrays
    number: int
    lease: Parcel  # The servers keep the copy for as long as this lives.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._leaf.shape

    @property
    def dtype(self) -> np.dtype:
        return self._leaf.dtype

    @property
    def _leaf(self) -> Leaf:
        return self.remote.leaves[self.number]

    @property
    def block_shape(self) -> tuple[int, ...]:
        """No larger than a shard, and so small a part that those in flight add up to little."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        limit = min(max(nbytes // 256, _SMALL_BLOCK_BYTES), _LARGE_BLOCK_BYTES)
        shape = [max(1, length) for length in self._leaf.layout.shapes(self.shape)[0]]
        for axis in range(len(shape)):
            row_bytes = math.prod(shape[axis + 1 :]) * self.dtype.itemsize
            shape[axis] = min(shape[axis], max(1, limit // row_bytes))
        return tuple(shape)

    def blocks(self) -> Iterable[Block]:
        """A regular grid of `block_shape` that covers the array."""
        axes = [
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(self.shape, self.block_shape)
        ]
        return itertools.product(*axes)

    def read(self, block: Block) -> np.ndarray:
        return self.remote.block(self.servers, self.number, block)

    def write(self, block: Block, values: np.ndarray) -> None:
        leaf, owner = self._leaf, self.remote.owner
        found, pieces = overlaps(leaf, block), [np.asarray(values, leaf.dtype)]
        if (axis := leaf.layout.axis) is not None:
            lengths = [inside[axis].stop - inside[axis].start for _, _, inside in found]
            pieces = np.split(pieces[0], np.cumsum(lengths[:-1], dtype=int), axis)
        changes: dict[int, Any] = collections.defaultdict(lambda: BlockAssignment([]))
        for (shard, _, inside), piece in zip(found, pieces):
            for server in leaf.holders(shard):
                changes[server].blocks.append(
                    (Key(owner, self.number, shard), (*inside, ...), piece)
                )
        self.servers.write([Write(owner, changes)])


class ServerCopy:
    """Arrays that lie like a Variable's. The servers free them when this object is dropped."""

    def __init__(self, servers: Servers, shipper: Shipper, like: RemoteArrays) -> None:
        self._servers = servers
        self._lease = shipper.wrap(Pickled(b"", []))
        self._remote = like._replace(owner=self._lease.token)
        self._holders = sorted({server for server, _, _ in like.shards()})
        self.arrays: Sequence[ServerArray] = [
            ServerArray(self._servers, self._remote, number, self._lease)
            for number in range(len(like.leaves))
        ]

    @classmethod
    def snapshot(cls, servers: Servers, shipper: Shipper, original: RemoteArrays) -> Self:
        self = cls(servers, shipper, original)
        job = methodcaller("snapshot", self._remote.owner, original.owner)
        self._servers.execute(dict.fromkeys(self._holders, (job,)))
        return self

    @classmethod
    def zeros(cls, servers: Servers, shipper: Shipper, like: RemoteArrays) -> Self:
        self = cls(servers, shipper, like)
        jobs = collections.defaultdict(list)
        for server, key, shape in self._remote.shards():
            jobs[server].append(methodcaller("allocate", key, shape, like.leaves[key.leaf].dtype))
        self._servers.execute(jobs)
        return self

    def move_to(self, target: RemoteArrays) -> None:
        """Replaces the arrays of `target` with these, on all servers or on none."""
        change = Adoption(target.owner, self._remote.owner)
        self._servers.write([Write(target.owner, dict.fromkeys(self._holders, change))])

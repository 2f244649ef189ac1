"""Cuts the updates of a `Variable.scatter_*` call into one change for each server."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from replicax.parameter_server.storage.changes import Change, Messages, Write
from replicax.parameter_server.storage.store import ShardKey, ShardStore
from replicax.parameter_server.variables.remote_arrays import RemoteArrays
from replicax.variables.indexing import require_between
from replicax.variables.storage import ScatterOp


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round towards zero, as on the devices."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


# For each operation: how two updates for one place merge, and how the result is applied.
_MERGE: dict[str, np.ufunc] = {"add": np.add, "sub": np.add, "mul": np.multiply, "div": np.multiply}
_MERGE |= {"min": np.minimum, "max": np.maximum}
_APPLY = {**_MERGE, "sub": np.subtract, "div": _divide}


class _ShardUpdates(NamedTuple):
    key: ShardKey
    indices: np.ndarray  # Distinct, and within the shard.
    values: np.ndarray


@dataclasses.dataclass
class Scatter(Change):
    """Changes some entries of one server's shards."""

    op: ScatterOp
    shards: list[_ShardUpdates]

    def apply(self, store: ShardStore, heard: Messages) -> None:
        for key, indices, values in self.shards:
            index = tuple(indices.T)
            if self.op != "update":
                with np.errstate(all="ignore"):
                    values = _APPLY[self.op](store.read(key, index), values)  # type: ignore[operator]
            store.put_part(key, index, values)


def scatter_write(
    remote: RemoteArrays, name: str, op: ScatterOp, indices: np.ndarray, values: np.ndarray
) -> Write:
    """Row `i` of `indices` says where `values[i]` goes, along the array's first axes."""
    (leaf,), depth = remote.leaves, indices.shape[1]
    for axis in range(depth):
        require_between(indices[:, axis], 0, leaf.shape[axis], axis, name)
    indices, values = _merged(op, indices, values)
    cut, by_server = leaf.layout.axis, collections.defaultdict(list)
    for shard, (start, stop) in enumerate(leaf.layout.bounds() or [(0, 0)]):
        own, part = indices, values
        if cut is not None and cut < depth:
            is_here = (indices[:, cut] >= start) & (indices[:, cut] < stop)
            own, part = indices[is_here], values[is_here]
            own[:, cut] -= start
        elif cut is not None:
            part = values.take(range(start, stop), cut - depth + 1)
        # A write needs a server, even if it has no updates.
        for server in leaf.holders(shard) if len(own) or not len(indices) else ():
            by_server[server].append(_ShardUpdates(ShardKey(remote.owner, 0, shard), own, part))
    return Write(remote.owner, {server: Scatter(op, each) for server, each in by_server.items()})


def _merged(
    op: ScatterOp, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct indices, and one update for each."""
    indices, values = indices[::-1], values[::-1]  # The last update for a place is now its first.
    distinct, first, places = np.unique(indices, return_index=True, return_inverse=True, axis=0)
    merged, is_repeat = values[first], np.ones(len(indices), bool)
    is_repeat[first] = False
    if op != "update":
        with np.errstate(all="ignore"):
            _MERGE[op].at(merged, places.ravel()[is_repeat], values[is_repeat])
    return distinct, merged

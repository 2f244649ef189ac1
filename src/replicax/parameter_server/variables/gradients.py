"""Cuts a step's gradients into one `Update` for each server."""

from collections.abc import Collection, Sequence

import numpy as np

from replicax.parameter_server.storage.changes import Write
from replicax.parameter_server.storage.layout import StoredArray
from replicax.parameter_server.storage.update import Slot, Update, UpdateSignature
from replicax.parameter_server.variables.remote_arrays import check_rows, rows_by_shard


def servers_of(leaves: Sequence[StoredArray]) -> list[int]:
    return sorted({server for leaf in leaves for server in (*leaf.layout.servers, *leaf.copies)})


class GradientSplitter:
    """Serves one `apply_gradients` in a compiled step.

    `sent` lists the parameters that have a gradient, and `tables` names those whose gradient is
    sparse, as rows and their ids. Of those, the `lazy` ones are updated only in these rows.
    """

    def __init__(
        self,
        owner: int,
        slots: Sequence[Slot],
        signature: UpdateSignature,
        sent: Sequence[int],
        tables: dict[int, str],
        lazy: Collection[int],
    ) -> None:
        self._owner, self._signature, self._tables = owner, signature, tables
        self._leaves = {number: slots[number].leaf for number in sent}
        self._servers = servers_of([slot.leaf for slot in slots])
        # Rows are padded to these counts, which only double, so the servers compile few programs.
        self._capacities = dict.fromkeys(lazy, 16)

    def __call__(self, *flat: np.ndarray) -> Write:
        """Takes the gradients, then the ids for each table, and then the extra arguments."""
        count = len(self._leaves)
        ids = dict(zip(self._tables, flat[count:]))
        extras = flat[count + len(ids) :]
        updates = {s: Update(self._owner, self._signature, extras=extras) for s in self._servers}
        for (number, leaf), gradient in zip(self._leaves.items(), flat):
            if number in ids:
                self._split_rows(updates, number, ids[number], gradient)
                continue
            for shard, (server, part) in enumerate(zip(leaf.layout.servers, leaf.layout.indices())):
                updates[server].gradients[number, shard] = gradient[part]
        signature = self._signature._replace(capacities=tuple(self._capacities.items()))
        for update in updates.values():
            update.signature = signature
        return Write(self._owner, updates)

    def _split_rows(
        self, updates: dict[int, Update], number: int, ids: np.ndarray, rows: np.ndarray
    ) -> None:
        leaf = self._leaves[number]
        check_rows(ids, leaf.shape[0], f"The indices for {self._tables[number]}")
        ids, rows = _summed_by_id(ids, rows)
        shards = zip(rows_by_shard(leaf.layout, ids), leaf.layout.indices())
        for shard, ((server, span, places), part) in enumerate(shards):
            updates[server].rows[number, shard] = places
            updates[server].gradients[number, shard] = rows[part if leaf.layout.axis else span]
            while number in self._capacities and self._capacities[number] < len(places):
                self._capacities[number] *= 2


def _summed_by_id(ids: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order, and the sum of the rows of each."""
    distinct, first, places = np.unique(ids, return_index=True, return_inverse=True)
    is_repeat = np.ones(len(ids), bool)
    is_repeat[first] = False
    sums = rows[first]
    with np.errstate(all="ignore"):
        np.add.at(sums, places[is_repeat], rows[is_repeat])
    return distinct, sums

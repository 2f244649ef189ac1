"""An optimizer's update, which the servers work out on the shards that they hold."""

import collections
import dataclasses
import functools
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from replicax.core import arrays
from replicax.parameter_server.storage.changes import Change, Messages
from replicax.parameter_server.storage.graph import Graph, GraphNode
from replicax.parameter_server.storage.layout import StoredArray
from replicax.parameter_server.storage.program import UpdateProgram
from replicax.parameter_server.storage.store import Index, ShardKey, ShardStore

Place = tuple[int, int]
"""The number of a slot or of a gradient, and that of one of its shards."""


class Slot(NamedTuple):
    """An array that an update reads and writes: a parameter, or some of the optimizer's state."""

    owner: int
    number: int
    leaf: StoredArray
    parameter: int | None
    """The parameter whose shape and shards it has."""


class UpdateSignature(NamedTuple):
    """Everything that decides which compiled program an update needs: the key of their cache."""

    function: bytes
    """A pickled function from the rule's `subject`, gradients, slots and extras to new slots."""
    num_gradients: int = 0
    first_written: int = 0
    extras: tuple[tuple[arrays.Shape, np.dtype], ...] = ()
    capacities: tuple[tuple[int, int], ...] = ()
    """Each table that changes only in some rows, and how many there may be in a shard."""


class _UpdatePlan(NamedTuple):
    program: UpdateProgram
    inputs: dict[GraphNode, tuple[str, Place]]


@dataclasses.dataclass
class InstalledRule:
    """What one server keeps for an optimizer. Called with the store, it installs itself."""

    owner: int
    server: int
    slots: Sequence[Slot]
    subject: object
    _plans: dict[UpdateSignature, _UpdatePlan] = dataclasses.field(default_factory=dict)

    def __call__(self, store: ShardStore) -> None:
        store.attachments[self.owner] = self

    def plan(self, signature: UpdateSignature) -> _UpdatePlan:
        if signature not in self._plans:
            self._plans[signature] = self._new_plan(signature)
        return self._plans[signature]

    def _new_plan(self, signature: UpdateSignature) -> _UpdatePlan:
        capacities: dict[int | None, int] = dict(signature.capacities)
        leaves = [_in_use(slot.leaf, capacities.get(slot.parameter)) for slot in self.slots]
        kinds: dict[str, list[Any]] = {
            "gradient": leaves[: signature.num_gradients],
            "slot": leaves,
            "extra": [jax.ShapeDtypeStruct(*extra) for extra in signature.extras],
        }
        graph, operands = Graph(), []
        inputs: dict[GraphNode, tuple[str, Place]] = {}
        for kind, each in kinds.items():
            for number, x in enumerate(each):
                is_everywhere = kind == "extra" or x.copies
                operands.append(graph.input(x.shape, None if is_everywhere else x.layout))
                inputs |= {node: (kind, (number, i)) for i, node in enumerate(operands[-1].shards)}
        types = [[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in each] for each in kinds.values()]
        function = functools.partial(pickle.loads(signature.function), self.subject)
        results = graph.call(jax.make_jaxpr(function)(*types), operands)
        outputs: dict[int, dict[Hashable, GraphNode]] = collections.defaultdict(dict)
        for number, value in enumerate(results, start=signature.first_written):
            for shard, node in enumerate(graph.cut(value, leaves[number].layout)):
                for server in leaves[number].holders(shard):
                    outputs[server][number, shard] = node
        return _UpdatePlan(UpdateProgram(graph, outputs), inputs)


@dataclasses.dataclass
class Update(Change):
    """The gradients for one server's shards. Those with `rows` are zero in all other rows."""

    owner: int
    signature: UpdateSignature
    gradients: dict[Place, np.ndarray] = dataclasses.field(default_factory=dict)
    rows: dict[Place, np.ndarray] = dataclasses.field(default_factory=dict)
    extras: Sequence[np.ndarray] = ()

    def rounds(self, store: ShardStore) -> int:
        return store.attachments[self.owner].plan(self.signature).program.rounds

    def exchange(self, store: ShardStore, number: int, heard: Messages) -> Messages:
        rule, program, inputs = self._prepare(store)
        return program.exchange(rule.server, number, inputs, heard)

    def apply(self, store: ShardStore, heard: Messages) -> None:
        rule, program, inputs = self._prepare(store)
        for (number, shard), array in program.finish(rule.server, inputs, heard).items():
            slot = rule.slots[number]
            key, rows = ShardKey(slot.owner, slot.number, shard), self._changing_rows(slot, shard)
            if rows is None:
                store.put(key, array)
            elif len(rows):
                store.put_part(key, rows, array[: len(rows)])

    def _prepare(
        self, store: ShardStore
    ) -> tuple[InstalledRule, UpdateProgram, Callable[[GraphNode], np.ndarray]]:
        rule: InstalledRule = store.attachments[self.owner]
        program, sources = rule.plan(self.signature)
        capacities = dict(self.signature.capacities)

        def find(node: GraphNode) -> np.ndarray:
            kind, (number, shard) = sources[node]
            if kind == "extra":
                return self.extras[number]
            slot = rule.slots[number]
            if kind == "gradient":
                array = self.gradients[number, shard]
            else:
                array = store.read(
                    ShardKey(slot.owner, slot.number, shard), self._changing_rows(slot, shard)
                )
            if slot.parameter in capacities:
                return _spread(array, slice(len(array)), capacities[slot.parameter])
            if kind == "gradient" and (number, shard) in self.rows:
                length = slot.leaf.layout.shapes(slot.leaf.shape)[shard][0]
                return _spread(array, self.rows[number, shard], length)
            return array

        return rule, program, find

    def _changing_rows(self, slot: Slot, shard: int) -> np.ndarray | None:
        for table, _ in self.signature.capacities:
            if table == slot.parameter:
                return self.rows[table, shard]
        return None


def _in_use(leaf: StoredArray, capacity: int | None) -> StoredArray:
    """A table as the update sees it: `capacity` rows of each shard."""
    if capacity is None:
        return leaf
    layout = leaf.layout
    if layout.axis == 0:
        layout = layout._replace(sizes=(capacity,) * len(layout.sizes))
        capacity = sum(layout.sizes)
    return leaf._replace(shape=(capacity, *leaf.shape[1:]), layout=layout)


def _spread(rows: np.ndarray, places: Index, length: int) -> np.ndarray:
    array = np.zeros((length, *rows.shape[1:]), rows.dtype)
    array[places] = rows
    return array

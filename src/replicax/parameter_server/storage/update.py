"""An optimizer's update, which the servers work out on the shards that they hold."""

from __future__ import annotations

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
from replicax.parameter_server.storage.graph import Graph, Node
from replicax.parameter_server.storage.layout import Leaf
from replicax.parameter_server.storage.program import Program
from replicax.parameter_server.storage.store import Key, ShardStore

Place = tuple[int, int]
"""The number of a slot or of a gradient, and that of one of its shards."""


class Slot(NamedTuple):
    """An array that an update reads and writes: a parameter, or some of the optimizer's state."""

    owner: int
    number: int
    leaf: Leaf
    parameter: int | None
    """The parameter whose shape and shards it has."""


class Form(NamedTuple):
    """All that decides which program an update needs."""

    function: bytes
    """Pickled. Given the rule's `subject`, gradients, slots and extras, it gives new slots."""
    num_gradients: int = 0
    first_written: int = 0
    extras: tuple[tuple[arrays.Shape, np.dtype], ...] = ()
    capacities: tuple[tuple[int, int], ...] = ()
    """Each table that changes only in some rows, and how many there may be in a shard."""


class _Plan(NamedTuple):
    program: Program
    inputs: dict[Node, tuple[str, Place]]


@dataclasses.dataclass
class Rule:
    """What one server keeps for an optimizer. Called with the store, it installs itself."""

    owner: int
    server: int
    slots: Sequence[Slot]
    subject: Any
    _plans: dict[Form, _Plan] = dataclasses.field(default_factory=dict)

    def __call__(self, store: ShardStore) -> None:
        store.attachments[self.owner] = self

    def plan(self, form: Form) -> _Plan:
        if form not in self._plans:
            self._plans[form] = self._new_plan(form)
        return self._plans[form]

    def _new_plan(self, form: Form) -> _Plan:
        capacities: dict[int | None, int] = dict(form.capacities)
        leaves = [_in_use(slot.leaf, capacities.get(slot.parameter)) for slot in self.slots]
        kinds: dict[str, list[Any]] = {
            "gradient": leaves[: form.num_gradients],
            "slot": leaves,
            "extra": [jax.ShapeDtypeStruct(*extra) for extra in form.extras],
        }
        graph, operands = Graph(), []
        inputs: dict[Node, tuple[str, Place]] = {}
        for kind, each in kinds.items():
            for number, x in enumerate(each):
                is_everywhere = kind == "extra" or x.copies
                operands.append(graph.input(x.shape, None if is_everywhere else x.layout))
                inputs |= {node: (kind, (number, i)) for i, node in enumerate(operands[-1].pieces)}
        types = [[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in each] for each in kinds.values()]
        function = functools.partial(pickle.loads(form.function), self.subject)
        results = graph.call(jax.make_jaxpr(function)(*types), operands)
        outputs: dict[int, dict[Hashable, Node]] = collections.defaultdict(dict)
        for number, value in enumerate(results, start=form.first_written):
            for shard, node in enumerate(graph.cut(value, leaves[number].layout)):
                for server in leaves[number].holders(shard):
                    outputs[server][number, shard] = node
        return _Plan(Program(graph, outputs), inputs)


@dataclasses.dataclass
class Update(Change):
    """The gradients for one server's shards. Those with `rows` are zero in all other rows."""

    owner: int
    form: Form
    gradients: dict[Place, np.ndarray] = dataclasses.field(default_factory=dict)
    rows: dict[Place, np.ndarray] = dataclasses.field(default_factory=dict)
    extras: Sequence[np.ndarray] = ()

    def rounds(self, store: ShardStore) -> int:
        return store.attachments[self.owner].plan(self.form).program.rounds

    def exchange(self, store: ShardStore, number: int, heard: Messages) -> Messages:
        rule, program, inputs = self._prepare(store)
        return program.exchange(rule.server, number, inputs, heard)

    def apply(self, store: ShardStore, heard: Messages) -> None:
        rule, program, inputs = self._prepare(store)
        for (number, shard), array in program.finish(rule.server, inputs, heard).items():
            slot = rule.slots[number]
            key, rows = Key(slot.owner, slot.number, shard), self._changing_rows(slot, shard)
            if rows is None:
                store.put(key, array)
            elif len(rows):
                store.put_part(key, rows, array[: len(rows)])

    def _prepare(self, store: ShardStore) -> tuple[Rule, Program, Callable[[Node], np.ndarray]]:
        rule: Rule = store.attachments[self.owner]
        program, sources = rule.plan(self.form)
        capacities = dict(self.form.capacities)

        def find(node: Node) -> np.ndarray:
            kind, (number, shard) = sources[node]
            if kind == "extra":
                return self.extras[number]
            slot = rule.slots[number]
            if kind == "gradient":
                array = self.gradients[number, shard]
            else:
                array = store.read(
                    Key(slot.owner, slot.number, shard), self._changing_rows(slot, shard)
                )
            if slot.parameter in capacities:
                return _spread(array, slice(len(array)), capacities[slot.parameter])
            if kind == "gradient" and (number, shard) in self.rows:
                length = slot.leaf.layout.shapes(slot.leaf.shape)[shard][0]
                return _spread(array, self.rows[number, shard], length)
            return array

        return rule, program, find

    def _changing_rows(self, slot: Slot, shard: int) -> np.ndarray | None:
        for table, _ in self.form.capacities:
            if table == slot.parameter:
                return self.rows[table, shard]
        return None


def _in_use(leaf: Leaf, capacity: int | None) -> Leaf:
    """A table as the update sees it: `capacity` rows of each shard."""
    if capacity is None:
        return leaf
    layout = leaf.layout
    if layout.axis == 0:
        layout = layout._replace(sizes=(capacity,) * len(layout.sizes))
        capacity = sum(layout.sizes)
    return leaf._replace(shape=(capacity, *leaf.shape[1:]), layout=layout)


def _spread(rows: np.ndarray, places: Any, length: int) -> np.ndarray:
    array = np.zeros((length, *rows.shape[1:]), rows.dtype)
    array[places] = rows
    return array

"""Runs the traces of one step for several shapes as one program.

What all traces share runs as it is. Between two meetings, the rest runs under a `lax.switch` on
the replica's trace, with values padded to a common shape on their way out.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.jaxprs.markers import note_of
from replicax.tracing.uneven.align_traces import (
    Alignment,
    Meeting,
    Node,
    Op,
    Pairing,
    nodes_for,
    pair_up,
)

# One Node from each trace, or None, that end up in the same array.
Slot: TypeAlias = tuple[Node | None, ...]


@dataclasses.dataclass(frozen=True)
class Branching:
    """Which trace this replica follows, and how to name each trace in errors."""

    index: Any
    labels: Sequence[str]
    axes: Sequence[str]


def slots_of(nodes: Sequence[Sequence[Node]], pairings: Sequence[Pairing]) -> list[Slot]:
    return [tuple(None if i is None else row[i] for row, i in zip(nodes, p)) for p in pairings]


def _avals(nodes: Sequence[Sequence[Node]]) -> list[list[Any]]:
    return [[node.aval for node in row] for row in nodes]


def _slot_type(slot: Slot) -> tuple[arrays.Shape, Any]:
    avals = [node.aval for node in slot if node]
    return arrays.bounding_shape([aval.shape for aval in avals]), avals[0].dtype


class Merger:
    """Emits merged traces into the enclosing JAX trace."""

    def __init__(self, branching: Branching, known: Sequence[Mapping[Node, Any]] = ()) -> None:
        self._branching = branching
        self._traces = range(len(branching.labels))
        # For each trace, the array that holds each computed Node, perhaps with padding.
        self._values = [dict(known[t]) if known else {} for t in self._traces]
        self._pending: list[list[Op]] = [[] for _ in self._traces]
        self._last_use: list[dict[Node, int]] = [{} for _ in self._traces]
        self._position = 0

    def inputs(self, avals: Sequence[Sequence[Any]], values: Sequence[Any]) -> list[list[Node]]:
        """Nodes for padded arrays, of which each trace sees its own shape."""
        pairings = pair_up(avals)
        nodes = nodes_for(avals, pairings)
        self._hold(slots_of(nodes, pairings), values)
        return nodes

    def run(
        self,
        traces: Sequence[Any],
        inputs: Sequence[Sequence[Node]],
        storage_inputs: Mapping[Any, list[Node]] | None = None,
    ) -> list[list[Node]]:
        """Emits all up to the last meeting and gives the outputs' Nodes, for `collect`."""
        branching = self._branching
        plan = Alignment(traces, inputs, branching.axes, branching.labels, storage_inputs or {})
        self._note_last_uses(plan)
        for i, segment in enumerate(plan.segments):
            for trace, ops in enumerate(segment):
                for op in ops:
                    self._schedule(trace, op)
            self._position = 2 * i + 1
            if i < len(plan.meetings):
                self._meet(plan.meetings[i])
        return plan.outputs

    def _note_last_uses(self, plan: Alignment) -> None:
        """Segment i is at position 2i, and the meeting or outputs after it at 2i + 1."""
        after = [meeting.inputs for meeting in plan.meetings] + [plan.outputs]
        for i, segment in enumerate(plan.segments):
            for trace, last_use in enumerate(self._last_use):
                last_use.update((node, 2 * i) for op in segment[trace] for node in op.inputs)
                last_use.update((node, 2 * i + 1) for node in after[i][trace])

    def _schedule(self, trace: int, op: Op) -> None:
        if len(op.traces) < len(self._traces):
            self._pending[trace].append(op)
        elif not all(node in self._values[trace] for node in op.outputs):
            results = _compute(op, self._values[trace])
            for values in self._values:
                values.update(results)

    def _hold(self, slots: Sequence[Slot], results: Sequence[Any]) -> None:
        for slot, result in zip(slots, results, strict=True):
            for values, node in zip(self._values, slot):
                if node and node.constant is None:
                    values.setdefault(node, result)

    def _ready(self, slot: Slot) -> Any:
        """The array that already holds the slot's Node for every trace, if there is one."""
        held = [values.get(node, node.constant) for values, node in zip(self._values, slot) if node]
        if held[0] is None or any(x is not held[0] for x in held):
            return None
        return arrays.crop_to(held[0], _slot_type(slot)[0])

    def collect(self, slots: Sequence[Slot], *, finish: bool = True) -> list[Any]:
        """Each slot as one array. Pending work runs now if that needs it, or if `finish`."""
        ready = [self._ready(slot) for slot in slots]
        missing = [slot for slot, array in zip(slots, ready) if array is None]
        if not missing and not (finish and any(self._pending)):
            return ready
        computed = iter(self._switch(missing))
        return [next(computed) if array is None else array for array in ready]

    def _switch(self, wanted: list[Slot]) -> list[Any]:
        live = []
        for trace, ops in enumerate(self._pending):
            covered, last_use = {slot[trace] for slot in wanted}, self._last_use[trace]
            made = (node for op in ops for node in op.outputs if node not in covered)
            live.append([node for node in made if last_use.get(node, -1) >= self._position])
        slots = wanted + slots_of(live, pair_up(_avals(live)))
        types = [_slot_type(slot) for slot in slots]

        def branch(trace: int) -> list[Any]:
            values = dict(self._values[trace])
            for op in self._pending[trace]:
                values.update(_compute(op, values))
            return [
                arrays.pad_to(_value(node, values), shape) if node else jnp.zeros(shape, dtype)
                for node, (shape, dtype) in zip((slot[trace] for slot in slots), types)
            ]

        results = lax.switch(self._branching.index, [lambda t=t: branch(t) for t in self._traces])
        self._pending = [[] for _ in self._traces]
        self._hold(slots, results)
        return results[: len(wanted)]

    def _meet(self, meeting: Meeting) -> None:
        eqn = meeting.eqns[0]
        if eqn.primitive.name in ("cond", "scan", "while"):
            results = getattr(self, f"_{eqn.primitive.name}")(meeting)
        elif jaxprs.is_recomputation(eqn) or jaxprs.is_shared_barrier(eqn):
            operands = self.collect(slots_of(meeting.inputs, meeting.pairings))
            results = jaxprs.behind_barrier(operands)
        else:
            # Finishing before each collective keeps, say, only one gathered layer alive.
            operands = self.collect(list(zip(*meeting.inputs)), finish=note_of(eqn) is None)
            with jax_compat.equation_context(eqn):
                results = jaxprs.bind(eqn, operands)
        self._hold(slots_of(meeting.outputs, meeting.pairings), results)

    def _nested(self) -> "Merger":
        return Merger(self._branching, self._values)

    def _paired(self, nodes: Sequence[Sequence[Node]]) -> list[Slot]:
        return slots_of(nodes, pair_up(_avals(nodes)))

    def _cond(self, meeting: Meeting) -> list[Any]:
        (index,) = self.collect([tuple(row[0] for row in meeting.inputs)])

        def branch(traces: Sequence[Any]) -> list[Any]:
            inner = self._nested()
            outputs = inner.run(traces, [row[1:] for row in meeting.inputs])
            return inner.collect(slots_of(outputs, meeting.pairings))

        branches = zip(*(eqn.params["branches"] for eqn in meeting.eqns), strict=True)
        return lax.switch(index, [lambda traces=traces: branch(traces) for traces in branches])

    def _scan(self, meeting: Meeting) -> list[Any]:
        consts, first, xs = zip(*map(jaxprs.split_scan, meeting.eqns, meeting.inputs))
        carry_slots = self._paired(first)
        count = len(carry_slots)
        operands = self.collect(carry_slots + self._paired(xs))
        traces = [eqn.params["jaxpr"] for eqn in meeting.eqns]
        x_pairings = pair_up(_avals(xs))
        x_avals = [jaxprs.split_scan(e, t.in_avals)[2] for e, t in zip(meeting.eqns, traces)]

        def body(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            inner = self._nested()
            x_nodes = nodes_for(x_avals, x_pairings)
            inner._hold(slots_of(x_nodes, x_pairings), x)
            parts = zip(consts, inner.inputs(_avals(first), carry), x_nodes)
            outputs = inner.run(traces, [a + b + c for a, b, c in parts])
            results = inner.collect(slots_of(outputs, meeting.pairings))
            return results[:count], results[count:]

        last, ys = jaxprs.scan_like(meeting.eqns[0], body, operands[:count], operands[count:])
        return last + ys

    def _while(self, meeting: Meeting) -> list[Any]:
        for_cond, for_body, first = zip(*map(jaxprs.split_while, meeting.eqns, meeting.inputs))

        def run(name: str, consts: Any, carry: list[Any], pairings: list[Pairing]) -> list[Any]:
            inner = self._nested()
            inputs = [a + b for a, b in zip(consts, inner.inputs(_avals(first), carry))]
            outputs = inner.run([eqn.params[name] for eqn in meeting.eqns], inputs)
            return inner.collect(slots_of(outputs, pairings))

        return lax.while_loop(
            lambda carry: run("cond_jaxpr", for_cond, carry, [(0,) * len(first)])[0],
            lambda carry: run("body_jaxpr", for_body, carry, meeting.pairings),
            self.collect(slots_of(first, meeting.pairings)),
        )


def _value(node: Node, values: Mapping[Node, Any]) -> Any:
    if node.constant is not None:
        return node.constant
    value = values[node]
    return arrays.crop_to(value, node.aval.shape) if getattr(node.aval, "shape", ()) else value


def _compute(op: Op, values: Mapping[Node, Any]) -> dict[Node, Any]:
    with jax_compat.equation_context(op.eqn):
        operands = [_value(node, values) for node in op.inputs]
        return dict(zip(op.outputs, jaxprs.bind(op.eqn, operands)))

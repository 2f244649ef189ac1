"""Lines up the traces of one step for several shapes: what they share, and where they meet.

Equal expressions get the same Node in every trace. Each trace is cut at its meetings: the
collectives and other points that all replicas must reach together.
"""

import collections
import dataclasses
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.jaxprs.markers import Note, note_of
from replicax.variables.trace_state import storage_input_p

_MEETING_NOTES = {Note.MIRRORED_WRITE, Note.MUST_BE_SAME, Note.GRADIENT, Note.LENGTHS}

# For each trace, the position of one of its values, or None: values that share one buffer.
Pairing: TypeAlias = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class Node:
    """A value. One that is `constant` needs no computing."""

    aval: Any
    constant: Any = None


@dataclasses.dataclass(eq=False)
class Op:
    """Work that needs no other replica, and the traces that contain it."""

    eqn: Any
    inputs: list[Node]
    outputs: list[Node]
    traces: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Meeting:
    """One equation from each trace, to be run as one. `pairings` lines up their outputs."""

    eqns: list[Any]
    inputs: list[list[Node]]
    outputs: list[list[Node]]
    pairings: list[Pairing]


def pair_up(avals: Sequence[Sequence[Any]]) -> list[Pairing]:
    """Matches the traces' values by position if they allow it, else by shape, else by rank."""
    kinds = [[(aval.dtype, aval.ndim) for aval in row] for row in avals]
    if all(row == kinds[0] for row in kinds):
        return [(i,) * len(avals) for i in range(len(kinds[0]))]
    slots: list[tuple[Any, list[int | None]]] = []
    for trace, row in enumerate(avals):
        left = dict(enumerate(row))
        for key in (lambda a: (a.dtype, a.shape), lambda a: (a.dtype, a.ndim)):
            free = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
            for aval, slot in slots:
                if slot[trace] is None:
                    free[key(aval)].append(slot)
            for i, aval in list(left.items()):
                if free[key(aval)]:
                    free[key(left.pop(i))].popleft()[trace] = i
        for i, aval in left.items():
            slots.append((aval, [i if t == trace else None for t in range(len(avals))]))
    return [tuple(slot) for _, slot in slots]


def pair_by_identity(
    rows: Sequence[Sequence[Hashable]], avals: Sequence[Sequence[Any]]
) -> list[Pairing]:
    """Matches the values that all traces know by one name, and then the others with `pair_up`.

    A value that is equal on all replicas would no longer look so if it shared another's buffer.
    """
    places = [{name: i for i, name in enumerate(row) if name is not None} for row in rows]
    common = [name for name in places[0] if all(name in each for each in places)]
    pairings: list[Pairing] = [tuple(each[name] for each in places) for name in common]
    taken = [{pairing[trace] for pairing in pairings} for trace in range(len(rows))]
    left = [[i for i in range(len(row)) if i not in used] for row, used in zip(rows, taken)]
    for pairing in pair_up([[row[i] for i in indices] for row, indices in zip(avals, left)]):
        pairings.append(tuple(None if i is None else own[i] for own, i in zip(left, pairing)))
    return pairings


def _from_the_end(avals: Sequence[Sequence[Any]]) -> list[list[int | None]]:
    """Names the last values that are alike in all traces. Written Variables come last."""
    count = 0
    for column in zip(*map(reversed, avals)):
        if len({(aval.dtype, aval.shape) for aval in column}) > 1:
            break
        count += 1
    return [[*[None] * (len(row) - count), *range(count)] for row in avals]


def nodes_for(avals: Sequence[Sequence[Any]], pairings: Sequence[Pairing]) -> list[list[Node]]:
    """New Nodes for paired values: one for all traces in which the shape is the same."""
    nodes: list[list[Any]] = [[None] * len(row) for row in avals]
    for pairing in pairings:
        by_shape: dict[Any, Node] = {}
        for trace, i in enumerate(pairing):
            if i is not None:
                aval = avals[trace][i]
                nodes[trace][i] = by_shape.setdefault(aval.shape, Node(aval))
    return nodes


def _constant_key(value: Any) -> Hashable:
    is_opaque = isinstance(value, jax.Array) and (
        isinstance(value, jax.core.Tracer)
        or value.size > 10_000
        or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    )
    if is_opaque:
        return id(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _params_key(eqn: Any) -> Hashable:
    # A call's other parameters are derivative rules, which are new objects in each trace.
    body = jaxprs.called_jaxpr(eqn)
    return _key(sorted(eqn.params.items()) if body is None else body)


def _key(value: Any) -> Hashable:
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    if not jax_compat.is_jaxpr(value):
        return value if isinstance(value, Hashable) else id(value)
    jaxpr, consts = jax_compat.open_jaxpr(value)
    defined = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    number = {var: i for i, var in enumerate(defined)}

    def atoms(row: Sequence[Any]) -> Hashable:
        return tuple(
            (x.aval, _constant_key(x.val)) if isinstance(x, jex.Literal) else number[x] for x in row
        )

    eqns = tuple((eqn.primitive, _params_key(eqn), atoms(eqn.invars)) for eqn in jaxpr.eqns)
    types = tuple(var.aval for var in jaxpr.invars)
    return types, tuple(map(_constant_key, consts)), eqns, atoms(jaxpr.outvars)


class Alignment:
    """Each trace as `segments[i][trace]`, the Ops before `meetings[i]`, and its `outputs`."""

    def __init__(
        self,
        traces: Sequence[Any],
        inputs: Sequence[Sequence[Node]],
        axes: Sequence[str],
        labels: Sequence[str],
        storage_inputs: Mapping[Any, list[Node]],
    ) -> None:
        self._axes, self._labels, self._storage_inputs = axes, labels, storage_inputs
        self._table: dict[Hashable, Any] = {}
        self.segments: list[list[list[Op]]] = []
        self.meetings: list[Meeting] = []
        self.outputs: list[list[Node]] = []
        walks = [self._walk(t, jaxpr, inputs[t]) for t, jaxpr in enumerate(traces)]
        replies: Sequence[Any] = [None] * len(walks)
        while True:
            self.segments.append([[] for _ in walks])
            arrivals = [self._advance(walk, reply) for walk, reply in zip(walks, replies)]
            if len(self.outputs) == len(walks):
                return
            self.meetings.append(self._meet(arrivals))
            replies = self.meetings[-1].outputs

    def _advance(self, walk: Generator[Any, Any, list[Node]], reply: Any) -> tuple[Any, Any]:
        try:
            return walk.send(reply)
        except StopIteration as end:
            self.outputs.append(end.value)
            return None, []

    def _walk(
        self, trace: int, closed: Any, inputs: Sequence[Node]
    ) -> Generator[Any, Any, list[Node]]:
        """Adds the trace's Ops to the segments. Yields at each meeting, and gets its outputs."""
        jaxpr, consts = jax_compat.open_jaxpr(closed)
        env = {var: self._constant(var.aval, x) for var, x in zip(jaxpr.constvars, consts)}
        env.update(zip(jaxpr.invars, inputs))

        def read(atom: Any) -> Node:
            is_literal = isinstance(atom, jex.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else env[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            body = jaxprs.called_jaxpr(eqn)
            if eqn.primitive is storage_input_p:
                outputs = self._storage_inputs[eqn.params["storage"]]
            elif not jaxprs.is_plain_call(eqn) and not self._reasons_to_meet(eqn):
                outputs = self._local(trace, eqn, operands)
            elif body is None:
                outputs = yield eqn, operands
            else:
                operands = yield from self._guard(eqn, operands)
                outputs = yield from self._walk(trace, body, operands)
            env.update(zip(eqn.outvars, outputs))
        return [read(atom) for atom in jaxpr.outvars]

    def _reasons_to_meet(self, eqn: Any) -> list[Any]:
        return [
            inner
            for inner in jaxprs.with_nested(eqn)
            if note_of(inner) in _MEETING_NOTES
            or jaxprs.is_collective(inner, self._axes)
            or jaxprs.is_shared_barrier(inner)
        ]

    def _constant(self, aval: Any, value: Any) -> Node:
        return self._table.setdefault((aval, _constant_key(value)), Node(aval, value))

    def _local(self, trace: int, eqn: Any, operands: list[Node]) -> list[Node]:
        key: Hashable = (eqn.primitive, _params_key(eqn), tuple(operands))
        if jax_compat.has_side_effects(eqn):
            key = object()
        if key not in self._table:
            self._table[key] = Op(eqn, operands, [Node(var.aval) for var in eqn.outvars])
        op = self._table[key]
        if trace not in op.traces:
            op.traces.add(trace)
            self.segments[-1][trace].append(op)
        return op.outputs

    def _guard(self, eqn: Any, operands: list[Node]) -> Generator[Any, Any, list[Node]]:
        """Meets at the barrier before a recomputation. In a switch, shared values would differ."""
        if not jaxprs.is_recomputation(eqn):
            return operands
        indices = jaxprs.recomputed_operands(eqn)
        guarded = dict(zip(indices, (yield eqn, [operands[i] for i in indices])))
        return [guarded.get(i, node) for i, node in enumerate(operands)]

    def _meet(self, arrivals: Sequence[tuple[Any, list[Node]]]) -> Meeting:
        eqns, inputs = [eqn for eqn, _ in arrivals], [nodes for _, nodes in arrivals]
        if len({eqn and (eqn.primitive, note_of(eqn)) for eqn in eqns}) > 1:
            self._refuse_different_paths(eqns)
        first = eqns[0]
        avals = [[var.aval for var in eqn.outvars] for eqn in eqns]
        if first.primitive.name == "scan":
            pairings = self._pair_scans(eqns, avals)
        elif jaxprs.is_recomputation(first) or jaxprs.is_shared_barrier(first):
            avals = [[node.aval for node in row] for row in inputs]
            pairings = pair_by_identity(inputs, avals)
        elif first.primitive.name == "cond":
            pairings = pair_by_identity(_from_the_end(avals), avals)
        else:
            if first.primitive.name != "while":
                self._require_same_operation(eqns, inputs)
            pairings = pair_up(avals)
        return Meeting(eqns, inputs, nodes_for(avals, pairings), pairings)

    def _pair_scans(self, eqns: list[Any], avals: list[list[Any]]) -> list[Pairing]:
        if len(lengths := {eqn.params["length"] for eqn in eqns}) > 1:
            inner = self._describe(self._reasons_to_meet(eqns[0])[0])
            raise ValueError(
                f"On this uneven batch, {inner} is inside a loop that runs {min(lengths)} times "
                f"on some replicas and {max(lengths)} on others. Add up inside the loop and do "
                "this once after it, or pass `drop_remainder=True` to `distribute_dataset`."
            )
        counts = [jax_compat.scan_counts(eqn)[1] for eqn in eqns]
        stacked = pair_up([row[count:] for row, count in zip(avals, counts)])
        shifted = [tuple(i if i is None else i + n for i, n in zip(p, counts)) for p in stacked]
        return pair_up([row[:count] for row, count in zip(avals, counts)]) + shifted

    def _require_same_operation(self, eqns: list[Any], inputs: list[list[Node]]) -> None:
        types = [[node.aval.str_short() for node in row] for row in inputs]
        shapes = {tuple((node.aval.shape, node.aval.dtype) for node in row) for row in inputs}
        if len(shapes) > 1:
            found = "; ".join(
                f"{who} has {', '.join(row)}" for who, row in zip(self._labels, types)
            )
            raise ValueError(
                f"On this uneven batch, {self._describe(eqns[0])} gets different shapes: {found}. "
                "Reduce over the rows first, or use `ctx.all_gather`, whose lengths may differ on "
                "its own axis."
            )
        if len({_params_key(eqn) for eqn in eqns}) > 1:
            self._refuse_different_paths(eqns)

    def _refuse_different_paths(self, eqns: list[Any]) -> NoReturn:
        reached = [eqn and self._reasons_to_meet(eqn)[0] for eqn in eqns]
        found = "; ".join(
            f"{who} reaches {self._describe(eqn)}" for who, eqn in zip(self._labels, reached)
        )
        raise ValueError(
            f"On this uneven batch the replicas do not run the same collectives and mirrored "
            f"writes: {found}. Do not let them depend on `len(x)`, or pass `drop_remainder=True` "
            "to `distribute_dataset`."
        )

    @staticmethod
    def _describe(eqn: Any) -> str:
        if eqn is None:
            return "the end"
        what = {
            None: f"the collective `{eqn.primitive.name}`",
            Note.MIRRORED_WRITE: f"a write to {eqn.params.get('detail')}",
            Note.GRADIENT: "`apply_gradients`",
            Note.LENGTHS: f"a use of the row counts {eqn.params.get('detail')}",
        }.get(note_of(eqn), "a collective")
        return f"{what} ({jax_compat.source_line(eqn)})"

"""Lines up the traces of one step for several shapes: what they share, and where they synchronize.

This is value numbering across traces: equal expressions get the same Expr in all of them. Each
trace is cut at its sync points, the collectives and other equations that all replicas must reach
together.
"""

import collections
import dataclasses
from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.jaxprs.markers import Note, note_of
from replicax.tracing.uneven.equation_keys import constant_key, operation_key
from replicax.tracing.uneven.shared_results import ResultNames, has_separable_results
from replicax.variables.storage import VariableStorage
from replicax.variables.trace_state import storage_input_p

_SYNC_NOTES = {Note.MIRRORED_WRITE, Note.MUST_BE_SAME, Note.GRADIENT, Note.LENGTHS, Note.BARRIER}

# For each trace, the types of some of its values.
Types: TypeAlias = Sequence[Sequence[jax.core.ShapedArray]]
# For each trace, the position of one of its values, or None: values that share one buffer.
Pairing: TypeAlias = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class Expr:
    """One value in the traces that compute it. One that is `constant` needs no computing."""

    aval: Any
    constant: Any = None
    makers: dict[int, "LocalOp"] = dataclasses.field(default_factory=dict)  # By trace.


# The equation at which a trace waits for the others, or None at its end, and the operands.
Arrival: TypeAlias = tuple[Any, list[Expr]]


@dataclasses.dataclass(eq=False)
class LocalOp:
    """Work that needs no other replica, and its equation in each trace that contains it."""

    inputs: list[Expr]
    outputs: list[Expr]
    eqns: dict[int, jex.JaxprEqn] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class SyncPoint:
    """One equation from each trace, to be run as one. `pairings` lines up their outputs."""

    eqns: list[jex.JaxprEqn]
    inputs: list[list[Expr]]
    outputs: list[list[Expr]]
    pairings: list[Pairing]


def is_barrier(eqn: jex.JaxprEqn) -> bool:
    """Whether a sync point at `eqn` stands for the optimization barrier before a recomputation."""
    return jaxprs.is_recomputation(eqn) or note_of(eqn) is Note.BARRIER


def pair_up(avals: Types) -> list[Pairing]:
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


def shifted(pairings: Sequence[Pairing], offsets: Sequence[int]) -> list[Pairing]:
    """The pairings for the same values, once each trace has `offsets[trace]` others before them."""
    return [tuple(i if i is None else i + n for i, n in zip(p, offsets)) for p in pairings]


def pair_by_identity(rows: Sequence[Sequence[Hashable]], avals: Types) -> list[Pairing]:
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


def _from_the_end(avals: Types) -> list[list[int | None]]:
    """Names the last values that are alike in all traces. Written Variables come last."""
    count = 0
    for column in zip(*map(reversed, avals)):
        if len({(aval.dtype, aval.shape) for aval in column}) > 1:
            break
        count += 1
    return [[*[None] * (len(row) - count), *range(count)] for row in avals]


def exprs_for(avals: Types, pairings: Sequence[Pairing]) -> list[list[Expr]]:
    """New Exprs for paired values: one for all traces in which the shape is the same."""
    exprs: list[list[Any]] = [[None] * len(row) for row in avals]
    for pairing in pairings:
        by_shape: dict[Any, Expr] = {}
        for trace, i in enumerate(pairing):
            if i is not None:
                aval = avals[trace][i]
                exprs[trace][i] = by_shape.setdefault(aval.shape, Expr(aval))
    return exprs


def _calls_alike(arrivals: Sequence[Arrival]) -> bool:
    """Whether all traces are at the same pure function, with operands of the same types."""
    return all(eqn and not jax_compat.has_side_effects(eqn) for eqn, _ in arrivals) and (
        len({operation_key(eqn) for eqn, _ in arrivals}) == 1
    )


def _maps_alike(eqns: list[jex.JaxprEqn]) -> bool:
    """Whether they are `shard_map`s that differ only in lengths which they do not split."""

    def form(eqn: jex.JaxprEqn) -> object:
        options = jax_compat.shard_map_options(eqn)
        types = list(map(jaxprs.type_of, [*eqn.invars, *eqn.outvars]))
        specs = [*options["in_specs"], *options["out_specs"]]
        split = [[n for n, axis in zip(x.shape, spec) if axis] for x, spec in zip(types, specs)]
        return options, split, [(x.dtype, x.ndim) for x in types]

    return eqns[0].primitive.name == "shard_map" and all(form(e) == form(eqns[0]) for e in eqns)


class Alignment:
    """Each trace as `segments[i][trace]`, its work before `sync_points[i]`, and its `outputs`."""

    def __init__(
        self,
        traces: Sequence[jax_compat.AnyJaxpr],
        inputs: Sequence[Sequence[Expr]],
        axes: Sequence[str],
        labels: Sequence[str],
        storage_inputs: Mapping[VariableStorage, list[Expr]],
        at_shard_maps: bool = False,
    ) -> None:
        self._axes, self._labels, self._storage_inputs = axes, labels, storage_inputs
        self._at_shard_maps = at_shard_maps  # Whether they are sync points even with no collective.
        self._table: dict[Hashable, Any] = {}
        numbers: dict[Hashable, int] = {}
        self._names = [ResultNames(numbers) for _ in traces]
        self.segments: list[list[list[LocalOp]]] = []
        self.sync_points: list[SyncPoint] = []
        self.outputs: list[list[Expr]] = []
        walks = [self._walk(t, jaxpr, inputs[t]) for t, jaxpr in enumerate(traces)]
        replies: Sequence[Any] = [None] * len(walks)
        while True:
            self.segments.append([[] for _ in walks])
            arrivals = [self._advance(walk, reply) for walk, reply in zip(walks, replies)]
            while not _calls_alike(arrivals) and (calls := self._at_custom_calls(arrivals)):
                for trace in calls:
                    arrivals[trace] = self._advance(walks[trace], None)
            if len(self.outputs) == len(walks):
                return
            self.sync_points.append(self._synchronize(arrivals))
            replies = self.sync_points[-1].outputs

    @staticmethod
    def _at_custom_calls(arrivals: Sequence[Arrival]) -> list[int]:
        return [t for t, (eqn, _) in enumerate(arrivals) if eqn and jaxprs.is_custom_call(eqn)]

    def _advance(self, walk: Generator[Any, Any, list[Expr]], reply: Any) -> Arrival:
        try:
            return walk.send(reply)
        except StopIteration as end:
            self.outputs.append(end.value)
            return None, []

    def _walk(
        self, trace: int, closed: jax_compat.AnyJaxpr, inputs: Sequence[Expr]
    ) -> Generator[Any, Any, list[Expr]]:
        """Adds the trace's work to the segments. Yields at a sync point, and gets its outputs."""
        jaxpr, consts = jax_compat.open_jaxpr(closed)
        env = {var: self._constant(var.aval, x) for var, x in zip(jaxpr.constvars, consts)}
        env.update(zip(jaxpr.invars, inputs))

        def read(atom: Any) -> Expr:
            is_literal = isinstance(atom, jex.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else env[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            body = jaxprs.called_jaxpr(eqn)
            if eqn.primitive is storage_input_p:
                outputs = self._storage_inputs[eqn.params["storage"]]
            elif not jaxprs.is_plain_call(eqn) and not self._reasons_to_sync(eqn):
                outputs = self._local(trace, eqn, operands)
            elif body is None:
                outputs = yield eqn, operands
            elif jaxprs.is_custom_call(eqn):
                outputs = yield from self._custom_call(trace, eqn, body, operands)
            else:
                operands = yield from self._guard(eqn, operands)
                outputs = yield from self._walk(trace, body, operands)
            env.update(zip(eqn.outvars, outputs))
        return [read(atom) for atom in jaxpr.outvars]

    def _custom_call(
        self, trace: int, eqn: jex.JaxprEqn, body: jax_compat.AnyJaxpr, operands: list[Expr]
    ) -> Generator[Any, Any, list[Expr]]:
        """It stays whole, with its rule, if all traces have it alike. If not, the reply is None."""
        if (outputs := (yield eqn, operands)) is not None:
            return outputs
        outputs = yield from self._walk(trace, body, operands)
        guard = jax.make_jaxpr(lambda *results: jaxprs.guard_inlined(eqn, results))
        return (yield from self._walk(trace, guard(*(x.aval for x in outputs)), outputs))

    def _reasons_to_sync(self, eqn: jex.JaxprEqn) -> list[Any]:
        return [
            inner
            for inner in jaxprs.with_nested(eqn)
            if note_of(inner) in _SYNC_NOTES
            or jaxprs.is_collective(inner, self._axes)
            or (self._at_shard_maps and inner is eqn and eqn.primitive.name == "shard_map")
        ]

    def _constant(self, aval: Any, value: Any) -> Expr:
        return self._table.setdefault((aval, constant_key(value)), Expr(aval, value))

    def _local(self, trace: int, eqn: jex.JaxprEqn, operands: list[Expr]) -> list[Expr]:
        key: Hashable = (operation_key(eqn), tuple(operands))
        outputs = [Expr(var.aval) for var in eqn.outvars]
        if has_separable_results(eqn):
            names = self._names[trace].of(eqn, operands)
            outputs = [self._table.setdefault((n, x.aval), x) for n, x in zip(names, outputs)]
            key = key, tuple(outputs)
        elif jaxprs.holds_custom_call(eqn):  # An equal one in the same trace may have another rule.
            key = self._names[trace].occurrence(key)
        if jax_compat.has_side_effects(eqn):
            key = object()
        op = self._table.setdefault(key, LocalOp(operands, outputs))
        if trace not in op.eqns:
            op.eqns[trace] = eqn
            self.segments[-1][trace].append(op)
            for expr in op.outputs:
                expr.makers.setdefault(trace, op)
        return op.outputs

    def _guard(self, eqn: jex.JaxprEqn, operands: list[Expr]) -> Generator[Any, Any, list[Expr]]:
        """Makes the barrier before a recomputation a sync point.

        Inside the switch over traces, values that all replicas share would seem to differ.
        """
        if not jaxprs.is_recomputation(eqn):
            return operands
        indices = jaxprs.recomputed_operands(eqn)
        guarded = dict(zip(indices, (yield eqn, [operands[i] for i in indices])))
        return [guarded.get(i, expr) for i, expr in enumerate(operands)]

    def _synchronize(self, arrivals: Sequence[Arrival]) -> SyncPoint:
        eqns, inputs = [eqn for eqn, _ in arrivals], [exprs for _, exprs in arrivals]
        if len({eqn and (eqn.primitive, note_of(eqn)) for eqn in eqns}) > 1:
            self._refuse_different_paths(eqns)
        first = eqns[0]
        avals = [list(map(jaxprs.type_of, eqn.outvars)) for eqn in eqns]
        if first.primitive.name == "scan":
            pairings = self._pair_scans(eqns, avals)
        elif is_barrier(first):
            avals = [[expr.aval for expr in row] for row in inputs]
            pairings = pair_by_identity(inputs, avals)
        elif first.primitive.name == "cond":
            pairings = pair_by_identity(_from_the_end(avals), avals)
        else:
            if first.primitive.name != "while" and not _maps_alike(eqns):
                self._require_same_operation(eqns, inputs)
            pairings = pair_up(avals)
        return SyncPoint(eqns, inputs, exprs_for(avals, pairings), pairings)

    def _pair_scans(self, eqns: list[jex.JaxprEqn], avals: Types) -> list[Pairing]:
        if len(lengths := {eqn.params["length"] for eqn in eqns}) > 1:
            inner = self._describe(self._reasons_to_sync(eqns[0])[0])
            raise ValueError(
                f"On this uneven batch, {inner} is inside a loop that runs {min(lengths)} times "
                f"on some replicas and {max(lengths)} on others. Add up inside the loop and do "
                "this once after it, or pass `drop_remainder=True` to `distribute_dataset`."
            )
        counts = [jax_compat.scan_counts(eqn)[1] for eqn in eqns]
        stacked = pair_up([row[count:] for row, count in zip(avals, counts)])
        return pair_up([row[:count] for row, count in zip(avals, counts)]) + shifted(
            stacked, counts
        )

    def _require_same_operation(self, eqns: list[jex.JaxprEqn], inputs: list[list[Expr]]) -> None:
        types = [[expr.aval.str_short() for expr in row] for row in inputs]
        shapes = {tuple((expr.aval.shape, expr.aval.dtype) for expr in row) for row in inputs}
        if len(shapes) > 1:
            found = "; ".join(
                f"{who} has {', '.join(row)}" for who, row in zip(self._labels, types)
            )
            raise ValueError(
                f"On this uneven batch, {self._describe(eqns[0])} gets different shapes: {found}. "
                "Reduce over the rows first, or use `ctx.all_gather`, whose lengths may differ on "
                "its own axis."
            )
        if len(set(map(operation_key, eqns))) > 1:
            self._refuse_different_paths(eqns)

    def _refuse_different_paths(self, eqns: list[jex.JaxprEqn]) -> NoReturn:
        reached = [eqn and self._reasons_to_sync(eqn)[0] for eqn in eqns]
        found = "; ".join(
            f"{who} reaches {self._describe(eqn)}" for who, eqn in zip(self._labels, reached)
        )
        raise ValueError(
            f"On this uneven batch the replicas do not run the same collectives and mirrored "
            f"writes: {found}. Do not let them depend on `len(x)`, or pass `drop_remainder=True` "
            "to `distribute_dataset`."
        )

    @staticmethod
    def _describe(eqn: jex.JaxprEqn | None) -> str:
        if eqn is None:
            return "the end"
        what = {
            None: f"the collective `{eqn.primitive.name}`",
            Note.MIRRORED_WRITE: f"a write to {eqn.params.get('detail')}",
            Note.GRADIENT: "`apply_gradients`",
            Note.LENGTHS: f"a use of the row counts {eqn.params.get('detail')}",
        }.get(note_of(eqn), "a collective")
        return f"{what} ({jax_compat.source_line(eqn)})"

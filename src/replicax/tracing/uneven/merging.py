"""Runs the traces of one step for several shapes as one program.

What all traces share runs as it is. Between two sync points, the rest runs under a `lax.switch`
on the replica's trace, with values padded to a common shape on their way out.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.jaxprs.markers import note_of
from replicax.tracing.uneven.align_traces import (
    Alignment,
    Expr,
    LocalOp,
    Pairing,
    SyncPoint,
    Types,
    exprs_for,
    is_barrier,
    pair_up,
    shifted,
)
from replicax.tracing.uneven.own_derivatives import Version, with_own_derivatives
from replicax.tracing.uneven.shared_results import known_results

# One Expr from each trace, or None, that end up in the same array.
Slot: TypeAlias = tuple[Expr | None, ...]


class Branching(NamedTuple):
    """Which trace this replica follows, and how to name each trace in errors."""

    trace: jax.Array
    labels: Sequence[str]
    axes: Sequence[str]


def slots_of(exprs: Sequence[Sequence[Expr]], pairings: Sequence[Pairing]) -> list[Slot]:
    return [tuple(None if i is None else row[i] for row, i in zip(exprs, p)) for p in pairings]


def _avals(exprs: Sequence[Sequence[Expr]]) -> Types:
    return [[expr.aval for expr in row] for row in exprs]


def _slot_type(slot: Slot) -> tuple[arrays.Shape, Any]:
    avals = [expr.aval for expr in slot if expr]
    return arrays.bounding_shape([aval.shape for aval in avals]), avals[0].dtype


class Merger:
    """Emits merged traces into the enclosing JAX trace."""

    def __init__(self, branching: Branching, known: Sequence[Mapping[Expr, Any]] = ()) -> None:
        self._branching = branching
        self._traces = range(len(branching.labels))
        # For each trace, the array that holds each computed Expr, perhaps with padding.
        self._values = [dict(known[t]) if known else {} for t in self._traces]
        self._pending: list[list[LocalOp]] = [[] for _ in self._traces]
        self._last_use: list[dict[Expr, int]] = [{} for _ in self._traces]
        self._position = 0

    def inputs(self, avals: Types, values: Sequence[Any]) -> list[list[Expr]]:
        """Exprs for padded arrays, of which each trace sees its own shape."""
        pairings = pair_up(avals)
        exprs = exprs_for(avals, pairings)
        self._hold(slots_of(exprs, pairings), values)
        return exprs

    def run(
        self,
        traces: Sequence[jax_compat.AnyJaxpr],
        inputs: Sequence[Sequence[Expr]],
        storage_inputs: Mapping[Any, list[Expr]] | None = None,
    ) -> list[list[Expr]]:
        """Emits all up to the last sync point and gives the outputs' Exprs, for `collect`."""
        given = traces, inputs, self._branching.axes, self._branching.labels, storage_inputs or {}
        try:
            # Merged, a `shard_map` keeps mirrored values apart from rows and has no empty operand.
            plan = Alignment(*given, at_shard_maps=True)
        except ValueError:  # Those that do not line up can still run inside the switch.
            plan = Alignment(*given)
        self._note_last_uses(plan)
        for i, segment in enumerate(plan.segments):
            for trace, ops in enumerate(segment):
                for op in ops:
                    self._schedule(trace, op)
            self._position = 2 * i + 1
            if i < len(plan.sync_points):
                self._synchronize(plan.sync_points[i])
        return plan.outputs

    def _note_last_uses(self, plan: Alignment) -> None:
        """Segment i is at position 2i, and the sync point or outputs after it at 2i + 1."""
        after = [point.inputs for point in plan.sync_points] + [plan.outputs]
        for i, segment in enumerate(plan.segments):
            for trace, last_use in enumerate(self._last_use):
                last_use.update((expr, 2 * i) for op in segment[trace] for expr in op.inputs)
                last_use.update((expr, 2 * i + 1) for expr in after[i][trace])

    def _schedule(self, trace: int, op: LocalOp) -> None:
        missing = [expr for expr in op.outputs if expr not in self._values[trace]]
        if len(op.eqns) == len(self._traces):
            if missing:
                eqns = [op.eqns[t] for t in self._traces]
                self._share(
                    op.outputs, self._compute(eqns, _values(op.inputs, self._values[trace]))
                )
            return
        self._pending[trace].append(op)
        by_makers = collections.defaultdict(list)
        for expr in missing:
            if len(expr.makers) == len(self._traces):
                by_makers[tuple(expr.makers[t] for t in self._traces)].append(expr)
        for makers, exprs in by_makers.items():
            self._share(exprs, self._compute_shared(makers, exprs, self._values[trace]))

    def _share(self, exprs: Sequence[Expr], results: Sequence[Any]) -> None:
        self._hold([(expr,) * len(self._traces) for expr in exprs], results)

    def _compute(self, eqns: Sequence[jex.JaxprEqn], operands: list[Any]) -> list[Any]:
        """Emits an equation, given once for each trace, or only once inside the switch."""
        return self._emit(eqns[0], [functools.partial(jaxprs.bind, eqn) for eqn in eqns], operands)

    def _compute_shared(
        self, makers: Sequence[LocalOp], wanted: Sequence[Expr], values: Mapping[Expr, Any]
    ) -> list[Any]:
        """Emits the results that the traces' different equations have in common."""
        others = [set(op.inputs) for op in makers]
        common = [x for x in makers[0].inputs if all(x in inputs for inputs in others)]

        def version(trace: int, operands: list[Any]) -> list[Any]:
            op, given = makers[trace], dict(zip(common, operands))
            results = known_results(op.eqns[trace], [given.get(x) for x in op.inputs])
            return list(map(dict(zip(op.outputs, results)).__getitem__, wanted))

        versions = [functools.partial(version, t) for t in self._traces]
        return self._emit(makers[0].eqns[0], versions, _values(common, values))

    def _emit(
        self, eqn: jex.JaxprEqn, versions: Sequence[Version], operands: list[Any]
    ) -> list[Any]:
        with jax_compat.equation_context(eqn):
            if len(versions) == 1:  # Only a backward rule can bring collectives of its own.
                names = (inner.primitive.name for inner in jaxprs.with_nested(eqn))
                needs_care = "custom_vjp_call" in names and not jax_compat.has_side_effects(eqn)
            else:
                needs_care = jaxprs.holds_custom_call(eqn)
            if not needs_care:
                return versions[0](operands)
            trace, _, axes = self._branching
            return with_own_derivatives(eqn, versions, operands, trace, axes)

    def _hold(self, slots: Sequence[Slot], results: Sequence[Any]) -> None:
        for slot, result in zip(slots, results, strict=True):
            for values, expr in zip(self._values, slot):
                if expr and expr.constant is None:
                    values.setdefault(expr, result)

    def _ready(self, slot: Slot) -> Any:
        """The array that already holds the slot's Expr for every trace, if there is one."""
        held = [values.get(expr, expr.constant) for values, expr in zip(self._values, slot) if expr]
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
            covered |= self._values[trace].keys()
            made = dict.fromkeys(expr for op in ops for expr in op.outputs if expr not in covered)
            live.append([expr for expr in made if last_use.get(expr, -1) >= self._position])
        slots = wanted + slots_of(live, pair_up(_avals(live)))
        types = [_slot_type(slot) for slot in slots]

        def branch(trace: int) -> list[Any]:
            values = dict(self._values[trace])
            for op in self._pending[trace]:
                results = self._compute([op.eqns[trace]], _values(op.inputs, values))
                values.update(zip(op.outputs, results))
            return [
                arrays.pad_to(_value(expr, values), shape) if expr else jnp.zeros(shape, dtype)
                for expr, (shape, dtype) in zip((slot[trace] for slot in slots), types)
            ]

        results = lax.switch(self._branching.trace, [lambda t=t: branch(t) for t in self._traces])
        self._pending = [[] for _ in self._traces]
        self._hold(slots, results)
        return results[: len(wanted)]

    def _synchronize(self, point: SyncPoint) -> None:
        eqn, opened = point.eqns[0], list(map(jaxprs.open_equation, point.eqns, point.inputs))
        if is_barrier(eqn):
            operands = self.collect(slots_of(point.inputs, point.pairings))
            results = lax.optimization_barrier(operands)
        elif not jaxprs.is_custom_call(eqn) and all(opened):
            results = self._rebuild([each for each in opened if each], point.pairings)
        else:
            # Finishing before each collective keeps, say, only one gathered layer alive.
            operands = self.collect(list(zip(*point.inputs)), finish=note_of(eqn) is None)
            results = self._compute(point.eqns, operands)
        self._hold(slots_of(point.outputs, point.pairings), results)

    def _rebuild(self, opened: list[jaxprs.Opened[Expr]], pairings: list[Pairing]) -> list[Any]:
        """Emits the traces' control flow or `shard_map` once, with their bodies merged."""
        passed, scanned = [each.passed for each in opened], [each.scanned for each in opened]
        on_passed, on_scanned = pair_up(_avals(passed)), pair_up(_avals(scanned))
        selector = list(zip(*(each.selector for each in opened)))
        slots = slots_of(passed, on_passed) + slots_of(scanned, on_scanned)
        operands, count, first = self.collect(slots + selector), len(on_passed), opened[0]
        # A `shard_map` changes the types of what it is given, so the index must be an operand.
        index = [self._branching.trace] if first.eqn.primitive.name == "shard_map" else []

        def run(i: int, args: list[Any]) -> list[Any]:
            branching = self._branching._replace(trace=args.pop()) if index else self._branching
            bodies, inner = [each.bodies[i] for each in opened], Merger(branching, self._values)
            # In a body, scanned and mapped arrays have other shapes than they have outside.
            types = [map(jaxprs.type_of, jax_compat.open_jaxpr(body)[0].invars) for body in bodies]
            rest = [list(row)[len(each.fixed[i]) :] for row, each in zip(types, opened)]
            order = on_passed + shifted(on_scanned, list(map(len, passed)))
            exprs = exprs_for(rest, order)
            inner._hold(slots_of(exprs, order), args)
            outputs = inner.run(bodies, [each.fixed[i] + row for each, row in zip(opened, exprs)])
            wanted = [(0,) * len(opened)] if first.is_condition(i) else pairings
            return inner.collect(slots_of(outputs, wanted))

        parts = operands[:count] + index, operands[count : len(slots)], operands[len(slots) :]
        return jaxprs.Opened(first.eqn, first.bodies, [], *parts).rebuild(run)


def _value(expr: Expr, values: Mapping[Expr, Any]) -> Any:
    if expr.constant is not None:
        return expr.constant
    value = values[expr]
    return arrays.crop_to(value, expr.aval.shape) if getattr(expr.aval, "shape", ()) else value


def _values(exprs: Sequence[Expr], values: Mapping[Expr, Any]) -> list[Any]:
    return [_value(expr, values) for expr in exprs]

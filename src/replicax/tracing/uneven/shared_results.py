"""Finds the results of a loop, `cond` or `checkpoint` that all shapes' traces compute alike.

Such an equation may give rows and, beside them, mirrored state. Inside the switch over traces that
state would seem to differ between replicas. So each result is named by how it is computed, and one
that has the same name in all traces is computed once more, outside the switch and without the rows.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.tracing.uneven.equation_keys import constant_key, operation_key

_BARRIER = "optimization_barrier"


def has_separable_results(eqn: jex.JaxprEqn) -> bool:
    """Whether some of its results can be computed without all of its operands."""
    is_open = jaxprs.open_equation(eqn, eqn.invars) is not None and not jaxprs.is_custom_call(eqn)
    return is_open or eqn.primitive.name == _BARRIER


class Term(NamedTuple):
    """A value's number, and those of the carries of enclosing loops that it is made from."""

    number: int
    carries: frozenset[int] = frozenset()


class ResultNames(jaxprs.Dataflow[Term]):
    """Value numbering inside the equations of one trace. All traces share the table `numbers`."""

    def __init__(self, numbers: dict[Hashable, int]) -> None:
        self._numbers, self._depth = numbers, 0
        self._seen: collections.Counter[Hashable] = collections.Counter()

    def of(self, eqn: jex.JaxprEqn, operands: Sequence[Hashable]) -> list[Term]:
        terms, nothing = [self._term(("operand", x)) for x in operands], self.join([])
        opened = jaxprs.open_equation(eqn, terms)
        return self.enter(opened, nothing) if opened else self.transfer(eqn, terms, nothing)

    def occurrence(self, key: Hashable) -> Hashable:
        """A key that is new in this trace, and that another trace gives at the same point."""
        self._seen[key] += 1
        return key, self._seen[key]

    def _term(self, label: Hashable, parts: Sequence[Term] = ()) -> Term:
        key = label, *(part.number for part in parts)
        carries = frozenset[int]().union(*(part.carries for part in parts))
        return Term(self._numbers.setdefault(key, len(self._numbers)), carries)

    def join(self, facts: Sequence[Term]) -> Term:
        return self._term("join", facts)

    def constant(self, value: Any) -> Term:
        return self._term(("constant", constant_key(value)))

    def transfer(self, eqn: jex.JaxprEqn, operands: list[Term], control: Term) -> list[Term]:
        if eqn.primitive.name == _BARRIER:
            return operands
        types = tuple(var.aval for var in [*eqn.invars, *eqn.outvars])
        label = object() if jax_compat.has_side_effects(eqn) else (operation_key(eqn), types)
        whole = self._term(label, operands)
        if jaxprs.holds_custom_call(eqn):
            whole = self._term(self.occurrence(whole), [whole])
        return [self._term(i, [whole]) for i in range(len(eqn.outvars))]

    def enter(self, opened: jaxprs.Opened[Term], control: Term) -> list[Term]:
        if not has_separable_results(opened.eqn):
            return self.transfer(opened.eqn, opened.passed, control)
        if opened.is_loop:
            return self._loop(opened, control)
        if opened.eqn.primitive.name == "shard_map":
            options = jax_compat.shard_map_options(opened.eqn)
            shards = [self._term(s, [x]) for s, x in zip(options["in_specs"], opened.passed)]
            results = self.run(opened.bodies[0], shards, control)
            return [self._term(("out", s), [x]) for s, x in zip(options["out_specs"], results)]
        return super().enter(opened, control)

    def _loop(self, opened: jaxprs.Opened[Term], control: Term) -> list[Term]:
        """A result is named by its formula, and by those of the carries that lead to it."""
        self._depth += 1
        carried, counts = [], collections.Counter[Term]()
        for first in opened.passed:
            counts[first] += 1
            term = self._term(("carry", self._depth, counts[first]), [first])
            carried.append(Term(term.number, term.carries | {term.number}))
        slices = [self._term(("slice", self._depth), [x]) for x in opened.scanned]
        inside = dataclasses.replace(opened, passed=carried, scanned=slices)
        *condition, outputs = [
            self.run(body, inside.inputs(i), control) for i, body in enumerate(opened.bodies)
        ]
        self._depth -= 1
        options = tuple(opened.eqn.params.get(name) for name in ("length", "reverse"))
        passes = self._term(options, [x for row in condition for x in row])
        updates = {x.number: self.join([x, new]) for x, new in zip(carried, outputs)}

        def closed(formula: Term) -> Term:
            term, reached = self.join([passes, formula]), set[int]()
            while new := sorted(term.carries & updates.keys() - reached):
                term = self.join([term, *(updates[number] for number in new)])
                reached.update(new)
            return Term(term.number, term.carries - reached)

        stacked = [self._term("stacked", [x]) for x in outputs[len(carried) :]]
        return list(map(closed, [*carried, *stacked]))


class _Unknown(jaxprs.Dataflow[bool]):
    def join(self, facts: Sequence[bool]) -> bool:
        return any(facts)

    def transfer(self, eqn: jex.JaxprEqn, operands: list[bool], control: bool) -> list[bool]:
        if eqn.primitive.name == _BARRIER:
            return operands
        return [any(operands) or jax_compat.has_side_effects(eqn)] * len(eqn.outvars)

    def enter(self, opened: jaxprs.Opened[bool], control: bool) -> list[bool]:
        if has_separable_results(opened.eqn):
            return super().enter(opened, control)
        return self.transfer(opened.eqn, opened.passed, control)


def known_results(eqn: jex.JaxprEqn, operands: list[Any]) -> list[Any]:
    """Like `bind`, where None stands for an unknown value. Side effects are left out."""
    if eqn.primitive.name == _BARRIER:
        return operands
    missing = [x is None for x in operands]
    if not any(missing) and not jax_compat.has_side_effects(eqn):
        return jaxprs.bind(eqn, operands)
    if not has_separable_results(eqn):
        return [None] * len(eqn.outvars)
    if (body := jaxprs.called_jaxpr(eqn)) is not None:
        return jaxprs.evaluate(body, operands, known_results)
    opened, flags = jaxprs.open_equation(eqn, operands), jaxprs.open_equation(eqn, missing)
    assert opened and flags
    known = [not flag for flag in _Unknown().enter(flags, False)]
    if not any(known):
        return [None] * len(known)
    if eqn.primitive.name == "shard_map":
        return _spread(_kept(_known_in_shard_map(opened), known), known)
    carried, scanned = known[: len(opened.passed)], [not flag for flag in flags.scanned]

    def run(i: int, args: list[Any]) -> list[Any]:
        inputs = opened.fixed[i] + _spread(args, carried + scanned)
        outputs = jaxprs.evaluate(opened.bodies[i], inputs, known_results)
        return outputs if opened.is_condition(i) else _kept(outputs, known)

    rest = {"passed": _kept(opened.passed, carried), "scanned": _kept(opened.scanned, scanned)}
    return _spread(dataclasses.replace(opened, **rest).rebuild(run), known)  # type: ignore[arg-type]


def _known_in_shard_map(opened: jaxprs.Opened[Any]) -> list[Any]:
    """Its specs need every operand and result, so zeros stand in for the unknown ones."""
    body, is_known = opened.bodies[0], [x is not None for x in opened.passed]

    def filled(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
        return [jaxprs.zeros_for(atom) if x is None else x for x, atom in zip(values, atoms)]

    def run(_: int, args: list[Any]) -> list[Any]:
        outputs = jaxprs.evaluate(body, _spread(_kept(args, is_known), is_known), known_results)
        return filled(outputs, jax_compat.open_jaxpr(body)[0].outvars)

    return dataclasses.replace(opened, passed=filled(opened.passed, opened.eqn.invars)).rebuild(run)


def _kept(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [x for x, keep in zip(values, mask) if keep]


def _spread(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if keep else None for keep in mask]

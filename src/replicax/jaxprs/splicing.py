"""Replaces a few equations of a jaxpr. Unlike a replay, it does not trace the others again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core as jex

from replicax.core import jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.equations import Atom


class Splice(NamedTuple):
    """`fn(*operands)` gives the values of `results`. The operands must be known at that place.

    Any further values become new outputs of the jaxpr, after its own.
    """

    fn: Callable[..., Sequence[Any]]
    operands: Sequence[Atom]
    results: Sequence[jex.Var]


def spliced(closed: jex.ClosedJaxpr, splices: Mapping[int, Splice]) -> jex.ClosedJaxpr:
    """The jaxpr with a splice in the place of each equation whose `id` is among the keys."""
    if not splices:
        return closed
    jaxpr, consts = jax_compat.open_jaxpr(closed)
    constants, effects = dict(zip(jaxpr.constvars, consts)), set(jaxpr.effects)
    eqns: list[jex.JaxprEqn] = []
    renamed: dict[jex.Var, Atom] = {}
    outputs = list(jaxpr.outvars)

    def read(atom: Atom) -> Atom:
        return renamed.get(atom, atom) if isinstance(atom, jex.Var) else atom

    def add(eqn: jex.JaxprEqn) -> None:
        operands = list(map(read, eqn.invars))
        is_same = all(new is old for new, old in zip(operands, eqn.invars))
        eqns.append(eqn if is_same else eqn.replace(invars=operands))

    for eqn in jaxpr.eqns:
        if (splice := splices.get(id(eqn))) is None:
            add(eqn)
            continue
        with jax_compat.equation_context(eqn):
            part, values = jax_compat.open_jaxpr(_traced(splice))
        constants.update(zip(part.constvars, values))
        effects.update(part.effects)
        renamed.update(zip(part.invars, map(read, splice.operands), strict=True))
        for each in part.eqns:
            add(each)
        renamed.update(zip(splice.results, map(read, part.outvars)))
        outputs += part.outvars[len(splice.results) :]
    return jax_compat.jaxpr_like(closed, constants, eqns, list(map(read, outputs)), effects)


def _traced(splice: Splice) -> jex.ClosedJaxpr:
    # A new function, since JAX would give the same variables for one that it has traced before.
    return jax.make_jaxpr(lambda *xs: list(splice.fn(*xs)))(*(x.aval for x in splice.operands))


def producers(closed: AnyJaxpr) -> dict[Any, tuple[jex.JaxprEqn, int]]:
    """For each computed variable, its equation and which of the results it is."""
    eqns = jax_compat.open_jaxpr(closed)[0].eqns
    return {var: (eqn, i) for eqn in eqns for i, var in enumerate(eqn.outvars)}

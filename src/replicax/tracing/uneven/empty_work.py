"""Takes the work on empty arrays out of a step, so that no compiler has to handle it.

Pallas cannot lower a kernel for zero rows, and XLA has crashed on products of empty arrays.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat

# With an empty operand, each of their results is a sum of no terms.
_SUMS = {"dot_general", "conv_general_dilated", "reduce_sum"}


def without_empty_work(closed: jax_compat.AnyJaxpr, args: Sequence[Any]) -> list[Any]:
    """Replays a jaxpr, with zeros for the results that need no computing."""
    return jaxprs.evaluate(closed, args, _rule)


def _rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name, has_empty_operand = eqn.primitive.name, any(map(_is_empty, eqn.invars))
    gives_nothing = all(map(_is_empty, eqn.outvars)) and not jax_compat.has_side_effects(eqn)
    if gives_nothing or (name in _SUMS and has_empty_operand):
        return list(map(jaxprs.zeros_for, eqn.outvars))
    if name == "pallas_call" and has_empty_operand:
        raise ValueError(
            "A replica is empty, since this batch has fewer rows than there are replicas, and the "
            f"Pallas kernel at {jax_compat.source_line(eqn)} cannot compute a result from zero "
            "rows. Call it only `if len(x)`, or pass `drop_remainder=True` to `distribute_dataset`."
        )
    if any(_is_empty(x) for each in jaxprs.with_nested(eqn) for x in [*each.invars, *each.outvars]):
        return jaxprs.rebuild(eqn, operands, without_empty_work)
    return jaxprs.bind(eqn, operands)


def _is_empty(atom: jex.Var | jex.Literal) -> bool:
    return 0 in jaxprs.shape_of(atom)

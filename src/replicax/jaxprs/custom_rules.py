"""Finds custom derivatives, and keeps a pass that inlines one from changing a gradient unseen."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend import core as jex

from replicax.core import arrays, jax_compat
from replicax.jaxprs.equations import with_nested

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


def is_custom_call(eqn: jex.JaxprEqn) -> bool:
    return eqn.primitive.name in CUSTOM_CALLS


def holds_custom_call(eqn: jex.JaxprEqn) -> bool:
    return any(map(is_custom_call, with_nested(eqn)))


def refuse_outer_derivative(eqn: jex.JaxprEqn) -> NoReturn:
    raise RuntimeError(
        f"The custom derivative at {jax_compat.source_line(eqn)} cannot be applied from outside "
        "the step, because it uses a Variable or other replicas. Take the gradient inside the step."
    )


def guard_inlined(eqn: jex.JaxprEqn, results: Sequence[Any]) -> list[Any]:
    """The results of an inlined call. If it had a custom rule, differentiating them raises."""
    if not is_custom_call(eqn):
        return list(results)
    guard = jax.custom_jvp(lambda x: x)
    guard.defjvp(lambda *_: refuse_outer_derivative(eqn))
    return [guard(x) if arrays.is_inexact(jax.typeof(x).dtype) else x for x in results]

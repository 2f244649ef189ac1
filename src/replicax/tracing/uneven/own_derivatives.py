"""Gives each replica its own trace's custom derivatives, for a gradient of the whole step.

Two traces may compute the same value with different rules, as when a rule divides by `len(x)`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.tracing.uneven.equation_keys import parameter_key

# One trace's way from a list of operands to a list of results.
Version: TypeAlias = Callable[[list[Any]], list[Any]]


def with_own_derivatives(
    eqn: jex.JaxprEqn,
    versions: Sequence[Version],
    operands: list[Any],
    trace: jax.Array,
    axes: Sequence[str],
) -> list[Any]:
    """What all versions of `eqn` give, with the derivative of version number `trace`.

    A single version is one that runs inside the switch, where a rule may not communicate.
    """

    @jax.custom_jvp
    def call(trace: jax.Array, operands: list[Any]) -> list[Any]:
        return versions[0](operands)

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        trace, operands = primals
        moving = {i: t for i, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}
        functions = [functools.partial(_replacing, version, operands) for version in versions]
        point = {i: operands[i] for i in moving}
        derivatives = [_derivative(fn, point) for fn in functions]
        are_alike = len(set(map(parameter_key, derivatives))) == 1
        inner = (each for derivative in derivatives for each in jaxprs.all_equations(derivative))
        communicates = any(jaxprs.is_collective(each, axes) for each in inner)
        if communicates and (len(versions) == 1 or not are_alike):
            jaxprs.refuse_outer_derivative(eqn)
        results, combined = jax.jvp(functions[0], (point,), (moving,))
        for t, fn in enumerate(() if are_alike else functions):
            # A backward rule need not be linear, so both its input and its result are masked.
            own = {i: jnp.where(trace == t, x, jnp.zeros_like(x)) for i, x in moving.items()}
            combined = [
                lax.select(trace == t, new, old) if t and new.dtype != jax.dtypes.float0 else new
                for new, old in zip(jax.jvp(fn, (point,), (own,))[1], combined)
            ]
        return results, combined

    call.defjvp(rule, symbolic_zeros=True)
    return call(trace, operands)


def _replacing(version: Version, operands: list[Any], changed: dict[int, Any]) -> list[Any]:
    return version([changed.get(i, x) for i, x in enumerate(operands)])


def _derivative(fn: Callable[[Any], list[Any]], point: Any) -> jax_compat.AnyJaxpr:
    """The jaxpr in which the rules show: the forward one, or else the backward one."""

    def backward(point: Any) -> Any:
        results, pull_back = jax.vjp(fn, point)
        return pull_back(
            [
                x if arrays.is_inexact(x.dtype) else np.zeros(x.shape, jax.dtypes.float0)
                for x in results
            ]
        )

    forward = jax.make_jaxpr(lambda point: jax.jvp(fn, (point,), (point,)))(point)
    hides_rule = any(eqn.primitive.name == "custom_lin" for eqn in jaxprs.all_equations(forward))
    return jax.make_jaxpr(backward)(point) if hides_rule else forward

"""Turns a product over several leading axes, such as batch and position, into one of matrices.

That is the gradient of a layer on sequences. XLA's CPU compiler would first transpose an operand.
"""

import functools
import math

import jax
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs


def with_flat_products(closed: jex.ClosedJaxpr) -> jex.ClosedJaxpr:
    splices = {
        id(eqn): jaxprs.Splice(functools.partial(_flat, eqn), eqn.invars, eqn.outvars)
        for eqn in closed.eqns
        if eqn.primitive.name == "dot_general" and _leading_axes(eqn) > 1
    }
    return jaxprs.spliced(closed, splices)


def _leading_axes(dot: jex.JaxprEqn) -> int:
    """How many axes it sums over, if they are the first of both operands."""
    (left, right), (batch, _) = dot.params["dimension_numbers"]
    return len(left) * (not batch and tuple(left) == tuple(right) == tuple(range(len(left))))


def _flat(dot: jex.JaxprEqn, *operands: jax.Array) -> list[jax.Array]:
    count = _leading_axes(dot)
    left, right = (lax.reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])) for x in operands)
    return [product_over_rows(dot, left, right)]


def product_over_rows(dot: jex.JaxprEqn, left: jax.Array, right: jax.Array) -> jax.Array:
    """Sums over the first axis of both, with the precision and the result's dtype of `dot`."""
    options = {name: dot.params[name] for name in ("precision", "preferred_element_type")}
    return lax.dot_general(left, right, (([0], [0]), ([], [])), **options)

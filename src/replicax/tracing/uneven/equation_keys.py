"""Hashable keys that are equal only for constants and operations that give equal results."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat


def constant_key(value: Any) -> Hashable:
    is_opaque = isinstance(value, (jax.core.Tracer, jax.Ref)) or (
        isinstance(value, jax.Array)
        and (value.size > 10_000 or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended))
    )
    if is_opaque:
        return id(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def operation_key(eqn: jex.JaxprEqn) -> Hashable:
    """Says nothing of custom derivative rules, which are new objects in each trace."""
    body = jaxprs.called_jaxpr(eqn)
    return eqn.primitive, parameter_key(sorted(eqn.params.items()) if body is None else body)


def parameter_key(value: Any) -> Hashable:
    if isinstance(value, (tuple, list)):
        return tuple(map(parameter_key, value))
    if not jax_compat.is_jaxpr(value):
        return value if isinstance(value, Hashable) else id(value)
    jaxpr, consts = jax_compat.open_jaxpr(value)
    defined = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    number = {var: i for i, var in enumerate(defined)}

    def atoms(row: Sequence[Any]) -> Hashable:
        return tuple(
            (x.aval, constant_key(x.val)) if isinstance(x, jex.Literal) else number[x] for x in row
        )

    eqns = tuple((operation_key(eqn), atoms(eqn.invars)) for eqn in jaxpr.eqns)
    types = tuple(var.aval for var in jaxpr.invars)
    return types, tuple(map(constant_key, consts)), eqns, atoms(jaxpr.outvars)

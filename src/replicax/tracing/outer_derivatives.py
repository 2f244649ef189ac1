"""Keeps a custom derivative that reads Variables, for a gradient of the whole step.

JAX traces a rule only when it is needed. By then the step's own trace has ended, so the rule is
recorded as a small step of its own, and replayed on the values that the Variables had at the call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays
from replicax.variables.storage import VariableStorage

Contents: TypeAlias = dict[VariableStorage, list[Any]]
# Runs a recorded function where the Variables hold these contents. None if it writes to a
# Variable, reads any other, or closes over a traced value.
Replay: TypeAlias = Callable[[Contents, list[Any]], list[Any] | None]
# Records a function of a list of arrays, for arrays like these.
Recorder: TypeAlias = Callable[[Callable[..., Any], list[Any]], Replay]


def with_rule(
    eqn: jex.JaxprEqn,
    operands: list[Any],
    contents_of: Callable[[list[Any]], Contents],
    record: Recorder,
) -> list[Any]:
    """Binds a custom call whose first operands, its constants, include the Variables' contents."""
    count = eqn.params["num_consts"]
    moving = [i for i in range(count, len(operands)) if _is_float(operands[i])]
    results = [
        i for i, var in enumerate(eqn.outvars) if arrays.is_inexact(jaxprs.type_of(var).dtype)
    ]

    def of_floats(values: Sequence[Any], floats: list[Any]) -> list[Any]:
        given = dict(zip(moving, floats))
        outputs = jaxprs.bind(eqn, [given.get(i, x) for i, x in enumerate(values)])
        return [outputs[i] for i in results]

    def derivative(flat: Sequence[Any]) -> list[Any]:
        values, directions = flat[: len(operands)], list(flat[len(operands) :])
        fn, point = functools.partial(of_floats, values), [values[i] for i in moving]
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(fn, (point,), (directions,))[1]
        return jax.vjp(fn, point)[1](directions)[0]

    def derived(values: list[Any], directions: list[Any]) -> list[Any]:
        found = record(derivative, values + directions)(contents_of(values), values + directions)
        return jaxprs.refuse_outer_derivative(eqn) if found is None else found

    def plain(*values: Any) -> list[Any]:
        return jaxprs.evaluate(eqn.params["call_jaxpr"], values)

    def forward(values: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs = call(*values)
        found = dict(zip(results, derived(list(values), [tangents[i] for i in moving])))
        none = (np.zeros(np.shape(x), jax.dtypes.float0) for x in outputs)
        return outputs, [found.get(i, zero) for i, zero in enumerate(none)]

    def backward(values: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        found = dict(zip(moving, derived(values, [cotangents[i] for i in results])))
        return tuple(map(found.get, range(len(values))))

    call: Any
    if eqn.primitive.name == "custom_jvp_call":
        call = jax.custom_jvp(plain)
        call.defjvp(forward)
    else:
        call = jax.custom_vjp(plain)
        call.defvjp(lambda *values: (call(*values), list(values)), backward)
    # The rule says nothing of the constants, so a gradient that reaches one raises.
    return list(call(*jaxprs.guard_inlined(eqn, operands[:count]), *operands[count:]))


def _is_float(x: Any) -> bool:
    return arrays.is_inexact(jax.typeof(x).dtype)

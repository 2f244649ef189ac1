"""Notices that a function only makes zeros, as the `init` of most optimizers does.

On CPU they are quicker to make than a program for them is to compile.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.variables.layout import Layout


def if_all_zeros(
    jaxpr: jax_compat.AnyJaxpr, layouts: Sequence[Layout], replicas: ReplicaMesh
) -> list[jax.Array] | None:
    """The jaxpr's results, as they are stored. None unless all of them are zeros."""
    inputs = jax_compat.open_jaxpr(jaxpr)[0].invars
    if jax_compat.has_side_effects(jaxpr) or not all(_are_zeros(jaxpr, [False] * len(inputs))):
        return None
    return [_zeros(layout, replicas) for layout in layouts]


def _are_zeros(closed: jax_compat.AnyJaxpr, inputs: Sequence[bool]) -> list[bool]:
    jaxpr = jax_compat.open_jaxpr(closed)[0]
    known = dict(zip(jaxpr.invars, inputs))

    def is_zero(atom: Any) -> bool:
        if isinstance(atom, jex.Literal):
            return not any(np.asarray(atom.val).tobytes())  # -0.0 has a bit set.
        return known.get(atom, False)

    for eqn in jaxpr.eqns:
        operands = list(map(is_zero, eqn.invars))
        if jaxprs.is_plain_call(eqn) and (body := jaxprs.called_jaxpr(eqn)):
            known.update(zip(eqn.outvars, _are_zeros(body, operands)))
        elif eqn.primitive.name in ("broadcast_in_dim", "copy", "pad"):
            known[eqn.outvars[0]] = all(operands)
        elif eqn.primitive.name == "convert_element_type":
            # Some 8-bit floats have no zero.
            known[eqn.outvars[0]] = operands[0] and eqn.params["new_dtype"].itemsize > 1
    return list(map(is_zero, jaxpr.outvars))


def _zeros(layout: Layout, replicas: ReplicaMesh) -> jax.Array:
    shape, sharding = layout.stored_shape(replicas), layout.stored_sharding(replicas)
    shard_shape = sharding.shard_shape(shape)
    return jax.make_array_from_callback(
        shape, sharding, lambda _: np.zeros(shard_shape, layout.dtype)
    )

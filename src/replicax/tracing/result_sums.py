"""Sums a step's loss together with its gradients, so that `reduce` has nothing left to run.

A number more in a bucket costs nothing. A program of its own costs a call and a collective.
"""

import dataclasses
from typing import Any

from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import packing
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs import shape_of, type_of
from replicax.tracing.trace import Trace
from replicax.variables.buffers import BufferStorage

_MOST_SUMS = 4  # Each is one more buffer for every call to make, whether or not it is wanted.


def with_result_sums(trace: Trace, replicas: ReplicaMesh) -> Trace:
    """The trace with `summed` set, if it has scalar results by the time that it sums a bucket."""
    if not all(isinstance(x, BufferStorage) for x in trace.storages):
        return trace
    closed, producers = trace.jaxpr, jaxprs.producers(trace.jaxpr)
    places = [i for i, eqn in enumerate(closed.eqns) if _sums_a_bucket(eqn, producers, replicas)]
    if not places:
        return trace
    *earlier, psum = closed.eqns[: places[-1] + 1]
    known, dtype = {var for eqn in earlier for var in eqn.outvars}, type_of(psum.invars[0]).dtype
    scalars = [
        (i, x)
        for i, x in enumerate(trace.split_outputs(closed.jaxpr.outvars)[0])
        if isinstance(x, jex.Var) and x in known and not shape_of(x) and type_of(x).dtype == dtype
    ][:_MOST_SUMS]
    if not scalars:
        return trace
    numbers, atoms = zip(*scalars)
    (length,) = shape_of(psum.invars[0])

    def summed(*members: Any) -> list[Any]:
        # A derivative of the step must not reach the scalars this way: 0 times theirs may be NaN.
        riders = lax.stop_gradient(members[-len(atoms) :])
        (total,) = jaxprs.bind(psum, [packing.pack([*members[: -len(atoms)], *riders])])
        sums = (lax.index_in_dim(total, length + i, keepdims=False) for i in range(len(atoms)))
        return [lax.slice(total, (0,), (length,)), *sums]

    members = producers[psum.invars[0]][0].invars
    splice = jaxprs.Splice(summed, [*members, *atoms], psum.outvars)
    return dataclasses.replace(
        trace, jaxpr=jaxprs.spliced(closed, {id(psum): splice}), summed=numbers
    )


def _sums_a_bucket(eqn: jex.JaxprEqn, producers: dict[Any, Any], replicas: ReplicaMesh) -> bool:
    if eqn.primitive.name != "psum" or len(eqn.invars) != 1 or len(shape_of(eqn.invars[0])) != 1:
        return False
    source, _ = producers.get(eqn.invars[0], (None, 0))
    return (
        source is not None
        and source.primitive.name == "concatenate"
        and eqn.params["axis_index_groups"] is None
        and tuple(eqn.params["axes"]) == replicas.axes
    )

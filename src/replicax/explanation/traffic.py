"""Lists the collectives of a traced program."""

import collections
import math
import os
from collections.abc import Iterator
from typing import Any

from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.explanation.report import Collective

_KINDS = {"psum": "all-reduce", "pmax": "all-reduce", "pmin": "all-reduce", "ppermute": "permute"}


def collectives_of(closed: jax_compat.AnyJaxpr, replicas: ReplicaMesh) -> tuple[Collective, ...]:
    """Those whose results are used, largest total first. Equal ones on a line are counted up."""
    used, _ = jax_compat.without_dead_code(closed, optional_inputs=0)
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for eqn, calls in _calls(used, 1):
        if not jaxprs.is_collective(eqn, replicas.axes):
            continue
        kind = _KINDS.get(eqn.primitive.name, eqn.primitive.name.replace("_", "-"))
        groups = eqn.params.get("axis_index_groups")
        ways = math.prod(replicas.mesh.shape.get(axis, 1) for axis in jaxprs.named_axes(eqn))
        source = os.path.basename(jax_compat.source_line(eqn))
        for pair in zip(eqn.invars, eqn.outvars):
            aval = max(map(jaxprs.type_of, pair), key=lambda aval: aval.size)
            counts[kind, aval, len(groups[0]) if groups else ways, source] += calls
    found = [
        Collective(
            kind, arrays.describe(x.shape, x.dtype), x.size * x.dtype.itemsize, n, size, line
        )
        for (kind, x, size, line), n in counts.items()
    ]
    return tuple(sorted(found, key=lambda collective: -collective.bytes * collective.count))


def _calls(closed: jax_compat.AnyJaxpr, times: int) -> Iterator[tuple[jex.JaxprEqn, int]]:
    """Each equation, with the number of times that the scans around it run it."""
    for eqn in jax_compat.open_jaxpr(closed)[0].eqns:
        yield eqn, times
        passes = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jaxprs.nested_jaxprs(eqn):
            yield from _calls(body, times * passes)

"""Lists the collectives of a traced program."""

import collections
import os
from collections.abc import Iterator
from typing import Any

from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.explanation.report import Collective

_KINDS = {"psum": "all-reduce", "pmax": "all-reduce", "pmin": "all-reduce", "ppermute": "permute"}


def collectives_of(closed: Any, replicas: ReplicaMesh) -> tuple[Collective, ...]:
    """Those whose results are used, largest total first. Equal ones on a line are counted up."""
    used, _ = jax_compat.without_dead_code(closed, optional_inputs=0)
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for eqn, calls in _calls(used, 1):
        if not jaxprs.is_collective(eqn, replicas.axes):
            continue
        kind = _KINDS.get(eqn.primitive.name, eqn.primitive.name.replace("_", "-"))
        groups = eqn.params.get("axis_index_groups")
        source = os.path.basename(jax_compat.source_line(eqn))
        for pair in zip(eqn.invars, eqn.outvars):
            aval = max((atom.aval for atom in pair), key=lambda aval: aval.size)
            counts[kind, aval, len(groups[0]) if groups else _size(eqn, replicas), source] += calls
    found = [
        Collective(
            kind, arrays.describe(x.shape, x.dtype), x.size * x.dtype.itemsize, n, size, line
        )
        for (kind, x, size, line), n in counts.items()
    ]
    return tuple(sorted(found, key=lambda collective: -collective.bytes * collective.count))


def _size(eqn: Any, replicas: ReplicaMesh) -> int:
    size = 1
    for axis in jaxprs.named_axes(eqn):
        size *= replicas.mesh.shape.get(axis, 1)
    return size


def _calls(closed: Any, times: int) -> Iterator[tuple[Any, int]]:
    for eqn in jax_compat.open_jaxpr(closed)[0].eqns:
        yield eqn, times
        passes = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for body in jex.jaxprs_in_params(eqn.params):
            yield from _calls(body, times * passes)

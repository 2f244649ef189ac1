"""Words for a traced program, by which hosts find out that they have traced different ones.

Two things must agree: the operations that lead to the outputs, and the constants that reach a
mirrored or sharded Variable. On CPUs a host's own constant, such as its index, may go anywhere
else: into a result, a sync-on-read Variable or a collective. The compilers for accelerators take
a constant to be the same on all hosts, so there all constants must agree.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core as jex

from replicax.cluster.arguments import checksum, fingerprint
from replicax.core import jax_compat, jaxprs, trees
from replicax.core.markers import marker_p
from replicax.core.mesh import ReplicaMesh
from replicax.tracing.arguments import Arguments, Static
from replicax.tracing.trace import Trace
from replicax.variables.frame import cell_input_p


class _Origin(NamedTuple):
    """Checksums of what a value is made from."""

    operations: int = 0
    constants: int = 0
    has_collective: bool = False


def describe_call(arguments: Arguments, trace: Trace, replicas: ReplicaMesh) -> str:
    """Its arguments, results and checksums: the same text in every process that traced it alike."""
    texts = [
        "..." if isinstance(kind, Static) and kind.type not in (bool, str, bytes) else str(kind)
        for kind in arguments.kinds
    ]
    tree: Any = arguments.tree
    args, kwargs = tree.children()
    given = trees.describe_tree(args, texts)
    if kwargs.num_leaves:
        given += f" and {trees.describe_tree(kwargs, texts[args.num_leaves :])}"
    types = [aval.str_short() for aval in trace.split_outputs(trace.jaxpr.out_avals)[0]]
    static = trace.results.static_leaves
    remaining = iter(types)
    leaves = ["..." if i in static else next(remaining) for i in range(len(types) + len(static))]
    returned = trees.describe_tree(trace.results.tree, leaves)
    return f"{given}, returning {returned} ({_checksums(trace, replicas)})"


def _checksums(trace: Trace, replicas: ReplicaMesh) -> str:
    on_cpu = replicas.platform == "cpu"
    walk = _Walk(replicas.axes, own_constants_may_meet=on_cpu)
    outputs = walk.jaxpr(trace.jaxpr, [_Origin(i) for i in range(len(trace.jaxpr.in_avals))])
    written = trace.split_outputs(outputs)[1]
    shared = [
        origin
        for cell, origins in written.items()
        for layout, origin in zip(cell.layouts, origins)
        if not layout.per_replica
    ]
    whole = _merge(outputs + walk.printed, [cell.job_name for cell in written])
    constants = _merge(shared).constants if on_cpu else whole.constants
    return f"operations {whole.operations:08x}, constants {constants:08x}"


class _Walk:
    """Follows a jaxpr from its inputs to its outputs."""

    def __init__(self, axes: Sequence[str], own_constants_may_meet: bool) -> None:
        self._axes, self._own_constants_may_meet = axes, own_constants_may_meet
        self.printed: list[_Origin] = []  # Results of collectives that a callback keeps alive.

    def jaxpr(self, closed: Any, inputs: Sequence[_Origin]) -> list[_Origin]:
        jaxpr, consts = jax_compat.open_jaxpr(closed)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, consts), *inputs]))

        def read(atom: Any) -> _Origin:
            if isinstance(atom, jex.Literal):
                return _constant(atom.val)
            return env.get(atom, _Origin())

        for eqn in jaxpr.eqns:
            env.update(zip(eqn.outvars, self._equation(eqn, [read(atom) for atom in eqn.invars])))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, operands: list[_Origin]) -> list[_Origin]:
        name = eqn.primitive.name
        if eqn.primitive is marker_p or name == "optimization_barrier":
            return operands
        bodies = [(eqn.params["jaxpr"], operands)] if name == "shard_map" else None
        if bodies := bodies or jaxprs.bodies(eqn, operands):
            return self._nested(eqn, operands, [self.jaxpr(*body) for body in bodies])
        shapes = [getattr(out.aval, "shape", ()) for out in eqn.outvars]
        settings = checksum([item for item in eqn.params.items() if _is_plain(item[1])])
        if eqn.primitive is cell_input_p:
            origin = _merge([], eqn.params["cell"].job_name, shapes)
        elif jaxprs.is_collective(eqn, self._axes):
            origin = _merge(operands, name, shapes, settings)._replace(has_collective=True)
            origin = origin._replace(constants=0) if self._own_constants_may_meet else origin
        else:
            origin = _merge([*operands, _Origin(constants=settings)], name, shapes)
        if jax_compat.has_side_effects(eqn):
            self.printed += [each for each in operands if each.has_collective]
        return [_merge([origin], position) for position in range(len(eqn.outvars))]

    def _nested(self, eqn: Any, operands: list[_Origin], results: list[Any]) -> list[_Origin]:
        control = {"cond": operands[:1], "while": results[0]}.get(eqn.primitive.name, [])
        results = results[1:] if eqn.primitive.name == "while" else results
        detail = [eqn.params.get("length")]
        if control and any(jaxprs.is_collective(e, self._axes) for e in jaxprs.with_nested(eqn)):
            detail.append(control[0].constants)  # It decides whether the collective runs.
        return [_merge([*control, *each], detail) for each in zip(*results)]


def _merge(origins: Iterable[_Origin], *detail: Any) -> _Origin:
    origins = list(origins)
    constants = [origin.constants for origin in origins if origin.constants]
    return _Origin(
        checksum(([origin.operations for origin in origins], detail)),
        checksum(constants) if constants else 0,
        any(origin.has_collective for origin in origins),
    )


def _constant(value: Any) -> _Origin:
    is_known = not isinstance(value, jax.core.Tracer) and not isinstance(value, jax.Ref)
    return _Origin(constants=checksum(fingerprint(value)) if is_known else 0)


def _is_plain(value: Any) -> bool:
    """Whether the `repr` is the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (int, float, np.dtype))

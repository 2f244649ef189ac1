"""Describes a traced program, so that hosts find out if they have traced different ones.

A program in which hosts communicate must be the same in every operation and constant: otherwise
its collectives may never meet. In any other, a host may use a constant of its own, such as its
index, as long as that reaches no mirrored or sharded Variable.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import trees
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import marker_p
from replicax.multihost.fingerprints import checksum, fingerprint
from replicax.multihost.watchdog import TRACE_CHECKSUM
from replicax.tracing.arguments import Arguments, Static
from replicax.tracing.trace import Trace
from replicax.variables.trace_state import storage_input_p


class _Origin(NamedTuple):
    """Checksums of what a value is made from."""

    operations: int = 0
    constants: int = 0


def describe_call(arguments: Arguments, trace: Trace, replicas: ReplicaMesh) -> str:
    """Its arguments, results and checksums: the same text in every process that traced it alike."""
    uneven = arguments.uneven() if trace.assignment else None
    texts = [
        "..." if isinstance(kind, Static) and kind.type not in (bool, str, bytes) else str(kind)
        for kind in (uneven or arguments).kinds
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
    return f"{given}, returning {returned}{TRACE_CHECKSUM}{_trace_checksum(trace, replicas):08x}"


def _trace_checksum(trace: Trace, replicas: ReplicaMesh) -> int:
    origins = _Origins()
    inputs = [_Origin(i) for i in range(len(trace.jaxpr.in_avals))]
    outputs = origins.run(trace.jaxpr, inputs, _Origin())
    written = trace.split_outputs(outputs)[1]
    names = [storage.job_name for storage in written]
    if communicates(trace, replicas):
        return checksum((origins.made, outputs, names))
    shared = [
        origin
        for storage, of_storage in written.items()
        for layout, origin in zip(storage.layouts, of_storage)
        if not layout.per_replica
    ]
    return checksum((_merge(outputs).operations, shared, names))


def communicates(trace: Trace, replicas: ReplicaMesh) -> bool:
    """Whether the program has collectives, its own or those that the compiler adds."""
    return (
        trace.is_global
        or bool(replicas.other_axes)
        or any(layout.sharded_dims for storage in trace.storages for layout in storage.layouts)
        or any(jaxprs.is_collective(e, replicas.axes) for e in jaxprs.all_equations(trace.jaxpr))
    )


class _Origins(jaxprs.Dataflow[_Origin]):
    def __init__(self) -> None:
        self.made: list[_Origin] = []  # One for each operation, even if its result is unused.

    def join(self, facts: Sequence[_Origin]) -> _Origin:
        return _merge(facts)

    def constant(self, value: Any) -> _Origin:
        is_known = not isinstance(value, jax.core.Tracer) and not isinstance(value, jax.Ref)
        return _Origin(constants=checksum(fingerprint(value)) if is_known else 0)

    def widen(self, old: _Origin, new: _Origin) -> _Origin:
        return old  # A checksum would never settle, so a loop's body is read once.

    def enter(self, opened: jaxprs.Opened[_Origin], control: _Origin) -> list[_Origin]:
        length = opened.eqn.params.get("length")
        return [_merge([origin], length) for origin in super().enter(opened, control)]

    def transfer(
        self, eqn: jex.JaxprEqn, operands: list[_Origin], control: _Origin
    ) -> list[_Origin]:
        name = eqn.primitive.name
        if eqn.primitive is marker_p or name == "optimization_barrier":
            return operands
        if eqn.primitive is storage_input_p:
            name = eqn.params["storage"].job_name
        settings = _Origin(constants=checksum([x for x in eqn.params.items() if _is_plain(x[1])]))
        origin = _merge([*operands, settings], name, list(map(jaxprs.shape_of, eqn.outvars)))
        self.made.append(_merge([origin], str(eqn.source_info.name_stack)))
        return [_merge([origin], position) for position in range(len(eqn.outvars))]


def _merge(origins: Sequence[_Origin], *detail: Any) -> _Origin:
    return _Origin(
        checksum(([origin.operations for origin in origins], detail)),
        checksum([origin.constants for origin in origins]),
    )


def _is_plain(value: Any) -> bool:
    """Whether the `repr` is the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (int, float, np.dtype))

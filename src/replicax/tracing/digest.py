"""Checksums by which hosts find out that they have traced different programs.

Two things must agree: the operations that lead to the outputs, and the constants that reach a
mirrored or sharded Variable. A host's own constant, such as its index, may go anywhere else: into
a result, a sync-on-read Variable or a collective.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core as jex

from replicax.core import arrays, jax_compat, jaxprs
from replicax.core.markers import marker_p
from replicax.tracing.trace import Trace


class _Origin(NamedTuple):
    """Checksums of what a value is made from."""

    operations: int = 0
    constants: int = 0


def digest(trace: Trace, axes: Sequence[str]) -> str:
    """The same text in every process that traced the same step."""
    inputs = [_Origin(i) for i in range(len(trace.jaxpr.in_avals))]
    outputs = _walk(trace.jaxpr, inputs, axes)
    shared = [
        origin
        for cell, origins in trace.split_outputs(outputs)[1].items()
        for layout, origin in zip(cell.layouts, origins)
        if not layout.per_replica
    ]
    text = f"operations {_merge(outputs).operations:08x}"
    return text + (f", constants that it writes {_merge(shared).constants:08x}" if shared else "")


def _walk(closed: Any, inputs: Sequence[_Origin], axes: Sequence[str]) -> list[_Origin]:
    jaxpr, consts = jax_compat.open_jaxpr(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, consts), *inputs]))

    def read(atom: Any) -> _Origin:
        return _constant(atom.val) if isinstance(atom, jex.Literal) else env.get(atom, _Origin())

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _equation(eqn, [read(atom) for atom in eqn.invars], axes)))
    return [read(atom) for atom in jaxpr.outvars]


def _equation(eqn: Any, operands: list[_Origin], axes: Sequence[str]) -> list[_Origin]:
    name = eqn.primitive.name
    if eqn.primitive is marker_p or name == "optimization_barrier":
        return operands
    bodies = [(eqn.params["jaxpr"], operands)] if name == "shard_map" else None
    if bodies := bodies or jaxprs.bodies(eqn, operands):
        results = [_walk(body, given, axes) for body, given in bodies]
        control = {"cond": operands[:1], "while": results[0]}.get(name, [])
        results = results[1:] if name == "while" else results
        return [_merge([*control, *each], eqn.params.get("length")) for each in zip(*results)]
    origin = _merge(operands, name, [getattr(out.aval, "shape", ()) for out in eqn.outvars])
    if jaxprs.is_collective(eqn, axes):
        origin = _Origin(origin.operations)
    return [_merge([origin], position) for position in range(len(eqn.outvars))]


def _merge(origins: Iterable[_Origin], *detail: Any) -> _Origin:
    origins = list(origins)
    operations = [origin.operations for origin in origins]
    constants = [origin.constants for origin in origins if origin.constants]
    return _Origin(
        zlib.crc32(repr((operations, detail)).encode()),
        zlib.crc32(b"".join(map(_bytes, constants))),
    )


def _bytes(checksum: int) -> bytes:
    return checksum.to_bytes(4)


def _constant(value: Any) -> _Origin:
    return _Origin(constants=arrays.checksum(value) or 0)

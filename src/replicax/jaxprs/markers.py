"""An identity operation that leaves a note in a trace, for the passes that check it."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core as jex
from jax.interpreters import ad, batching, mlir


class Note(enum.Enum):
    TRACED = enum.auto()  # No meaning: it keeps JAX from folding a constant.
    SAME = enum.auto()  # Equal on all replicas, for a reason that the trace does not show.
    MUST_BE_SAME = enum.auto()  # The detail says what it is and how to mend it.
    MIRRORED_WRITE = enum.auto()  # The detail is the Variable's name.
    LOCAL_WRITE = enum.auto()
    READ = enum.auto()  # The detail is the storage and a serial number.
    REF = enum.auto()  # The first contents of refs. The detail is their storage.
    GRADIENT = enum.auto()  # Local gradients that are about to be summed.
    SUM_OF = enum.auto()  # A sum and its local term. The detail is how the sum is sharded.
    LENGTHS = enum.auto()  # The detail is what the trace took each replica's length to be.
    UNSHARDED = enum.auto()  # A result of `rx.unshard`.
    SHARD = enum.auto()  # A shard that the step's own code gets. The detail is how it is split.
    SHARD_TAKEN = enum.auto()  # A shard that the library takes back, with the same detail.
    BARRIER = enum.auto()  # An optimization barrier that all replicas must reach together.


# A gradient goes the other way: it becomes the step's shard where the library took the value.
_TRANSPOSED = {Note.SHARD: Note.SHARD_TAKEN, Note.SHARD_TAKEN: Note.SHARD}

marker_p = jex.Primitive("replicax_marker")
marker_p.multiple_results = True


def mark(values: Sequence[Any], note: Note, detail: Hashable = None) -> list[jax.Array]:
    return marker_p.bind(*values, note=note, detail=detail) if values else []


def note_of(eqn: jex.JaxprEqn) -> Note | None:
    return eqn.params["note"] if eqn.primitive is marker_p else None


def _identity(*values: Any, **_: Any) -> list[Any]:
    return list(values)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, note: Note, detail: Hashable) -> Any:
    if note is not Note.BARRIER:
        return values
    return mlir.lower_fun(lambda *xs: lax.optimization_barrier(xs))(ctx, *values)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    if params["note"] in _TRANSPOSED:
        tangents = _mark_nonzero(tangents, **params)
    return marker_p.bind(*primals, **params), list(tangents)


def _transpose(cotangents: Any, *_: Any, note: Note, detail: Hashable) -> Any:
    if note not in _TRANSPOSED:
        return cotangents
    return _mark_nonzero(cotangents, _TRANSPOSED[note], detail)


def _mark_nonzero(values: Sequence[Any], note: Note, detail: Hashable) -> list[Any]:
    return [x if isinstance(x, ad.Zero) else mark([x], note, detail)[0] for x in values]


def _batch(_: Any, values: Any, dims: Any, *, note: Note, detail: Hashable) -> tuple[Any, Any]:
    if note in (Note.MIRRORED_WRITE, Note.LOCAL_WRITE):
        raise RuntimeError(
            f"{detail} is written under `jax.vmap`, which would make many writes at once. Return "
            "the values from `vmap` and write after it: a metric's `update_state` takes them all "
            "at once. For a random key, draw it before and split that."
        )
    if note in _TRANSPOSED and dims[0]:  # The detail counts axes from the end.
        values, dims = [jax.numpy.moveaxis(values[0], dims[0], 0)], [0]
    return mark(values, note, detail), dims


marker_p.def_impl(_identity)
marker_p.def_abstract_eval(_identity)
mlir.register_lowering(marker_p, _lower)
ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose
batching.fancy_primitive_batchers[marker_p] = _batch

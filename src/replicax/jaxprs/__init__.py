"""Reading and replaying jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from replicax.core import arrays, jax_compat
from replicax.jaxprs.equations import ELEMENTWISE as ELEMENTWISE
from replicax.jaxprs.equations import Rule as Rule
from replicax.jaxprs.equations import all_equations as all_equations
from replicax.jaxprs.equations import bind as bind
from replicax.jaxprs.equations import constants as constants
from replicax.jaxprs.equations import evaluate as evaluate
from replicax.jaxprs.equations import is_collective as is_collective
from replicax.jaxprs.equations import named_axes as named_axes
from replicax.jaxprs.equations import shape_of as shape_of
from replicax.jaxprs.equations import type_of as type_of
from replicax.jaxprs.equations import with_nested as with_nested

_CALLS = {"jit", "closed_call", "call", "core_call", "eval_jaxpr"}
_CALLS_WITH_RULES = {"remat2", "custom_jvp_call", "custom_vjp_call"}
_SHARED_BARRIER = "barrier_before_collectives"


def is_plain_call(eqn: Any) -> bool:
    return eqn.primitive.name in _CALLS


def called_jaxpr(eqn: Any) -> Any:
    """The body of a `jit`, `checkpoint` or custom derivative; None for other equations."""
    if is_plain_call(eqn) or eqn.primitive.name in _CALLS_WITH_RULES:
        return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
    return None


def is_recomputation(eqn: Any) -> bool:
    """True for the backward pass of a `jax.checkpoint`."""
    return eqn.primitive.name == "remat2" and eqn.params["differentiated"]


def recomputed_operands(eqn: Any) -> list[int]:
    """The operands to put behind a barrier if `eqn` is inlined, or XLA undoes the checkpoint."""
    if not (is_recomputation(eqn) and eqn.params["prevent_cse"]):
        return []
    avals = [atom.aval for atom in eqn.invars]
    return [i for i, aval in enumerate(avals) if aval.shape and arrays.is_inexact(aval.dtype)]


def behind_barrier(values: Sequence[Any], *, before_collectives: bool = False) -> list[Any]:
    with jax.named_scope(_SHARED_BARRIER if before_collectives else "barrier"):
        return list(lax.optimization_barrier(tuple(values)))


def is_shared_barrier(eqn: Any) -> bool:
    """Whether all replicas reach this barrier together, since collectives follow it."""
    is_barrier = eqn.primitive.name == "optimization_barrier"
    return is_barrier and _SHARED_BARRIER in str(eqn.source_info.name_stack)


def has_collectives(eqn: Any) -> bool:
    return any(
        is_collective(inner, [name for name in named_axes(inner) if isinstance(name, str)])
        for inner in with_nested(eqn)
    )


def split_scan(eqn: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A `scan`'s constants, first carry and scanned inputs."""
    consts, carry = jax_compat.scan_counts(eqn)
    items = list(operands)
    return items[:consts], items[consts : consts + carry], items[consts + carry :]


def scan_like(eqn: Any, body: Callable[..., Any], carry: Any, xs: Any) -> Any:
    """A `lax.scan` with the length, direction and unrolling of `eqn`."""
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    return lax.scan(body, carry, xs, **options)


def split_while(eqn: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A `while`'s constants for its condition, those for its body, and its first carry."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    items = list(operands)
    return items[:first], items[first:second], items[second:]


def bodies(eqn: Any, operands: Sequence[Any]) -> list[tuple[Any, list[Any]]] | None:
    """Each jaxpr of a call or of control flow, with its operands. None for other equations."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        return [(branch, list(operands[1:])) for branch in params["branches"]]
    if name == "while":
        for_cond, for_body, carry = split_while(eqn, operands)
        return [(params["cond_jaxpr"], for_cond + carry), (params["body_jaxpr"], for_body + carry)]
    body = params["jaxpr"] if name == "scan" else called_jaxpr(eqn)
    return None if body is None else [(body, list(operands))]

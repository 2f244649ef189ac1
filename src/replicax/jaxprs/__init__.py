"""Reading and replaying jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core as jex

from replicax.core import arrays, jax_compat
from replicax.core.jax_compat import open_jaxpr

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not one_minus_square or pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
_CALLS = {"jit", "closed_call", "call", "core_call", "eval_jaxpr"}
_CALLS_WITH_RULES = {"remat2", "custom_jvp_call", "custom_vjp_call"}
_LOCAL_AXIS_USERS = {"axis_index", "pvary", "pcast"}
_SHARED_BARRIER = "barrier_before_collectives"

Rule = Callable[[Any, list[Any]], Sequence[Any]]


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies the operation of `eqn` to new operands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def evaluate(
    closed: Any,
    args: Sequence[Any],
    rule: Rule = bind,
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Replays a jaxpr, with `rule(eqn, operands)` giving each equation's results.

    `constant` turns the jaxpr's constants and literals into the kind of value that `rule` takes.
    """
    jaxpr, consts = open_jaxpr(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, consts), *args], strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, jex.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        with jax_compat.equation_context(eqn):
            env.update(zip(eqn.outvars, rule(eqn, [read(atom) for atom in eqn.invars])))
    return [read(atom) for atom in jaxpr.outvars]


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


def with_nested(eqn: Any) -> Iterator[Any]:
    """`eqn` and all equations inside it."""
    yield eqn
    for body in jex.jaxprs_in_params(eqn.params):
        yield from all_equations(body)


def all_equations(closed: Any) -> Iterator[Any]:
    for eqn in open_jaxpr(closed)[0].eqns:
        yield from with_nested(eqn)


def constants(closed: Any) -> Iterator[Any]:
    """All the numbers and arrays that are baked into a jaxpr."""
    jaxpr, consts = open_jaxpr(closed)
    yield from consts
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    yield from (atom.val for atom in atoms if isinstance(atom, jex.Literal))
    for eqn in jaxpr.eqns:
        for param in eqn.params.values():
            for body in filter(jax_compat.is_jaxpr, param if type(param) is tuple else [param]):
                yield from constants(body)


def named_axes(eqn: Any) -> tuple[Any, ...]:
    names = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return tuple(names) if isinstance(names, (tuple, list)) else (names,)


def is_collective(eqn: Any, axes: Sequence[str]) -> bool:
    """Whether `eqn` exchanges data between the replicas along `axes`."""
    return eqn.primitive.name not in _LOCAL_AXIS_USERS and any(
        name in axes for name in named_axes(eqn)
    )

"""Reads single equations, and replays a jaxpr one equation at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend import core as jex

from replicax.core import jax_compat
from replicax.core.jax_compat import AnyJaxpr, open_jaxpr

T = TypeVar("T")
Atom: TypeAlias = jex.Var | jex.Literal
# Gives an equation's results from its operands.
Rule: TypeAlias = Callable[[jex.JaxprEqn, list[T]], Sequence[T]]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not one_minus_square or pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)
# These name an axis, but exchange no data along it.
_LOCAL_AXIS_USERS = {"axis_index", "pvary", "pcast"}


def type_of(atom: Atom) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


def shape_of(atom: Atom) -> tuple[int, ...]:
    """Its shape. A token counts as a scalar."""
    return getattr(atom.aval, "shape", ())


def zeros_for(atom: Atom) -> jax.Array:
    """Zeros of its type, also inside a `shard_map` that tracks along which axes values vary."""
    aval = type_of(atom)
    zeros, varying = jnp.zeros(aval.shape, aval.dtype), tuple(jax_compat.varying_axes(aval))
    return jax.lax.pcast(zeros, varying, to="varying") if varying else zeros


def bind(eqn: jex.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies the operation of `eqn` to new operands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    closed: AnyJaxpr, args: Sequence[T], rule: Rule[T], constant: Callable[[Any], T]
) -> list[T]:
    """Walks a jaxpr in order, with `rule(eqn, operands)` giving each equation's results.

    `constant` turns the jaxpr's constants and literals into the kind of value that `rule` takes.
    """
    jaxpr, consts = open_jaxpr(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, consts), *args], strict=True))

    def read(atom: Atom) -> T:
        return constant(atom.val) if isinstance(atom, jex.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, rule(eqn, [read(atom) for atom in eqn.invars])))
    return [read(atom) for atom in jaxpr.outvars]


def evaluate(
    closed: AnyJaxpr,
    args: Sequence[Any],
    rule: Rule[Any] = bind,
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Like `interpret`, but what `rule` traces keeps the source line of the equation."""

    def in_context(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        with jax_compat.equation_context(eqn):
            return rule(eqn, operands)

    return interpret(closed, args, in_context, constant)


def nested_jaxprs(eqn: jex.JaxprEqn) -> Iterator[AnyJaxpr]:
    """The jaxprs among the parameters of `eqn`, whatever its primitive."""
    for param in eqn.params.values():
        yield from filter(jax_compat.is_jaxpr, param if isinstance(param, tuple) else [param])


def with_nested(eqn: jex.JaxprEqn) -> Iterator[jex.JaxprEqn]:
    """`eqn` and all equations inside it."""
    yield eqn
    for body in nested_jaxprs(eqn):
        yield from all_equations(body)


def all_equations(closed: AnyJaxpr) -> Iterator[jex.JaxprEqn]:
    for eqn in open_jaxpr(closed)[0].eqns:
        yield from with_nested(eqn)


def constants(closed: AnyJaxpr) -> Iterator[Any]:
    """All the numbers and arrays that are baked into a jaxpr."""
    jaxpr, consts = open_jaxpr(closed)
    yield from consts
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    yield from (atom.val for atom in atoms if isinstance(atom, jex.Literal))
    for eqn in jaxpr.eqns:
        for body in nested_jaxprs(eqn):
            yield from constants(body)


def named_axes(eqn: jex.JaxprEqn) -> tuple[str, ...]:
    """The mesh axes that `eqn` names."""
    names = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    names = names if isinstance(names, (tuple, list)) else (names,)
    return tuple(name for name in names if isinstance(name, str))


def is_collective(eqn: jex.JaxprEqn, axes: Sequence[str] | None = None) -> bool:
    """Whether `eqn` exchanges data between devices along one of `axes`, or along any axis."""
    return eqn.primitive.name not in _LOCAL_AXIS_USERS and any(
        axes is None or name in axes for name in named_axes(eqn)
    )

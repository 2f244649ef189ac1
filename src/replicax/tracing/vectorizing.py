"""Replays a trace so that the same arithmetic on each array of a pack runs once, on the pack.

Elementwise operations on a pack's members are put off. If their results end up in a pack again,
as an optimizer's do, they are applied to whole packs. Any other use computes them one by one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import packing
from replicax.core import jax_compat
from replicax.core.arrays import Shape
from replicax.jaxprs import shape_of, type_of

_LONGEST_CHAIN = 48  # Keeps the recursion over operations that were put off shallow.
_MOST_GATHERS = 2  # For one result. With more, it is cheaper to gather the result itself.
_NOT_BROADCASTING = ("select_n", "clamp")  # A pack of scalars may share any of their operands.


@dataclasses.dataclass(eq=False)
class _Deferred:
    """An array that is computed only if something needs it on its own."""

    shape: Shape
    depth: int = 0
    value: Any = None


@dataclasses.dataclass(eq=False, kw_only=True)
class _PackMember(_Deferred):
    vector: Any
    start: int


@dataclasses.dataclass(eq=False, kw_only=True)
class _DeferredResult(_Deferred):
    eqn: jex.JaxprEqn
    operands: Sequence[Any]


@dataclasses.dataclass(eq=False)
class _PackPlan:
    """How to get a pack: from `eqn` on other plans, as it is, or by gathering its `members`."""

    value: Any = None
    members: Sequence[Any] = ()
    eqn: Any = None
    operands: Sequence["_PackPlan"] = ()
    gathers: frozenset["_PackPlan"] = frozenset()


class Vectorizer:
    """`rule` replays an equation. What it returns is for `rule`, `pack` and `computed` only."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        # Keys hold ids, so each entry keeps those objects alive.
        self._scalars: dict[Any, tuple[Any, Sequence[Any]]] = {}
        self._plans: dict[tuple[int, ...], tuple[_PackPlan, Sequence[Any]]] = {}

    def unpack(self, vector: Any, shapes: Sequence[Shape]) -> list[Any]:
        places = zip(shapes, packing.starts_of(shapes))
        return [_PackMember(shape, vector=vector, start=start) for shape, start in places]

    def pack(self, members: Sequence[Any]) -> jax.Array:
        return self._built(self._plan(members), sum(math.prod(_shape(x)) for x in members))

    def computed(self, x: Any) -> Any:
        if not isinstance(x, _Deferred):
            return x
        if x.value is None and isinstance(x, _PackMember):
            x.value = packing.member(x.vector, x.start, x.shape, self._platform)
        elif x.value is None and isinstance(x, _DeferredResult):
            x.value = _apply(x.eqn, list(map(self.computed, x.operands)))
        return x.value

    def rule(self, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        depths = [x.depth for x in operands if isinstance(x, _Deferred)]
        if splits_a_vector(eqn):
            return self.unpack(self.computed(operands[0]), list(map(shape_of, eqn.outvars)))
        if name == "concatenate" and depths and len(shape_of(eqn.outvars[0])) == 1:
            return [self.pack(operands)]
        if depths and (body := jaxprs.called_jaxpr(eqn)) and _is_elementwise_call(eqn):
            return jaxprs.evaluate(body, operands, self.rule)
        if _is_elementwise(eqn):
            shape, depth = shape_of(eqn.outvars[0]), 1 + max(depths, default=0)
            if (depths and depth <= _LONGEST_CHAIN) or _is_fill(eqn):
                return [_DeferredResult(shape, depth, eqn=eqn, operands=operands)]
            if not shape and not depths:
                return [self._scalar(eqn, operands)]
        return jaxprs.bind(eqn, list(map(self.computed, operands)))

    def _scalar(self, eqn: jex.JaxprEqn, operands: Sequence[Any]) -> Any:
        """One value for all repeats of a computation, such as a learning rate for each array."""
        key = (eqn.primitive, tuple(eqn.params.items()), *map(_identity, operands))
        if key not in self._scalars:
            self._scalars[key] = jaxprs.bind(eqn, operands)[0], operands
        return self._scalars[key][0]

    def _plan(self, members: Sequence[Any]) -> _PackPlan:
        key = tuple(map(id, members))
        if key not in self._plans:
            plan = self._plan_without_gathering(members)
            if plan is None or len(plan.gathers) > _MOST_GATHERS:
                plan = _PackPlan(members=members)
                plan.gathers = frozenset([plan])
            self._plans[key] = plan, members
        return self._plans[key][0]

    def _plan_without_gathering(self, members: Sequence[Any]) -> _PackPlan | None:
        first = members[0]
        if all(isinstance(x, _PackMember) for x in members):
            return _plan_of_neighbours(members)
        if any(map(_is_reshaped, members)):
            return self._plan([x.operands[0] if _is_reshaped(x) else x for x in members])
        if not all(isinstance(x, _DeferredResult) for x in members):
            return None
        if not all(_is_same_operation(x.eqn, first.eqn) for x in members):
            return None
        operands = []
        for column in zip(*(x.operands for x in members)):
            if not _shape(column[0]) and len(set(map(_identity, column))) == 1:
                operands.append(_PackPlan(self.computed(column[0])))
            elif all(_shape(y) == x.shape for x, y in zip(members, column)):
                operands.append(self._plan(column))
            else:
                return None
        gathers = frozenset().union(*(plan.gathers for plan in operands))
        return _PackPlan(eqn=first.eqn, operands=operands, gathers=gathers)

    def _built(self, plan: _PackPlan, size: int) -> Any:
        if plan.value is None and plan.eqn is None:
            plan.value = packing.pack(list(map(self.computed, plan.members)))
        elif plan.value is None:
            operands = [self._built(operand, size) for operand in plan.operands]
            if plan.eqn.primitive.name in _NOT_BROADCASTING:
                operands = [x if _shape(x) else lax.broadcast(x, (size,)) for x in operands]
            result = operands[0] if _is_fill(plan.eqn) else _apply(plan.eqn, operands)
            plan.value = result if _shape(result) else lax.broadcast(result, (size,))
        return plan.value


def splits_a_vector(eqn: jex.JaxprEqn) -> bool:
    return eqn.primitive.name == "split" and len(shape_of(eqn.invars[0])) == 1


def _apply(eqn: jex.JaxprEqn, operands: Sequence[Any]) -> Any:
    with jax_compat.equation_context(eqn):
        return jaxprs.bind(eqn, operands)[0]


def _shape(x: Any) -> Shape:
    return getattr(x, "shape", ())


def _identity(x: Any) -> Any:
    """Equal for one traced value, and for constants of the same type and bits."""
    if isinstance(x, (_Deferred, jax.Array)):
        return id(x)
    aval = jax.typeof(x)
    return aval.dtype, aval.weak_type, np.asarray(x).tobytes()


def _plan_of_neighbours(members: Sequence[_PackMember]) -> _PackPlan | None:
    """Their vector or a slice of it, if they lie in it one after another."""
    vector, start = members[0].vector, members[0].start
    end = start
    for member in members:
        if member.vector is not vector or member.start != end:
            return None
        end += math.prod(member.shape)
    if end - start == vector.size:
        return _PackPlan(vector)
    return _PackPlan(lax.slice(vector, (start,), (end,))) if len(members) > 1 else None


def _is_reshape(eqn: jex.JaxprEqn) -> bool:
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None


def _is_reshaped(x: Any) -> bool:
    return isinstance(x, _DeferredResult) and _is_reshape(x.eqn)


def _is_fill(eqn: jex.JaxprEqn) -> bool:
    return eqn.primitive.name == "broadcast_in_dim" and not shape_of(eqn.invars[0])


def _is_elementwise(eqn: jex.JaxprEqn) -> bool:
    """Whether it treats each element alike, and keeps their order in memory."""
    return eqn.primitive.name in jaxprs.ELEMENTWISE or _is_reshape(eqn) or _is_fill(eqn)


def _is_elementwise_call(eqn: jex.JaxprEqn) -> bool:
    return all(jaxprs.is_plain_call(x) or _is_elementwise(x) for x in jaxprs.with_nested(eqn))


def _is_same_operation(eqn: jex.JaxprEqn, other: jex.JaxprEqn) -> bool:
    return (
        eqn.primitive is other.primitive
        and ((_is_fill(eqn) and _is_fill(other)) or eqn.params == other.params)
        and [type_of(x).dtype for x in eqn.invars] == [type_of(x).dtype for x in other.invars]
    )

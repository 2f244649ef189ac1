"""Lets gradients travel between CPU hosts while the backward pass goes on.

XLA's CPU runtime starts an operation as soon as its buffers are free. But the compiler plans memory
as if a collective ended at once, and gives its buffers to the next layer, which then has to wait.
So the operands and results of such sums are kept alive until the last gradient has been computed.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import packing
from replicax.core import jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.markers import note_of
from replicax.tracing.overlap.ordering import after, in_background, true_after


def has_large_sums(closed: AnyJaxpr) -> bool:
    """Whether there is one to send early, and another to compute meanwhile."""
    return sum(map(_is_large_sum, jaxprs.all_equations(closed))) > 1


def with_overlapped_sums(closed: AnyJaxpr, args: Sequence[Any]) -> list[Any]:
    """Replays the jaxpr, to the same results."""
    jaxpr, consts = jax_compat.open_jaxpr(closed)
    rounds, depths = _rounds(jaxpr), dict[int, int]()
    _depths(closed, [0] * len(args), depths)
    waves: dict[int, _Wave] = collections.defaultdict(_Wave)

    def rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        operands = list(map(_arrived, operands))
        if _is_large_sum(eqn):
            wave = waves[rounds[id(eqn)]]
            wave.sums.append(_LargeSum(wave, eqn, operands[0], depths[id(eqn)]))
            return wave.sums[-1:]
        if eqn.primitive.name != "shard_map" and any(
            map(has_large_sums, jaxprs.nested_jaxprs(eqn))
        ):
            return jaxprs.rebuild(eqn, operands, with_overlapped_sums)
        return jaxprs.bind(eqn, operands)

    # In this order, a wave is complete before the first use of any of its results.
    ordered = jaxpr.replace(eqns=sorted(jaxpr.eqns, key=lambda eqn: rounds[id(eqn)]))
    return list(map(_arrived, jaxprs.evaluate(jex.ClosedJaxpr(ordered, consts), args, rule)))


def _is_large_sum(eqn: jex.JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "psum"
        and len(eqn.invars) == 1
        and packing.bytes_of(jaxprs.type_of(eqn.invars[0])) >= packing.LARGE_BYTES
    )


def _rounds(jaxpr: jex.Jaxpr) -> dict[int, int]:
    """By the `id` of each equation, how many large sums must have ended in turn before it."""
    rounds, after, last_effect = {}, dict[jex.Var, int](), 0
    for eqn in jaxpr.eqns:
        number = max((after.get(x, 0) for x in eqn.invars if isinstance(x, jex.Var)), default=0)
        if jax_compat.has_side_effects(eqn):  # These keep their order.
            number = last_effect = max(number, last_effect)
        rounds[id(eqn)] = number
        after.update(dict.fromkeys(eqn.outvars, number + _is_large_sum(eqn)))
    return rounds


def _depths(closed: AnyJaxpr, inputs: Sequence[int], found: dict[int, int]) -> list[int]:
    """The longest chain of operations up to each output. XLA's CPU schedule is in that order.

    `found` gets the same for the operands of each equation, by its `id`.
    """

    def rule(eqn: jex.JaxprEqn, operands: list[int]) -> Sequence[int]:
        found[id(eqn)] = depth = max(operands, default=0)
        if note_of(eqn) is not None:
            return operands
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return _depths(body, operands, {})
        return [depth + 1] * len(eqn.outvars)

    return jaxprs.interpret(closed, inputs, rule, lambda _: 0)


@dataclasses.dataclass(eq=False)
class _LargeSum:
    wave: "_Wave"
    eqn: jex.JaxprEqn
    operand: jax.Array
    depth: int

    def send(self, operand: jax.Array) -> jax.Array:
        with jax_compat.equation_context(self.eqn):
            return jaxprs.bind(self.eqn, [operand])[0]


@dataclasses.dataclass(eq=False)
class _Wave:
    """Large sums of which none needs another's result."""

    sums: list[_LargeSum] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def results(self) -> dict[_LargeSum, jax.Array]:
        last = max(each.depth for each in self.sums)
        if all(each.depth == last for each in self.sums):
            return {each: each.send(each.operand) for each in self.sums}
        done, results = true_after([each.operand for each in self.sums]), {}
        for each in sorted(self.sums, key=lambda each: each.depth):
            # The last has no backward pass left beside it, so it may reuse the others' memory.
            operand = after(done, each.operand) if each.depth == last else each.operand
            total, scalars = in_background(each.send, operand)
            results[each] = after(true_after([done, *scalars]), total)
        return results


def _arrived(x: Any) -> Any:
    return x.wave.results[x] if isinstance(x, _LargeSum) else x

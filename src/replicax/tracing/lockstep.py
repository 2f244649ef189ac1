"""Makes all replicas take the same path through a step, on a mesh with further axes.

The compiler adds collectives for those axes wherever it likes, and some of them wait for every
device. In a branch that only some replicas take they would wait for ever. So every replica runs
each branch that any replica takes, and as many passes of a loop as any needs, and keeps only its
own results. The switch over the shapes of an uneven batch is one such `cond`.
"""

import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import ops
from replicax.core import arrays, jax_compat
from replicax.core.mesh import AxisName


class Lockstep:
    """Replays a jaxpr. `divergent` has the `id` of each `cond` and `while` that must change.

    Throughout, `active` says whether this replica would really be here. None means that all are.
    """

    def __init__(self, divergent: Container[int], axis_name: AxisName) -> None:
        self._divergent, self._axis_name = divergent, axis_name

    def run(
        self, closed: jax_compat.AnyJaxpr, args: Sequence[Any], active: jax.Array | None = None
    ) -> list[Any]:
        return jaxprs.evaluate(closed, args, functools.partial(self._rule, active))

    def _rule(
        self, active: jax.Array | None, eqn: jex.JaxprEqn, operands: list[Any]
    ) -> Sequence[Any]:
        if not any(
            id(inner) in self._divergent or (active is not None and _reaches_outside(inner))
            for inner in jaxprs.with_nested(eqn)
        ):
            return jaxprs.bind(eqn, operands)
        name, opened = eqn.primitive.name, jaxprs.open_equation(eqn, operands)
        if opened is None:
            return _alone(eqn, operands, active)
        if id(eqn) in self._divergent:
            return (self._while if opened.is_loop else self._cond)(opened, active)
        if active is not None and name == "shard_map":
            mapped = dataclasses.replace(opened, passed=[*operands, active])
            return mapped.rebuild(lambda _, args: self.run(opened.bodies[0], args[:-1], args[-1]))
        if active is not None and (jaxprs.is_plain_call(eqn) or jaxprs.is_custom_call(eqn)):
            return jaxprs.guard_inlined(eqn, self.run(opened.bodies[0], operands, active))
        return jaxprs.rebuild(eqn, operands, functools.partial(self.run, active=active))

    def _on_any_replica(self, flags: jax.Array) -> jax.Array:
        return lax.psum(flags.astype(jnp.int32), self._axis_name) > 0

    def _cond(self, cond: jaxprs.Opened[Any], active: jax.Array | None) -> list[Any]:
        takes = jnp.arange(len(cond.bodies), dtype=jnp.int32) == cond.selector[0]
        takes = takes if active is None else takes & active
        is_taken = self._on_any_replica(takes)

        def branch(i: int, earlier: list[Any]) -> list[Any]:
            inputs = [_differentiable_if(takes[i], x) for x in cond.inputs(i)]
            return _chosen(takes[i], self.run(cond.bodies[i], inputs, takes[i]), earlier)

        results = list(map(jaxprs.zeros_for, cond.eqn.outvars))
        for i in range(len(cond.bodies)):
            results = lax.cond(is_taken[i], functools.partial(branch, i), list, results)
        return results

    def _while(self, loop: jaxprs.Opened[Any], active: jax.Array | None) -> list[Any]:
        # Under `vmap`, the condition has an entry for each example.
        def tested(carry: list[Any], running: jax.Array) -> tuple[list[Any], Any, Any]:
            (holds,) = self.run(loop.bodies[0], loop.fixed[0] + carry, running.any())
            return carry, running & holds, self._on_any_replica((running & holds).any())

        def one_pass(state: tuple[list[Any], Any, Any]) -> tuple[list[Any], Any, Any]:
            carry, running, _ = state
            new = self.run(loop.bodies[1], loop.fixed[1] + carry, running.any())
            return tested(_chosen(running, new, carry), running)

        first = tested(loop.passed, jnp.asarray(True) if active is None else active)
        return lax.while_loop(lambda state: state[2], one_pass, first)[0]


def _reaches_outside(eqn: jex.JaxprEqn) -> bool:
    """Whether it matters that `eqn` runs, even if its results are thrown away."""
    is_kernel = eqn.primitive.name in ("pure_callback", "ffi_call")
    return is_kernel or jax_compat.has_side_effects(eqn)


def _chosen(mask: jax.Array, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    return [
        lax.select(lax.broadcast_in_dim(mask, jnp.shape(x), range(mask.ndim)), x, y)
        for x, y in zip(new, old)
    ]


def _differentiable_if(active: jax.Array, x: Any) -> Any:
    """Keeps the NaN of a branch that is not this replica's out of a gradient of the whole step."""
    if not isinstance(x, jax.Array) or not arrays.is_inexact(x.dtype):
        return x
    return lax.select(active, x, lax.stop_gradient(x))


def _alone(eqn: jex.JaxprEqn, operands: list[Any], active: jax.Array | None) -> list[Any]:
    """Runs an equation on whole arrays, so that the compiler has nothing to exchange inside it."""

    def whole(values: Sequence[Any]) -> list[Any]:
        if not ops.has_automatic_axes():
            return list(values)
        sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        return [
            lax.with_sharding_constraint(x, sharding) if isinstance(x, jax.Array) else x
            for x in values
        ]

    operands = whole(operands)
    if active is None or eqn.primitive.name in ("new_ref", "empty_ref", "freeze"):
        return whole(jaxprs.bind(eqn, operands))
    return lax.cond(
        active,
        lambda: whole(jaxprs.bind(eqn, operands)),
        lambda: whole(list(map(jaxprs.zeros_for, eqn.outvars))),
    )

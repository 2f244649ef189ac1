"""Runs a function that is written for whole arrays on each replica's shards of them.

This is what the compiler's partitioner does, but inside a step, so that it also works under
`cond` and `scan`. An operation with no sharding rule gathers its operands, which is always right.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import combining, ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import Note, mark
from replicax.jaxprs.sharding_rules import ShardedDim, ShardingRule, sharding_rule
from replicax.variables import shard_ops
from replicax.variables.layout import Split


@dataclasses.dataclass(eq=False)
class LocalShard:
    """This replica's shard of an array. Its padding may hold anything."""

    array: jax.Array
    split: Split
    merged: tuple[int, int] = (1, 1)  # A ShardedDim's `outer` and `inner`.

    @property
    def cut(self) -> ShardedDim:
        return ShardedDim(self.split.axis, *self.merged)

    @property
    def whole_shape(self) -> arrays.Shape:
        length = self.cut.outer * self.split.length * self.cut.inner
        return arrays.with_length(self.array.shape, self.split.axis, length)


@dataclasses.dataclass(eq=False)
class _PartialSum:
    """This replica's term of a sum over `ways` replicas. Terms add up before one all-reduce."""

    array: jax.Array
    ways: int


def run_on_shards(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    splits: Sequence[Split | None],
    replicas: ReplicaMesh,
) -> list[Any]:
    """`fn(*inputs)`, for inputs that are Blocks or whole. Each result is cut as `splits` says."""
    interpreter = _Interpreter(replicas)
    if any(isinstance(x, LocalShard) for x in inputs):
        traced = jax.make_jaxpr(fn)(*map(whole_type, inputs))
        jaxpr, closed_over = jax_compat.open_jaxpr(traced)
        outputs = interpreter.run(jex.ClosedJaxpr(jaxpr, _same_on_all(closed_over)), inputs)
    else:
        outputs = list(fn(*inputs))
    results = []
    for output, split in zip(outputs, splits, strict=True):
        x = interpreter.shard(output, split)
        results.append(interpreter.masked(x, split, ReduceOp.SUM) if split else x)
    return results


def _same_on_all(values: Sequence[Any]) -> list[Any]:
    """Has the step's check prove that these values are equal on all replicas.

    It cannot tell later: once they are mixed with shards, the results differ in any case.
    """
    message = (
        "The Optax transformation uses a value that may differ between replicas, so their updates "
        "would differ. Combine it first with `ctx.all_reduce`, or keep it in a mirrored Variable."
    )
    return [
        mark([x], Note.MUST_BE_SAME, message)[0] if isinstance(x, jax.Array) else x for x in values
    ]


def whole_type(x: Any) -> jax.ShapeDtypeStruct:
    if isinstance(x, LocalShard):
        return jax.ShapeDtypeStruct(x.whole_shape, x.array.dtype)
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _on_axis(split: Split, axis: int) -> Split:
    return dataclasses.replace(split, axis=axis)


class _Interpreter:
    """Replays a jaxpr on values that are shards, partial sums or whole arrays."""

    def __init__(self, replicas: ReplicaMesh) -> None:
        self._replicas = replicas
        self._wholes: dict[LocalShard | _PartialSum, jax.Array] = {}

    def run(self, jaxpr: jax_compat.AnyJaxpr, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, inputs, self._rule)

    def whole(self, x: Any) -> Any:
        if not isinstance(x, (LocalShard, _PartialSum)):
            return x
        if x not in self._wholes:
            if isinstance(x, LocalShard):
                self._wholes[x] = x.cut.along(
                    lambda axis, y: shard_ops.gather(y, _on_axis(x.split, axis), self._replicas),
                    x.array,
                )
            else:
                self._wholes[x] = self._all_reduce(ReduceOp.SUM, x.array, x.ways)
        return self._wholes[x]

    def shard(self, x: Any, split: Split | None, cut: ShardedDim | None = None) -> Any:
        """This replica's shard of `x`, or with no split, all of it."""
        if split is None:
            return self.whole(x)
        cut = cut or ShardedDim(split.axis)
        if isinstance(x, LocalShard) and (x.split, x.cut) == (_on_axis(split, cut.dim), cut):
            return x.array
        return cut.along(
            lambda axis, y: shard_ops.take(y, _on_axis(split, axis), self._replicas),
            jnp.asarray(self.whole(x)),
        )

    def masked(
        self, x: jax.Array, split: Split, op: ReduceOp, cut: ShardedDim | None = None
    ) -> jax.Array:
        """The shard, with padding that is neutral for `op`."""
        if not split.is_padded:
            return x
        real = split.length - shard_ops.first_row(split, self._replicas)
        cut = cut or ShardedDim(split.axis)
        return cut.along(lambda axis, y: combining.without_padding(op, y, axis, real), x)

    def _all_reduce(self, op: ReduceOp, x: jax.Array, ways: int) -> jax.Array:
        group = Group.of(self._replicas, ways)
        return group.agreed(ops.all_reduce(op, x, group))

    def _rule(self, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if not any(isinstance(x, (LocalShard, _PartialSum)) for x in operands):
            results = jaxprs.bind(eqn, operands)
            return _same_on_all(results) if eqn.effects else results
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self.run(body, operands)
        if name == "add" and (term := self._add_terms(eqn, operands)) is not None:
            return [term]
        operands = [self.whole(x) if isinstance(x, _PartialSum) else x for x in operands]
        cuts = [x.cut if isinstance(x, LocalShard) else None for x in operands]
        if name == "cond" and any(cuts):
            return self._cond(eqn, operands)
        if found := sharding_rule(eqn, cuts):
            return [self._on_shards(found[1], operands, operands[found[0]].split)]
        return jaxprs.bind(eqn, [self.whole(x) for x in operands])

    def _add_terms(self, eqn: jex.JaxprEqn, operands: list[Any]) -> _PartialSum | None:
        ways = {x.ways for x in operands if isinstance(x, _PartialSum)}
        if len(ways) != 1 or jaxprs.shape_of(eqn.outvars[0]):
            return None
        group = Group.of(self._replicas, *ways)
        terms = [
            x.array
            if isinstance(x, _PartialSum)
            else jnp.where(group.rank() == 0, x, jnp.zeros_like(x))
            for x in operands
        ]
        return _PartialSum(jaxprs.bind(eqn, terms)[0], group.size)

    def _on_shards(self, rule: ShardingRule, operands: list[Any], split: Split) -> Any:
        cuts, result = rule.operands, rule.result
        shards = [self.shard(x, split if cut else None, cut) for x, cut in zip(operands, cuts)]
        if isinstance(result, ShardedDim):
            moved = _on_axis(split, result.dim)
            return LocalShard(rule.apply(*shards), moved, (result.outer, result.inner))
        own = rule.apply(*(self.masked(x, split, result, cut) for x, cut in zip(shards, cuts)))
        if result is ReduceOp.SUM:
            return _PartialSum(own, split.ways)
        return self._all_reduce(result, own, split.ways)

    def _cond(self, eqn: jex.JaxprEqn, operands: list[Any]) -> list[Any]:
        """All branches must shard a result alike, so each takes the split of a like operand."""
        shards = [x for x in operands if isinstance(x, LocalShard) and x.merged == (1, 1)]
        by_shape = {x.whole_shape: x.split for x in shards}
        splits = [by_shape.get(jaxprs.shape_of(var)) for var in eqn.outvars]

        def branch(jaxpr: jex.ClosedJaxpr) -> list[jax.Array]:
            inner = _Interpreter(self._replicas)
            return list(map(inner.shard, inner.run(jaxpr, operands[1:]), splits))

        results = lax.switch(operands[0], [lambda j=j: branch(j) for j in eqn.params["branches"]])
        return [LocalShard(x, split) if split else x for x, split in zip(results, splits)]

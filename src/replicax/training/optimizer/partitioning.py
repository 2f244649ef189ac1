"""Runs a function that is written for whole arrays on each replica's blocks of them.

This is what the compiler's partitioner does, but inside a step, so that it also works under
`cond` and `scan`. An operation with no rule here gathers its operands, which is always right.
"""

import dataclasses
import math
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
from replicax.variables import shard_ops
from replicax.variables.layout import Split

_REDUCTIONS = {
    "reduce_sum": ReduceOp.SUM,
    "reduce_prod": ReduceOp.PROD,
    "reduce_max": ReduceOp.MAX,
    "reduce_min": ReduceOp.MIN,
    "reduce_or": ReduceOp.MAX,
    "reduce_and": ReduceOp.MIN,
}


@dataclasses.dataclass(eq=False)
class Block:
    """This replica's part of an array. Its padding may hold anything."""

    array: Any
    split: Split

    @property
    def whole_shape(self) -> arrays.Shape:
        return arrays.with_length(self.array.shape, self.split.axis, self.split.length)

    def moved(self, array: Any, axis: int) -> "Block":
        return Block(array, dataclasses.replace(self.split, axis=axis))


@dataclasses.dataclass(eq=False)
class _Term:
    """This replica's term of a sum over `ways` replicas. Many share one all-reduce this way."""

    array: Any
    ways: int


def run_on_blocks(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    splits: Sequence[Split | None],
    replicas: ReplicaMesh,
) -> list[Any]:
    """`fn(*inputs)`, for inputs that are Blocks or whole. Each result is cut as `splits` says."""
    interpreter = _Interpreter(replicas)
    if any(isinstance(x, Block) for x in inputs):
        traced = jax.make_jaxpr(fn)(*map(whole_type, inputs))
        jaxpr, closed_over = jax_compat.open_jaxpr(traced)
        outputs = interpreter.run(jex.ClosedJaxpr(jaxpr, _same_on_all(closed_over)), inputs)
    else:
        outputs = list(fn(*inputs))
    results = []
    for output, split in zip(outputs, splits, strict=True):
        x = interpreter.cut(output, split)
        results.append(interpreter.masked(Block(x, split), ReduceOp.SUM) if split else x)
    return results


def _same_on_all(values: Sequence[Any]) -> list[Any]:
    """Notes on what comes from outside the function. Blocks would hide that replicas differ."""
    message = (
        "The Optax transformation uses a value that may differ between replicas, so their updates "
        "would differ. Combine it first with `ctx.all_reduce`, or keep it in a mirrored Variable."
    )
    return [
        mark([x], Note.MUST_BE_SAME, message)[0] if isinstance(x, jax.Array) else x for x in values
    ]


def whole_type(x: Any) -> jax.ShapeDtypeStruct:
    if isinstance(x, Block):
        return jax.ShapeDtypeStruct(x.whole_shape, x.array.dtype)
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


class _Interpreter:
    def __init__(self, replicas: ReplicaMesh) -> None:
        self._replicas = replicas
        self._wholes: dict[Block | _Term, Any] = {}

    def run(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, inputs, self._rule)

    def whole(self, x: Any) -> Any:
        if not isinstance(x, (Block, _Term)):
            return x
        if x not in self._wholes:
            if isinstance(x, Block):
                self._wholes[x] = shard_ops.gather(x.array, x.split, self._replicas)
            else:
                self._wholes[x] = self._all_reduce(ReduceOp.SUM, x.array, x.ways)
        return self._wholes[x]

    def cut(self, x: Any, split: Split | None) -> Any:
        """This replica's block of `x`, or with no split, all of it."""
        if isinstance(x, Block) and x.split == split:
            return x.array
        whole = self.whole(x)
        return whole if split is None else shard_ops.take(jnp.asarray(whole), split, self._replicas)

    def masked(self, x: Block, op: ReduceOp) -> Any:
        """The block, with padding that is neutral for `op`."""
        if not x.split.is_padded:
            return x.array
        real = x.split.length - shard_ops.first_row(x.split, self._replicas)
        return combining.without_padding(op, x.array, x.split.axis, real)

    def _all_reduce(self, op: ReduceOp, x: Any, ways: int) -> jax.Array:
        group = Group.of(self._replicas, ways)
        return group.agreed(ops.all_reduce(op, x, group))

    def _rule(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if not any(isinstance(x, (Block, _Term)) for x in operands):
            results = jaxprs.bind(eqn, operands)
            return _same_on_all(results) if eqn.effects else results
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self.run(body, operands)
        if name == "add" and (term := self._add_terms(eqn, operands)) is not None:
            return [term]
        operands = [self.whole(x) if isinstance(x, _Term) else x for x in operands]
        first = next((x for x in operands if isinstance(x, Block)), None)
        if first is not None:
            if name == "cond":
                return self._cond(eqn, operands)
            if (result := self._on_blocks(eqn, operands, first)) is not None:
                return [result]
        return jaxprs.bind(eqn, [self.whole(x) for x in operands])

    def _add_terms(self, eqn: Any, operands: list[Any]) -> _Term | None:
        ways = {x.ways for x in operands if isinstance(x, _Term)}
        if len(ways) != 1 or eqn.outvars[0].aval.shape:
            return None
        group = Group.of(self._replicas, *ways)
        terms = [
            x.array if isinstance(x, _Term) else jnp.where(group.rank() == 0, x, jnp.zeros_like(x))
            for x in operands
        ]
        return _Term(jaxprs.bind(eqn, terms)[0], group.size)

    def _on_blocks(self, eqn: Any, operands: list[Any], x: Block) -> Any:
        """The result without gathering, or None if there is no rule for that."""
        name, params, axis = eqn.primitive.name, eqn.params, x.split.axis
        shape = eqn.outvars[0].aval.shape
        if name in jaxprs.ELEMENTWISE and shape[axis] == x.split.length:
            return Block(
                jaxprs.bind(eqn, [self._aligned(y, x.split) for y in operands])[0], x.split
            )
        if name in _REDUCTIONS:
            return self._reduce(eqn, x, _REDUCTIONS[name])
        if name == "reshard":  # It concerns explicit mesh axes, and a step has none.
            return x
        if name == "transpose":
            return x.moved(jaxprs.bind(eqn, [x.array])[0], params["permutation"].index(axis))
        if name == "broadcast_in_dim" and x.split.length > 1:
            dimensions = params["broadcast_dimensions"]
            local = arrays.with_length(shape, dimensions[axis], x.split.block_length)
            return x.moved(lax.broadcast_in_dim(x.array, local, dimensions), dimensions[axis])
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            before = math.prod(x.array.shape[:axis])
            for new_axis, length in enumerate(shape):
                if length == x.split.length and math.prod(shape[:new_axis]) == before:
                    local = arrays.with_length(shape, new_axis, x.split.block_length)
                    return x.moved(x.array.reshape(local), new_axis)
        return None

    def _aligned(self, x: Any, split: Split) -> Any:
        shape = x.whole_shape if isinstance(x, Block) else jnp.shape(x)
        is_broadcast = not shape or shape[split.axis] != split.length
        return self.cut(x, None if is_broadcast else split)

    def _reduce(self, eqn: Any, x: Block, op: ReduceOp) -> Any:
        axes, axis = eqn.params["axes"], x.split.axis
        if axis not in axes:
            return x.moved(jaxprs.bind(eqn, [x.array])[0], axis - sum(a < axis for a in axes))
        if eqn.primitive.name in ("reduce_or", "reduce_and") and x.array.dtype != bool:
            return None
        (own,) = jaxprs.bind(eqn, [self.masked(x, op)])
        if op is ReduceOp.SUM:
            return _Term(own, x.split.ways)
        return self._all_reduce(op, own, x.split.ways)

    def _cond(self, eqn: Any, operands: list[Any]) -> list[Any]:
        by_shape = {x.whole_shape: x.split for x in operands if isinstance(x, Block)}
        splits = [by_shape.get(var.aval.shape) for var in eqn.outvars]

        def branch(jaxpr: Any) -> list[Any]:
            inner = _Interpreter(self._replicas)
            return list(map(inner.cut, inner.run(jaxpr, operands[1:]), splits))

        results = lax.switch(operands[0], [lambda j=j: branch(j) for j in eqn.params["branches"]])
        return [Block(x, split) if split else x for x, split in zip(results, splits)]

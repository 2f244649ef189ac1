"""A JAX function of sharded arrays, as a graph of operations on single shards.

An operation that has a sharding rule stays with each shard, or combines one partial result from
each. Any other operation on a sharded array gathers it on one server: slow, but always right.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core.enums import ReduceOp
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.sharding_rules import ShardedDim, ShardingRule, sharding_rule
from replicax.parameter_server.storage.layout import ShardLayout

_COMBINERS = {
    ReduceOp.SUM: lax.add,
    ReduceOp.PROD: lax.mul,
    ReduceOp.MAX: lax.max,
    ReduceOp.MIN: lax.min,
}


@dataclasses.dataclass(eq=False)
class GraphNode:
    """One operation, or an input if `fn` is `None`. With no `server`, whoever needs it runs it."""

    number: int
    fn: Callable[..., Any] | None
    args: Sequence[GraphNode]
    server: int | None


@dataclasses.dataclass
class GraphValue:
    """An array as one node, or as one for each of its shards, whose lengths are `sizes`."""

    shape: tuple[int, ...]
    shards: list[GraphNode]
    cut: ShardedDim | None = None
    sizes: tuple[int, ...] = ()


class Graph:
    """Nodes in an order in which they can be computed."""

    def __init__(self) -> None:
        self.nodes: list[GraphNode] = []

    def input(self, shape: tuple[int, ...], layout: ShardLayout | None) -> GraphValue:
        """With no layout, an array of which every server has a copy."""
        if layout is None:
            return GraphValue(shape, [self._add(None, [], None)])
        shards = [self._add(None, [], server) for server in layout.servers]
        cut = None if layout.axis is None else ShardedDim(layout.axis)
        return GraphValue(shape, shards, cut, layout.sizes)

    def call(self, closed: AnyJaxpr, operands: Sequence[GraphValue]) -> list[GraphValue]:
        return jaxprs.evaluate(closed, operands, self._equation, self._constant)

    def cut(self, value: GraphValue, layout: ShardLayout | None) -> list[GraphNode]:
        """The value's shards under another layout."""
        if layout is None or layout.axis is None:
            return [self._whole(value)]
        return self._shards(value, ShardedDim(layout.axis), layout.sizes)

    def _shards(
        self, value: GraphValue, cut: ShardedDim, sizes: tuple[int, ...]
    ) -> list[GraphNode]:
        if (value.cut, value.sizes) == (cut, sizes):
            return value.shards

        def take(start: int, stop: int, x: jax.Array) -> jax.Array:
            return cut.along(lambda axis, y: lax.slice_in_dim(y, start, stop, axis=axis), x)

        whole, bounds = self._whole(value), itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [self._add(functools.partial(take, *each), [whole], whole.server) for each in bounds]

    def _add(
        self, fn: Callable[..., Any] | None, args: Sequence[GraphNode], server: int | None
    ) -> GraphNode:
        self.nodes.append(GraphNode(len(self.nodes), fn, args, server))
        return self.nodes[-1]

    def _constant(self, constant: Any) -> GraphValue:
        return GraphValue(jnp.shape(constant), [self._add(lambda: constant, [], None)])

    def _whole(self, value: GraphValue) -> GraphNode:
        if value.cut is None or len(value.shards) == 1:
            return value.shards[0]
        join = functools.partial(value.cut.along, lambda axis, *xs: lax.concatenate(xs, axis))
        return self._add(join, value.shards, value.shards[0].server)

    def _equation(self, eqn: jex.JaxprEqn, operands: list[GraphValue]) -> list[GraphValue]:
        name = eqn.primitive.name
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self.call(body, operands)
        if name == "reshard":  # It concerns explicit mesh axes, and a server has none.
            return operands
        if name == "cond" and any(x.shards[0].server is not None for x in operands):
            return self._select(eqn, operands)
        shapes = [jaxprs.shape_of(var) for var in eqn.outvars]
        if found := sharding_rule(eqn, [x.cut for x in operands]):
            return [self._on_shards(found[1], operands, operands[found[0]], shapes[0])]

        def bind(*arrays: Any) -> Any:
            results = jaxprs.bind(eqn, arrays)
            return results if eqn.primitive.multiple_results else results[0]

        node = self._on_wholes(bind, operands, sum(map(math.prod, shapes)))
        if not eqn.primitive.multiple_results:
            return [GraphValue(shapes[0], [node])]
        picks = [self._add(operator.itemgetter(i), [node], node.server) for i in range(len(shapes))]
        return [GraphValue(shape, [pick]) for shape, pick in zip(shapes, picks)]

    def _on_wholes(
        self, fn: Callable[..., Any], operands: list[GraphValue], size: int
    ) -> GraphNode:
        """Runs beside its largest operand, unless sending that is cheaper than its result."""
        nodes = [self._whole(value) for value in operands]
        held = [(math.prod(v.shape), n.server) for v, n in zip(operands, nodes)]
        largest, server = max((pair for pair in held if pair[1] is not None), default=(0, None))
        return self._add(fn, nodes, server if largest >= max(size, 2) else None)

    def _on_shards(
        self,
        rule: ShardingRule,
        operands: list[GraphValue],
        model: GraphValue,
        shape: tuple[int, ...],
    ) -> GraphValue:
        """Runs beside each shard of `model`, which is one of the operands."""
        columns = [
            self._shards(x, cut, model.sizes) if cut else [self._whole(x)] * len(model.shards)
            for x, cut in zip(operands, rule.operands)
        ]
        rows = zip(zip(*columns), model.shards)
        results = [self._add(rule.apply, row, shard.server) for row, shard in rows]
        if isinstance(rule.result, ShardedDim):
            return GraphValue(shape, results, rule.result, model.sizes)
        combine = _COMBINERS[rule.result]
        return GraphValue(
            shape, [self._add(lambda *xs: functools.reduce(combine, xs), results, None)]
        )

    def _select(self, eqn: jex.JaxprEqn, operands: list[GraphValue]) -> list[GraphValue]:
        """A `cond` as both its branches, so that each shard picks its own result."""
        index, *inputs = operands
        branches = [self.call(branch, inputs) for branch in eqn.params["branches"]]
        results = []
        for var, cases in zip(eqn.outvars, zip(*branches)):
            select = jax.make_jaxpr(lax.select_n)(eqn.invars[0].aval, *[var.aval] * len(cases))
            results += self.call(select, [index, *cases])
        return results

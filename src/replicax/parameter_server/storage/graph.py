"""A JAX function of sharded arrays, as a graph of operations on single shards.

Elementwise work stays with each shard, and a reduction combines one partial result from each.
Any other operation on a sharded array gathers it on one server: slow, but always right.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from replicax import jaxprs
from replicax.parameter_server.storage.layout import Layout

_COMBINERS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


@dataclasses.dataclass(eq=False)
class Node:
    """One operation, or an input if `fn` is `None`. With no `server`, whoever needs it runs it."""

    number: int
    fn: Callable[..., Any] | None
    args: Sequence[Node]
    server: int | None


@dataclasses.dataclass
class Value:
    """An array as one node, or as one for each of its pieces along `axis`."""

    shape: tuple[int, ...]
    pieces: list[Node]
    axis: int | None = None
    sizes: tuple[int, ...] = ()

    @property
    def layout(self) -> Layout | None:
        """`None` for a value that any server can compute."""
        servers: Any = tuple(piece.server for piece in self.pieces)
        return None if None in servers else Layout(servers, self.axis, self.sizes)


class Graph:
    """Nodes in an order in which they can be computed."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def input(self, shape: tuple[int, ...], layout: Layout | None) -> Value:
        """With no layout, an array of which every server has a copy."""
        if layout is None:
            return Value(shape, [self._add(None, [], None)])
        pieces = [self._add(None, [], server) for server in layout.servers]
        return Value(shape, pieces, layout.axis, layout.sizes)

    def call(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        return jaxprs.evaluate(closed, operands, self._equation, self._constant)

    def cut(self, value: Value, layout: Layout | None) -> list[Node]:
        """The value's pieces under another layout."""
        if layout is None or layout.axis is None:
            return [self._whole(value)]
        if (value.axis, value.sizes) == (layout.axis, layout.sizes):
            return value.pieces
        whole = self._whole(value)
        cuts = [
            functools.partial(lax.slice_in_dim, start_index=a, limit_index=b, axis=layout.axis)
            for a, b in layout.bounds()
        ]
        return [self._add(cut, [whole], whole.server) for cut in cuts]

    def _add(self, fn: Callable[..., Any] | None, args: Sequence[Node], server: int | None) -> Node:
        self.nodes.append(Node(len(self.nodes), fn, args, server))
        return self.nodes[-1]

    def _constant(self, constant: Any) -> Value:
        return Value(jnp.shape(constant), [self._add(lambda: constant, [], None)])

    def _whole(self, value: Value) -> Node:
        if value.axis is None or len(value.pieces) == 1:
            return value.pieces[0]
        axis = value.axis
        return self._add(
            lambda *xs: lax.concatenate(xs, axis), value.pieces, value.pieces[0].server
        )

    def _equation(self, eqn: Any, operands: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self.call(body, operands)
        if name == "reshard":  # It concerns explicit mesh axes, and a server has none.
            return operands
        if name == "cond" and any(value.layout for value in operands):
            return self._select(eqn, operands)

        def bind(*arrays: Any) -> Any:
            results = jaxprs.bind(eqn, arrays)
            return results if eqn.primitive.multiple_results else results[0]

        shapes = [var.aval.shape for var in eqn.outvars]
        if name in jaxprs.ELEMENTWISE:
            return [self._elementwise(bind, operands, shapes[0])]
        if operands and operands[0].axis is not None:
            result = self._on_shards(eqn, bind, operands, shapes[0])
            if result is not None:
                return [result]
        node = self._on_wholes(bind, operands, sum(map(math.prod, shapes)))
        if not eqn.primitive.multiple_results:
            return [Value(shapes[0], [node])]
        picks = [self._add(operator.itemgetter(i), [node], node.server) for i in range(len(shapes))]
        return [Value(shape, [pick]) for shape, pick in zip(shapes, picks)]

    def _on_wholes(self, fn: Callable[..., Any], operands: list[Value], size: int) -> Node:
        """Runs beside its largest operand, unless sending that is cheaper than its result."""
        nodes = [self._whole(value) for value in operands]
        held = [(math.prod(v.shape), n.server) for v, n in zip(operands, nodes)]
        largest, server = max((pair for pair in held if pair[1] is not None), default=(0, None))
        return self._add(fn, nodes, server if largest >= max(size, 2) else None)

    def _elementwise(
        self, fn: Callable[..., Any], operands: list[Value], shape: tuple[int, ...]
    ) -> Value:
        split = [x for x in operands if x.axis is not None and x.shape[x.axis] == shape[x.axis]]
        if not split:
            return Value(shape, [self._on_wholes(fn, operands, math.prod(shape))])
        model = max(split, key=lambda value: math.prod(value.shape))
        axis, count = model.axis, len(model.pieces)
        assert axis is not None
        columns = [
            self.cut(x, model.layout)
            if x.shape and x.shape[axis] == shape[axis]
            else [self._whole(x)] * count
            for x in operands
        ]
        pieces = [self._add(fn, row, p.server) for row, p in zip(zip(*columns), model.pieces)]
        return Value(shape, pieces, axis, model.sizes)

    def _select(self, eqn: Any, operands: list[Value]) -> list[Value]:
        """A `cond` as both its branches, so that each shard picks its own result."""
        index, *inputs = operands
        branches = [self.call(branch, inputs) for branch in eqn.params["branches"]]
        return [
            self._elementwise(lax.select_n, [index, *cases], cases[0].shape)
            for cases in zip(*branches)
        ]

    def _on_shards(
        self, eqn: Any, bind: Callable[..., Any], operands: list[Value], shape: tuple[int, ...]
    ) -> Value | None:
        name, params, value = eqn.primitive.name, eqn.params, operands[0]
        axis = value.axis
        assert axis is not None

        def each(fn: Callable[..., Any], new_axis: int, sizes: Sequence[int]) -> Value:
            """`fn(piece, shape of its result)` on every piece."""
            shapes = Layout((), new_axis, tuple(sizes)).shapes(shape)
            pieces = [
                self._add(functools.partial(lambda x, s: fn(x, s), s=s), [piece], piece.server)
                for piece, s in zip(value.pieces, shapes)
            ]
            return Value(shape, pieces, new_axis, tuple(sizes))

        def combined(combine: Callable[..., Any], *columns: list[Node]) -> Value:
            partials = [self._add(bind, row, row[0].server) for row in zip(*columns)]
            total = self._add(lambda *parts: functools.reduce(combine, parts), partials, None)
            return Value(shape, [total])

        if name in _COMBINERS and axis in params["axes"]:
            return combined(_COMBINERS[name], value.pieces)
        if name in _COMBINERS or (name == "squeeze" and axis not in params["dimensions"]):
            removed = params["axes" if name in _COMBINERS else "dimensions"]
            return each(lambda x, _: bind(x), axis - sum(a < axis for a in removed), value.sizes)
        if name == "transpose":
            return each(lambda x, _: bind(x), params["permutation"].index(axis), value.sizes)
        if name == "broadcast_in_dim":
            dims = params["broadcast_dimensions"]
            if shape[dims[axis]] == value.shape[axis]:
                return each(lambda x, s: lax.broadcast_in_dim(x, s, dims), dims[axis], value.sizes)
        if name == "reshape" and params["dimensions"] is None and (cut := _reshaped(value, shape)):
            return each(lax.reshape, *cut)
        if name == "dot_general" and len(value.shape) == len(operands[1].shape) == 1 and not shape:
            return combined(lax.add, value.pieces, self.cut(operands[1], value.layout))
        return None


def _reshaped(value: Value, shape: tuple[int, ...]) -> tuple[int, list[int]] | None:
    """The axis and sizes of the pieces after a reshape, if each is still one block."""
    assert value.axis is not None
    before, after = math.prod(value.shape[: value.axis]), math.prod(value.shape[value.axis + 1 :])
    for axis in range(len(shape)):
        unit = math.prod(shape[axis + 1 :])
        fits = unit and all(size * after % unit == 0 for size in value.sizes)
        if fits and math.prod(shape[:axis]) == before:
            return axis, [size * after // unit for size in value.sizes]
    return None

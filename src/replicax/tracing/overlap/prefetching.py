"""Gathers the next layer while this layer computes, and no layer after that.

A layer's gathers move up to the start of the layer before, and wait there for that layer's input,
which bounds the memory. A `scan` over layers carries the next one.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays
from replicax.core.jax_compat import AnyJaxpr
from replicax.tracing.overlap.gatherers import Gatherer
from replicax.tracing.overlap.layers import Layers, unshards


def with_prefetching(closed: AnyJaxpr, args: Sequence[Any]) -> list[Any]:
    """Replays the jaxpr, to the same results."""
    layers, gatherer = Layers(closed), Gatherer()
    layer_of = {i: layer for layer, gathers in enumerate(layers.gathers) for i in gathers}
    latest_work: list[jax.Array] = []

    def rule(number: int, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        nonlocal latest_work
        if number in layer_of:
            return [gatherer.gather(eqn, operands[0], layer_of[number], latest_work)]
        results = _with_nested_prefetching(eqn, operands)
        if number in layers.work:
            latest_work = _floats(results) or latest_work
        return results

    return layers.evaluate(_with_early_gathers(layers), args, rule)


def _with_early_gathers(layers: Layers) -> list[int]:
    """The equations' new order. A layer that depends on the one before it stays where it is."""
    places: list[float] = list(range(len(layers.eqns)))
    for start, gathers in zip(layers.starts, layers.gathers[1:]):
        if layers.can_move(moving := layers.ancestors(gathers, start)):
            for i in moving:
                places[i] = min(places[i], start - 0.5)
    return sorted(range(len(places)), key=places.__getitem__)


def _floats(values: Iterable[Any]) -> list[jax.Array]:
    return [x for x in values if isinstance(x, jax.Array) and x.size and arrays.is_inexact(x.dtype)]


def _with_nested_prefetching(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    opened = jaxprs.open_equation(eqn, operands)
    if opened is None or name == "shard_map" or not unshards(eqn):
        return jaxprs.bind(eqn, operands)
    if name == "scan" and eqn.params["length"] > 1:
        loop = _LayerLoop(opened, Layers(opened.bodies[0]))
        if loop.can_prefetch():
            return loop.run()
    return jaxprs.rebuild(eqn, operands, with_prefetching)


@dataclasses.dataclass
class _LayerLoop:
    """A `scan` in which each pass gathers the layer of the next."""

    scan: jaxprs.Opened[Any]
    body: Layers

    @functools.cached_property
    def _gathers(self) -> list[int]:
        """Of an array that takes several gathers, only the first."""
        every = {i for layer in self.body.gathers for i in layer}
        return sorted(i for i in every if self.body.ancestors([i]) & every == {i})

    def can_prefetch(self) -> bool:
        if len(self.body.gathers) != 1:
            return False
        needs = self.body.inputs_of(self._gathers)[len(self.scan.fixed[0]) :]
        carried = len(self.scan.passed)
        is_known_early = not any(needs[:carried]) and any(needs[carried:])
        return is_known_early and self.body.can_move(self.body.ancestors(self._gathers))

    def _shards_at(self, index: Any) -> list[jax.Array]:
        scan, shards = self.scan, {}
        needed = self.body.ancestors(self._gathers)

        def rule(number: int, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if number in self._gathers:
                shards[number] = operands[0]
            elif number in needed:
                return jaxprs.bind(eqn, operands)
            return [None] * len(eqn.outvars)

        slices = [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in scan.scanned]
        self.body.evaluate(range(len(self.body.eqns)), scan.fixed[0] + scan.passed + slices, rule)
        return [shards[i] for i in self._gathers]

    def run(self) -> list[Any]:
        scan, carried = self.scan, len(self.scan.passed)
        first, last = 0, scan.eqn.params["length"] - 1
        first, last, stride = (last, first, -1) if scan.eqn.params["reverse"] else (first, last, 1)
        gatherer, eqns = Gatherer(), [self.body.eqns[i] for i in self._gathers]
        start = [jnp.int32(first), *map(gatherer.to_carry, eqns, self._shards_at(first))]
        end = carried + len(start)

        def one_pass(_: int, args: list[Any]) -> list[Any]:
            index, arrived = args[carried], dict(zip(self._gathers, args[carried + 1 : end]))
            shards = self._shards_at(index + stride)
            finish = gatherer.start_for_next_pass(eqns, shards, index == last)

            def rule(number: int, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
                if number in arrived:
                    return [gatherer.from_carry(eqn, arrived[number])]
                return _with_nested_prefetching(eqn, operands)

            inputs = scan.fixed[0] + args[:carried] + args[end:]
            results = self.body.evaluate(range(len(self.body.eqns)), inputs, rule)
            coming = finish(_floats(results[:carried] or results))
            return [*results[:carried], index + stride, *coming, *results[carried:]]

        results = dataclasses.replace(scan, passed=scan.passed + start).rebuild(one_pass)
        return results[:carried] + results[end:]

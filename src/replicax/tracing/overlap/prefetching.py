"""Gathers the next layer between CPU hosts while this layer computes, and no layer after that.

A layer is what `rx.unshard` gathers before the step uses any of it. Its gathers move up to the
start of the layer before, and wait there for that layer's input, which bounds the memory. A `scan`
over layers carries the next one's shards.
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
from replicax.core import arrays, jax_compat
from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.markers import Note, note_of
from replicax.tracing.overlap.ordering import after, in_background, true_after

# A step often does these to each array as it gathers it. They are not yet the layer's work.
_PREPARATIONS = ("convert_element_type", "transpose", "reshape", "squeeze", "broadcast_in_dim")


def with_prefetching(closed: AnyJaxpr, args: Sequence[Any]) -> list[Any]:
    """Replays the jaxpr, to the same results."""
    return _Replay(_Layers(closed)).run(args)


def _unshards(eqn: jex.JaxprEqn) -> bool:
    return Note.UNSHARDED in map(note_of, jaxprs.with_nested(eqn))


def _variables(atoms: Iterable[Any]) -> set[jex.Var]:
    return {atom for atom in atoms if isinstance(atom, jex.Var)}


class _Layers:
    """A jaxpr with its calls inlined, and its layers. Equations go by their numbers."""

    def __init__(self, closed: AnyJaxpr) -> None:
        types = [var.aval for var in jax_compat.open_jaxpr(closed)[0].invars]
        flat = jax.make_jaxpr(lambda *args: jaxprs.evaluate(closed, args, _inlining))(*types)
        # A gather that nothing uses must not be kept alive.
        self.jaxpr, self.consts = jax_compat.open_jaxpr(jax_compat.without_dead_code(flat, 0)[0])
        self.eqns = self.jaxpr.eqns
        self._producers = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.gathers: list[list[int]] = []  # For each layer.
        self.starts: list[int] = []  # Each layer's first use.
        self.work: set[int] = set()  # All that depends on the use of a layer.
        wholes, activations = set[jex.Var](), set[jex.Var]()
        for i, eqn in enumerate(self.eqns):
            used = _variables(eqn.invars)
            if note_of(eqn) is Note.UNSHARDED:
                if len(self.starts) == len(self.gathers):
                    self.gathers.append([])
                self.gathers[-1] += self._gathers_behind(i)
                wholes.update(eqn.outvars)
            elif used & wholes and eqn.primitive.name in _PREPARATIONS:
                wholes.update(eqn.outvars)
            elif used & wholes or used & activations or _unshards(eqn):
                if used & wholes and len(self.starts) < len(self.gathers):
                    self.starts.append(i)
                activations.update(eqn.outvars)
                self.work.add(i)

    def _gathers_behind(self, number: int | None) -> list[int]:
        """Those of one array, in order: one for each mesh axis that shards it."""
        found: list[int] = []
        while number is not None and note_of(eqn := self.eqns[number]) is not Note.SHARD_TAKEN:
            if eqn.primitive.name == "all_gather" and eqn.params["tiled"]:
                found.insert(0, number)
            number = next(map(self._producers.get, _variables(eqn.invars[:1])), None)
        return found

    def ancestors(self, numbers: Iterable[int], start: int = 0) -> set[int]:
        """These equations, and all from `start` on that they depend on."""
        found, new = set[int](), set(numbers)
        while new:
            found |= new
            used = _variables(atom for i in new for atom in self.eqns[i].invars)
            new = {i for var in used if (i := self._producers.get(var, -1)) >= start} - found
        return found

    def inputs_of(self, numbers: Iterable[int]) -> list[bool]:
        """For each input of the jaxpr, whether these equations depend on it."""
        used = _variables(atom for i in self.ancestors(numbers) for atom in self.eqns[i].invars)
        return [var in used for var in self.jaxpr.invars]

    def can_move(self, numbers: set[int]) -> bool:
        has_effects = any(jax_compat.has_side_effects(self.eqns[i]) for i in numbers)
        return not has_effects and not numbers & self.work

    def evaluate(self, numbers: Sequence[int], args: Sequence[Any], rule: Any) -> list[Any]:
        """Replays the equations in this order, by `rule(number, equation, operands)`."""
        jaxpr, remaining = self.jaxpr.replace(eqns=[self.eqns[i] for i in numbers]), iter(numbers)
        return jaxprs.evaluate(
            jex.ClosedJaxpr(jaxpr, self.consts), args, lambda *step: rule(next(remaining), *step)
        )


def _inlining(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    is_call = jaxprs.is_plain_call(eqn) or eqn.primitive.name == "remat2"
    if not is_call or not _unshards(eqn) or (body := jaxprs.called_jaxpr(eqn)) is None:
        return jaxprs.bind(eqn, operands)
    inner = _Layers(body)
    # Behind a checkpoint's barrier, the shards would wait for the layer's own gradient.
    is_shard = inner.inputs_of(i for layer in inner.gathers for i in layer)
    guarded = [i for i in jaxprs.recomputed_operands(eqn) if not is_shard[i]]
    for i, x in zip(guarded, lax.optimization_barrier([operands[i] for i in guarded])):
        operands[i] = x
    return jaxprs.evaluate(jex.ClosedJaxpr(inner.jaxpr, inner.consts), operands)


def _stacked_shards(gather: jex.JaxprEqn, shard: jax.Array) -> jax.Array:
    """The gather, along a new first axis. Along another, XLA would add buffers of its own."""
    return gather.primitive.bind(shard[None], **gather.params | {"all_gather_dimension": 0})


def _joined(gather: jex.JaxprEqn, stacked: jax.Array) -> jax.Array:
    moved = jnp.moveaxis(stacked, 0, gather.params["all_gather_dimension"])
    return moved.reshape(jaxprs.shape_of(gather.outvars[0]))


def _floats(values: Iterable[Any]) -> list[jax.Array]:
    return [x for x in values if isinstance(x, jax.Array) and x.size and arrays.is_inexact(x.dtype)]


class _Replay:
    """Replays one jaxpr, with each layer's gathers at the start of the layer before.

    XLA would give a gather's buffers to the work beside it, which then has to wait. So they are
    kept alive until that work is done.
    """

    def __init__(self, layers: _Layers) -> None:
        self._layers = layers
        self._layer_of = {i: n for n, gathers in enumerate(layers.gathers) for i in gathers}
        self._may_start: dict[int, jax.Array | None] = {}  # For each layer that has been reached.
        self._latest_work: list[jax.Array] = []
        self._in_flight: list[jax.Array] = []
        self._wholes: list[list[jax.Array]] = [[]]

    def run(self, args: Sequence[Any]) -> list[Any]:
        layers = self._layers
        places: list[float] = list(range(len(layers.eqns)))
        for start, gathers in zip(layers.starts, layers.gathers[1:]):
            if layers.can_move(moving := layers.ancestors(gathers, start)):
                for i in moving:
                    places[i] = min(places[i], start - 0.5)
        order = sorted(range(len(places)), key=places.__getitem__)
        return layers.evaluate(order, args, self._rule)

    def _rule(self, number: int, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if number in self._layer_of:
            return [self._gather(self._layer_of[number], eqn, operands[0])]
        results = _with_nested_prefetching(eqn, operands)
        if number in self._layers.work:
            self._latest_work = _floats(results) or self._latest_work
        return results

    def _gather(self, layer: int, eqn: jex.JaxprEqn, shard: jax.Array) -> jax.Array:
        if layer not in self._may_start:
            self._wholes.append([])
            finished = self._wholes.pop(0) if len(self._wholes) > 2 else []
            awaited, self._in_flight = self._latest_work + self._in_flight + finished, []
            self._may_start[layer] = true_after(awaited) if awaited else None
        if (may_start := self._may_start[layer]) is not None:
            shard = after(may_start, shard)
        stacked, arrived = in_background(functools.partial(_stacked_shards, eqn), shard)
        self._in_flight += [shard, stacked]
        self._wholes[-1].append(whole := _joined(eqn, after(arrived, stacked)))
        return whole


def _with_nested_prefetching(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    opened = jaxprs.open_equation(eqn, operands)
    if opened is None or name == "shard_map" or not _unshards(eqn):
        return jaxprs.bind(eqn, operands)
    if name == "scan" and eqn.params["length"] > 1:
        loop = _LayerLoop(opened, _Layers(opened.bodies[0]))
        if loop.can_prefetch():
            return loop.run()
    return jaxprs.rebuild(eqn, operands, with_prefetching)


@dataclasses.dataclass
class _LayerLoop:
    """A `scan` in which each pass gathers the first layer of the next."""

    scan: jaxprs.Opened[Any]
    body: _Layers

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
        fetches = [functools.partial(_stacked_shards, self.body.eqns[i]) for i in self._gathers]
        start = [jnp.int32(first), *(f(x) for f, x in zip(fetches, self._shards_at(first)))]
        end = carried + len(start)

        def one_pass(_: int, args: list[Any]) -> list[Any]:
            index, *stacks = args[carried:end]
            shards = self._shards_at(index + stride)
            fetched = [in_background(f, x, skip=index == last) for f, x in zip(fetches, shards)]
            arrived = dict(zip(self._gathers, stacks))

            def rule(number: int, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
                if number in arrived:
                    return [_joined(eqn, arrived[number])]
                return _with_nested_prefetching(eqn, operands)

            inputs = scan.fixed[0] + args[:carried] + args[end:]
            results = self.body.evaluate(range(len(self.body.eqns)), inputs, rule)
            done = true_after(shards + _floats(results[:carried] or results))
            coming = [after(done & true, x) for x, true in fetched]
            return [*results[:carried], index + stride, *coming, *results[carried:]]

        results = dataclasses.replace(scan, passed=scan.passed + start).rebuild(one_pass)
        return results[:carried] + results[end:]

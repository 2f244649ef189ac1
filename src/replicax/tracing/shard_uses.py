"""Refuses a step that treats the leaves of `.local`, or of their gradients, as whole arrays.

Such a leaf is one replica's shard. Between the `SHARD` note where it appears and the `SHARD_TAKEN`
note where the library takes it back, an operation must give the shard of what it would give for
the whole array. That holds for work along the other axes, and for elementwise work with shards
that are split alike or with values that all replicas share. `shard_reductions.py` has the rules for
reductions along a split axis. Everything else raises.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.axis_maps import map_axis
from replicax.jaxprs.markers import Note, mark, note_of
from replicax.jaxprs.sharding_rules import reduction_of
from replicax.tracing import shard_reductions
from replicax.tracing.arguments import Arguments, Static
from replicax.tracing.shard_reductions import RaveledDim, ShardReduction, ShardSum, SumStage
from replicax.tracing.trace import Trace
from replicax.variables.layout import DimShardings
from replicax.variables.shard import Shard

# An equation, after the equations and bodies around it. JAX shares one body between many calls.
_Place: TypeAlias = tuple[int, ...]
_KEEPS_ZERO = {
    *("add", "add_any", "reduce_sum", "convert_element_type", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
}
_MUST_BE_SAME = (
    "A shard from `.local`, or its gradient, is combined with a value that may differ between "
    "replicas, so the shards would no longer be parts of one array. Its gradient is summed over "
    "replicas already. Combine that value first with `ctx.all_reduce`, or scale the loss instead."
)


@dataclasses.dataclass(frozen=True)
class _Kind:
    """What a value is. Axes count from the end, so that a loop over the first one changes none."""

    dims: DimShardings = ()  # How it is split, if it is a shard.
    partial: ShardSum | None = None
    number: float | None = None  # The value of all its entries, if that is known.
    uniform: frozenset[int] = frozenset()  # Axes along which it is known not to change.

    @property
    def is_zero(self) -> bool:
        return self.number == 0

    def is_uniform(self, axis: int, shape: Sequence[int]) -> bool:
        is_broadcast = len(shape) < -axis or shape[axis] == 1
        return not self.dims and (self.is_zero or is_broadcast or axis in self.uniform)


_ZERO, _OTHER = _Kind(number=0), _Kind()


def _dims_of_leaves(tree: jax.tree_util.PyTreeDef) -> list[DimShardings]:
    """For each leaf of the arguments, how it is split if an earlier step gave it as a shard."""
    node = tree.node_data()
    if node is not None and node[0] is Shard:
        shard = tree.unflatten([None] * tree.num_leaves)
        return [shard.from_end] * tree.num_leaves
    if node is None:
        return [()] * tree.num_leaves
    return [dims for child in tree.children() for dims in _dims_of_leaves(child)]


def checked_shard_uses(trace: Trace, arguments: Arguments, replicas: ReplicaMesh) -> Trace:
    """The trace, with its reductions of shards made right. Or it raises.

    It also gets a note on each value that must be the same on all replicas.
    """
    leaves = zip(_dims_of_leaves(arguments.tree), arguments.kinds)
    given = [dims for dims, kind in leaves if not isinstance(kind, Static)]
    given += [()] * (len(trace.jaxpr.in_avals) - len(given))  # An uneven batch's assignment.
    has_shards = any(layout.sharded_dims for each in trace.storages for layout in each.layouts)
    notes = map(note_of, jaxprs.all_equations(trace.jaxpr))
    if not (any(given) or (has_shards and Note.SHARD in notes)):
        return trace
    analysis = _ShardUses(replicas)
    outputs = analysis.run(trace.jaxpr, [_Kind(dims) for dims in given], _ZERO)
    for partial in [*(kind.partial for kind in outputs), *analysis.unsummed.values()]:
        if partial:
            _refuse_sum(partial)
    shared = {place: operands for place, operands in analysis.shared.items() if operands}
    places = [*shared, *analysis.conditions, *analysis.reductions]
    if not places:
        return trace
    around = {place[:end] for place in places for end in range(len(place))}

    def replay(jaxpr: jax_compat.AnyJaxpr, args: Sequence[Any], outer: _Place) -> list[Any]:
        def rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            place = (*outer, id(eqn))
            mark([operands[i] for i in shared.get(place, ())], Note.MUST_BE_SAME, _MUST_BE_SAME)
            if place in analysis.reductions:
                return analysis.reductions[place].apply(eqn, operands, replicas)
            if place not in around:
                return jaxprs.bind(eqn, operands)
            return jaxprs.rebuild(eqn, operands, lambda b, xs: replay(b, xs, (*place, id(b))))

        results = jaxprs.evaluate(jaxpr, args, rule)
        mark(results if outer in analysis.conditions else [], Note.MUST_BE_SAME, _MUST_BE_SAME)
        return results

    noted = jax.make_jaxpr(lambda *args: replay(trace.jaxpr, args, (id(trace.jaxpr),)))
    return dataclasses.replace(trace, jaxpr=noted(*trace.jaxpr.in_avals))


def _refuse_sum(partial: ShardSum) -> NoReturn:
    _refuse(
        "sum",
        partial.where,
        " A sum of the shard's entries must go to `ctx.all_reduce('sum', ...)` before any other "
        "use, and that needs as many shards as replicas.",
    )


def _refuse(operation: str, where: str, more: str = "") -> NoReturn:
    raise ValueError(
        f"`{operation}` ({where}) treats a shard as a whole array. A leaf of `.local`, or of its "
        "gradient, is only this replica's part, so it allows only elementwise work and work along "
        "the axes that are not split. Call `rx.unshard` first. Or leave it to the Optimizer, which "
        "sees whole arrays: `optax.clip_by_global_norm`, `optax.add_decayed_weights` or "
        f"`track_gradient_norm=True`.{more}"
    )


class _ShardUses(jaxprs.Dataflow[_Kind]):
    def __init__(self, replicas: ReplicaMesh) -> None:
        self._replicas = replicas
        self._place: _Place = ()
        self._line = "in the step"
        # For each equation on shards, its other operands.
        self.shared: dict[_Place, list[int]] = {}
        self.conditions: set[_Place] = set()  # Of the loops that carry shards.
        self.reductions: dict[_Place, ShardReduction] = {}
        self.unsummed: dict[Hashable, ShardSum] = {}  # By the equation that has changed it.

    def join(self, facts: Sequence[_Kind]) -> _Kind:
        facts = [fact for fact in facts if not fact.is_zero]
        if parts := [fact.partial for fact in facts if fact.partial]:
            return _Kind(partial=shard_reductions.merged(parts) or _refuse_sum(parts[0]))
        shard = next((fact for fact in facts if fact.dims), None)
        if shard or not facts:
            return shard or _ZERO
        return _Kind(uniform=frozenset.intersection(*(fact.uniform for fact in facts)))

    def constant(self, value: Any) -> _Kind:
        is_number = not isinstance(value, jax.Array) and np.ndim(value) == 0
        return _Kind(number=np.asarray(value).item()) if is_number else _OTHER

    def deciding(self, fact: _Kind) -> _Kind:
        return _ZERO

    def run(self, closed: jax_compat.AnyJaxpr, inputs: Sequence[_Kind], control: _Kind) -> Any:
        outer, self._place = self._place, (*self._place, id(closed))
        results = super().run(closed, inputs, control)
        self._place = outer
        return results

    def enter(self, opened: jaxprs.Opened[_Kind], control: _Kind) -> list[_Kind]:
        eqn = opened.eqn
        for kind, atom in zip(reversed(opened.scanned), reversed(eqn.invars)):
            if any(dim.axis == -len(jaxprs.shape_of(atom)) for dim in kind.dims):
                _refuse(eqn.primitive.name, self._line_of(eqn))
        outer, self._place = self._place, (*self._place, id(eqn))
        outer_line, self._line = self._line, self._line_of(eqn)
        results = super().enter(opened, control)
        self._line = outer_line
        if any(kind.dims for kind in results):  # All replicas must take the same way to them.
            if opened.selector:
                self.shared[self._place] = [0]
            elif opened.is_condition(0):
                self.conditions.add((*self._place, id(opened.bodies[0])))
        self._place = outer
        return results

    def transfer(self, eqn: jex.JaxprEqn, operands: list[_Kind], control: _Kind) -> list[_Kind]:
        note, name = note_of(eqn), eqn.primitive.name
        if note is Note.SHARD:
            return [_Kind(eqn.params["detail"])]
        if note is Note.SHARD_TAKEN:
            self._check_operands(eqn, operands, [eqn.params["detail"]])
            return [_OTHER]
        if note is Note.GRADIENT or self._spans_all(eqn, "psum"):
            if any(kind.dims for kind in operands):
                _refuse("a sum over replicas", self._line_of(eqn))
            return [self._summed(kind.partial, note) for kind in operands]
        if note is not None or name == "optimization_barrier":
            return operands
        if not eqn.outvars:  # A print or a callback, which shows what this replica has.
            return []
        if any(kind.partial for kind in operands):
            return [self._on_partial_sums(eqn, operands)] * len(eqn.outvars)
        if any(kind.dims for kind in operands):
            return [self._on_shards(eqn, operands)] * len(eqn.outvars)
        self.shared.pop((*self._place, id(eqn)), None)
        return [_without_shards(eqn, operands)] * len(eqn.outvars)

    def _line_of(self, eqn: jex.JaxprEqn) -> str:
        """Inside JAX's own functions an equation has no line, so it takes its caller's."""
        return jax_compat.source_line(eqn) or self._line

    def _spans_all(self, eqn: jex.JaxprEqn, collective: str) -> bool:
        is_it = eqn.primitive.name == collective and eqn.params["axis_index_groups"] is None
        return is_it and set(self._replicas.axes) <= set(jaxprs.named_axes(eqn))

    def _summed(self, partial: ShardSum | None, note: Note | None) -> _Kind:
        """What a sum over all replicas gives: the step's own, or that of `apply_gradients`."""
        if partial is None:
            return _OTHER
        if not partial.is_ready(self._replicas) or (note and partial.stage is SumStage.MEAN):
            _refuse_sum(partial)
        if partial.stage is SumStage.MEAN:
            return _Kind(partial=dataclasses.replace(partial, stage=SumStage.SUM_OF_MEANS))
        return self._completed(partial)

    def _completed(self, partial: ShardSum) -> _Kind:
        for place in partial.changes:
            self.unsummed.pop(place, None)
        return _OTHER

    def _on_partial_sums(self, eqn: jex.JaxprEqn, operands: list[_Kind]) -> _Kind:
        place, name, count = (*self._place, id(eqn)), eqn.primitive.name, self._replicas.size
        sums, numbers = [kind.partial for kind in operands], [kind.number for kind in operands]
        first = next(filter(None, sums))
        if name == "div" and first.stage is SumStage.SUM_OF_MEANS and numbers[1] == count:
            return self._completed(first)
        result = shard_reductions.after(eqn, sums, numbers, place, count)
        if result is None or any(kind.dims for kind in operands):
            _refuse_sum(first)
        if place in result.changes:
            self.unsummed[place] = result
            self.shared[place] = [i for i, x in enumerate(sums) if not x and numbers[i] is None]
        return _Kind(partial=result)

    def _across_shards(self, eqn: jex.JaxprEqn, operands: list[_Kind], position: int) -> _Kind:
        """For an equation that does not leave all the split axes of this operand alone."""
        name, dims = eqn.primitive.name, operands[position].dims
        old, new = jaxprs.shape_of(eqn.invars[position]), jaxprs.shape_of(eqn.outvars[0])
        if name == "reshape" and eqn.params["dimensions"] is None:
            if isinstance(dims[0], RaveledDim) and (len(old), new) == (1, dims[0].shape):
                return _Kind(dims[0].dims)
            if len(new) == 1:
                return _Kind((RaveledDim.of(old, dims),))
        if self._spans_all(eqn, "all_gather") and self._gives_whole(eqn, dims):
            return _OTHER
        maps = {dim: map_axis(eqn, position, dim.axis) for dim in dims}
        reduced = tuple(dim for dim, found in maps.items() if found is None)
        op = ReduceOp.SUM if name == "dot_general" else reduction_of(eqn)
        if op in (ReduceOp.MAX, ReduceOp.MIN):
            self.reductions[*self._place, id(eqn)] = ShardReduction(op, [reduced])
            return _Kind(_moved(dims, [found and found.result for found in maps.values()]))
        if op is not ReduceOp.SUM or reduced != dims:
            _refuse(name, self._line_of(eqn))
        summed = eqn.params["dimension_numbers"][0] if operands[1:] else [eqn.params["axes"]]
        order = [list(summed[position]).index(dim.axis + len(old)) for dim in dims]
        wanted = [
            _moved(dims, [axes[i] - len(jaxprs.shape_of(atom)) for i in order])
            for axes, atom in zip(summed, eqn.invars)
        ]
        self._check_operands(eqn, operands, wanted)
        if any(dim.is_padded for dim in dims):
            self.reductions[*self._place, id(eqn)] = ShardReduction(op, wanted)
        terms = math.prod(old[axis] for axis in summed[position])
        return _Kind(partial=ShardSum(self._line_of(eqn), dims, terms))

    def _gives_whole(self, gather: jex.JaxprEqn, dims: DimShardings) -> bool:
        """Whether all replicas' shards, end to end on this axis, are just the whole array."""
        dim, count = dims[0], self._replicas.size
        axis = gather.params["all_gather_dimension"] - len(jaxprs.shape_of(gather.invars[0]))
        starts = [dim.indices_on(replica).start for replica in range(count)]
        is_in_order = starts == list(range(0, dim.length, dim.shard_length)) and not dim.is_padded
        is_plain = type(dim) is not RaveledDim and gather.params["tiled"]
        return is_plain and is_in_order and axis == dim.axis

    def _on_shards(self, eqn: jex.JaxprEqn, operands: list[_Kind]) -> _Kind:
        position, dims = next((i, kind.dims) for i, kind in enumerate(operands) if kind.dims)
        maps = [map_axis(eqn, position, dim.axis) for dim in dims]
        found = [each for each in maps if each is not None]
        if len(found) < len(dims):
            return self._across_shards(eqn, operands, position)
        wanted = [_moved(dims, [each.operands[i] for each in found]) for i in range(len(operands))]
        self._check_operands(eqn, operands, wanted)
        return _Kind(_moved(dims, [each.result for each in found]))

    def _check_operands(
        self, eqn: jex.JaxprEqn, operands: list[_Kind], wanted: Sequence[DimShardings]
    ) -> None:
        """Each must be split as `wanted`, or be a value of which every shard would be the same."""
        for kind, dims, atom in zip(operands, wanted, eqn.invars):
            is_uniform = all(kind.is_uniform(dim.axis, jaxprs.shape_of(atom)) for dim in dims)
            if kind.partial or not (kind.dims == dims if kind.dims else is_uniform):
                name = "a use of `.local`" if note_of(eqn) else eqn.primitive.name
                _refuse(name, self._line_of(eqn))
        others = [i for i, kind in enumerate(operands) if not kind.dims and not kind.is_zero]
        self.shared[*self._place, id(eqn)] = others


def _moved(dims: DimShardings, axes: Sequence[int | None]) -> DimShardings:
    moved = [dataclasses.replace(d, axis=axis) for d, axis in zip(dims, axes) if axis is not None]
    return tuple(sorted(moved, key=lambda dim: dim.axis))


def _without_shards(eqn: jex.JaxprEqn, operands: list[_Kind]) -> _Kind:
    """Finds the zeros and the broadcast values, which may later meet a shard."""
    name, shape = eqn.primitive.name, jaxprs.shape_of(eqn.outvars[0])
    if name in _KEEPS_ZERO and all(kind.is_zero for kind in operands):
        return _ZERO
    if name in ("broadcast_in_dim", "convert_element_type") and operands[0].number is not None:
        return _Kind(number=operands[0].number, uniform=frozenset(range(-len(shape), 0)))
    if name == "iota":
        along = eqn.params["dimension"] - len(shape)
        return _Kind(uniform=frozenset(range(-len(shape), 0)) - {along})
    if name in ("empty", "empty2"):  # JAX's own filler, for residuals that a branch does not have.
        return _ZERO
    varying: set[int] = set()
    for i, (kind, atom) in enumerate(zip(operands, eqn.invars)):
        own = jaxprs.shape_of(atom)
        for axis in (axis for axis in range(-len(own), 0) if not kind.is_uniform(axis, own)):
            if (found := map_axis(eqn, i, axis)) is None:
                return _OTHER
            varying.add(found.result)
    is_plain = name in jaxprs.ELEMENTWISE or name in _KEEPS_ZERO
    return _Kind(uniform=frozenset(range(-len(shape), 0)) - varying) if is_plain else _OTHER

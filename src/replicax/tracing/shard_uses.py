"""Refuses a step that treats the leaves of `.local`, or of their gradients, as whole arrays.

Such a leaf is one replica's shard. Between the `SHARD` note where it appears and the `SHARD_TAKEN`
note where the library takes it back, an operation must give the shard of what it would give for
the whole array. That holds for work along the other axes, and for elementwise work with shards
that are split alike or with values that all replicas share. Everything else raises.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import numpy as np
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.axis_maps import map_axis
from replicax.jaxprs.markers import Note, mark, note_of
from replicax.tracing.arguments import Arguments, Static
from replicax.tracing.trace import Trace
from replicax.variables.layout import DimShardings
from replicax.variables.shard import Shard

# An equation, after the equations and bodies around it. JAX shares one body between many calls.
_Place: TypeAlias = tuple[int, ...]
_KEEPS_A_SUM = {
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
    summed_at: str = ""  # The line that summed a shard to give it, if it awaits an all-reduce.
    is_zero: bool = False
    uniform: frozenset[int] = frozenset()  # Axes along which it is known not to change.

    def is_uniform(self, axis: int, shape: Sequence[int]) -> bool:
        is_broadcast = len(shape) < -axis or shape[axis] == 1
        return not self.dims and (self.is_zero or is_broadcast or axis in self.uniform)


_ZERO, _OTHER = _Kind(is_zero=True), _Kind()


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
    """The trace, with a note on each value that must be the same on all replicas. Or it raises."""
    leaves = zip(_dims_of_leaves(arguments.tree), arguments.kinds)
    given = [dims for dims, kind in leaves if not isinstance(kind, Static)]
    has_shards = any(layout.sharded_dims for each in trace.storages for layout in each.layouts)
    notes = map(note_of, jaxprs.all_equations(trace.jaxpr))
    if not (any(given) or (has_shards and Note.SHARD in notes)):
        return trace
    analysis = _ShardUses(replicas)
    for kind in analysis.run(trace.jaxpr, [_Kind(dims) for dims in given], _ZERO):
        if kind.summed_at:
            _refuse("reduce_sum", kind.summed_at)
    shared = {place: operands for place, operands in analysis.shared.items() if operands}
    if not shared and not analysis.conditions:
        return trace
    around = {place[:end] for place in (*shared, *analysis.conditions) for end in range(len(place))}

    def replay(jaxpr: jax_compat.AnyJaxpr, args: Sequence[Any], outer: _Place) -> list[Any]:
        def rule(eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            place = (*outer, id(eqn))
            mark([operands[i] for i in shared.get(place, ())], Note.MUST_BE_SAME, _MUST_BE_SAME)
            if place not in around:
                return jaxprs.bind(eqn, operands)
            return jaxprs.rebuild(eqn, operands, lambda b, xs: replay(b, xs, (*place, id(b))))

        results = jaxprs.evaluate(jaxpr, args, rule)
        mark(results if outer in analysis.conditions else [], Note.MUST_BE_SAME, _MUST_BE_SAME)
        return results

    noted = jax.make_jaxpr(lambda *args: replay(trace.jaxpr, args, (id(trace.jaxpr),)))
    return dataclasses.replace(trace, jaxpr=noted(*trace.jaxpr.in_avals))


def _refuse(operation: str, where: str) -> NoReturn:
    raise ValueError(
        f"`{operation}` ({where}) treats a shard as a whole array. A leaf of `.local`, or of its "
        "gradient, is only this replica's part, so it allows only elementwise work and work along "
        "the axes that are not split. Call `rx.unshard` first. Or leave it to the Optimizer, which "
        "sees whole arrays: `optax.clip_by_global_norm`, `optax.add_decayed_weights` or "
        "`track_gradient_norm=True`."
    )


class _ShardUses(jaxprs.Dataflow[_Kind]):
    def __init__(self, replicas: ReplicaMesh) -> None:
        self._replicas = replicas
        self._place: _Place = ()
        self._line = "in the step"
        # For each equation on shards, its other operands.
        self.shared: dict[_Place, list[int]] = {}
        self.conditions: set[_Place] = set()  # Of the loops that carry shards.

    def join(self, facts: Sequence[_Kind]) -> _Kind:
        facts = [fact for fact in facts if not fact.is_zero]
        special = next((fact for fact in facts if fact.dims or fact.summed_at), None)
        if special or not facts:
            return special or _ZERO
        return _Kind(uniform=frozenset.intersection(*(fact.uniform for fact in facts)))

    def constant(self, value: Any) -> _Kind:
        is_number = not isinstance(value, jax.Array) and np.ndim(value) == 0
        return _ZERO if is_number and np.asarray(value) == 0 else _OTHER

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
        if note is Note.GRADIENT or self._sums_over_all(eqn):
            if any(kind.dims for kind in operands):
                _refuse("a sum over replicas", self._line_of(eqn))
            return [_OTHER] * len(operands)
        if note is not None or name == "optimization_barrier":
            return operands
        if not eqn.outvars:  # A print or a callback, which shows what this replica has.
            return []
        if sums := [kind for kind in operands if kind.summed_at]:
            is_pure = all(kind.summed_at or kind.is_zero for kind in operands)
            if name == "concatenate" or (name in _KEEPS_A_SUM and is_pure):
                return sums[:1]
            _refuse("reduce_sum", sums[0].summed_at)
        if any(kind.dims for kind in operands):
            return [self._on_shards(eqn, operands)] * len(eqn.outvars)
        self.shared.pop((*self._place, id(eqn)), None)
        return [_without_shards(eqn, operands)] * len(eqn.outvars)

    def _line_of(self, eqn: jex.JaxprEqn) -> str:
        """Inside JAX's own functions an equation has no line, so it takes its caller's."""
        return jax_compat.source_line(eqn) or self._line

    def _sums_over_all(self, eqn: jex.JaxprEqn) -> bool:
        is_sum = eqn.primitive.name == "psum" and eqn.params["axis_index_groups"] is None
        return is_sum and set(self._replicas.axes) <= set(jaxprs.named_axes(eqn))

    def _on_shards(self, eqn: jex.JaxprEqn, operands: list[_Kind]) -> _Kind:
        position, dims = next((i, kind.dims) for i, kind in enumerate(operands) if kind.dims)
        maps = [map_axis(eqn, position, dim.axis) for dim in dims]
        found = [each for each in maps if each is not None]
        if len(found) < len(dims):
            where = self._line_of(eqn)
            # If the shards hold each element once, the step may add up their sums by itself.
            is_exact = math.prod(dim.num_shards for dim in dims) == self._replicas.size
            is_exact &= not any(dim.is_padded for dim in dims)
            if eqn.primitive.name == "reduce_sum" and is_exact and not found:
                return _Kind(summed_at=where)
            _refuse(eqn.primitive.name, where)
        wanted = [_moved(dims, [each.operands[i] for each in found]) for i in range(len(operands))]
        self._check_operands(eqn, operands, wanted)
        return _Kind(_moved(dims, [each.result for each in found]))

    def _check_operands(
        self, eqn: jex.JaxprEqn, operands: list[_Kind], wanted: Sequence[DimShardings]
    ) -> None:
        """Each must be split as `wanted`, or be a value of which every shard would be the same."""
        for kind, dims, atom in zip(operands, wanted, eqn.invars):
            is_uniform = all(kind.is_uniform(dim.axis, jaxprs.shape_of(atom)) for dim in dims)
            if kind.summed_at or not (kind.dims == dims if kind.dims else is_uniform):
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
    if name in _KEEPS_A_SUM and all(kind.is_zero for kind in operands):
        return _ZERO
    if name in ("empty", "empty2"):  # JAX's own filler, for residuals that a branch does not have.
        return _ZERO
    varying: set[int] = set()
    for i, (kind, atom) in enumerate(zip(operands, eqn.invars)):
        own = jaxprs.shape_of(atom)
        for axis in (axis for axis in range(-len(own), 0) if not kind.is_uniform(axis, own)):
            if (found := map_axis(eqn, i, axis)) is None:
                return _OTHER
            varying.add(found.result)
    is_plain = name in jaxprs.ELEMENTWISE or name in _KEEPS_A_SUM
    return _Kind(uniform=frozenset(range(-len(shape), 0)) - varying) if is_plain else _OTHER

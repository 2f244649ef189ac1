"""Finds the axes that an operation leaves alone: it treats each index along them by itself."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax.extend import core as jex

from replicax.jaxprs.equations import ELEMENTWISE, shape_of

_SAME_AXES = ELEMENTWISE | {
    *("bitcast_convert_type", "device_put", "name", "reshard", "sharding_constraint"),
    *("concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "rev", "slice", "split"),
    *("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "sort"),
}
_REDUCTIONS = {f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum", "xor")}


class AxisMap(NamedTuple):
    """Where one axis is in each operand that has it, and in the results, counted from the end."""

    operands: Sequence[int | None]
    result: int


def map_axis(eqn: jex.JaxprEqn, position: int, axis: int) -> AxisMap | None:
    """Follows a negative `axis` of one operand. None unless it is known to be left alone."""
    name, shapes = eqn.primitive.name, [shape_of(atom) for atom in eqn.invars]
    length, outputs = shapes[position][axis], [shape_of(var) for var in eqn.outvars]
    index = axis + len(shapes[position])
    found = _RULES.get(name, _same_axes if name in _SAME_AXES else None)
    if found is None or (mapped := found(eqn, position, index)) is None:
        return None
    operands, result = mapped
    if any(not 0 <= result < len(shape) or shape[result] != length for shape in outputs):
        return None
    operands = [*operands, *[None] * (len(shapes) - len(operands))]
    from_end = [None if i is None else i - len(shape) for i, shape in zip(operands, shapes)]
    return AxisMap(from_end, result - len(outputs[0]))


# The axis in the first operands and in the results, counted from the front.
_Mapped = tuple[Sequence[int | None], int] | None


def _same_axes(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    params, shapes = eqn.params, [shape_of(atom) for atom in eqn.invars]
    along = [params.get("dimension"), params.get("axis"), *params.get("dimensions", ())]
    if axis in along or any(params.get("padding_config", {axis: ()})[axis]):
        return None
    if eqn.primitive.name == "dynamic_update_slice" and shapes[0][axis] != shapes[1][axis]:
        return None
    return [axis if shape else None for shape in shapes], axis


def _kept(axis: int, removed: Collection[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _others(rank: int, removed: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in removed]


def _dropping(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    params = eqn.params
    result = _kept(axis, params.get("axes", params.get("dimensions", [params.get("axis")])))
    return None if result is None else ([axis], result)


def _reshape(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if eqn.params["dimensions"] is not None:
        return None
    before = math.prod(old[:axis])
    fitting = [i for i, n in enumerate(new) if n == old[axis] and math.prod(new[:i]) == before]
    same_from_end = axis + len(new) - len(old)  # Of several axes of length 1, this is the one.
    return ([axis], min(fitting, key=lambda i: abs(i - same_from_end))) if fitting else None


def _gather(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    numbers = eqn.params["dimension_numbers"]
    kept = _kept(axis, {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims})
    return None if position or kept is None else ([axis], numbers.offset_dims[kept])


def _scatter(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    numbers = eqn.params["dimension_numbers"]
    target, _, updates = map(shape_of, eqn.invars)
    windows = _others(len(target), {*numbers.inserted_window_dims, *numbers.operand_batching_dims})
    for own, update in zip(windows, numbers.update_window_dims):
        if axis == (own, None, update)[position] and target[own] == updates[update]:
            return [own, None, update], own
    return None


def _dot_general(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    summed, batch = eqn.params["dimension_numbers"]
    if axis in batch[position]:
        result = list(batch[position]).index(axis)
        return [each[result] for each in batch], result
    free = [_others(len(shape_of(x)), {*summed[i], *batch[i]}) for i, x in enumerate(eqn.invars)]
    if axis not in free[position]:
        return None
    before = len(batch[0]) + position * len(free[0])
    return [None] * position + [axis], before + free[position].index(axis)


def _top_k(eqn: jex.JaxprEqn, position: int, axis: int) -> _Mapped:
    along = eqn.params.get("axis", len(shape_of(eqn.invars[0])) - 1)
    return None if axis == along else ([axis], axis)


_RULES: dict[str, Callable[[jex.JaxprEqn, int, int], _Mapped]] = {
    **dict.fromkeys([*_REDUCTIONS, "argmax", "argmin", "squeeze", "unstack"], _dropping),
    **dict.fromkeys(["scatter", "scatter-add"], _scatter),
    "broadcast_in_dim": lambda eqn, _, axis: ([axis], eqn.params["broadcast_dimensions"][axis]),
    "dot_general": _dot_general,
    "gather": _gather,
    "reshape": _reshape,
    "stack": lambda eqn, _, axis: ([axis] * len(eqn.invars), axis + (axis >= eqn.params["axis"])),
    "top_k": _top_k,
    "transpose": lambda eqn, _, axis: ([axis], eqn.params["permutation"].index(axis)),
}

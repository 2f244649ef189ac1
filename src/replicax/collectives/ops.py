"""Exact, differentiable collectives on one array."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.enums import ReduceOp

_ALONG_AXIS: dict[ReduceOp, Callable[..., jax.Array]] = {
    ReduceOp.SUM: jnp.sum,
    ReduceOp.PROD: jnp.prod,
    ReduceOp.MIN: jnp.min,
    ReduceOp.MAX: jnp.max,
}


def all_reduce(op: ReduceOp, x: ArrayLike, group: Group) -> jax.Array:
    """Combines the group's values. Sums of bools count; means of integers are floats."""
    x = jnp.asarray(x)
    if arrays.is_key(x.dtype):
        raise TypeError("Random keys cannot be reduced. Use `broadcast` or `all_gather` on them.")
    if op is ReduceOp.MEAN:
        total = all_reduce(ReduceOp.SUM, x.astype(accumulator_dtype(x.dtype)), group)
        return (total / group.size).astype(mean_dtype(x.dtype))
    if op is ReduceOp.SUM:
        return _summed(lax.psum, x, group)
    if group.size == 1:
        return x
    if op is ReduceOp.PROD:
        return jnp.prod(all_gather(x[None], group), axis=0, dtype=x.dtype)
    extreme = lax.pmax if op is ReduceOp.MAX else lax.pmin
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"Complex numbers have no {op.name}. Reduce their absolute values.")
    if arrays.is_inexact(x.dtype):
        return _float_extreme(extreme, group, x.astype(accumulator_dtype(x.dtype))).astype(x.dtype)
    return group.call(extreme, x.astype(jnp.uint8) if x.dtype == bool else x).astype(x.dtype)


def neutral_element(op: ReduceOp, dtype: DTypeLike) -> np.ndarray:
    """The value that leaves a reduction unchanged."""
    value: Any = op in (ReduceOp.PROD, ReduceOp.MIN)
    if op in (ReduceOp.MIN, ReduceOp.MAX) and dtype != jnp.bool_:
        limits: Any = jnp.finfo(dtype) if arrays.is_inexact(dtype) else jnp.iinfo(dtype)
        value = limits.max if op is ReduceOp.MIN else limits.min
        # Many narrow floats have no infinity: it turns into NaN or into their largest number.
        if arrays.is_inexact(dtype) and np.isinf(np.float32(np.inf).astype(dtype)):
            value = np.inf if op is ReduceOp.MIN else -np.inf
    return np.asarray(value, dtype)


def without_padding(op: ReduceOp, x: jax.Array, axis: int, length: ArrayLike) -> jax.Array:
    """Makes the entries from `length` on along `axis` neutral for `op`."""
    is_real = lax.broadcasted_iota(jnp.int32, x.shape, axis) < length
    return jnp.where(is_real, x, neutral_element(op, x.dtype))


def reduce_along(
    op: ReduceOp, x: jax.Array, group: Group, axis: int | None, rows: jax.Array | None = None
) -> jax.Array:
    """Reduces across the group and along `axis`, on which `x` has `rows` real entries."""
    if axis is None:
        return all_reduce(op, x, group)
    if arrays.is_inexact(x.dtype) and x.dtype.itemsize == 1:
        # Some of these have no zero to pad with, and JAX starts their maximum from a NaN.
        return reduce_along(op, x.astype(jnp.float32), group, axis, rows).astype(x.dtype)
    if rows is not None:
        x = without_padding(op, x, axis, rows)
    if op is ReduceOp.MEAN:
        wide = accumulator_dtype(x.dtype)
        total = all_reduce(ReduceOp.SUM, jnp.sum(x, axis, dtype=wide), group)
        count = all_reduce(ReduceOp.SUM, x.shape[axis] if rows is None else rows, group)
        return (total / count.astype(wide)).astype(mean_dtype(x.dtype))
    start = {"initial": neutral_element(op, x.dtype)} if x.shape[axis] == 0 else {}
    return all_reduce(op, _ALONG_AXIS[op](x, axis, **start), group)


def mean_dtype(dtype: DTypeLike) -> DTypeLike:
    return dtype if arrays.is_inexact(dtype) else jnp.result_type(float)


def accumulator_dtype(dtype: DTypeLike) -> DTypeLike:
    """A float type in which many values of `dtype` add up without overflow."""
    return mean_dtype(dtype) if jnp.dtype(mean_dtype(dtype)).itemsize >= 4 else jnp.float32


def has_automatic_axes() -> bool:
    """Whether the code being traced leaves some mesh axes to the compiler."""
    mesh = jax.sharding.get_abstract_mesh()
    return len(mesh.manual_axes) < len(mesh.axis_names)


def narrow_sums_abort() -> bool:
    """XLA's CPU compiler aborts on a bfloat16 sum when some mesh axes are left to it."""
    return has_automatic_axes() and jax.default_backend() == "cpu"


def _summed(
    collective: Callable[..., Any], x: jax.Array, group: Group, **options: Any
) -> jax.Array:
    if x.dtype == bool:
        x = x.astype(jnp.int32)
    if group.size == 1:
        return x
    if x.dtype == jnp.bfloat16 and narrow_sums_abort():
        return group.call(collective, x.astype(jnp.float32), **options).astype(x.dtype)
    return group.call(collective, x, **options)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _float_extreme(extreme: Callable[..., Any], group: Group, x: jax.Array) -> jax.Array:
    # `pmax` drops NaN on CPU, so a flag for it travels beside the values.
    sign = 1 if extreme is lax.pmax else -1
    value, flag = group.call(extreme, jnp.stack([x, sign * jnp.isnan(x).astype(x.dtype)]))
    return jnp.where(flag != 0, jnp.nan, value)


@_float_extreme.defjvp
def _float_extreme_jvp(extreme: Any, group: Group, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x,), (tangent,) = primals, tangents
    result = _float_extreme(extreme, group, x)
    wins = x == result
    winners = group.call(lax.psum, wins.astype(x.dtype))
    return result, group.call(lax.psum, jnp.where(wins, tangent, 0)) / winners


def _on_key_data(fn: Callable[[jax.Array], jax.Array], key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(fn(jax.random.key_data(key)), impl=jax.random.key_impl(key))


def all_gather(
    x: ArrayLike, group: Group, axis: int = 0, lengths: Sequence[int] | None = None
) -> jax.Array:
    """Concatenates the group's values. `lengths` gives each one's, if they differ on `axis`."""
    x = jnp.asarray(x)
    if group.size == 1:
        return x
    if arrays.is_key(x.dtype):
        return _on_key_data(lambda data: all_gather(data, group, axis, lengths), x)
    if x.dtype == jnp.bfloat16 and narrow_sums_abort():  # The gradient is a sum.
        return all_gather(x.astype(jnp.float32), group, axis, lengths).astype(x.dtype)
    longest = max(lengths) if lengths else x.shape[axis]
    if longest == 0 or 0 in x.shape[:axis] + x.shape[axis + 1 :]:
        total = sum(lengths) if lengths else longest * group.size
        return jnp.zeros(arrays.with_length(x.shape, axis, total), x.dtype)
    padded = arrays.pad_to(x, arrays.with_length(x.shape, axis, longest))
    gathered = group.call(lax.all_gather, padded, axis=axis, tiled=True)
    if not lengths or min(lengths) == longest:
        return gathered
    shards = [
        lax.slice_in_dim(gathered, i * longest, i * longest + length, axis=axis)
        for i, length in enumerate(lengths)
    ]
    return lax.concatenate(shards, axis)


def broadcast(x: ArrayLike, group: Group, source: int = 0) -> jax.Array:
    """The value of the group's replica `source`, bit for bit."""
    x = jnp.asarray(x)
    if group.size == 1:
        return x
    if arrays.is_key(x.dtype):
        return _on_key_data(lambda data: broadcast(data, group, source), x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return lax.complex(broadcast(x.real, group, source), broadcast(x.imag, group, source))
    if arrays.is_inexact(x.dtype):
        return _broadcast_bits(group, source, x)
    return _sum_from(group, source, x).astype(x.dtype)


def _sum_from(group: Group, source: int, x: jax.Array) -> jax.Array:
    return _summed(lax.psum, jnp.where(group.rank() == source, x, jnp.zeros_like(x)), group)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _broadcast_bits(group: Group, source: int, x: jax.Array) -> jax.Array:
    # A sum of floats would turn -0.0 into 0.0.
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(_sum_from(group, source, bits), x.dtype)


@_broadcast_bits.defjvp
def _broadcast_jvp(group: Group, source: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _broadcast_bits(group, source, *primals), _sum_from(group, source, *tangents)


def reduce_scatter(op: ReduceOp, x: ArrayLike, group: Group, axis: int = 0) -> jax.Array:
    """This replica's equal shard, along `axis`, of what `all_reduce` gives."""
    x = jnp.asarray(x)
    if op is ReduceOp.SUM and x.size:
        return _summed(lax.psum_scatter, x, group, scatter_dimension=axis, tiled=True)
    if op is ReduceOp.MEAN:
        total = reduce_scatter(ReduceOp.SUM, x.astype(accumulator_dtype(x.dtype)), group, axis)
        return (total / group.size).astype(mean_dtype(x.dtype))
    length = x.shape[axis] // group.size
    return lax.dynamic_slice_in_dim(all_reduce(op, x, group), group.rank() * length, length, axis)


def all_to_all(x: ArrayLike, group: Group, split_axis: int, concat_axis: int) -> jax.Array:
    """Sends shard i of `split_axis` to replica i, which concatenates what it gets."""
    x = jnp.asarray(x)
    if group.size == 1:
        return x
    if arrays.is_key(x.dtype):
        return _on_key_data(lambda data: all_to_all(data, group, split_axis, concat_axis), x)
    return group.call(lax.all_to_all, x, split_axis=split_axis, concat_axis=concat_axis, tiled=True)


def moments(x: ArrayLike, group: Group, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Mean and variance over `axes` of all replicas' values, keeping those axes. 0 for no rows."""
    x = jnp.asarray(x)
    wide = x.astype(accumulator_dtype(x.dtype))
    count = jnp.asarray(math.prod(x.shape[axis] for axis in axes), wide.real.dtype)
    count = jnp.maximum(all_reduce(ReduceOp.SUM, count, group), 1)

    def average(values: jax.Array) -> jax.Array:
        return all_reduce(ReduceOp.SUM, jnp.sum(values, axes, keepdims=True), group) / count

    # Two passes, since the mean of squares less the squared mean cancels badly.
    mean = average(wide)
    centred = wide - mean
    variance = average((centred * centred.conj()).real)
    dtype = mean_dtype(x.dtype)
    return mean.astype(dtype), variance.astype(jnp.finfo(dtype).dtype)

"""Which operations can run on each shard of an array alone, and how their results are sharded.

The optimizer uses these rules on devices and on parameter servers. They speak only of array
dimensions: who holds the shards, and how long each is, is up to the caller. An operation with no
rule needs its operands whole, which is slow but always right.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax.core import arrays
from replicax.core.enums import ReduceOp
from replicax.jaxprs.equations import ELEMENTWISE, bind, shape_of, type_of

_REDUCTIONS = {
    "reduce_sum": ReduceOp.SUM,
    "reduce_prod": ReduceOp.PROD,
    "reduce_max": ReduceOp.MAX,
    "reduce_min": ReduceOp.MIN,
}
_BOOLEAN_REDUCTIONS = {"reduce_or": ReduceOp.MAX, "reduce_and": ReduceOp.MIN}


class ShardedDim(NamedTuple):
    """The dimension along which an array is cut into shards.

    A reshape such as `ravel` may merge that dimension with its neighbours. The merged dimension
    then stands for three, of the lengths `(outer, n, inner)`, and the shards cut the middle one.
    """

    dim: int
    outer: int = 1
    inner: int = 1

    def along(self, fn: Callable[..., jax.Array], *xs: jax.Array) -> jax.Array:
        """`fn(axis, *xs)`, on views of `xs` in which `axis` is just what the shards cut."""
        dim, merged = self.dim, self.outer * self.inner
        if merged == 1:
            return fn(dim, *xs)
        before, after = xs[0].shape[:dim], xs[0].shape[dim + 1 :]
        middles = [(self.outer, x.shape[dim] // merged, self.inner) for x in xs]
        result = fn(dim + 1, *(x.reshape(*before, *m, *after) for x, m in zip(xs, middles)))
        return result.reshape(*before, result.shape[dim + 1] * merged, *after)


class ShardingRule(NamedTuple):
    """How to run one equation shard by shard."""

    operands: Sequence[ShardedDim | None]
    """How each operand must be cut. `None` means that every shard needs all of it."""
    apply: Callable[..., jax.Array]
    """From one shard of each operand to a shard of the result, or to a partial result."""
    result: ShardedDim | ReduceOp
    """How the result is cut, or the reduction that combines the partial results."""


def sharding_rule(
    eqn: jex.JaxprEqn, sharded: Sequence[ShardedDim | None]
) -> tuple[int, ShardingRule] | None:
    """The rule for operands that are cut as `sharded` says, and the operand whose shards it keeps.

    The largest operand is preferred, since the others may have to be cut anew to match it.
    """
    sizes = [math.prod(shape_of(atom)) for atom in eqn.invars]
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        if (cut := sharded[i]) and (rule := _rule(eqn, i, cut)) and rule.operands[i]:
            return i, rule
    return None


def elementwise_rule(eqn: jex.JaxprEqn, cut: ShardedDim) -> ShardingRule | None:
    """The rule that gives a result cut as `cut` says, if `eqn` is elementwise."""
    name, shapes = eqn.primitive.name, [shape_of(atom) for atom in eqn.invars]
    keeps_shape = name == "bitcast_convert_type" and shapes[0] == shape_of(eqn.outvars[0])
    if name not in ELEMENTWISE and not keeps_shape:
        return None
    length = shape_of(eqn.outvars[0])[cut.dim]
    operands = [cut if shape and shape[cut.dim] == length else None for shape in shapes]
    return ShardingRule(operands, _applying(eqn), cut)


def reduction_of(eqn: jex.JaxprEqn) -> ReduceOp | None:
    """If `eqn` reduces some axes, the operation that combines its results on several shards."""
    name, is_boolean = eqn.primitive.name, type_of(eqn.invars[0]).dtype == jnp.bool_
    return _REDUCTIONS.get(name) or (_BOOLEAN_REDUCTIONS.get(name) if is_boolean else None)


def _applying(eqn: jex.JaxprEqn) -> Callable[..., jax.Array]:
    return lambda *shards: bind(eqn, shards)[0]


def _rule(eqn: jex.JaxprEqn, position: int, cut: ShardedDim) -> ShardingRule | None:
    name, params = eqn.primitive.name, eqn.params
    is_boolean = type_of(eqn.invars[position]).dtype == jnp.bool_
    if op := reduction_of(eqn):
        kept = cut._replace(dim=cut.dim - sum(axis < cut.dim for axis in params["axes"]))
        return ShardingRule([cut], _applying(eqn), op if cut.dim in params["axes"] else kept)
    if name == "reshard":  # It concerns explicit mesh axes, and a shard has none.
        return ShardingRule([cut], lambda x: x, cut)
    if name == "transpose":
        moved = cut._replace(dim=params["permutation"].index(cut.dim))
        return ShardingRule([cut], _applying(eqn), moved)
    if name == "broadcast_in_dim":
        return _broadcast_rule(eqn, cut)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _reshape_rule(eqn, cut)
    if name == "dot_general" and not is_boolean:
        return _inner_product_rule(eqn, position, cut)
    return elementwise_rule(eqn, cut)


def _broadcast_rule(eqn: jex.JaxprEqn, cut: ShardedDim) -> ShardingRule | None:
    dims, shape = eqn.params["broadcast_dimensions"], shape_of(eqn.outvars[0])
    if shape[dims[cut.dim]] != shape_of(eqn.invars[0])[cut.dim]:
        return None

    def broadcast(x: jax.Array) -> jax.Array:
        local = arrays.with_length(shape, dims[cut.dim], x.shape[cut.dim])
        return lax.broadcast_in_dim(x, local, dims)

    return ShardingRule([cut], broadcast, cut._replace(dim=dims[cut.dim]))


def _reshape_rule(eqn: jex.JaxprEqn, cut: ShardedDim) -> ShardingRule | None:
    """Finds the dimension of the result that holds all of what the shards cut, if one does."""
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    before, after = math.prod(old[: cut.dim]) * cut.outer, math.prod(old[cut.dim + 1 :]) * cut.inner
    fitting = []
    for dim in range(len(new) if all(new) else 0):
        outer, extra_before = divmod(before, math.prod(new[:dim]))
        inner, extra_after = divmod(after, math.prod(new[dim + 1 :]))
        if not extra_before and not extra_after:
            fitting.append(ShardedDim(dim, outer, inner))
    if not fitting:
        return None
    result = min(fitting, key=lambda each: each.outer * each.inner)

    def reshape(x: jax.Array) -> jax.Array:
        length = new[result.dim] * x.shape[cut.dim] // old[cut.dim]
        return x.reshape(arrays.with_length(new, result.dim, length))

    return ShardingRule([cut], reshape, result)


def _inner_product_rule(eqn: jex.JaxprEqn, position: int, cut: ShardedDim) -> ShardingRule | None:
    """A matrix product has no rule: its partial results can be larger than its operands."""
    contracted, batch = eqn.params["dimension_numbers"]
    paired = [(*each, *summed) for each, summed in zip(batch, contracted)]
    if any(len(dims) != len(shape_of(atom)) for dims, atom in zip(paired, eqn.invars)):
        return None
    index = paired[position].index(cut.dim)
    operands = [cut._replace(dim=dims[index]) for dims in paired]
    result = cut._replace(dim=index) if index < len(batch[0]) else ReduceOp.SUM
    return ShardingRule(operands, _applying(eqn), result)

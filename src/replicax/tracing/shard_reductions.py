"""Reductions along the axes on which a leaf of `.local`, or of its gradient, is split.

A maximum, a minimum, `any` and `all` are made those of the whole array, which an all-reduce in the
step then leaves as they are. A sum cannot be, since the step's all-reduce would multiply it. So it
stays a `ShardSum`, which is followed until the step adds up the replicas' parts.
"""

import dataclasses
import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import ops
from replicax.core.arrays import Shape
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.variables import shard_ops
from replicax.variables.layout import DimSharding, DimShardings

_REARRANGEMENTS = {
    *("broadcast_in_dim", "convert_element_type", "copy", "reshape", "slice", "split", "squeeze"),
    *("stop_gradient", "transpose", "unstack"),
}


@dataclasses.dataclass(frozen=True)
class RaveledDim(DimSharding):
    """The one axis of a flattened shard, which had this `shape` and was split as `dims`."""

    shape: Shape
    dims: DimShardings

    @classmethod
    def of(cls, shape: Shape, dims: DimShardings) -> "RaveledDim":
        whole = list(shape)
        for dim in dims:
            whole[dim.axis] = dim.length
        axes = tuple(axis for dim in dims for axis in dim.mesh_axes)
        return cls(-1, math.prod(whole), math.prod(shape), axes, shape, dims)


def _is_real(dim: DimSharding, shape: Shape, replicas: ReplicaMesh) -> jax.Array:
    """Which entries of a shard are no padding along `dim`."""
    axis = dim.axis + len(shape)
    if isinstance(dim, RaveledDim):
        masks = jnp.stack([_is_real(each, dim.shape, replicas) for each in dim.dims])
        return lax.broadcast_in_dim(masks.all(0).ravel(), shape, [axis])
    real = dim.length - shard_ops.first_index(dim, replicas)
    return lax.broadcasted_iota(jnp.int32, shape, axis) < real


@dataclasses.dataclass(frozen=True)
class ShardReduction:
    """An equation that reduces these `dims` of each operand, with axes counted from the end."""

    op: ReduceOp
    dims: Sequence[DimShardings]

    def apply(
        self, eqn: jex.JaxprEqn, operands: Sequence[Any], replicas: ReplicaMesh
    ) -> list[jax.Array]:
        """Runs it without the padding. All but a sum cover the other replicas' shards too."""
        masked = list(operands)
        for i, (x, dims) in enumerate(zip(operands, self.dims)):
            for dim in (dim for dim in dims if dim.is_padded):
                neutral = ops.neutral_element(self.op, x.dtype)
                masked[i] = jnp.where(_is_real(dim, x.shape, replicas), masked[i], neutral)
        (result,) = jaxprs.bind(eqn, masked)
        if self.op is ReduceOp.SUM:
            return [result]
        whole = shard_ops.all_reduce(self.op, result, self.dims[0], replicas)
        return [shard_ops.same_on_all(whole, self.dims[0], replicas)]


class SumStage(enum.Enum):
    """What a `ShardSum` is by now, and so what must still be done with it."""

    SUM = enum.auto()  # Awaits a sum over replicas.
    PACKED = enum.auto()  # The same, in one array with other values.
    ROOT = enum.auto()  # The shard's norm. Awaits being squared.
    MEAN = enum.auto()  # The shard's mean. Awaits a mean over replicas, which starts with a sum.
    SUM_OF_MEANS = enum.auto()  # Awaits the division by the number of replicas.


@dataclasses.dataclass(frozen=True)
class ShardSum:
    """This replica's part of a sum along split axes."""

    where: str  # The line that made it.
    dims: DimShardings
    terms: int  # How many of the shard's entries are in it. To divide by that gives a mean.
    stage: SumStage = SumStage.SUM
    # The equations that changed it on the way. Their gradients are right only if it is summed.
    changes: frozenset[Hashable] = frozenset()

    def is_ready(self, replicas: ReplicaMesh) -> bool:
        """Whether to sum it over all replicas is the right next step."""
        if self.stage is SumStage.MEAN:
            return not any(dim.is_padded for dim in self.dims)
        is_held_once = math.prod(dim.num_shards for dim in self.dims) == replicas.size
        return is_held_once and self.stage in (SumStage.SUM, SumStage.PACKED)

    def then(self, stage: SumStage, place: Hashable) -> "ShardSum":
        return dataclasses.replace(self, stage=stage, changes=self.changes | {place})

    def divided(self, by: float | None, place: Hashable, count: int) -> "ShardSum | None":
        """`count` is the number of replicas, and `by` is None unless the divisor is known."""
        if self.stage is SumStage.SUM and by in (self.terms, *(d.shard_length for d in self.dims)):
            return self.then(SumStage.MEAN, place)
        # To divide by the number of replicas is right only for a value that each holds whole.
        is_right = self.stage is SumStage.MEAN or (self.stage is SumStage.SUM and by != count)
        return self.then(self.stage, place) if is_right else None


def merged(parts: Sequence[ShardSum]) -> ShardSum | None:
    """What holds for a value that is made of all these. None if they await different things."""
    first = parts[0]
    stages = {part.stage for part in parts}
    counts = {math.prod(dim.num_shards for dim in part.dims) for part in parts}
    if len(counts) > 1 or (len(stages) > 1 and stages != {SumStage.SUM, SumStage.PACKED}):
        return None
    return dataclasses.replace(
        first,
        dims=max((part.dims for part in parts), key=lambda dims: any(d.is_padded for d in dims)),
        stage=SumStage.PACKED if len(stages) > 1 else first.stage,
        changes=frozenset().union(*(part.changes for part in parts)),
    )


def after(
    eqn: jex.JaxprEqn,
    sums: Sequence[ShardSum | None],
    numbers: Sequence[float | None],
    place: Hashable,
    count: int,
) -> ShardSum | None:
    """The result of an equation on partial sums, or None if it takes them for whole ones.

    `numbers` has the value of each operand that is known, and `count` is the number of replicas.
    """
    name, parts = eqn.primitive.name, [part for part in sums if part]
    if (joint := merged(parts)) is None:
        return None
    is_pure = all(part or number == 0 for part, number in zip(sums, numbers))
    is_linear = joint.stage in (SumStage.SUM, SumStage.MEAN)
    if name in _REARRANGEMENTS or (name in ("concatenate", "stack") and is_pure):
        return joint
    if name in ("concatenate", "stack") and joint.stage in (SumStage.SUM, SumStage.PACKED):
        return dataclasses.replace(joint, stage=SumStage.PACKED)
    if name in ("add", "add_any", "neg", "sub") and is_pure and is_linear:
        return dataclasses.replace(joint, terms=sum(part.terms for part in parts))
    if name == "reduce_sum" and is_linear:
        shape = jaxprs.shape_of(eqn.invars[0])
        terms = joint.terms * math.prod(shape[axis] for axis in eqn.params["axes"])
        return dataclasses.replace(joint, terms=terms)
    if name == "sqrt" and joint.stage is SumStage.SUM:
        return joint.then(SumStage.ROOT, place)
    if joint.stage is SumStage.ROOT and _is_square(eqn, numbers):
        return joint.then(SumStage.SUM, place)
    is_float = jnp.issubdtype(jaxprs.type_of(eqn.outvars[0]).dtype, jnp.inexact)
    if name == "div" and is_float and not sums[1]:
        return joint.divided(numbers[1], place, count)
    if name == "mul" and len(parts) == 1 and is_linear:
        return joint.then(joint.stage, place)
    return None


def _is_square(eqn: jex.JaxprEqn, numbers: Sequence[float | None]) -> bool:
    name = eqn.primitive.name
    if name == "mul":
        return eqn.invars[0] is eqn.invars[1]
    exponents = {"square": 2, "integer_pow": eqn.params.get("y"), "pow": numbers[-1]}
    return exponents.get(name) == 2

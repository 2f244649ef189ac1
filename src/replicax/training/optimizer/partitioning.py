"""Runs a function that is written for whole arrays on each replica's shards of them.

This is what the compiler's partitioner does, but inside a step, so that it also works under
`cond` and `scan`. An operation with no sharding rule gathers its operands, which is always right.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives import ops
from replicax.core import arrays, jax_compat
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.core.mesh import MeshAxis, ReplicaMesh
from replicax.jaxprs.markers import Note, mark
from replicax.jaxprs.sharding_rules import ShardedDim, ShardingRule, sharding_rule
from replicax.variables import shard_ops
from replicax.variables.layout import DimSharding, DimShardings, shard_shape_of


@dataclasses.dataclass(eq=False)
class LocalShard:
    """This replica's shard of an array. Its padding may hold anything."""

    array: jax.Array
    dims: DimShardings
    merged: tuple[int, int] = (1, 1)  # A ShardedDim's `outer` and `inner`, if there is one dim.

    @property
    def whole_shape(self) -> arrays.Shape:
        lengths = {dim.axis: dim.length * math.prod(self.merged) for dim in self.dims}
        return tuple(lengths.get(axis, length) for axis, length in enumerate(self.array.shape))


@dataclasses.dataclass(eq=False)
class _PartialSum:
    """This replica's term of a sum over the shards of `dims`. Terms add up before an all-reduce."""

    array: jax.Array
    dims: DimShardings

    @property
    def mesh_axes(self) -> frozenset[MeshAxis]:
        return frozenset(axis for dim in self.dims for axis in dim.mesh_axes)


def run_on_shards(
    fn: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    wanted: Sequence[DimShardings],
    replicas: ReplicaMesh,
) -> list[Any]:
    """`fn(*inputs)`, for LocalShards, whole arrays or None. Results are sharded as `wanted`."""
    interpreter = _Interpreter(replicas)
    if any(isinstance(x, LocalShard) for x in inputs):
        traced = jax.make_jaxpr(fn)(*map(whole_type, inputs))
        outputs = interpreter.run(traced, [x for x in inputs if x is not None])
    else:
        outputs = list(fn(*inputs))
    results = [
        interpreter.masked(interpreter.shard(output, dims), dims, ReduceOp.SUM)
        for output, dims in zip(outputs, wanted, strict=True)
    ]
    interpreter.agreement.require()
    return results


def whole_type(x: Any) -> Any:
    if isinstance(x, LocalShard):
        return jax.ShapeDtypeStruct(x.whole_shape, x.array.dtype)
    return None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype)


class _ValuesMixedWithShards:
    """Collects all that is mixed with shards, for the step's check to prove equal on all replicas.

    The check cannot tell later: the results are shards, and differ in any case. Python values and
    the choice of operations may depend on `len(x)`, so they are collected too, as one checksum.
    """

    def __init__(self) -> None:
        self._arrays: dict[int, jax.Array] = {}
        self._checksum = 0

    def add_value(self, x: Any) -> None:
        if isinstance(x, jax.Array):
            self._arrays[id(x)] = x
        else:
            self._checksum = zlib.crc32(np.asarray(x).tobytes(), self._checksum)

    def add_operation(self, eqn: jex.JaxprEqn) -> None:
        numbers = [x for x in eqn.params.values() if isinstance(x, (int, float))]
        self._checksum = zlib.crc32(f"{eqn.primitive}{numbers}".encode(), self._checksum)

    def require(self) -> None:
        message = (
            "The Optax transformation uses a value that may differ between replicas, so their "
            "updates would differ. Combine it first with `ctx.all_reduce`, or keep it in a "
            "mirrored Variable. On an uneven batch, anything made from `len(x)` differs."
        )
        if current.in_step:
            mark([np.uint32(self._checksum), *self._arrays.values()], Note.MUST_BE_SAME, message)


def _on_axis(dim: DimSharding, axis: int) -> DimSharding:
    return dataclasses.replace(dim, axis=axis)


def _moved(
    dims: DimShardings, cuts: Sequence[ShardedDim | ReduceOp | None]
) -> tuple[DimShardings, tuple[int, int]]:
    """The `dims` and `merged` of an array in which each of `dims` is where its cut says."""
    pairs = sorted(
        ((c, d) for c, d in zip(cuts, dims) if isinstance(c, ShardedDim)), key=lambda pair: pair[0]
    )
    merged = max(((cut.outer, cut.inner) for cut, _ in pairs), default=(1, 1))
    return tuple(_on_axis(dim, cut.dim) for cut, dim in pairs), merged


class _Interpreter:
    """Replays a jaxpr on values that are shards, partial sums or whole arrays."""

    def __init__(self, replicas: ReplicaMesh) -> None:
        self._replicas = replicas
        self._wholes: dict[LocalShard | _PartialSum, jax.Array] = {}
        self.agreement = _ValuesMixedWithShards()

    def run(self, jaxpr: jax_compat.AnyJaxpr, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(jaxpr, inputs, self._rule)

    def whole(self, x: Any) -> Any:
        if not isinstance(x, (LocalShard, _PartialSum)):
            return x
        if x not in self._wholes:
            if isinstance(x, LocalShard):
                self._wholes[x] = self._unmerged(shard_ops.gather, x.array, x.dims, x.merged)
            else:
                total = shard_ops.all_reduce(ReduceOp.SUM, x.array, x.dims, self._replicas)
                self._wholes[x] = shard_ops.same_on_all(total, x.dims, self._replicas)
        return self._wholes[x]

    def shard(self, x: Any, dims: DimShardings, merged: tuple[int, int] = (1, 1)) -> Any:
        """This replica's shard of `x`, or with no `dims`, all of it."""
        if not isinstance(x, (LocalShard, _PartialSum)):
            self.agreement.add_value(x)
        if not dims:
            return self.whole(x)
        if isinstance(x, LocalShard) and (x.dims, x.merged) == (dims, merged):
            return x.array
        return self._unmerged(shard_ops.take, jnp.asarray(self.whole(x)), dims, merged)

    def _unmerged(
        self,
        move: Callable[..., jax.Array],
        x: jax.Array,
        dims: DimShardings,
        merged: tuple[int, int],
    ) -> jax.Array:
        if merged == (1, 1):
            return move(x, dims, self._replicas)
        (dim,) = dims
        cut = ShardedDim(dim.axis, *merged)
        return cut.along(lambda axis, y: move(y, (_on_axis(dim, axis),), self._replicas), x)

    def masked(
        self, x: jax.Array, dims: DimShardings, op: ReduceOp, merged: tuple[int, int] = (1, 1)
    ) -> jax.Array:
        """The shard, with padding that is neutral for `op`."""

        def mask(y: jax.Array, dims: DimShardings, replicas: ReplicaMesh) -> jax.Array:
            for dim in dims:
                real = dim.length - shard_ops.first_index(dim, replicas)
                y = ops.without_padding(op, y, dim.axis, real)
            return y

        padded = tuple(dim for dim in dims if dim.is_padded)
        return self._unmerged(mask, x, padded, merged) if padded else x

    def _rule(self, eqn: jex.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if not any(isinstance(x, (LocalShard, _PartialSum)) for x in operands):
            return jaxprs.bind(eqn, operands)
        if (body := jaxprs.called_jaxpr(eqn)) is not None:
            return self.run(body, operands)
        if name == "add" and (term := self._add_terms(eqn, operands)) is not None:
            return [term]
        operands = [self.whole(x) if isinstance(x, _PartialSum) else x for x in operands]
        sharded = {i: x for i, x in enumerate(operands) if isinstance(x, LocalShard)}
        if name == "cond" and sharded:
            return self._cond(eqn, operands)
        # The largest operand keeps its shards, and the others are sharded anew to match it.
        for i in sorted(sharded, key=lambda i: -math.prod(sharded[i].whole_shape)):
            if rules := _rules_keeping(eqn, i, sharded[i]):
                return [self._on_shards(eqn, rules, operands, sharded[i].dims)]
        return jaxprs.bind(eqn, [self.whole(x) for x in operands])

    def _add_terms(self, eqn: jex.JaxprEqn, operands: list[Any]) -> _PartialSum | None:
        sums = [x for x in operands if isinstance(x, _PartialSum)]
        if len({x.mesh_axes for x in sums}) != 1 or jaxprs.shape_of(eqn.outvars[0]):
            return None
        is_first = sum(shard_ops.first_index(dim, self._replicas) for dim in sums[0].dims) == 0
        terms = [
            x.array
            if isinstance(x, _PartialSum)
            else jnp.where(is_first, self.shard(x, ()), jnp.zeros_like(sums[0].array))
            for x in operands
        ]
        return _PartialSum(jaxprs.bind(eqn, terms)[0], sums[0].dims)

    def _on_shards(
        self, eqn: jex.JaxprEqn, rules: list[ShardingRule], operands: list[Any], dims: DimShardings
    ) -> LocalShard | _PartialSum | jax.Array:
        """Runs `eqn` by one rule for each of `dims`."""
        self.agreement.add_operation(eqn)
        kept, merged = _moved(dims, [rule.result for rule in rules])
        op = next((rule.result for rule in rules if isinstance(rule.result, ReduceOp)), None)
        reduced = tuple(dim for dim, rule in zip(dims, rules) if rule.result is op)
        shards = []
        for i, x in enumerate(operands):
            shard = self.shard(x, *_moved(dims, [rule.operands[i] for rule in rules]))
            along, inside = _moved(reduced, [r.operands[i] for r in rules if r.result is op])
            shards.append(self.masked(shard, along, op, inside) if op else shard)
        # A rule works out the new shape for its own dimension alone.
        name = eqn.primitive.name if len(dims) > 1 else None
        shape = shard_shape_of(jaxprs.shape_of(eqn.outvars[0]), kept)
        if name == "broadcast_in_dim":
            own = lax.broadcast_in_dim(shards[0], shape, eqn.params["broadcast_dimensions"])
        else:
            own = (
                shards[0].reshape(shape)
                if name in ("reshape", "squeeze")
                else rules[0].apply(*shards)
            )
        if op is ReduceOp.SUM and not kept:
            return _PartialSum(own, reduced)
        own = shard_ops.all_reduce(op, own, reduced, self._replicas) if op else own
        return (
            LocalShard(own, kept, merged)
            if kept
            else shard_ops.same_on_all(own, reduced, self._replicas)
        )

    def _cond(self, eqn: jex.JaxprEqn, operands: list[Any]) -> list[Any]:
        """All branches must shard a result alike, so each follows an operand of its shape."""
        shards = [x for x in operands if isinstance(x, LocalShard) and x.merged == (1, 1)]
        by_shape = {x.whole_shape: x.dims for x in shards}
        wanted = [by_shape.get(jaxprs.shape_of(var), ()) for var in eqn.outvars]

        def branch(jaxpr: jex.ClosedJaxpr) -> list[jax.Array]:
            inner = _Interpreter(self._replicas)
            results = list(map(inner.shard, inner.run(jaxpr, operands[1:]), wanted))
            inner.agreement.require()
            return results

        index = self.shard(operands[0], ())
        results = lax.switch(index, [lambda j=j: branch(j) for j in eqn.params["branches"]])
        return [LocalShard(x, dims) if dims else x for x, dims in zip(results, wanted)]


def _rules_keeping(eqn: jex.JaxprEqn, position: int, x: LocalShard) -> list[ShardingRule]:
    """A rule for each sharded dimension of one operand, or none if it has to be gathered."""
    rules = []
    for dim in x.dims:
        cut = ShardedDim(dim.axis, *x.merged)
        found = sharding_rule(eqn, [cut if i == position else None for i in range(len(eqn.invars))])
        if found is None:
            return []
        rules.append(found[1])
    kept, merged = _moved(x.dims, [rule.result for rule in rules])
    is_distinct = merged == (1, 1) and len({dim.axis for dim in kept}) == len(kept)
    return rules if len(rules) == 1 or is_distinct else []

"""`Strategy.reduce` and `Strategy.gather` of one value, inside a step or as a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, pacing, trees
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.core.values import ReplicaSpec

_ALONG_AXIS: dict[ReduceOp, Callable[..., jax.Array]] = {
    ReduceOp.SUM: jnp.sum,
    ReduceOp.PROD: jnp.prod,
    ReduceOp.MIN: jnp.min,
    ReduceOp.MAX: jnp.max,
}


def neutral_element(op: ReduceOp, dtype: Any) -> jax.Array:
    """The value that leaves a reduction unchanged."""
    value: Any = op in (ReduceOp.PROD, ReduceOp.MIN)
    if op in (ReduceOp.MIN, ReduceOp.MAX) and dtype != jnp.bool_:
        if arrays.is_inexact(dtype):
            value = jnp.inf if op is ReduceOp.MIN else -jnp.inf
        else:
            value = jnp.iinfo(dtype).max if op is ReduceOp.MIN else jnp.iinfo(dtype).min
    return jnp.asarray(value, dtype)


def without_padding(op: ReduceOp, x: jax.Array, axis: int, length: Any) -> jax.Array:
    """Makes the entries from `length` on along `axis` neutral for `op`."""
    is_real = lax.broadcasted_iota(jnp.int32, x.shape, axis) < length
    return jnp.where(is_real, x, neutral_element(op, x.dtype))


def reduce_block(
    op: ReduceOp, x: jax.Array, group: Group, axis: int | None, rows: Any = None
) -> jax.Array:
    """Reduces across the group and along `axis`, on which `x` has `rows` real entries."""
    if axis is None:
        return ops.all_reduce(op, x, group)
    if rows is not None:
        x = without_padding(op, x, axis, rows)
    if op is ReduceOp.MEAN:
        wide = ops.accumulator_dtype(x.dtype)
        total = ops.all_reduce(ReduceOp.SUM, jnp.sum(x, axis, dtype=wide), group)
        count = ops.all_reduce(ReduceOp.SUM, x.shape[axis] if rows is None else rows, group)
        return (total / count.astype(wide)).astype(ops.mean_dtype(x.dtype))
    start = {"initial": neutral_element(op, x.dtype)} if x.shape[axis] == 0 else {}
    return ops.all_reduce(op, _ALONG_AXIS[op](x, axis, **start), group)


def _lengths(spec: ReplicaSpec, axis: int | None, caller: str) -> list[int]:
    """Each replica's length on `axis`, the only one on which the shapes may differ."""
    others = {
        shape if axis is None else arrays.with_length(shape, axis, 0) for shape in spec.shapes
    }
    if len(others) > 1:
        found = ", ".join(f"replica {i} has {shape}" for i, shape in enumerate(spec.shapes))
        raise ValueError(
            f"`{caller}` with axis={axis} needs shapes that are equal"
            f"{'' if axis is None else ' on every other axis'}, but {found}. Pass the axis on "
            "which they differ, or pad them."
        )
    return [] if axis is None else [shape[axis] for shape in spec.shapes]


class Combiner:
    """A compiled collective on PerReplicas' arrays, which all hosts call together."""

    def __init__(self, replicas: ReplicaMesh, description: str, fn: Callable[[Any], Any]) -> None:
        self._replicas = replicas
        self.description = description
        self.fn = fn
        self._is_paced = pacing.is_needed(replicas)
        self._compiled = outside_user_mesh(jax.jit(fn, out_shardings=replicas.replicated))

    def __call__(self, stacked: Any) -> Any:
        if current.trace_state is not None:
            current.trace_state.use(self._replicas)
        elif self._replicas.hosts.count > 1:
            self._replicas.hosts.announce(self.description)
        result = self._compiled(stacked)
        if self._is_paced:
            pacing.keep_pace(result)
        return result


def _program(spec: ReplicaSpec, what: str, combine: Callable[[jax.Array], jax.Array]) -> Combiner:
    def combine_replicas(block: jax.Array) -> jax.Array:
        return combine(lax.squeeze(block, (0,)))

    replicas = spec.replicas
    mapped = replicas.shard_map(combine_replicas, replicas.split.spec, PartitionSpec())
    return Combiner(replicas, f"{what} of {spec}", mapped)


def together(
    replicas: ReplicaMesh, tree: Any, places: tuple[int, ...], combiners: tuple[Combiner, ...]
) -> Callable[[list[Any]], list[Any]]:
    """One program for the leaves at `places` of a pytree, which takes and gives a list."""
    key = (tree, places, combiners)
    if key not in replicas.cache:
        if replicas.hosts.count == 1:
            replicas.cache[key] = _joined(replicas, combiners, "")
        else:
            replicas.cache[key] = _joined_in_key_order(replicas, tree, dict(zip(places, combiners)))
    return replicas.cache[key]


def _joined(replicas: ReplicaMesh, combiners: Sequence[Combiner], description: str) -> Combiner:
    def combine_leaves(stacked: list[Any]) -> list[Any]:
        return [combiner.fn(x) for combiner, x in zip(combiners, stacked)]

    return Combiner(replicas, description, combine_leaves)


def _joined_in_key_order(
    replicas: ReplicaMesh, tree: Any, combiners: dict[int, Combiner]
) -> Callable[[list[Any]], list[Any]]:
    """The same program on all hosts, in whatever order each has filled an `OrderedDict`."""
    texts = [combiners[i].description if i in combiners else "..." for i in range(tree.num_leaves)]
    order = [i for i in trees.sorted_leaf_order(tree) if i in combiners]
    program = _joined(replicas, [combiners[i] for i in order], trees.describe_tree(tree, texts))

    def reordered(stacked: list[Any]) -> list[Any]:
        given = dict(zip(combiners, stacked))
        results = dict(zip(order, program([given[i] for i in order])))
        return [results[i] for i in combiners]

    return program if order == list(combiners) else reordered


def reducer(spec: ReplicaSpec, op: ReduceOp, axis: int | None) -> Combiner:
    """The compiled `reduce` of a PerReplica's array."""
    if (op, axis) in spec.programs:
        return spec.programs[op, axis]
    along = None if axis is None else arrays.checked_axis(axis, spec.padded_shape, "reduce")
    lengths = _lengths(spec, along, "reduce")
    if lengths and not any(lengths) and op in (ReduceOp.MIN, ReduceOp.MAX):
        raise ValueError(f"No replica has a row, so there is no {op.name}. Skip empty batches.")
    group = Group.of(spec.replicas)

    def combine(x: jax.Array) -> jax.Array:
        rows = None if spec.is_even else jnp.asarray(lengths)[group.rank()]
        return reduce_block(op, x, group, along, rows)

    spec.programs[op, axis] = _program(spec, f"reduce {op.name} with axis={along}", combine)
    return spec.programs[op, axis]


def gatherer(spec: ReplicaSpec, axis: int) -> Combiner:
    """The compiled `gather` of a PerReplica's array."""
    axis = arrays.checked_axis(axis, spec.padded_shape, "gather")
    if ("gather", axis) not in spec.programs:
        lengths, group = _lengths(spec, axis, "gather"), Group.of(spec.replicas)
        spec.programs["gather", axis] = _program(
            spec, f"gather with axis={axis}", lambda x: ops.all_gather(x, group, axis, lengths)
        )
    return spec.programs["gather", axis]


def first_replica(spec: ReplicaSpec) -> Combiner:
    """The compiled broadcast of replica 0's value."""
    if "first" not in spec.programs:
        group = Group.of(spec.replicas)
        spec.programs["first"] = _program(spec, "broadcast", lambda x: ops.broadcast(x, group))
    return spec.programs["first"]

"""`Strategy.reduce` and `Strategy.gather` of one value, as compiled programs."""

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
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.values import ReplicaSpec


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
    def combine_replicas(shard: jax.Array) -> jax.Array:
        return combine(lax.squeeze(shard, (0,)))

    replicas = spec.replicas
    mapped = replicas.shard_map(combine_replicas, replicas.split.spec, PartitionSpec())
    return Combiner(replicas, f"{what} of {spec}", mapped)


@cached_per_mesh
def together(
    replicas: ReplicaMesh,
    tree: jax.tree_util.PyTreeDef,
    places: tuple[int, ...],
    combiners: tuple[Combiner, ...],
) -> Callable[[list[Any]], list[Any]]:
    """One program for the leaves at `places` of a pytree, which takes and gives a list."""
    if replicas.hosts.count == 1:
        return _joined(replicas, combiners, "")
    return _joined_in_key_order(replicas, tree, dict(zip(places, combiners)))


def _joined(replicas: ReplicaMesh, combiners: Sequence[Combiner], description: str) -> Combiner:
    def combine_leaves(stacked: list[Any]) -> list[Any]:
        return [combiner.fn(x) for combiner, x in zip(combiners, stacked)]

    return Combiner(replicas, description, combine_leaves)


def _joined_in_key_order(
    replicas: ReplicaMesh, tree: jax.tree_util.PyTreeDef, combiners: dict[int, Combiner]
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
        return ops.reduce_along(op, x, group, along, rows)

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

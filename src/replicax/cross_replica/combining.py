"""`Strategy.reduce` and `Strategy.gather` of one value, as compiled programs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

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
            f"which they differ, or {'pass `pad_value`' if caller == 'gather' else 'pad them'}."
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


def gatherer(spec: ReplicaSpec, axis: int, pad_value: ArrayLike | None = None) -> Combiner:
    """The compiled `gather` of a PerReplica's array. `pad_value` evens out the other axes."""
    axis = arrays.checked_axis(axis, spec.padded_shape, "gather")
    key = "gather", axis, repr(pad_value)
    if key in spec.programs:
        return spec.programs[key]
    if pad_value is None:
        _lengths(spec, axis, "gather")
    by_axis, group = list(zip(*spec.shapes)), Group.of(spec.replicas)
    ragged = [i for i, lengths in enumerate(by_axis) if i != axis and len(set(lengths)) > 1]
    filler: Any = checked_pad_value(pad_value, spec.dtype) if ragged else None

    def combine(x: jax.Array) -> jax.Array:
        for i in ragged:
            length = jnp.asarray(by_axis[i])[group.rank()]
            x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, i) < length, x, filler)
        return ops.all_gather(x, group, axis, list(by_axis[axis]))

    padding = f", padded with {filler}," if ragged else ""
    spec.programs[key] = _program(spec, f"gather with axis={axis}{padding}", combine)
    return spec.programs[key]


def checked_pad_value(pad_value: Any, dtype: Any) -> np.ndarray:
    """`pad_value` in `dtype`, which may round a float but change it no further."""
    given = np.asarray(pad_value)
    with np.errstate(all="ignore"):
        typed = given.astype(dtype)
    is_rounded = arrays.is_inexact(dtype) and np.isfinite(typed) == np.isfinite(given)
    if not (is_rounded or typed == given):
        raise ValueError(
            f"`pad_value` is {pad_value}, which the gathered array's {dtype} cannot hold. Use "
            "another value, or gather the arrays of each dtype with one of their own."
        )
    return typed


def first_replica(spec: ReplicaSpec) -> Combiner:
    """The compiled broadcast of replica 0's value."""
    if "first" not in spec.programs:
        group = Group.of(spec.replicas)
        spec.programs["first"] = _program(spec, "broadcast", lambda x: ops.broadcast(x, group))
    return spec.programs["first"]

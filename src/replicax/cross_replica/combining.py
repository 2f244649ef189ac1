"""`Strategy.reduce` and `Strategy.gather` of one value, as compiled programs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat, pacing, trees
from replicax.core.arrays import Shape
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, outside_user_mesh
from replicax.core.shape_assignment import ShapeAssignment, ShapeSet, classify
from replicax.core.values import PerReplica, ReplicaSpec


def _differ_beside(shapes: ShapeSet, axis: int) -> bool:
    return len({arrays.with_length(shape, axis, 0) for shape in shapes.by_class}) > 1


def _refuse_shapes(spec: ReplicaSpec, axis: int | None, caller: str) -> NoReturn:
    found = ", ".join(f"replica {i} has {shape}" for i, shape in enumerate(spec.shapes))
    raise ValueError(
        f"`{caller}` with axis={axis} needs shapes that are equal"
        f"{'' if axis is None else ' on every other axis'}, but {found}. Pass the axis on "
        f"which they differ, or {'pass `pad_value`' if caller == 'gather' else 'pad them'}."
    )


class Combiner:
    """A compiled collective on PerReplicas' arrays, which all hosts call together."""

    def __init__(self, replicas: ReplicaMesh, description: str, fn: Callable[[Any], Any]) -> None:
        self.replicas = replicas
        self.description = description
        self.fn = fn
        self._is_paced = pacing.is_needed(replicas)
        self._compiled = jax.jit(fn, out_shardings=replicas.replicated)
        self._shielded = outside_user_mesh(self._compiled)

    @property
    def shared(self) -> "Combiner":
        """The program, which may serve other specs too."""
        return self

    def inputs(self, stacked: Any) -> Any:
        """What `shared` takes for this array."""
        return stacked

    def __call__(self, stacked: Any) -> Any:
        if current.trace_state is not None:
            current.trace_state.use(self.replicas)
        elif self.replicas.hosts.count > 1:
            self.replicas.hosts.announce(self.description)
        result = (self._compiled if jax_compat.jits_plainly() else self._shielded)(stacked)
        if self._is_paced:
            pacing.keep_pace(result)
        return result


class _AssignedCombiner(NamedTuple):
    """A Combiner for a set of shapes, together with the assignment of those to the replicas."""

    shared: Combiner
    assignment: ShapeAssignment

    def inputs(self, stacked: Any) -> Any:
        return stacked, self.assignment.array_on(self.shared.replicas)

    def __call__(self, stacked: Any) -> Any:
        return self.shared(self.inputs(stacked))


AnyCombiner: TypeAlias = Combiner | _AssignedCombiner


def _program(spec: ReplicaSpec, what: str, combine: Callable[[jax.Array], jax.Array]) -> Combiner:
    def combine_replicas(shard: jax.Array) -> jax.Array:
        return combine(lax.squeeze(shard, (0,)))

    replicas = spec.replicas
    mapped = replicas.shard_map(combine_replicas, replicas.split.spec, PartitionSpec())
    return Combiner(replicas, f"{what} of {spec}", mapped)


def _uneven_program(
    shapes: ShapeSet, what: str, combine: Callable[[jax.Array, jax.Array], jax.Array]
) -> Combiner:
    """`combine` takes a replica's padded array and its shape class."""

    def combine_replicas(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        shard, assignment = inputs
        return combine(lax.squeeze(shard, (0,)), assignment[Group.of(replicas).rank()])

    replicas = shapes.replicas
    specs = ((replicas.split.spec, PartitionSpec()),)
    mapped = replicas.shard_map(combine_replicas, specs, PartitionSpec())
    return Combiner(replicas, f"{what} of {shapes}", mapped)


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


def known_sum(value: PerReplica) -> jax.Array:
    """The sum that came with a step's result. It is given once, since the caller may donate it."""
    replicas = value._spec.replicas
    if replicas.hosts.count > 1:  # A script must not depend on which sums need no other host.
        replicas.hosts.announce("reduce SUM with axis=None of the step's scalar result")
    total, value._sum = value._sum, None
    assert total is not None
    return total


def reducer(spec: ReplicaSpec, op: ReduceOp, axis: int | None) -> AnyCombiner:
    """The compiled `reduce` of a PerReplica's array."""
    if (found := spec.programs.get((op, axis))) is not None:
        return found
    along = None if axis is None else arrays.checked_axis(axis, spec.padded_shape, "reduce")
    if along is not None and not spec.padded_shape[along] and op in (ReduceOp.MIN, ReduceOp.MAX):
        raise ValueError(f"No replica has a row, so there is no {op.name}. Skip empty batches.")
    if not spec.is_even:
        (shapes,), assignment = classify([spec])
        if along is None or _differ_beside(shapes, along):
            _refuse_shapes(spec, along, "reduce")
        return _AssignedCombiner(_uneven_reducer(spec.replicas, shapes, op, along), assignment)
    group = Group.of(spec.replicas)
    spec.programs[op, axis] = _program(
        spec, f"reduce {op.name} with axis={along}", lambda x: ops.reduce_along(op, x, group, along)
    )
    return spec.programs[op, axis]


@cached_per_mesh
def _uneven_reducer(replicas: ReplicaMesh, shapes: ShapeSet, op: ReduceOp, axis: int) -> Combiner:
    group, lengths = Group.of(replicas), [shape[axis] for shape in shapes.by_class]

    def combine(x: jax.Array, shape_class: jax.Array) -> jax.Array:
        return ops.reduce_along(op, x, group, axis, jnp.asarray(lengths)[shape_class])

    return _uneven_program(shapes, f"reduce {op.name} with axis={axis}", combine)


def gatherer(spec: ReplicaSpec, axis: int, pad_value: ArrayLike | None = None) -> AnyCombiner:
    """The compiled `gather` of a PerReplica's array. `pad_value` evens out the other axes."""
    axis = arrays.checked_axis(axis, spec.padded_shape, "gather")
    if spec.is_even:
        if ("gather", axis) not in spec.programs:
            group = Group.of(spec.replicas)
            spec.programs["gather", axis] = _program(
                spec, f"gather with axis={axis}", lambda x: ops.all_gather(x, group, axis)
            )
        return spec.programs["gather", axis]
    (shapes,), assignment = classify([spec])
    filler = None
    if _differ_beside(shapes, axis):
        if pad_value is None:
            _refuse_shapes(spec, axis, "gather")
        filler = checked_pad_value(pad_value, spec.dtype).tobytes()
    lengths = assignment.on_replicas([shape[axis] for shape in shapes.by_class])
    shared = _uneven_gatherer(spec.replicas, shapes, axis, lengths, filler)
    return _AssignedCombiner(shared, assignment)


@cached_per_mesh
def _uneven_gatherer(
    replicas: ReplicaMesh, shapes: ShapeSet, axis: int, lengths: Shape, filler: bytes | None
) -> Combiner:
    """The result depends on each replica's length on `axis`, so those are part of the program."""
    group, by_axis = Group.of(replicas), list(zip(*shapes.by_class))
    ragged = [i for i, each in enumerate(by_axis) if i != axis and len(set(each)) > 1]
    value: Any = None if filler is None else np.frombuffer(filler, shapes.dtype)[0]

    def combine(x: jax.Array, shape_class: jax.Array) -> jax.Array:
        for i in ragged:
            length = jnp.asarray(by_axis[i])[shape_class]
            x = jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, i) < length, x, value)
        return ops.all_gather(x, group, axis, lengths)

    padding = f", padded with {value}," if ragged else ""
    return _uneven_program(shapes, f"gather with axis={axis}{padding}", combine)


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

"""`reduce`, `gather` and `local_results` on pytrees of distributed and plain values."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.core.host_columns import ColumnStandIn, CommonName, HostColumn
from replicax.core.mesh import DEFAULT_AXIS_NAME, outside_user_mesh
from replicax.core.values import Mirrored, PerReplica, ReplicaSpec
from replicax.cross_replica import combining
from replicax.cross_replica.host_rows import gather_column
from replicax.inputs.layouts import dealt_numbers
from replicax.inputs.leaves import is_single_value
from replicax.multihost.fingerprints import is_local
from replicax.strategies import replica_context
from replicax.strategies.merge_values import MergeValue, is_whole_leaf, require_same
from replicax.variables import conversions
from replicax.variables.buffers import BufferStorage
from replicax.variables.embedding import IndexedSlices
from replicax.variables.shard import Shard
from replicax.variables.variable import Variable

_ALONE = Group(DEFAULT_AXIS_NAME, 1, 1)


def reduce(strategy: Any, op: ReduceOp, value: Any, axis: int | None) -> Any:
    group: Group = strategy._group

    def along(x: jax.Array) -> int | None:
        return None if axis is None else arrays.checked_axis(axis, x.shape, "reduce")

    def in_step(x: jax.Array) -> jax.Array:
        if op is ReduceOp.MEAN and axis is None:
            replica_context.note_equal_weights("`reduce` with MEAN and axis=None")
        return ops.reduce_along(op, x, group, along(x))

    def plain(x: jax.Array) -> jax.Array:
        if group.size > 1 and op in (ReduceOp.SUM, ReduceOp.PROD):
            raise ValueError(
                f"`reduce` with {op.name} got one plain value, not one for each of {group.size} "
                "replicas. Reduce a result of `strategy.run`, and only once."
            )
        if axis is not None and op in (ReduceOp.MIN, ReduceOp.MAX) and not x.shape[along(x) or 0]:
            raise ValueError(f"There is no row, so there is no {op.name}. Skip empty batches.")
        return ops.reduce_along(op, x, _ALONE, along(x))

    def sparse(slices: IndexedSlices) -> IndexedSlices:
        if op not in (ReduceOp.SUM, ReduceOp.MEAN) or axis is not None:
            raise ValueError("IndexedSlices can only be reduced with 'sum' or 'mean' and no axis.")
        rows = gather(strategy, slices, 0)
        count = group.size if op is ReduceOp.MEAN and isinstance(slices.values, PerReplica) else 1
        return IndexedSlices(rows.values / count, rows.indices, rows.dense_shape)

    def compiled(spec: ReplicaSpec) -> combining.AnyCombiner:
        return combining.reducer(spec, op, axis)

    if current.trace_state is None and jax_compat.is_eager() and _has_one_replica_a_host(strategy):
        value = jax.tree.map(lambda x: _as_hosts_value(strategy, x), value, is_leaf=is_whole_leaf)
    return _combine(strategy, value, "reduce", compiled, in_step, plain, sparse)


def _has_one_replica_a_host(strategy: Any) -> bool:
    replicas = strategy._replicas
    return bool(replicas.hosts.count == replicas.grid.size == strategy._group.size > 1)


def _as_hosts_value(strategy: Any, leaf: Any) -> Any:
    """Where each host has one replica, a host's own plain value is that replica's."""
    is_own_array = isinstance(leaf, jax.Array) and is_local(leaf)
    if is_own_array or isinstance(leaf, (np.ndarray, np.generic, *arrays.NUMBER_TYPES)):
        # This names the call in the error, if only the chief makes it.
        strategy._replicas.hosts.announce("reduce a plain value, of which each host gives its own")
        return strategy.distribute_values_from_function(lambda _: leaf)
    return leaf


def gather(strategy: Any, value: Any, axis: int, pad_value: float | None = None) -> Any:
    if pad_value is not None and arrays.as_array(pad_value, "`pad_value`", canonical=False).ndim:
        raise ValueError(f"`pad_value` must be one number, but is {pad_value!r:.60}.")
    leaves, tree = jax.tree.flatten(
        value, lambda x: is_whole_leaf(x) or isinstance(x, ColumnStandIn | IndexedSlices)
    )
    on_host = {
        i: _gathered_on_host(leaf, axis)
        for i, leaf in enumerate(leaves)
        if _stays_on_host(leaf, is_alone=len(leaves) == 1)
    }
    numbers = [i for i, leaf in enumerate(leaves) if _is_one_number(leaf)]
    if not current.in_step and len(numbers) < len(leaves):
        on_host |= {i: _gathered_number(strategy, leaves[i]) for i in numbers}
    if on_host:
        others = tree.unflatten(None if i in on_host else x for i, x in enumerate(leaves))
        gathered = tree.flatten_up_to(gather(strategy, others, axis, pad_value))
        return tree.unflatten(on_host.get(i, x) for i, x in enumerate(gathered))

    def in_step(x: jax.Array) -> jax.Array:
        if pad_value is not None:
            x = _padded_to_longest(x, arrays.checked_axis(axis, x.shape, "gather"), pad_value)
        return replica_context.gather_rows(x, strategy._group, axis, "gather")

    def plain(x: jax.Array) -> jax.Array:
        arrays.checked_axis(axis, x.shape, "gather")
        return x

    def sparse(slices: IndexedSlices) -> IndexedSlices:
        values, indices = gather(strategy, (slices.values, slices.indices), axis)
        return IndexedSlices(values, indices, jax.tree.map(_any_copy, slices.dense_shape))

    def compiled(spec: ReplicaSpec) -> combining.AnyCombiner:
        return combining.gatherer(spec, axis, pad_value)

    return _combine(strategy, value, "gather", compiled, in_step, plain, sparse)


def _stays_on_host(leaf: Any, is_alone: bool) -> bool:
    """True for a batch's columns of strings, and for its single values beside other leaves."""
    if isinstance(leaf, HostColumn | ColumnStandIn | CommonName):
        return True
    return not is_alone and not current.in_step and is_single_value(leaf)


def _gathered_on_host(leaf: Any, axis: int) -> Any:
    if type(leaf) is ColumnStandIn:
        leaf.refuse()
    column = leaf.column if type(leaf) is CommonName else leaf
    return gather_column(column, axis) if isinstance(column, HostColumn) else leaf


def _is_one_number(leaf: Any) -> bool:
    if type(leaf) is PerReplica:
        return not leaf._spec.padded_shape
    return isinstance(leaf, jax.Array) and not leaf.ndim


@outside_user_mesh
def _gathered_number(strategy: Any, number: jax.Array | PerReplica) -> jax.Array:
    """A batch's one number, or for batches that were dealt whole, that of each."""
    if not isinstance(number, PerReplica):
        return number
    has_batch = dealt_numbers.get(number)
    shapes = [(int(each),) for each in has_batch or [True] * number._spec.replicas.size]
    spec = ReplicaSpec.of(number._spec.replicas, shapes, number.dtype)
    all_numbers = gather(strategy, spec.wrap(number._array[:, None]), 0)
    if has_batch:
        return all_numbers
    if isinstance(all_numbers, jax.core.Tracer) or len(np.unique(all_numbers)) > 1:
        raise ValueError(
            "`gather` got a scalar that may differ between replicas, for which axis 0 is out of "
            "range. Combine it with `strategy.reduce`, or give it an axis with `x[None]`."
        )
    return all_numbers[0]


def _padded_to_longest(x: jax.Array, axis: int, pad_value: float) -> jax.Array:
    """Inside a step, `x` with the longest of the replicas' lengths on all axes but `axis`."""
    widths = [
        (0, 0 if i == axis else max(replica_context.distinct_lengths(x, i)) - n)
        for i, n in enumerate(x.shape)
    ]
    if not any(extra for _, extra in widths):
        return x
    return jnp.pad(x, widths, constant_values=combining.checked_pad_value(pad_value, x.dtype))


def _combine(
    strategy: Any,
    value: Any,
    caller: str,
    compiled: Callable[[ReplicaSpec], combining.AnyCombiner],
    in_step: Callable[[jax.Array], jax.Array],
    plain: Callable[[jax.Array], jax.Array],
    sparse: Callable[[IndexedSlices], IndexedSlices],
) -> Any:
    opened = jax.tree.map(_copies_or_value, value, is_leaf=is_whole_leaf)
    leaves, tree = jax.tree.flatten(opened, lambda x: isinstance(x, (IndexedSlices, Shard)))
    distributed = {i: x for i, x in enumerate(leaves) if type(x) is PerReplica}
    combiners = tuple(compiled(x._spec.on(strategy._replicas)) for x in distributed.values())
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Shard):
            raise TypeError(
                f"`{caller}` got a shard, and each replica holds another part of that array. Call "
                "`rx.unshard` on it inside the step."
            )
        if isinstance(leaf, MergeValue):
            leaves[i] = in_step(leaf.own)
        elif isinstance(leaf, IndexedSlices):
            leaves[i] = sparse(leaf)
        elif i not in distributed:
            x = jnp.asarray(arrays.as_array(leaf, f"The value given to `{caller}`"))
            if not current.in_step:
                leaves[i] = plain(x)
            elif isinstance(leaf, arrays.NUMBER_TYPES):  # Made in the step, such as `len(x)`.
                leaves[i] = in_step(x)
            else:
                leaves[i] = plain(require_same(x, f"A value given to `{caller}`"))
    if combiners:
        shared = tuple(combiner.shared for combiner in combiners)
        program = combining.together(strategy._replicas, tree, tuple(distributed), shared)
        inputs = [c.inputs(x._array) for c, x in zip(combiners, distributed.values())]
        for i, result in zip(distributed, program(inputs)):
            leaves[i] = result
    return tree.unflatten(leaves)


def has_own_copies(variable: Variable) -> bool:
    """Whether the Variable holds another value on each replica."""
    return any(layout.per_replica for layout in variable._storage.layouts)


def _any_copy(leaf: Any) -> Any:
    """One replica's copy of something that all of them have, such as a table's shape."""
    if type(leaf) is PerReplica:
        return leaf.values[0]
    return leaf.own if isinstance(leaf, MergeValue) else leaf


def _copies_or_value(leaf: Any) -> Any:
    if isinstance(leaf, Mirrored):
        return leaf._array
    if not isinstance(leaf, Variable):
        return leaf
    if not has_own_copies(leaf):
        return leaf.value
    assert isinstance(leaf._storage, BufferStorage)
    replicas, stored = leaf._strategy._replicas, leaf._storage.stored_arrays()
    if current.in_step:
        return leaf._structure.build([MergeValue(x, Group.of(replicas)) for x in stored])
    specs = (ReplicaSpec.of(replicas, [x.shape[1:]] * replicas.size, x.dtype) for x in stored)
    return leaf._structure.build([spec.wrap(x) for spec, x in zip(specs, stored)])


def local_results(value: Any) -> tuple[Any, ...]:
    leaves, tree = jax.tree.flatten(value, is_whole_leaf)
    parts = [_components(leaf) for leaf in leaves]
    counts = sorted({len(each) for each in parts} - {1})
    if len(counts) > 1:
        raise ValueError(
            f"`local_results` got values with {counts[0]} and with {counts[1]} replicas. Pass "
            "those of one strategy at a time."
        )
    return tuple(
        tree.unflatten(each[i % len(each)] for each in parts) for i in range(max(counts, default=1))
    )


def _components(leaf: Any) -> Sequence[Any]:
    if isinstance(leaf, (PerReplica, Mirrored, HostColumn)):
        return leaf.values
    if type(leaf) is CommonName:
        return leaf.column.values
    if not isinstance(leaf, Variable):
        return (leaf,)
    copies = _variable_copies(leaf)
    for array in jax.tree.leaves(copies):
        if isinstance(array, jax.Array):
            _remember_container(array, leaf)
    return copies


def _variable_copies(variable: Variable) -> Sequence[Any]:
    """What each local replica holds: a copy, or of a sharded array its shard."""
    strategy = variable._strategy
    storage = variable._storage
    if not (isinstance(storage, BufferStorage) and strategy and strategy._has_copy_per_replica):
        return (variable.value,)
    if has_own_copies(variable):
        return local_results(_copies_or_value(variable))
    replicas = strategy._replicas
    if current.trace_state is not None:
        return (variable.value,) * len(replicas.local_devices)
    pairs = zip(storage.lend(), storage.layouts)
    by_array = [conversions.local_shards(stored, layout, replicas) for stored, layout in pairs]
    return [variable._structure.build(copy) for copy in zip(*by_array)]


_containers: dict[int, tuple[weakref.ref[Any], weakref.ref[Variable]]] = {}


def _remember_container(array: jax.Array, variable: Variable) -> None:
    key = id(array)
    _containers[key] = (
        weakref.ref(array, lambda _: _containers.pop(key, None)),
        weakref.ref(variable),
    )


def container_of(value: Any) -> Any:
    """The Variable that `local_results` took `value` from, or else `value`."""
    leaves = jax.tree.leaves(value, is_whole_leaf)
    owners = [_containers[id(x)][1]() if id(x) in _containers else None for x in leaves]
    is_copy = owners and owners[0] is not None and all(owner is owners[0] for owner in owners)
    return owners[0] if is_copy else value

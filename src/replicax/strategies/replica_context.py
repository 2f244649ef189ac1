"""`ReplicaContext`: what a step knows of the other replicas, and how it talks to them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from replicax.collectives import ops, packing
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.context import current, entered, entered_for_tracing, is_cross_replica
from replicax.core.devices import Device
from replicax.core.enums import ReduceOp
from replicax.core.mesh import AxisName
from replicax.strategies import merge_values
from replicax.variables.embedding import IndexedSlices, flat_slices
from replicax.variables.shard import Shard
from replicax.variables.trace_state import active_trace


def lengths_on_replicas(x: Any, axis: int = 0) -> tuple[int, ...] | None:
    """Each replica's length of `x`, or None where all replicas have the same shapes."""
    return None if current.trace_state is None else current.trace_state.lengths(x, axis)


def distinct_lengths(x: Any, axis: int = 0) -> tuple[int, ...]:
    """The lengths that `x` has on any replica. Prefer it: the step then compiles less often."""
    found = current.trace_state and current.trace_state.distinct_lengths(x, axis)
    return found or (x.shape[axis],)


def is_uneven() -> bool:
    return current.trace_state is not None and active_trace().lengths_on_replicas is not None


def note_equal_weights(what: str) -> None:
    if current.trace_state is not None:
        current.trace_state.equal_weights.append(what)


def gather_rows(x: Any, group: Group, axis: int, caller: str) -> jax.Array:
    """Concatenates the replicas' arrays, whose lengths may differ on `axis`."""
    axis = arrays.checked_axis(axis, x.shape, caller)
    return ops.all_gather(x, group, axis, lengths_on_replicas(x, axis))


def reduce_slices(op: ReduceOp, slices: IndexedSlices, group: Group) -> IndexedSlices:
    """The sum or mean of sparse gradients, which is all their rows one after another."""
    if op not in (ReduceOp.SUM, ReduceOp.MEAN):
        raise ValueError(f"IndexedSlices have no {op.name}. Use 'sum' or 'mean'.")
    values, indices = (gather_rows(x, group, 0, "all_reduce") for x in flat_slices(slices))
    scaled = values / group.size if op is ReduceOp.MEAN else values
    return IndexedSlices(scaled, indices, slices.dense_shape)


def _array(leaf: Any, caller: str) -> jax.Array:
    if isinstance(leaf, Shard):
        raise TypeError(
            f"`{caller}` got a shard, and each replica holds another part of that array. Call "
            "`rx.unshard` first. Gradients of shards are summed already."
        )
    return jnp.asarray(arrays.as_array(leaf, f"The value given to `{caller}`"))


class ReplicaContext:
    """What `rx.get_replica_context()` gives inside a step.

    Every replica must call each collective. They take pytrees and are differentiable.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:3])
    >>> def step():
    ...     ctx = rx.get_replica_context()
    ...     return ctx.all_reduce("sum", ctx.replica_id_in_sync_group)
    >>> [int(x) for x in strategy.local_results(strategy.run(step))]
    [3, 3, 3]
    """

    def __init__(self, strategy: Any, *, is_default: bool = False) -> None:
        self._strategy = strategy
        self._group: Group = strategy._group
        self._is_default = is_default  # The context of code outside every scope and step.
        self._broadcasts: dict[Any, Any] = {}  # What `broadcast_send` sent, by its keys.

    @property
    def strategy(self) -> Any:
        """The strategy that runs this step."""
        return self._strategy

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, on all hosts."""
        return self._group.size

    @property
    def axis_name(self) -> AxisName:
        """The replicas' axis, for `lax` collectives."""
        return self._group.axis_name

    @property
    def replica_id_in_sync_group(self) -> jax.Array | int:
        """This replica's number: a traced int32, since all replicas share one trace."""
        self._require_current()
        return 0 if self._is_default else self._group.rank()

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices of this process that run the trace."""
        return self._strategy.extended.worker_devices

    def _require_current(self) -> None:
        if current.replica is self:
            return
        if is_cross_replica():
            raise RuntimeError(
                "This needs a replica context, but is called in a cross-replica context. Call it "
                "inside `strategy.run`, and not inside `merge_call`."
            )
        if not self._is_default or current.replica is not None:
            raise RuntimeError(
                "This ReplicaContext belongs to another step. Call `rx.get_replica_context()` "
                "inside the step instead of saving it."
            )

    def _map(self, caller: str, fn: Callable[[jax.Array], Any], value: Any) -> Any:
        self._require_current()
        return jax.tree.map(
            lambda leaf: fn(_array(leaf, caller)), value, is_leaf=lambda x: isinstance(x, Shard)
        )

    def all_reduce(self, reduce_op: ReduceOp | str, value: Any, options: object = None) -> Any:
        """Returns the replicas' values combined element by element, on every replica.

        Args:
            reduce_op: "sum", "mean", "min", "max" or "prod". The mean weighs replicas equally.
            value: An array or a pytree of arrays.
            options: TensorFlow's communication options, which change nothing.
        """
        self._require_current()
        op, group = ReduceOp(reduce_op), self._group
        if op is ReduceOp.MEAN:
            note_equal_weights("`all_reduce` with MEAN")
        leaves, tree = jax.tree.flatten(value, lambda x: isinstance(x, (Shard, IndexedSlices)))
        dense = [_array(x, "all_reduce") for x in leaves if not isinstance(x, IndexedSlices)]
        # Packing would hide shapes that differ between replicas.
        if op is ReduceOp.SUM and not is_uneven():
            results = iter(packing.sum_all(dense, group))
        else:
            results = iter([ops.all_reduce(op, x, group) for x in dense])
        return tree.unflatten(
            reduce_slices(op, x, group) if isinstance(x, IndexedSlices) else next(results)
            for x in leaves
        )

    def all_gather(self, value: Any, axis: int, options: object = None) -> Any:
        """Returns the replicas' values concatenated in the order of their ids.

        Args:
            value: An array or a pytree of arrays.
            axis: The axis to concatenate along. The replicas' lengths may differ on it.
            options: TensorFlow's communication options, which change nothing.
        """
        return self._map(
            "all_gather", lambda x: gather_rows(x, self._group, axis, "all_gather"), value
        )

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Returns one replica's value on every replica, bit for bit.

        Args:
            value: An array or a pytree of arrays.
            source: That replica's id, as a Python int.
        """
        source = checked_source(source, self._group.size)
        return self._map("broadcast", lambda x: ops.broadcast(x, self._group, source), value)

    def reduce_scatter(self, reduce_op: ReduceOp | str, value: Any, axis: int = 0) -> Any:
        """Returns shard i of what `all_reduce` would give, on replica i.

        Args:
            reduce_op: As for `all_reduce`.
            value: An array or a pytree of arrays.
            axis: The axis to shard. The replica count must divide its length.
        """
        op = ReduceOp(reduce_op)
        if op is ReduceOp.MEAN:
            note_equal_weights("`reduce_scatter` with MEAN")

        def scatter(x: jax.Array) -> jax.Array:
            return ops.reduce_scatter(op, x, self._group, self._divided(x, axis, "reduce_scatter"))

        return self._map("reduce_scatter", scatter, value)

    def all_to_all(self, value: Any, split_axis: int = 0, concat_axis: int = 0) -> Any:
        """Returns this replica's shard of every replica's value, concatenated.

        Args:
            value: An array or a pytree of arrays.
            split_axis: The axis to cut into equal shards. Shard i goes to replica i.
            concat_axis: The axis along which the received shards are joined.
        """

        def exchange(x: jax.Array) -> jax.Array:
            split = self._divided(x, split_axis, "all_to_all")
            concat = arrays.checked_axis(concat_axis, x.shape, "all_to_all")
            return ops.all_to_all(x, self._group, split, concat)

        return self._map("all_to_all", exchange, value)

    def _divided(self, x: jax.Array, axis: int, caller: str) -> int:
        axis = arrays.checked_axis(axis, x.shape, caller)
        if x.shape[axis] % self._group.size:
            raise ValueError(
                f"`{caller}` cannot cut axis {axis} of shape {x.shape} into {self._group.size} "
                f"equal parts. Pad it to a multiple of {self._group.size}."
            )
        return axis

    def moments(
        self, x: Any, axis: int | Sequence[int] | None = 0, keepdims: bool = False
    ) -> tuple[Any, Any]:
        """Returns the mean and the variance of all replicas' rows, as on one device.

        Args:
            x: An array or a pytree of arrays.
            axis: The axes to reduce, or None for all.
            keepdims: Whether those axes stay, with length 1.
        """

        def both(leaf: jax.Array) -> tuple[jax.Array, ...]:
            given = range(leaf.ndim) if axis is None else axis
            listed = given if isinstance(given, Sequence) else [given]
            axes = tuple({arrays.checked_axis(a, leaf.shape, "moments") for a in listed})
            results = ops.moments(leaf, self._group, axes)
            return results if keepdims else tuple(jnp.squeeze(r, axes) for r in results)

        pairs, outer = self._map("moments", both, x), jax.tree.structure(x)
        return jax.tree.transpose(outer, jax.tree.structure((0, 0)), pairs)

    def merge_call(
        self,
        merge_fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Calls `merge_fn(strategy, *args, **kwargs)` in a cross-replica context.

        Args:
            merge_fn: Runs inside the step's program.
            args: Its positional arguments. Arrays among them become `PerReplica`s.
            kwargs: Its keyword arguments, likewise.

        Returns:
            Its result, in which a `PerReplica` becomes this replica's own value.
        """
        self._require_current()
        require_argument_list(args)
        args, kwargs = merge_values.to_cross_replica((args, kwargs or {}), self._group)
        enter = entered if self._is_default else entered_for_tracing
        with enter(replica=None, merging=True):
            result = merge_fn(self._strategy, *args, **kwargs)
        return merge_values.to_replica(result)

    def __repr__(self) -> str:
        return f"ReplicaContext({self._group.size} replicas on axis {self.axis_name!r})"


def checked_source(source: int, size: int) -> int:
    if isinstance(source, jax.core.Tracer):
        raise TypeError(
            "`source` must be a Python int, but is traced. Numbers in `args` are traced, so close "
            "over it instead."
        )
    if not 0 <= operator.index(source) < size:
        raise ValueError(
            f"`source` is {source}, but there are {size} replicas. Use 0 to {size - 1}."
        )
    return int(source)


def require_argument_list(args: object) -> None:
    if not isinstance(args, (tuple, list)):
        raise ValueError(
            f"`args` must be a tuple or list, but is a {type(args).__name__}. For one argument, "
            "write `args=(x,)`."
        )

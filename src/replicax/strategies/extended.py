"""`Strategy.extended`: TensorFlow's lower-level methods, for code that builds on strategies."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from replicax.core import arrays
from replicax.core.context import current, entered
from replicax.core.devices import Device, resolve_devices
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
from replicax.core.values import Mirrored, PerReplica
from replicax.strategies import merge_values, results
from replicax.strategies.merge_values import MergeValue
from replicax.strategies.replica_context import require_argument_list
from replicax.variables.embedding import IndexedSlices
from replicax.variables.variable import Variable


class StrategyExtended:
    """A view of a strategy. Its methods need a cross-replica context, such as `merge_call`'s."""

    between_graph = experimental_between_graph = False
    require_static_shapes = experimental_require_static_shapes = False
    should_init = experimental_should_init = True

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StrategyExtended) and other._strategy is self._strategy

    def __hash__(self) -> int:
        return id(self._strategy)

    @property
    def worker_devices(self) -> tuple[Device, ...]:
        """The device of each replica in this process."""
        return tuple(devices[0] for devices in self._strategy._replicas.local_devices.values())

    @property
    def parameter_devices(self) -> tuple[Device, ...]:
        """The devices of this process that hold Variables."""
        home = self._strategy._parameter_device
        return self.worker_devices if home is None else (home,)

    @property
    def should_checkpoint(self) -> bool:
        """True on the chief. A `CheckpointManager` is still called on every host."""
        return self._strategy._is_chief

    @property
    def should_save_summary(self) -> bool:
        """True on the chief."""
        return self._strategy._is_chief

    def reduce_to(
        self, reduce_op: ReduceOp | str, value: Any, destinations: Any, options: object = None
    ) -> Any:
        """Returns the reduced value as a `Mirrored` on the devices of `destinations`.

        Args:
            reduce_op: "sum", "mean", "min", "max" or "prod".
            value: A `PerReplica`, or a pytree of them.
            destinations: A Variable, a distributed value, an array or devices. It is not written.
            options: TensorFlow's communication options, which change nothing.
        """
        self._strategy._require_cross_replica("reduce_to")
        devices = self._devices_of(destinations)
        return self._copies(self._strategy.reduce(reduce_op, value, axis=None), devices)

    def batch_reduce_to(
        self,
        reduce_op: ReduceOp | str,
        value_destination_pairs: Iterable[tuple[Any, Any]],
        options: object = None,
    ) -> list[Any]:
        """Returns `reduce_to` of each pair, computed in one program.

        Args:
            reduce_op: "sum", "mean", "min", "max" or "prod".
            value_destination_pairs: Each value with its destinations.
            options: TensorFlow's communication options, which change nothing.
        """
        self._strategy._require_cross_replica("batch_reduce_to")
        pairs = [(value, self._devices_of(to)) for value, to in value_destination_pairs]
        reduced = self._strategy.reduce(reduce_op, [value for value, _ in pairs], axis=None)
        return [self._copies(total, devices) for total, (_, devices) in zip(reduced, pairs)]

    def broadcast_to(self, tensor: Any, destinations: Any) -> Any:
        """Returns `tensor` as a `Mirrored` on the devices of `destinations`.

        Args:
            tensor: An array or a pytree of arrays.
            destinations: A Variable, a distributed value, an array or devices. It is not written.
        """
        self._strategy._require_cross_replica("broadcast_to")
        return self._copies(tensor, self._devices_of(destinations))

    def _devices_of(self, destinations: Any) -> Sequence[Device]:
        if isinstance(destinations, Variable):
            owner = destinations._strategy
            return self.worker_devices[:1] if owner is None else owner.extended.parameter_devices
        if isinstance(destinations, Mirrored):
            return destinations._devices
        if destinations is None or isinstance(destinations, (PerReplica, jax.core.Tracer)):
            return self.worker_devices
        if isinstance(destinations, jax.Array):
            return sorted(destinations.sharding.addressable_devices, key=lambda d: d.id)
        is_list = isinstance(destinations, (list, tuple))
        return resolve_devices(destinations if is_list else [destinations])

    def _copies(self, tree: Any, devices: Sequence[Device]) -> Any:
        def mirror(leaf: Any) -> Any:
            if isinstance(leaf, IndexedSlices):
                return leaf
            array = jax.numpy.asarray(arrays.as_array(leaf, "The value"))
            if current.trace_state is not None or isinstance(array, jax.core.Tracer):
                return Mirrored(array, devices)
            if tuple(devices) == self.worker_devices:
                replicas = self._strategy._replicas
                return Mirrored(replicas.place(array, replicas.replicated), devices)
            local = array if array.is_fully_addressable else array.addressable_data(0)
            where = devices[0] if len(devices) == 1 else ReplicaMesh.over(devices).replicated
            return Mirrored(jax.device_put(local, where), devices)

        return jax.tree.map(
            mirror, tree, is_leaf=lambda x: arrays.is_number_list(x) or isinstance(x, IndexedSlices)
        )

    def update(
        self,
        var: Variable,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        group: bool = True,
    ) -> Any:
        """Returns `fn(var, *args, **kwargs)`, applied to every copy of `var`.

        Args:
            var: The Variable to write.
            fn: Writes to it, with no aggregation.
            args: Its further arguments, which must be the same on all replicas.
            kwargs: Its keyword arguments.
            group: With False, the result is a list with an entry for each local replica.
        """
        self._strategy._require_cross_replica("update")
        require_argument_list(args)
        if not isinstance(var, Variable):
            raise TypeError(f"`update` needs an `rx.Variable`, but got a {type(var).__name__}.")
        if results.has_own_copies(var):
            returned = self._strategy.run(_update_own_copy, (fn, var, args, kwargs or {}))
            result = var if returned is _THE_VARIABLE else returned
        else:
            result = self._update_once(self._devices_of(var)[0], fn, (var, *args), kwargs)
        return result if group else list(results.local_results(result))

    def _update_once(
        self,
        device: Device,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any] | None,
    ) -> Any:
        def as_one(leaf: Any) -> Any:
            if type(leaf) is PerReplica:
                raise ValueError(
                    "`update` got a PerReplica, so the copies would differ. Combine it first with "
                    "`strategy.extended.reduce_to`."
                )
            return leaf.__jax_array__() if isinstance(leaf, (MergeValue, Mirrored)) else leaf

        args, kwargs = jax.tree.map(
            as_one, (args, kwargs or {}), is_leaf=merge_values.is_whole_leaf
        )
        with entered(update_device=device):
            return fn(*args, **kwargs)

    def read_var(self, v: Variable) -> Any:
        """Returns a Variable's value.

        Args:
            v: The Variable. A sync-on-read one gives its aggregate.
        """
        self._strategy._require_cross_replica("read_var")
        return v.value

    def call_for_each_replica(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Returns `strategy.run(fn, args, kwargs)`.

        Args:
            fn: The step.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
        """
        return self._strategy.run(fn, args, kwargs)

    def colocate_vars_with(
        self, colocate_with_variable: Variable
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which new Variables go where the given one is.

        Args:
            colocate_with_variable: A Variable of this strategy, whose scope must be entered.
        """
        if current.strategy is not self._strategy._as_current:
            raise RuntimeError("`colocate_vars_with` must be called inside `strategy.scope()`.")
        if not self.variable_created_in_scope(colocate_with_variable):
            raise ValueError(
                f"`colocate_vars_with` needs a Variable of this strategy, but got "
                f"{colocate_with_variable!r:.80}. Make it inside `strategy.scope()`."
            )
        return entered(colocated_with=colocate_with_variable._storage)

    def value_container(self, value: Any) -> Any:
        """Returns the Variable that `value` was taken from.

        Args:
            value: A copy that `local_results` gave. Anything else is returned as it is.
        """
        return results.container_of(value)

    def variable_created_in_scope(self, v: object) -> bool:
        """Returns whether `v` was made in this strategy's scope.

        Args:
            v: A Variable.
        """
        return isinstance(v, Variable) and v._strategy is self._strategy._as_current


_THE_VARIABLE = object()


def _update_own_copy(
    fn: Callable[..., Any], var: Variable, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    assert current.replica is not None
    with entered(replica=None, merging=True, update_device=current.replica.devices[0]):
        result = fn(var, *args, **kwargs)
        return _THE_VARIABLE if result is var else result

"""`Variable`: state that steps read and write."""

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self, runtime_checkable

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import VariableAggregation, VariableSynchronization
from replicax.variables import partitioners, views
from replicax.variables.indexing import require_in_range
from replicax.variables.initial import InitialValue
from replicax.variables.layout import Layout
from replicax.variables.owner import NO_STRATEGY, StorageRequest, VariableOwner, current_owner
from replicax.variables.scatter_methods import ScatterMethods
from replicax.variables.settings import SettingOperators
from replicax.variables.storage import Update, VariableStorage
from replicax.variables.structure import Structure, checked_array
from replicax.variables.trace_state import active_trace

_ARRAY_ATTRIBUTES = frozenset(
    "T all any argmax argmin astype at flatten item mT max mean min prod ravel reshape "  # noqa: SIM905
    "squeeze std sum swapaxes tolist transpose var".split()
)


@runtime_checkable
class Stateful(Protocol):
    """Any object whose state is in Variables. With this one method it can be a checkpoint item.

    >>> class Counter:
    ...     def __init__(self):
    ...         self.count = rx.Variable(0)
    ...     def state_variables(self):
    ...         return {"count": self.count}
    >>> isinstance(Counter(), rx.Stateful)
    True
    """

    def state_variables(self) -> Mapping[str, Any]:
        """Names the object's state.

        Returns:
            Variables, other `Stateful` objects or pytrees of them, by their names in a checkpoint.
        """


def is_stateful(value: object) -> bool:
    """True for a Variable or a `Stateful`. It runs none of the value's own code."""
    return issubclass(type(value), Variable | Stateful)


class Variable(ScatterMethods, SettingOperators):
    """An array, or a pytree of arrays, that lives on the devices of the strategy in scope.

    Args:
        initial_value: An array or pytree, which is copied. A function of no arguments, or with
            `shape` a JAX initializer, runs on the devices, each making only its own shard. With
            `jax.ShapeDtypeStruct`s, nothing is allocated until you assign or restore a value.
        trainable: Whether an `Optimizer` may take it. By default true, unless it is sync-on-read.
        name: Used in messages.
        dtype: Converts the arrays. A 64-bit one needs `jax_enable_x64`, and warns without it.
        synchronization: `"auto"` or `"on_write"` keeps all copies equal. With `"on_read"` each
            replica has its own, and a read outside the step aggregates them.
        aggregation: `"sum"`, `"mean"` or `"only_first_replica"` combines the replicas' writes.
            With `"none"`, a mirrored Variable takes only values that are equal on all replicas.
        shape: The shape for an initializer.
        partitioner: Shards the arrays over the replicas; a pytree prefix gives one for each part.
            By default the strategy's `variable_partitioner`.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> with strategy.scope():
    ...     seen = rx.Variable(0, synchronization="on_read", aggregation="sum")
    >>> _ = strategy.run(lambda: seen.assign_add(1))
    >>> int(seen)
    4
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register_as_pytree(cls)

    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
        synchronization: VariableSynchronization | str | None = "auto",
        aggregation: VariableAggregation | str | None = "none",
        shape: Sequence[int] | None = None,
        partitioner: Any = None,
    ) -> None:
        if current.trace_state is not None:
            raise RuntimeError(
                "A Variable cannot be made inside `strategy.run` or `rx.function`, which run "
                "their Python code only once. Make it beforehand, inside `strategy.scope()`."
            )
        owner = current_owner()
        self._name = name or "Variable"
        self._synchronization = _synchronization_of(synchronization)
        aggregation = VariableAggregation("none" if aggregation is None else aggregation)
        if self._synchronization is VariableSynchronization.NONE:
            raise ValueError(
                "synchronization='none' would let the copies drift apart. Use 'on_write' for "
                "equal copies, or 'on_read' for one value on each replica."
            )
        on_read = self._synchronization is VariableSynchronization.ON_READ
        self._trainable = not on_read if trainable is None else bool(trainable)
        label = f"Variable {name!r}" if name else "the Variable"
        initial = InitialValue.of(initial_value, label, dtype, shape, owner._initializer_seeds)
        structure, leaves = initial.structure, initial.leaves
        _check_aggregation(aggregation, initial)
        if not name:
            single = structure.is_single and arrays.describe(leaves[0].shape, leaves[0].dtype)
            label = f"Variable({single or 'pytree'})"
        if on_read and partitioner is not None:
            raise ValueError(
                "A sync-on-read Variable is whole on each replica, so it cannot be sharded. "
                "Leave out `partitioner` or `synchronization`."
            )
        own = _for_each_array(partitioner, structure)
        given = (
            own if partitioner is not None or on_read else [owner._variable_partitioner] * len(own)
        )
        chosen = partitioners.choices_for(given, structure.plain_paths, leaves, name or "")
        if not structure.is_single:
            partitioners.report_unused_rules(*own)
        request = StorageRequest(label, initial, chosen, aggregation, on_read)
        self._attach(owner, structure, owner._create_storage(request))

    @staticmethod
    def _over(
        owner: VariableOwner, name: str, structure: Structure, storage: VariableStorage
    ) -> "Variable":
        """A Variable for the library's own state, whose storage is laid out already."""
        self = object.__new__(Variable)
        self._name, self._trainable = name, False
        self._synchronization = VariableSynchronization.AUTO
        self._attach(owner, structure, storage)
        return self

    def _attach(self, owner: VariableOwner, structure: Structure, storage: VariableStorage) -> None:
        self._strategy: Any = None if owner is NO_STRATEGY else owner
        self._structure, self._own_storage, self._label = structure, storage, storage.name
        owner._storages.add(storage)
        VariableStorage.variables_made += 1

    @property
    def _storage(self) -> VariableStorage:
        relocation = current.relocation
        return self._own_storage if relocation is None else self._own_storage.relocated(relocation)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the modules' names are gone, and there is nothing left to free.
        if not is_finalizing() and "_own_storage" in vars(self):
            self._own_storage.release()

    @property
    def name(self) -> str:
        """The name that messages use."""
        return self._name

    @property
    def distribute_strategy(self) -> Any:
        """The strategy in whose scope it was made, or None."""
        return self._strategy

    @property
    def trainable(self) -> bool:
        """Whether an `Optimizer` may take it."""
        return self._trainable

    @property
    def synchronization(self) -> VariableSynchronization:
        """When the replicas' copies are combined."""
        return self._synchronization

    @property
    def aggregation(self) -> VariableAggregation:
        """How the replicas' values are combined."""
        return self._storage.aggregation

    @property
    def shape(self) -> Any:
        """The logical shape, or a pytree of them."""
        return self._structure.build([x.shape for x in self._storage.layouts], with_static=False)

    @property
    def dtype(self) -> Any:
        """The dtype, or a pytree of them."""
        return self._structure.build([x.dtype for x in self._storage.layouts], with_static=False)

    @property
    def sharding(self) -> Any:
        """How the array, with any padding, lies on the devices; or a pytree of that.

        On parameter servers it is the task that holds each shard, such as `('ps 0', 'ps 1')`.
        """
        return self._structure.build(self._storage.public_shardings(), with_static=False)

    @property
    def value(self) -> Any:
        """The whole value. Later writes leave it alone.

        On several hosts, all must read a sharded or sync-on-read Variable together, and
        each gets the whole of it.
        """
        return self._handed_out(self._storage.read())

    @property
    def local(self) -> Any:
        """Like `value`, but inside a step it leaves sharded arrays in shards, for `rx.unshard`."""
        return self._handed_out(self._storage.read_local())

    def _handed_out(self, values: Sequence[Any]) -> Any:
        tree = self._structure.build(values)
        if current.trace_state is not None and not self._structure.is_single:
            active_trace().nnx_changes.watch(tree, self._storage)
        return tree

    @property
    def shards(self) -> list[jax.Array]:
        """The shards that the partitioner cut a single array into, in order."""
        self._single_layout("`shards`")
        return self._storage.read_shards()

    def _single_layout(self, what: str) -> Layout:
        if not self._structure.is_single:
            raise TypeError(
                f"{what} needs one array, but {self._label} holds a pytree. Use the leaves of "
                "`variable.value`, or make a Variable for each array."
            )
        return self._storage.layouts[0]

    def read_value(self) -> Any:
        """Reads the Variable.

        Returns:
            The same as `value`.
        """
        return self.value

    def numpy(self) -> Any:
        """Copies the value to the host.

        Returns:
            The pytree with NumPy arrays. Random keys stay JAX arrays.
        """
        return self._structure.build(self._storage.read_to_host())

    def assign(self, value: Any) -> Self:
        """Sets the value.

        Args:
            value: It has the Variable's structure and shapes.

        Returns:
            This Variable.
        """
        return self._write(value, None)

    def assign_add(self, delta: Any) -> Self:
        """Adds to the value.

        Args:
            delta: It has the Variable's structure and shapes.

        Returns:
            This Variable.
        """
        return self._write(delta, operator.add)

    def assign_sub(self, delta: Any) -> Self:
        """Subtracts from the value.

        Args:
            delta: It has the Variable's structure and shapes.

        Returns:
            This Variable.
        """
        return self._write(delta, operator.sub)

    def _write(self, value: Any, update: Update) -> Self:
        structure, label = self._structure, self._label
        entries = structure.match_value(value, "The value written", label)
        checked = [
            checked_array(entry, layout, f"The value written to {structure.label(label, i)}")
            for i, (entry, layout) in enumerate(zip(entries, self._storage.layouts))
        ]
        self._storage.write(checked, update)
        if current.trace_state is not None:
            active_trace().nnx_changes.keep(value, self._storage)
        return self

    def __jax_array__(self) -> jax.Array:
        self._single_layout("This operation")
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._single_layout("This operation")
        return np.asarray(self.numpy(), dtype=dtype)

    def __getitem__(self, key: Any) -> Any:
        if not self._structure.is_single:
            return self.value[key]
        require_in_range(key, self.shape, self._label)
        return self._storage.read_item(key)

    def __iter__(self) -> Any:
        return iter(self.value)

    def __len__(self) -> int:
        if self._structure.is_single and not self.shape:
            raise TypeError(f"{self._label} is a scalar, so it has no length.")
        return self.shape[0] if self._structure.is_single else len(self.shape)

    def __getattr__(self, name: str) -> Any:
        structure = vars(self).get("_structure")
        if structure is not None:
            if structure.is_single and name in ("ndim", "size"):
                return len(self.shape) if name == "ndim" else math.prod(self.shape)
            root = structure.treedef.node_data()
            if name in (getattr(root[0], "_fields", ()) if root else _ARRAY_ATTRIBUTES):
                return getattr(self.value, name)
        raise AttributeError(f"A Variable has no attribute {name!r}. Did you mean `.value.{name}`?")

    def _refuse_in_place(self, _: Any) -> NoReturn:
        raise TypeError(
            "`+=` and its kin would replace the name and leave the Variable as it was. Use "
            "`assign`, `assign_add` or `assign_sub`."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_in_place

    def __reduce__(self) -> Any:
        raise TypeError(
            f"{self._label} lives on devices or servers and cannot be pickled or copied. Use "
            "`variable.numpy()`, `rx.Variable(variable.value)` or an `rx.CheckpointManager`."
        )

    def __repr__(self) -> str:
        name = "" if self._name == "Variable" else f"{self._name!r}, "
        held = views.contents(self._structure, self._storage.layouts)
        return f"Variable({name}{held}, {self._storage.describe_placement()})"

    def _repr_html_(self) -> str | None:
        return self._storage.html(self._name, self._structure)


def _synchronization_of(given: VariableSynchronization | str | None) -> VariableSynchronization:
    return VariableSynchronization("auto" if given is None else given)


def _check_aggregation(aggregation: VariableAggregation, initial: InitialValue) -> None:
    for leaf in initial.leaves:
        no_mean = not arrays.is_inexact(leaf.dtype)
        no_sum = arrays.is_key(leaf.dtype) or leaf.dtype == bool
        if {"MEAN": no_mean, "SUM": no_sum}.get(aggregation.name):
            raise ValueError(
                f"{leaf.dtype} cannot hold the {aggregation.name} of the replicas' values. Use a "
                "float `dtype`, or aggregation='only_first_replica'."
            )


def _for_each_array(given: Any, structure: Structure) -> list[partitioners.Partitioner | None]:
    """The partitioner of each array, from one for all or from a pytree prefix."""
    prefix, prefix_def = jax.tree.flatten(given, is_leaf=lambda node: node is None)
    for partitioner in prefix:
        partitioners.require_partitioner(partitioner, "partitioner")
    try:
        parts = prefix_def.flatten_up_to(structure.build(range(len(structure.paths))))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"`partitioner` is not a pytree prefix of the initial value. Give one "
            f"partitioner, or one (or None) for each part of the value. {str(error)[:300]}"
        ) from None
    each = [p for p, part in zip(prefix, parts) for _ in jax.tree.leaves(part)]
    return structure.of_arrays(each)


def _register_as_pytree(cls: type[Variable]) -> None:
    """JAX functions then see the value. It does not turn back into a Variable."""
    jax.tree_util.register_pytree_node(
        cls, lambda variable: ((variable.value,), None), lambda _, children: next(iter(children))
    )


_register_as_pytree(Variable)


def create_mirrored_variable(
    strategy: Any, initial_value: Any, **variable_options: Any
) -> Variable:
    """Makes a Variable with a copy on each of the strategy's replicas, whatever its partitioner.

    Args:
        strategy: The strategy that owns it.
        initial_value: As for `Variable`.
        **variable_options: The other arguments of `Variable`.

    Returns:
        A mirrored Variable, or a sync-on-read one if `synchronization` says so.
    """
    variable_options.setdefault("partitioner", partitioners.FixedShardsPartitioner(1))
    synchronization = _synchronization_of(variable_options.get("synchronization"))
    if synchronization is VariableSynchronization.ON_READ:
        del variable_options["partitioner"]
    with strategy.scope():
        return Variable(initial_value, **variable_options)

"""`Variable`: state that steps read and write."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import jax
import numpy as np

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.context import current
from replicax.core.enums import VariableAggregation, VariableSynchronization
from replicax.core.hosts import Hosts
from replicax.core.mesh import ReplicaMesh
from replicax.core.operators import ArrayOperators
from replicax.variables import access, conversions, partitioners, rows, views
from replicax.variables.initial import InitialValue
from replicax.variables.layout import Layout, plan_layout
from replicax.variables.shard import Shard
from replicax.variables.storage import VariableStorage
from replicax.variables.structure import Structure, checked_array

# How a Variable's arrays would lie on any replicas, or with None, outside any strategy.
Plan: TypeAlias = Callable[[ReplicaMesh | None], Sequence[Layout]]

_ARRAY_ATTRIBUTES = frozenset(
    "T all any argmax argmin astype at flatten item mT max mean min ndim prod ravel reshape size "  # noqa: SIM905
    "squeeze std sum swapaxes tolist transpose var".split()
)
_seeds_without_strategy = itertools.count()


class Stateful:
    """Something whose state is in Variables. A step is traced again if one is replaced."""


class Variable(ArrayOperators, Stateful):
    """An array, or a pytree of arrays, that lives on the devices of the strategy in scope.

    Args:
        initial_value: An array or pytree, which is copied. A function of no arguments, or with
            `shape` a JAX initializer, runs on the devices, each making only its own shard. With
            `jax.ShapeDtypeStruct`s, nothing is allocated until you assign or restore a value.
        trainable: Whether an `Optimizer` may take it. By default true, unless it is sync-on-read.
        name: Used in messages.
        dtype: Converts the arrays.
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

    def __new__(cls, *args: Any, **kwargs: Any) -> "Variable":
        chosen = current.strategy._variable_class if current.strategy and cls is Variable else cls
        return object.__new__(chosen)

    def __init_subclass__(cls) -> None:
        _register_as_pytree(cls)

    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
        synchronization: VariableSynchronization | str = "auto",
        aggregation: VariableAggregation | str = "none",
        shape: Sequence[int] | None = None,
        partitioner: Any = None,
    ) -> None:
        self._describe(trainable, name, synchronization, aggregation)
        strategy = self._strategy
        seeds = strategy._initializer_seeds if strategy else _seeds_without_strategy
        initial = InitialValue.of(initial_value, self._label, dtype, shape, seeds)
        self._check_aggregation(initial)
        self._structure = initial.structure
        chosen, shapes = self._partitioners(partitioner), [x.shape for x in initial.leaves]
        paths = initial.structure.paths
        self._allocate(initial, partitioners.sparing_stacked_layers(chosen, paths, shapes))

    # So that `help` and notebooks show the arguments.
    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]

    def _describe(
        self, trainable: bool | None, name: str | None, synchronization: Any, aggregation: Any
    ) -> None:
        if current.trace_state is not None:
            raise RuntimeError(
                "A Variable cannot be made inside `strategy.run` or `rx.function`, which run "
                "their Python code only once. Make it beforehand, inside `strategy.scope()`."
            )
        self._strategy = current.strategy
        self._name = name or "Variable"
        self._label = f"Variable {name!r}" if name else "the Variable"
        self._synchronization = VariableSynchronization(synchronization)
        self._aggregation = VariableAggregation(aggregation)
        if self._synchronization is VariableSynchronization.NONE:
            raise ValueError(
                "synchronization='none' would let the copies drift apart. Use 'on_write' for "
                "equal copies, or 'on_read' for one value on each replica."
            )
        on_read = self._synchronization is VariableSynchronization.ON_READ
        self._trainable = not on_read if trainable is None else bool(trainable)

    def _check_aggregation(self, initial: InitialValue) -> None:
        for leaf in initial.leaves:
            no_mean = not arrays.is_inexact(leaf.dtype)
            no_sum = arrays.is_key(leaf.dtype) or leaf.dtype == bool
            if {"MEAN": no_mean, "SUM": no_sum}.get(self._aggregation.name):
                raise ValueError(
                    f"{leaf.dtype} cannot hold the {self._aggregation.name} of the replicas' "
                    "values. Use a float `dtype`, or aggregation='only_first_replica'."
                )

    def _partitioners(self, given: Any) -> list[Any]:
        """The partitioner of each array."""
        structure, strategy = self._structure, self._strategy
        if self._synchronization is VariableSynchronization.ON_READ:
            if given is not None:
                raise ValueError(
                    "A sync-on-read Variable is whole on each replica, so it cannot be sharded. "
                    "Leave out `partitioner` or `synchronization`."
                )
        elif given is None and strategy is not None:
            given = strategy._variable_partitioner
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
        return [p for i, p in enumerate(each) if i not in structure.static_leaves]

    def _allocate(self, initial: InitialValue, chosen: Sequence[Any]) -> None:
        strategy = self._strategy
        per_replica = self._synchronization is VariableSynchronization.ON_READ and bool(
            strategy and strategy._has_copy_per_replica
        )
        types = [(tuple(leaf.shape), leaf.dtype) for leaf in initial.leaves]
        specs = [strategy._replicas.model_spec(x) if strategy else () for x in initial.leaves]

        def plan(replicas: ReplicaMesh | None) -> list[Layout]:
            if per_replica:
                return [Layout(*t, per_replica=True, model_spec=s) for t, s in zip(types, specs)]
            return [plan_layout(*t, p, replicas, s) for t, p, s in zip(types, chosen, specs)]

        storage = self._lay_out(plan)
        if initial.is_abstract:
            return
        hosts, leaves = storage.owner.hosts if storage.owner else Hosts(), initial.leaves
        if initial.compute is not None:
            if hosts.have_same(f"make {storage.job_name}", jaxprs.constants(initial.jaxpr)):
                storage.arrays = conversions.computed(initial.compute, storage)
                return
            # Each host has its own seed, so only the chief's result can count.
            leaves = jax.jit(initial.compute)() if hosts.index == 0 else leaves
        access.require_no_bare_jit(self._label)
        leaves = hosts.from_chief(storage.job_name, leaves)
        storage.arrays = [
            conversions.stored_from(x, lay, storage) for x, lay in zip(leaves, storage.layouts)
        ]

    def _lay_out(self, plan: Plan) -> VariableStorage:
        """Gives the Variable an empty storage on its strategy's replicas."""
        strategy = self._strategy
        owner, home = (strategy._replicas, strategy._parameter_device) if strategy else (None, None)
        layouts = plan(owner if home is None else None)
        if self._label == "the Variable":
            single = self._structure.is_single
            held = arrays.describe(layouts[0].shape, layouts[0].dtype) if single else "pytree"
            self._label = f"Variable({held})"
        self._plan = plan
        self._storage = VariableStorage(self._label, layouts, owner, home)
        if strategy is not None:
            strategy._variables[id(self)] = self
        return self._storage

    @classmethod
    def _with_plan(cls, strategy: Any, name: str, structure: Structure, plan: Plan) -> "Variable":
        """An empty Variable for the library's own state, laid out by `plan`."""
        self = object.__new__(cls)
        self._describe(False, name, "auto", "none")
        self._strategy, self._structure = strategy, structure
        self._lay_out(plan)
        return self

    def __del__(self) -> None:
        if "_storage" in vars(self):
            self._storage.release()

    @property
    def name(self) -> str:
        return self._name

    @property
    def trainable(self) -> bool:
        return self._trainable

    @property
    def synchronization(self) -> VariableSynchronization:
        return self._synchronization

    @property
    def aggregation(self) -> VariableAggregation:
        return self._aggregation

    @property
    def shape(self) -> Any:
        """The logical shape, or a pytree of them."""
        return self._for_each_layout(lambda layout: layout.shape)

    @property
    def dtype(self) -> Any:
        """The dtype, or a pytree of them."""
        return self._for_each_layout(lambda layout: layout.dtype)

    @property
    def sharding(self) -> Any:
        """How the array, with any padding, lies on the devices; or a pytree of that."""
        storage = self._storage
        if (replicas := storage.replicas) is not None:
            return self._for_each_layout(lambda layout: layout.sharding(replicas))
        held = [x.sharding for x in storage.arrays] if storage.arrays else storage.shardings()
        return self._structure.build(held, with_static=False)

    def _for_each_layout(self, fn: Callable[[Layout], Any]) -> Any:
        return self._structure.build([fn(x) for x in self._storage.layouts], with_static=False)

    @property
    def value(self) -> Any:
        """The whole value. Later writes leave it alone.

        On several hosts, all must read a sharded or sync-on-read Variable together, and
        each gets the whole of it.
        """
        return self._structure.build(access.read(self._storage, self._aggregation))

    @property
    def local(self) -> Any:
        """Like `value`, but inside a step it leaves sharded arrays in pieces, for `rx.unshard`."""
        storage = self._storage
        if not access.in_step() or not any(layout.split for layout in storage.layouts):
            return self.value
        pairs = zip(access.stored_arrays(storage), storage.layouts)
        return self._structure.build(
            [Shard.of(x, lay.split) if lay.split else x for x, lay in pairs]
        )

    @property
    def shards(self) -> list[jax.Array]:
        """The pieces that the partitioner cut a single array into, in order."""
        layout = self._single_layout("`shards`")
        if layout.num_shards == 1:
            return [self.value]
        sizes = arrays.balanced_sizes(layout.shape[layout.shard_axis], layout.num_shards)
        return [
            rows.read_range(self._storage, layout.shard_axis, end - size, size)
            for size, end in zip(sizes, itertools.accumulate(sizes))
        ]

    def _single_layout(self, what: str) -> Layout:
        if not self._structure.is_single:
            raise TypeError(
                f"{what} needs one array, but {self._label} holds a pytree. Use the leaves of "
                "`variable.value`, or make a Variable for each array."
            )
        return self._storage.layouts[0]

    def _lookup(self, ids: Any) -> jax.Array:
        return rows.look_up(self._storage, self._aggregation, ids)

    def read_value(self) -> Any:
        """The same as `value`."""
        return self.value

    def numpy(self) -> Any:
        """A copy of the value on the host. Random keys stay JAX arrays."""
        return self._structure.build(access.read_to_host(self._storage, self._aggregation))

    def assign(self, value: Any) -> Self:
        """Sets the value, which must have the Variable's structure and shapes."""
        return self._write(value, None)

    def assign_add(self, delta: Any) -> Self:
        """Adds `delta` to the value."""
        return self._write(delta, operator.add)

    def assign_sub(self, delta: Any) -> Self:
        """Subtracts `delta` from the value."""
        return self._write(delta, operator.sub)

    def _write(self, value: Any, update: access.Update) -> Self:
        structure, label = self._structure, self._label
        entries = structure.match(value, "The value written", label)
        checked = [
            checked_array(entry, layout, f"The value written to {structure.label(label, i)}")
            for i, (entry, layout) in enumerate(zip(entries, self._storage.layouts))
        ]
        access.write(self._storage, self._aggregation, checked, update)
        return self

    def __jax_array__(self) -> jax.Array:
        self._single_layout("This operation")
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._single_layout("This operation")
        return np.asarray(self.numpy(), dtype=dtype)

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __iter__(self) -> Any:
        return iter(self.value)

    def __len__(self) -> int:
        return len(self.value)

    def __getattr__(self, name: str) -> Any:
        structure = vars(self).get("_structure")
        if structure is not None:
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
            f"{self._label} lives on this process's devices and cannot be pickled or copied. Use "
            "`variable.numpy()`, `rx.Variable(variable.value)` or an `rx.CheckpointManager`."
        )

    def _placement(self) -> str:
        return views.placement(self._storage)

    def __repr__(self) -> str:
        name = "" if self._name == "Variable" else f"{self._name!r}, "
        held = views.contents(self._structure, self._storage.layouts)
        return f"Variable({name}{held}, {self._placement()})"

    def _repr_html_(self) -> str | None:
        if not jax_compat.is_eager():
            return None
        return views.variable_html(self._name, self._structure, self._storage)


def _register_as_pytree(cls: type[Variable]) -> None:
    """JAX functions then see the value. It does not turn back into a Variable."""
    jax.tree_util.register_pytree_node(
        cls, lambda variable: ((variable.value,), None), lambda _, children: next(iter(children))
    )


_register_as_pytree(Variable)


def create_mirrored_variable(
    strategy: Any, initial_value: Any, **variable_options: Any
) -> Variable:
    """A Variable with a copy on each of the strategy's replicas, whatever its partitioner.

    It is mirrored, or sync-on-read if `synchronization` says so.
    """
    variable_options.setdefault("partitioner", partitioners.FixedShardsPartitioner(1))
    synchronization = VariableSynchronization(variable_options.get("synchronization", "auto"))
    if synchronization is VariableSynchronization.ON_READ:
        del variable_options["partitioner"]
    with strategy.scope():
        return Variable(initial_value, **variable_options)

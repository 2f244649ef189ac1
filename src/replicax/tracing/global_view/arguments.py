"""Sorts the arguments of a `strategy.jit` step into batches, other arrays and static values."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from replicax.core.host_columns import CommonName, HostColumn
from replicax.core.jax_compat import shardings_to_compare
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, sharding_of
from replicax.core.state_tree import StateTree, is_equinox_module
from replicax.core.values import PerReplica, ReplicaSpec
from replicax.tracing.arguments import Arguments, Shared, Static
from replicax.variables.variable import Variable, is_stateful

_avals = operator.attrgetter("aval")
_interned = functools.cache(Shared)
_NNX_OBJECT = Static(object, "an NNX object")


class Selection(NamedTuple):
    """Some of a function's parameters, by position and by name, since a call may use either."""

    numbers: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        what: str,
        numbers: int | Iterable[int] | None,
        names: str | Iterable[str] | None,
    ) -> "Selection":
        numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        names = {names} if isinstance(names, str) else set(names or ())
        if not all(type(n) is int for n in numbers) or not all(type(n) is str for n in names):
            raise TypeError(f"`{what}_argnums` takes ints, and `{what}_argnames` takes strings.")
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            return cls(frozenset(numbers), frozenset(names))
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        kinds, count = {p.kind for p in parameters}, len(positional)
        unknown: list[Any] = []
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [n for n in numbers if not -count <= n < count]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += names - {p.name for p in parameters}
        if unknown:
            raise ValueError(
                f"The step has no parameter {unknown[0]!r} to make {what}. Its parameters are "
                f"{[p.name for p in parameters]}."
            )
        names |= {positional[n] for n in numbers if 0 <= n < count}
        numbers |= {i for i, name in enumerate(positional) if name in names}
        return cls(frozenset(numbers), frozenset(names))

    def after_self(self) -> "Selection":
        """The same parameters of a bound method, as its function counts them."""
        return self._replace(numbers=frozenset(n + 1 if n >= 0 else n for n in self.numbers))

    def has(self, key: int | str, num_args: int) -> bool:
        if isinstance(key, str):
            return key in self.names
        return key in self.numbers or key - num_args in self.numbers


@dataclasses.dataclass
class Frozen:
    """Makes one static leaf of an argument, whatever it holds."""

    value: Any


def freeze(
    static: Selection, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    if not (static.numbers or static.names):
        return args, kwargs
    return (
        tuple(Frozen(x) if static.has(i, len(args)) else x for i, x in enumerate(args)),
        {name: Frozen(x) if static.has(name, 0) else x for name, x in kwargs.items()},
    )


class _Sorting(NamedTuple):
    """What was worked out for one call, and holds for all calls whose leaves have these types."""

    types: list[type]
    device_arrays_at: list[int]
    avals: list[Any]
    shardings: list[Any]
    others: list[tuple[int, bool]]  # Each other leaf's number, and whether a number is static.
    arrays_at: list[int]


class GlobalArguments(Arguments):
    """One call's arguments. Arrays keep their shardings, and NNX objects give their arrays."""

    __slots__ = ("_sorting", "form", "is_donated", "replicas", "state", "to_place")

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        replicas: ReplicaMesh,
        donated: Selection,
        numbers_are_static: bool = False,
    ) -> None:
        self.replicas, self.has_columns = replicas, False
        self.state = state = StateTree.of((args, kwargs), lambda x: isinstance(x, Variable))
        self.leaves, self.form, self.tree = state.leaves, state.form, state.form.outer
        paths, modules = state.paths(), state.enclosing(is_equinox_module)
        # `eqx.filter_jit` makes all that is no array static. `jax.jit` and `nnx.jit` do not.
        filters = any(module is not None for module in modules)
        keys = [path[1].key if path[0].idx else path[1].idx for path in paths]
        self.is_donated = [donated.has(key, len(args)) for key in keys]
        with_modules = {key for key, module in zip(keys, modules) if module is not None}
        kinds, found, on_devices, others = [], {}, [], []
        for index, (leaf, path, module) in enumerate(zip(self.leaves, paths, modules)):
            # `eqx.filter_grad` would train a traced float in a model that is a list or a dict.
            is_in_model = keys[index] in with_modules and type(leaf) in (float, complex)
            is_setting = numbers_are_static or module is not None or is_in_model
            kind, array = self._sort(leaf, index, is_setting)
            if isinstance(kind, Static) and kind is not _NNX_OBJECT and module is None:
                self._require_static(leaf, index, is_bare=len(path) == 2 and not filters)
            if array is not None:
                found[index] = array
            if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
                on_devices.append(index)
            else:
                others.append((index, is_setting))
            kinds.append(kind)
        self.kinds, self.arrays = tuple(kinds), list(found.values())
        self.signature = (self.form, self.kinds)
        self.to_place = [
            number
            for number, (index, x) in enumerate(found.items())
            if isinstance(kind := kinds[index], Shared) and sharding_of(x) != kind.sharding
        ]
        held = [self.leaves[i] for i in on_devices]
        types, avals = list(map(type, self.leaves)), list(map(_avals, held))
        shardings = shardings_to_compare(held)
        self._sorting = _Sorting(types, on_devices, avals, shardings, others, list(found))

    def _sort(self, leaf: Any, index: int, is_setting: bool) -> tuple[Any, Any]:
        """The leaf's kind, and its array if it has one."""
        if type(leaf) is PerReplica:
            return leaf._spec.on(self.replicas), leaf._array
        if type(leaf) is Frozen:
            return self._static(leaf.value, index), None
        if index in self.form.objects_at:
            return _NNX_OBJECT, None
        if is_setting and type(leaf) in (int, float, complex):
            return self._static(leaf, index), None
        kind, array = self._classify(leaf, index)
        if array is None:
            return kind, None
        sharding = _kept_sharding(self.replicas, sharding_of(leaf))
        donated = self.is_donated[index]
        return _interned(kind.shape, kind.dtype, kind.weak_type, None, sharding, donated), array

    def _require_static(self, leaf: Any, index: int, is_bare: bool) -> None:
        """Refuses what `jax.jit` would, and objects that could change with nobody noticing."""
        if isinstance(leaf, Frozen | bool | HostColumn | CommonName) or is_stateful(leaf):
            return
        if is_bare or (type(leaf).__hash__ is object.__hash__ and not callable(leaf)):
            raise TypeError(
                f"The argument {self.path(index)} is a {type(leaf).__name__}, which is no array "
                "and is not static. Make it a pytree of arrays, or name the argument in "
                "`static_argnums` or `static_argnames` of `strategy.jit`."
            )

    def template(self) -> "GlobalArguments":
        """A copy that holds no argument, for `again`."""
        copy = self._copy()
        copy.leaves = copy.arrays = []
        del copy.state
        return copy

    def again(self, args: Sequence[Any], kwargs: dict[str, Any]) -> "GlobalArguments | None":
        """Another call's arguments, if they are of the same kinds. No Python runs for an array."""
        known, form = self._sorting, self.form
        try:
            leaves = form.outer.flatten_up_to((args, kwargs))
        except (ValueError, TypeError):
            return None
        if list(map(type, leaves)) != known.types[: len(leaves)]:
            return None
        state = StateTree(form.outer, leaves, form.objects_at)
        leaves = state.leaves
        if form.objects_at and (state.form != form or list(map(type, leaves)) != known.types):
            return None
        held = [leaves[i] for i in known.device_arrays_at]
        if list(map(_avals, held)) != known.avals or shardings_to_compare(held) != known.shardings:
            return None
        new = self._copy()
        new.state, new.leaves, values = state, leaves, list(leaves)
        for index, is_setting in known.others:
            kind, values[index] = new._sort(leaves[index], index, is_setting)
            if kind != self.kinds[index]:
                return None
        new.arrays = [values[i] for i in known.arrays_at]
        return new

    def _copy(self) -> "GlobalArguments":
        new = object.__new__(GlobalArguments)
        for name in (*Arguments.__slots__, *GlobalArguments.__slots__):
            setattr(new, name, getattr(self, name, None))
        return new

    @property
    def arrays_at(self) -> list[int]:
        """The number of each array among the leaves."""
        return self._sorting.arrays_at

    @property
    def has_equinox_numbers(self) -> bool:
        """Whether Python numbers are traced that `eqx.filter_jit` would have made static."""
        modules = self.state.enclosing(is_equinox_module)
        return any(module is not None for module in modules) and any(
            type(self.leaves[i]) in (int, float) for i in self.arrays_at
        )

    def is_batch(self, kind: Shared | ReplicaSpec) -> bool:
        """With one replica a batch is a plain array, which only its sharding's spec marks."""
        replicas = self.replicas
        return isinstance(kind, ReplicaSpec) or (
            replicas.size == 1 and kind.sharding == replicas.split
        )

    def path(self, index: int) -> str:
        path = self.state.paths()[index]
        return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])

    def leaves_with(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves as the step sees them."""
        leaves = [leaf.value if type(leaf) is Frozen else leaf for leaf in self._with_stand_ins()]
        for index, array in zip(self.arrays_at, arrays, strict=True):
            leaves[index] = array
        return leaves


@cached_per_mesh
def _kept_sharding(replicas: ReplicaMesh, given: jax.sharding.Sharding | None) -> NamedSharding:
    """The sharding with which an array enters the program: its own, if it is on these devices."""
    if not isinstance(given, NamedSharding) or not any(given.spec):
        return replicas.replicated
    mesh = given.mesh
    if isinstance(mesh, Mesh) and list(mesh.devices.flat) == list(replicas.mesh.devices.flat):
        automatic = (AxisType.Auto,) * len(mesh.axis_names)
        return given.update(mesh=Mesh(mesh.devices, mesh.axis_names, axis_types=automatic))
    return replicas.replicated

"""Splits a call's arguments into arrays, which are traced, and all else, which is static."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.host_columns import ColumnStandIn, HostColumn
from replicax.core.shape_assignment import ShapeAssignment, ShapeSet, classify
from replicax.core.state_tree import StateTree
from replicax.core.values import Mirrored, PerReplica, ReplicaSpec
from replicax.variables.trace_state import active_trace
from replicax.variables.variable import Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """The type of an array that goes whole to every replica. Equal types are one object."""

    shape: Shape
    dtype: Any
    weak_type: bool
    spec: Any  # Its PartitionSpec, if it is sharded over a mesh of several axes.
    sharding: jax.NamedSharding | None = None  # Under `strategy.jit`, the one that it keeps.
    is_donated: bool = False

    def __str__(self) -> str:
        return arrays.describe(self.shape, self.dtype)


_shared = functools.cache(Shared)
_shared_by_aval: dict[Any, Shared] = {}


@dataclasses.dataclass(frozen=True)
class Static:
    """A static argument. The type keeps True apart from 1."""

    type: type
    value: Any

    def __str__(self) -> str:
        return f"{self.value() if isinstance(self.value, weakref.ref) else self.value!r:.60}"


# One kind for all columns of strings, so that new strings compile nothing.
_HOST_COLUMN = Static(HostColumn, "a host column")


class UnevenKinds(NamedTuple):
    """The kinds of a call's arguments, with a `ShapeSet` for each uneven one, and who has which."""

    kinds: tuple[Any, ...]
    assignment: ShapeAssignment

    @property
    def array_kinds(self) -> list[Any]:
        return [kind for kind in self.kinds if not isinstance(kind, Static)]

    @property
    def classes(self) -> list[tuple[Shape, ...]]:
        """For each shape class, the shapes of the uneven arguments."""
        return list(zip(*(kind.by_class for kind in self.kinds if isinstance(kind, ShapeSet))))


def _is_variable(node: Any) -> bool:
    return isinstance(node, Variable)


class Arguments:
    """One call's arguments: the `arrays` to pass, and a hashable `signature` for the rest."""

    __slots__ = ("arrays", "has_columns", "kinds", "leaves", "signature", "tree")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> None:
        self.leaves, self.tree = jax.tree_util.tree_flatten((args, kwargs or None), _is_variable)
        self.has_columns = False
        found: list[Any] = []
        kinds: list[Any] = []
        kind: Any
        for leaf in self.leaves:
            if type(leaf) is PerReplica:
                kind, array = leaf._spec, leaf._array
            elif (kind := _shared_by_aval.get(getattr(leaf, "aval", None))) is not None:
                array = leaf
            else:
                kind, array = self._classify(leaf, len(kinds))
            kinds.append(kind)
            if array is not None:
                found.append(array)
        self.arrays = found
        self.kinds = tuple(kinds)
        self.signature: tuple[Hashable, tuple[Any, ...]] = (self.tree, self.kinds)

    def _classify(self, leaf: Any, index: int) -> tuple[Any, Any]:
        if type(leaf) in (int, float, complex):
            if type(leaf) is int and abs(leaf) >= 2**31:
                arrays.as_array(leaf, f"The argument {self.path(index)}")
            return _shared((), jax.dtypes.canonicalize_dtype(type(leaf)), True, None), leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return _shared(leaf.shape, leaf.dtype, leaf.weak_type, None), leaf
        if isinstance(leaf, jax.Array):
            aval: Any = jax.typeof(leaf)
            if len(aval.sharding.mesh.axis_names) > 1:
                sharding = None if isinstance(leaf, jax.core.Tracer) else leaf.sharding
                spec = getattr(sharding, "spec", ())
                return _shared(
                    aval.shape, aval.dtype, aval.weak_type, spec if any(spec) else None
                ), leaf
            _shared_by_aval[aval] = _shared(aval.shape, aval.dtype, aval.weak_type, None)
            return _shared_by_aval[aval], leaf
        if hasattr(type(leaf), "__array__") and not isinstance(leaf, (Variable, str)):
            array = np.asarray(leaf)
            is_plain = isinstance(leaf, np.generic) or type(leaf) is np.ndarray
            if not is_plain or array.dtype not in arrays.CANONICAL_DTYPES:
                array = arrays.as_array(leaf, f"The argument {self.path(index)}")
            # JAX may read host memory after the call has returned, when the caller refills it.
            return _shared(array.shape, array.dtype, False, None), array.copy()
        return self._static(leaf, index), None

    def _static(self, leaf: Any, index: int) -> Static:
        if type(leaf) is HostColumn:
            self.has_columns = True
            return _HOST_COLUMN
        if isinstance(leaf, Iterator):
            raise TypeError(
                f"The argument {self.path(index)} is an iterator, and a compiled step would see "
                "its first item for ever. Pass `next(iterator)`, or use `strategy.run_steps`."
            )
        try:
            hash(leaf)
        except TypeError:
            raise TypeError(
                f"The argument {self.path(index)} is a {type(leaf).__name__}, which is neither an "
                "array nor hashable. Make it a pytree of arrays or a frozen dataclass, or close "
                "over it."
            ) from None
        if type(leaf).__hash__ is object.__hash__ and hasattr(leaf, "__weakref__"):
            return Static(type(leaf), weakref.ref(leaf))  # The cache must not keep it alive.
        return Static(type(leaf), leaf)

    @property
    def array_kinds(self) -> list[Any]:
        return [kind for kind in self.kinds if not isinstance(kind, Static)]

    def uneven(self) -> UnevenKinds | None:
        """None if all replicas have the same shapes."""
        specs = [x for x in self.kinds if isinstance(x, ReplicaSpec) and not x.is_even]
        if not specs:
            return None
        shape_sets, assignment = classify(specs)
        by_spec = dict(zip(map(id, specs), shape_sets))
        return UnevenKinds(tuple(by_spec.get(id(x), x) for x in self.kinds), assignment)

    def path(self, index: int) -> str:
        """Names leaf `index` as the caller wrote it, such as `args[0]['x']`."""
        numbered = self.tree.unflatten(range(self.tree.num_leaves))
        path = jax.tree.flatten_with_path(numbered)[0][index][0]
        return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])

    def with_arrays(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The `args` and `kwargs`, with `values` in the place of the arrays."""
        remaining = iter(values)
        args, kwargs = self.tree.unflatten(
            leaf if isinstance(kind, Static) else next(remaining)
            for leaf, kind in zip(self._with_stand_ins(), self.kinds)
        )
        return args, kwargs or {}

    def _with_stand_ins(self) -> list[Any]:
        return [
            ColumnStandIn(i, self.path(i)) if type(leaf) is HostColumn else leaf
            for i, leaf in enumerate(self.leaves)
        ]

    def with_columns(self, result: Any) -> Any:
        """A program's result, with this call's host columns where it returned their stand-ins."""
        if not self.has_columns:
            return result
        state = StateTree.of(result, lambda x: isinstance(x, ColumnStandIn | Mirrored))
        return state.form.outer.unflatten(
            self.leaves[x.leaf_number] if type(x) is ColumnStandIn else x
            for x in state.leaves[: state.form.outer.num_leaves]
        )

    def for_trace(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Like `with_arrays`. The trace fails if its function loses a change to an NNX object."""
        args, kwargs = self.with_arrays(values)
        active_trace().nnx_changes.watch((args, kwargs))
        return args, kwargs

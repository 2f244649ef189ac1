"""The pytree around a Variable's arrays."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from replicax.core import arrays
from replicax.core.array_paths import without_box_keys
from replicax.core.operators import ArrayOperators
from replicax.core.state_tree import is_equinox_module
from replicax.core.values import PerReplica
from replicax.variables.layout import Layout, whole_shape_of
from replicax.variables.shard import Shard, step_replicas
from replicax.variables.ties import Ties

_ARRAY_LIKE = (*arrays.ARRAY_TYPES, jax.ShapeDtypeStruct, PerReplica)


def _numbers_are_arrays(tree: Any) -> Iterator[bool]:
    """For each leaf: False inside an Equinox module, where a Python number is a setting."""
    for node in jax.tree.leaves(tree, lambda x: arrays.is_number_list(x) or is_equinox_module(x)):
        if is_equinox_module(node):
            yield from (False for _ in jax.tree.leaves(node, arrays.is_number_list))
        else:
            yield True


@dataclasses.dataclass(frozen=True)
class Structure:
    """A pytree's shape, its leaves that are not arrays, and the path of each that is."""

    treedef: Any
    static_leaves: dict[int, Any]
    paths: tuple[Any, ...]
    ties: Ties | None = None  # A tied weight is one array, with the path of its first place.

    @classmethod
    def of(cls, tree: Any, *, keeps_ties: bool = False) -> tuple["Structure", list[Any]]:
        """The structure of `tree`, and its arrays as they were given."""
        leaves, treedef = jax.tree.flatten_with_path(tree, arrays.is_number_list)
        static, paths, found = {}, [], []
        ties = Ties.of(tree) if keeps_ties else None
        for index, ((path, leaf), convert) in enumerate(zip(leaves, _numbers_are_arrays(tree))):
            if ties and index in ties.leaves:
                continue
            is_number = isinstance(leaf, arrays.NUMBER_TYPES) or arrays.is_number_list(leaf)
            is_foreign_array = hasattr(leaf, "__array__") and not isinstance(leaf, type)
            if isinstance(leaf, _ARRAY_LIKE) or is_foreign_array or (is_number and convert):
                paths.append(path)
                found.append(leaf)
            else:
                static[index] = leaf
        return cls(treedef, static, tuple(paths), ties), found

    @property
    def is_single(self) -> bool:
        return self.paths == ((),)

    @property
    def plain_paths(self) -> list[Any]:
        """`paths` as users write them, with no key for the box that Flax puts round an array."""
        leaves = range(self.treedef.num_leaves)
        given = dict(zip(self.of_arrays(leaves), self.paths))
        return self.of_arrays(without_box_keys([given.get(i, ()) for i in leaves], self.treedef))

    def label(self, name: str, index: int) -> str:
        """Names array `index` of the Variable `name` in a message."""
        path = jax.tree_util.keystr(self.paths[index])
        return f"{name} at {path}" if path else name

    def build(self, values: Sequence[Any], *, with_static: bool = True) -> Any:
        """The pytree with `values` for its arrays.

        Without `with_static`, all else is None, and so are the later places of a tied weight.
        """
        remaining, ties = iter(values), self.ties
        static = self.static_leaves if with_static else dict.fromkeys(self.static_leaves)
        static = static | dict.fromkeys(ties.leaves) if ties else static
        count = self.treedef.num_leaves
        tree = self.treedef.unflatten(
            [static[i] if i in static else next(remaining) for i in range(count)]
        )
        return ties.retied(tree) if ties and with_static else tree

    def match(self, tree: Any, what: str, name: str) -> list[Any]:
        """What a gradient has in the place of each array. A tied weight's places add up."""
        entries = self._entries(tree, what, name)
        if self.ties:
            self.ties.add_up(tree, entries)
        return self.of_arrays(entries)

    def match_value(self, tree: Any, what: str, name: str) -> list[Any]:
        """What a new value has in the place of each array. A tied weight's places must agree."""
        entries = self._entries(tree, what, name)
        if self.ties and (leaf := self.ties.first_conflict(entries)) is not None:
            index = self.of_arrays(range(len(entries))).index(leaf)
            raise ValueError(
                f"{what} has several arrays for {self.label(name, index)}, which is tied, and they "
                "may differ: `jax.tree.map` and `jax.grad` untie weights. Use an `rx.Optimizer`, "
                "change the module in place, or keep `nnx.state(model)` in the Variable."
            )
        return self.of_arrays(entries)

    def of_arrays(self, for_each_leaf: Sequence[Any]) -> list[Any]:
        """From something for each leaf of the pytree, that of each array."""
        tied = self.ties.leaves if self.ties else {}
        skipped = self.static_leaves.keys() | tied.keys()
        return [entry for i, entry in enumerate(for_each_leaf) if i not in skipped]

    def _entries(self, tree: Any, what: str, name: str) -> list[Any]:
        if isinstance(tree, ArrayOperators):
            tree = jax.tree.map(lambda leaf: leaf, tree)
        try:
            entries = self.treedef.flatten_up_to(tree)
            if self.is_single and isinstance(tree, dict):
                raise ValueError("Expected an array, got a dict.")
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{what} does not have the structure of {name}. Give the same pytree, "
                f"{str(self.treedef)[:300]}. {str(error)[:300]}"
            ) from None
        for index, static in self.static_leaves.items():
            entry = entries[index]
            if entry is not None and entry is not static and not _equal(entry, static):
                raise ValueError(
                    f"{what} has {entry!r:.60} where {name} holds {static!r:.60}, which is not "
                    "an array and cannot change. Make it an array when you make the Variable."
                )
        return entries


def _equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) and bool(a == b)


def dtype_kind(dtype: Any) -> int:
    """Orders dtypes so that converting to a lower kind loses more than precision."""
    kinds: Any = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))


def checked_array(value: Any, layout: Layout, what: str) -> Any:
    """`value` with the shape and dtype of `layout`, or an error that names `what`."""
    if type(value) is PerReplica:
        raise ValueError(
            f"{what} is a PerReplica, so the Variable's copies would differ. Combine it first "
            "with `strategy.reduce`, or write it inside `strategy.run`."
        )
    if isinstance(value, Shard):
        step_replicas("assign")
        whole = whole_shape_of(value.shape, value.dims)
        if whole != layout.shape:
            raise ValueError(
                f"{what} is a shard of an array of shape {whole}, but the Variable's is "
                f"{layout.shape}. Call `rx.unshard` on it, and reshape that."
            )
        own = checked_array(value.array, Layout(value.shape, layout.dtype), what)
        return dataclasses.replace(value, array=own)
    array = arrays.as_array(value, what, canonical=False)
    has_key = arrays.is_key(array.dtype) or arrays.is_key(layout.dtype)
    if array.dtype != layout.dtype and (
        has_key or dtype_kind(array.dtype) > dtype_kind(layout.dtype)
    ):
        raise TypeError(
            f"{what} has dtype {array.dtype}, which {layout.dtype} cannot hold. Convert it first, "
            "or make the Variable with another `dtype`."
        )
    if array.shape != layout.shape:
        raise ValueError(
            f"{what} has shape {array.shape}, but the Variable's is {layout.shape}. Reshape or "
            "broadcast it first."
        )
    return arrays.as_array(array, what, layout.dtype)

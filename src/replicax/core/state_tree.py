"""A model's state as users hold it: a pytree in which NNX objects and Equinox modules may lie."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec
from jax.tree_util import KeyPath, PyTreeDef

from replicax.core import nnx_graph
from replicax.core.nnx_graph import NnxGraph


def is_equinox_module(node: object) -> bool:
    return any(cls.__module__.startswith("equinox.") for cls in type(node).__mro__)


def is_optax_state(node: object) -> bool:
    return isinstance(node, tuple) and type(node).__module__.startswith("optax.")


class TreeForm(NamedTuple):
    """All of a `StateTree` but its leaves."""

    outer: PyTreeDef
    objects_at: tuple[int, ...] = ()  # Which of the outer leaves are NNX objects.
    graphdef: Hashable = None
    inner: PyTreeDef | None = None  # That of the list of the NNX objects' values.

    def build_with_objects(self, leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The tree around these leaves, and the new NNX objects in it."""
        outer, objects = list(leaves[: self.outer.num_leaves]), []
        if self.inner is not None:
            values = self.inner.unflatten(leaves[len(outer) :])
            objects = nnx_graph.build_objects(self.graphdef, values)
            for index, made in zip(self.objects_at, objects):
                outer[index] = made
        return self.outer.unflatten(outer), objects

    def build(self, leaves: Sequence[Any]) -> Any:
        return self.build_with_objects(leaves)[0]


class StateTree:
    """A flattened tree. An NNX object is one leaf, and its arrays follow all the tree's own.

    Flattening an NNX object as a pytree would untie its shared weights, and could not write to it.
    An `nnx.State` is an ordinary pytree, as under `jax.jit`.
    """

    def __init__(
        self, outer: PyTreeDef, leaves: list[Any], objects_at: tuple[int, ...] = ()
    ) -> None:
        self.graph: NnxGraph | None = None
        self.leaves, self.form = leaves, TreeForm(outer)
        if objects_at:
            self.graph = NnxGraph([leaves[i] for i in objects_at])
            inner_leaves, inner = jax.tree.flatten(self.graph.values)
            self.leaves = leaves + inner_leaves
            self.form = TreeForm(outer, objects_at, self.graph.graphdef, inner)

    @classmethod
    def of(cls, tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> "StateTree":
        nnx, in_states = nnx_graph.loaded_nnx(), set[int]()

        def stops(node: Any) -> bool:
            if nnx and isinstance(node, nnx.State):
                in_states.update(map(id, jax.tree.leaves(node, nnx_graph.is_nnx_object)))
            return is_leaf(node) or (nnx_graph.is_nnx_object(node) and id(node) not in in_states)

        leaves, outer = jax.tree.flatten(tree, stops)
        objects_at = tuple(i for i, leaf in enumerate(leaves) if nnx_graph.is_nnx_object(leaf))
        return cls(outer, leaves, objects_at)

    def update(self, leaves: Sequence[Any]) -> Any:
        """The tree with these leaves. Its NNX objects are the same ones, written in place."""
        count, inner = self.form.outer.num_leaves, self.form.inner
        if self.graph and inner is not None:
            self.graph.update(dict(enumerate(inner.unflatten(leaves[count:]))))
        return self.form.outer.unflatten(leaves[:count])

    def value_numbers(self) -> list[int]:
        """For each leaf inside the NNX objects, which of the graph's values it belongs to."""
        values = [] if self.form.inner is None else self.form.inner.children()
        return [number for number, value in enumerate(values) for _ in range(value.num_leaves)]

    def paths(self) -> list[KeyPath]:
        paths = [path for path, _ in jax.tree.leaves_with_path(self._numbered())]
        if self.graph is not None:
            for (number, *rest), _ in jax.tree.leaves_with_path(self.graph.values):
                first, *inside = self.graph.paths[number.idx]
                start = paths[self.form.objects_at[int(first)]]
                paths.append((*start, *nnx_graph.key_path(tuple(inside)), *rest))
        return paths

    def enclosing(self, matches: Callable[[Any], bool]) -> list[Any]:
        """For each leaf, the outermost node round it that `matches`, or None."""
        nodes = jax.tree.leaves(self._numbered(), matches)
        found = [node if matches(node) else None for node in nodes for _ in jax.tree.leaves(node)]
        return found + [None] * (len(self.leaves) - len(found))

    def annotations(self) -> list[PartitionSpec | None]:
        """For each leaf, the spec that Flax's `with_partitioning` gave it."""
        boxes = self.enclosing(lambda node: nnx_graph.annotated_spec(node) is not None)
        if self.graph is not None:
            boxes[self.form.outer.num_leaves :] = map(
                self.graph.holders.__getitem__, self.value_numbers()
            )
        return list(map(nnx_graph.annotated_spec, boxes))

    def _numbered(self) -> Any:
        return self.form.outer.unflatten(range(self.form.outer.num_leaves))

"""Weights that NNX modules share, which flattening them as a pytree would make into two."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from replicax.core import arrays, nnx_graph


@dataclasses.dataclass(frozen=True)
class Ties:
    """Where a pytree has an NNX Variable for the second time, and where it had it first."""

    outline: PyTreeDef  # The pytree down to the NNX Variables.
    nodes: dict[int, int]  # By the numbers of the outline's leaves.
    leaves: dict[int, int]  # By the numbers of the whole pytree's leaves.
    node_of: dict[int, int]  # For each tied leaf, the outline's leaf that it lies in.

    @classmethod
    def of(cls, tree: Any) -> "Ties | None":
        """Only modules tie weights. A module or a `State` that is given twice asks for a copy."""
        if (nnx := nnx_graph.loaded_nnx()) is None:
            return None

        def is_node(node: object) -> bool:
            return isinstance(node, nnx.Variable) or arrays.is_number_list(node)

        keys: list[object] = []
        times_seen: collections.Counter[int] = collections.Counter()
        for part in jax.tree.leaves(tree, lambda x: is_node(x) or isinstance(x, nnx.Pytree)):
            times_seen[id(part)] += 1
            keys += [
                (id(x), times_seen[id(part)])
                if isinstance(x, nnx.Variable) and x is not part
                else object()
                for x in jax.tree.leaves(part, is_node)
            ]
        if len(set(keys)) == len(keys):
            return None
        found, outline = jax.tree.flatten(tree, is_node)
        ties, start, firsts = cls(outline, {}, {}, {}), 0, dict[object, tuple[int, int]]()
        for number, (key, node) in enumerate(zip(keys, found, strict=True)):
            count = len(jax.tree.leaves(node, arrays.is_number_list))
            first, first_start = firsts.setdefault(key, (number, start))
            if first != number:
                ties.nodes[number] = first
                for i in range(count):
                    ties.leaves[start + i] = first_start + i
                    ties.node_of.update({start + i: number, first_start + i: first})
            start += count
        return ties

    def retied(self, tree: Any) -> Any:
        """The tree with one NNX Variable in all places of each tie."""
        nodes = self.outline.flatten_up_to(tree)
        return self.outline.unflatten(nodes[self.nodes.get(i, i)] for i in range(len(nodes)))

    def add_up(self, tree: Any, entries: list[Any]) -> None:
        """Moves the gradient of each use of a weight to its first. `entries` is `tree`, flat."""
        nodes = self.outline.flatten_up_to(tree)
        counted = {(first, id(nodes[self.node_of[first]])) for first in self.leaves.values()}
        for leaf, first in self.leaves.items():
            use = first, id(nodes[self.node_of[leaf]])
            # Gradients that are tied themselves come from NNX, which has added them up.
            if use not in counted and entries[leaf] is not None:
                entries[first] = _sum(entries[first], entries[leaf])
            counted.add(use)

    def first_conflict(self, entries: Sequence[Any]) -> int | None:
        """A tied leaf for which another value is given in one of its other places."""
        pairs = self.leaves.items()
        return next((a for b, a in pairs if not _agree(entries[a], entries[b])), None)


def _agree(first: Any, second: Any) -> bool:
    if second is None or second is first:
        return True
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(a is b or _are_known_to_be_equal(a, b) for a, b in pairs)


def _are_known_to_be_equal(a: Any, b: Any) -> bool:
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    with jax.core.eval_context():
        if arrays.is_key(getattr(a, "dtype", float)):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        return np.array_equal(a, b, equal_nan=True)


def _sum(first: Any, second: Any) -> Any:
    if first is None or getattr(second, "dtype", None) == jax.dtypes.float0:
        return second
    if hasattr(first, "indices") or hasattr(second, "indices"):
        raise TypeError(
            "A tied weight has an `IndexedSlices` in one place and another gradient in another. "
            "Give it dense gradients, or None in all places but one."
        )
    return jax.tree.map(jnp.add, first, second)

"""Finds lists in a batch that seem to have an item for each row.

To JAX a list of arrays is a pytree, so each array is split along its own first axis. That is right
for `[images, labels]`, and wrong for a list of images. Only their number can tell the two apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.tree_util import PyTreeDef

from replicax.inputs.leaves import LeafType

# With nothing else in the batch, fewer arrays than this are taken for its columns.
_FEWEST_ROWS = 4


class RowList(NamedTuple):
    """A list whose items have one structure."""

    leaves: range  # Their numbers in the batch.
    length: int

    def has_equal_items(self, types: Sequence[LeafType]) -> bool:
        own = [types[i] for i in self.leaves]
        return own == own[: len(own) // self.length] * self.length


def nodes_of(tree: PyTreeDef) -> Iterator[tuple[PyTreeDef, int]]:
    """Each node, the outer ones first, with the number of its first leaf."""
    nodes = [(tree, 0)]
    for node, start in nodes:
        yield node, start
        for child in node.children():
            nodes.append((child, start))
            start += child.num_leaves


def row_lists(tree: PyTreeDef, types: Sequence[LeafType]) -> Iterator[RowList]:
    """The lists that are as long as other leaves, or that look like all of a batch's rows."""
    lists = [
        RowList(range(start, start + node.num_leaves), len(items))
        for node, start in nodes_of(tree)
        if len(items := node.children()) > 1
        and node.node_data()[0] is list
        and all(item == items[0] for item in items)
    ]
    for found in lists:
        shapes = [types[i][0] for i in found.leaves]
        inside = {i for each in lists if each.length == found.length for i in each.leaves}
        rows = {shape[0] for i, (shape, _) in enumerate(types) if shape and i not in inside}
        # A single value beside the arrays of each item is most likely a row's label.
        is_all_rows = not rows and (found.length >= _FEWEST_ROWS or not all(shapes))
        if any(shapes) and (found.length in rows or is_all_rows):
            yield found

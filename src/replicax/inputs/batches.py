"""Checks what a source yields, and takes a copy of it that the source cannot change."""

from typing import Any, TypeAlias

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from replicax.core import arrays
from replicax.core.context import warn
from replicax.inputs import containers, leaves
from replicax.inputs.row_lists import RowList, nodes_of, row_lists

# The shape and dtype of each leaf of a batch.
LeafTypes: TypeAlias = tuple[leaves.LeafType, ...]

_SAMPLE_BYTES = 256 << 10


class HostBatch:
    """One item of a source, checked and copied.

    `number` counts from 1. `source_state` is what the source's `get_state` gave after this item.
    """

    __slots__ = ("leaves", "number", "source_state", "tree", "types")

    def __init__(self, item: object, number: int, source_state: Any = None) -> None:
        self.number, self.source_state = number, source_state
        found, self.tree = jax.tree_util.tree_flatten(item)
        self.leaves: list[Any] = found
        self.types: LeafTypes
        for index, leaf in enumerate(found):
            if type(leaf) is not np.ndarray:
                return self._convert(item)
            if leaf.dtype in arrays.CANONICAL_DTYPES:
                found[index] = leaf.copy()  # Sources reuse buffers, and devices may share them.
            elif leaf.dtype.kind in "iuf":
                found[index] = self._own_copy(leaf, index)
            else:
                return self._convert(item)
        self.types = tuple([(leaf.shape, leaf.dtype) for leaf in found])
        self._find_blank_columns(item)

    def _convert(self, item: object) -> None:
        """The general way, for a batch that is more than a pytree of arrays of numbers."""
        found, self.tree = jax.tree_util.tree_flatten(item, leaves.is_row_list)
        if any(type(leaf) is not np.ndarray and containers.is_container(leaf) for leaf in found):
            what = f"Batch {self.number} of the dataset"
            opened = (
                containers.as_pytree(x, what) if containers.is_container(x) else x for x in found
            )
            return self._convert(self.tree.unflatten(opened))
        self.leaves = [self._own_copy(leaf, index) for index, leaf in enumerate(found)]
        self.types = tuple(map(leaves.type_of, self.leaves))
        self._find_blank_columns(item)

    def _find_blank_columns(self, item: object) -> None:
        """A list with a None for each row has no leaves, but is a column like its other batches."""
        containers_and_nones = self.tree.num_nodes - self.tree.num_leaves
        if (
            containers_and_nones < 2
            or (rows := self.rows) is None
            or containers_and_nones < rows + 2
        ):
            return

        def is_column(node: object) -> bool:
            is_blank = type(node) is list and len(node) == rows and all(x is None for x in node)
            return is_blank or leaves.is_row_list(node)

        found, tree = jax.tree_util.tree_flatten(item, is_column)
        if tree != self.tree:
            self.tree = tree
            self.leaves = [self._own_copy(leaf, index) for index, leaf in enumerate(found)]
            self.types = tuple(map(leaves.type_of, self.leaves))

    def _own_copy(self, leaf: Any, index: int) -> Any:
        try:
            return leaves.own_copy(leaf, "")
        except (TypeError, ValueError):
            pass  # Paths are slow to make, so only a leaf that fails gets one.
        return leaves.own_copy(leaf, self.name(index))

    def name(self, index: int) -> str:
        """The start of an error message about leaf `index`."""
        return f"In batch {self.number} of the dataset, {leaf_paths(self.tree)[index]}"

    @property
    def rows(self) -> int | None:
        return rows_of(self.types)

    def require_leaves(self) -> None:
        if not self.leaves:
            raise ValueError(f"Batch {self.number} of the dataset holds no array: {self.tree}.")

    def require_same_rows(self) -> int:
        """The row count of a global batch, which all leaves but single values must have."""
        self.require_leaves()
        if (rows := self.rows) is None:
            is_number = isinstance(self.leaves[0], (*arrays.ARRAY_TYPES, *arrays.NUMBER_TYPES))
            raise (ValueError if is_number else TypeError)(
                f"{self.name(0)} is a scalar, and no other leaf has rows to deal to the replicas. "
                "Batch the data first, or use `distribute_datasets_from_function`."
            )
        first = next(i for i, (shape, _) in enumerate(self.types) if shape)
        for index, (shape, _) in enumerate(self.types):
            if shape and shape[0] != rows:
                for found in row_lists(self.tree, self.types):
                    if first in found.leaves or index in found.leaves:
                        raise ValueError(self._row_list_message(found))
                raise ValueError(
                    f"{self.name(index)} has {shape[0]} rows, but {leaf_paths(self.tree)[first]} "
                    f"has {rows}. Give all leaves the same first axis, and pass other arrays to "
                    "`run` in `args`. To deal batches whole, as graphs need, use "
                    "`distribute_datasets_from_function`."
                )
        return rows

    def warn_of_row_lists(self) -> None:
        """A list of columns may look just the same, so this cannot be an error."""
        for found in row_lists(self.tree, self.types):
            if found.has_equal_items(self.types):
                return warn(f"{self._row_list_message(found)} If they are columns, use a tuple.")

    def _row_list_message(self, found: RowList) -> str:
        return (
            f"{self.name(found.leaves[0])} is in a list of {found.length} items, "
            "which seem to be rows. But each array in a list is split along its own first axis. "
            "Pad the rows to one shape and stack them, as "
            "`jax.tree.map(lambda *x: np.stack(x), *rows)` does, or keep "
            "them on the host with `np.fromiter(rows, object)`."
        )

    def require_no_rows_in_tuple(self) -> None:
        """`zip(*examples)` gives a tuple of numbers, each of which would go to every replica."""
        for node, start in nodes_of(self.tree):
            count, types = node.num_leaves, self.types[start : start + node.num_leaves]
            is_flat = count > 1 and node.node_data()[0] is tuple and node.num_nodes == count + 1
            if is_flat and count == self.rows and not any(shape for shape, _ in types):
                raise ValueError(
                    f"{self.name(start)} is in a tuple of {count} single values, and the batch has "
                    f"{count} rows. Make it a list if it has an entry for each row, or a dict if "
                    "it is for the whole batch."
                )

    def checksum(self) -> int:
        """Tells batches with different contents apart, in any process."""
        total = 0
        for leaf, (_, dtype) in zip(self.leaves, self.types):
            total = leaves.checksum(leaf, dtype, total)
        return total

    def sampled_checksum(self) -> int:
        """Like `checksum`, but cheap enough for every step.

        It reads a sample of each row of a large array, and nothing from an accelerator.
        """
        total = 0
        for leaf, (_, dtype) in zip(self.leaves, self.types):
            if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.nbytes > _SAMPLE_BYTES:
                rows = leaf.reshape(len(leaf), -1)
                stride = min(leaf.nbytes // _SAMPLE_BYTES * 4, rows.shape[1])
                leaf = rows[:, self.number % stride :: stride]
            if not isinstance(leaf, jax.Array):
                total = leaves.checksum(leaf, dtype, total)
        return total


def rows_of(types: LeafTypes) -> int | None:
    """The length of the first leaf that has one."""
    return next((shape[0] for shape, _ in types if shape), None)


def leaf_paths(tree: PyTreeDef) -> list[str]:
    """How a user would write each leaf of a batch with this structure."""
    numbered = tree.unflatten(range(tree.num_leaves))
    return [f"batch{jax.tree_util.keystr(p)}" for p, _ in jax.tree.flatten_with_path(numbered)[0]]


def structure_error(subject: str, tree: PyTreeDef, other: str, other_tree: PyTreeDef) -> ValueError:
    """The error for two batches of different structures, with the leaves that differ."""
    paths, other_paths = leaf_paths(tree), leaf_paths(other_tree)
    extra = [path for path in paths if path not in other_paths]
    missing = [path for path in other_paths if path not in paths]
    parts = [f"{verb} {', '.join(x[:5])}" for verb, x in (("has", extra), ("lacks", missing)) if x]
    difference = " and ".join(parts) or f"is {tree}, not {other_tree}"
    return ValueError(
        f"{subject} differs in structure from {other}: it {difference}. Give every batch the "
        "same keys and containers."
    )

"""Checks what a source yields, and takes a copy of it that the source cannot change."""

import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.key_bits import to_bits

# The shape and dtype of each leaf of a batch.
LeafTypes: TypeAlias = tuple[tuple[Shape, Any], ...]


class HostBatch:
    """One item of a source, checked and copied.

    `number` counts from 1. `source_state` is what the source's `get_state` gave after this item.
    """

    __slots__ = ("leaves", "number", "source_state", "tree", "types")

    def __init__(self, item: object, number: int, source_state: Any = None) -> None:
        self.number, self.source_state = number, source_state
        leaves, self.tree = jax.tree_util.tree_flatten(item)
        for index, leaf in enumerate(leaves):
            if type(leaf) is not np.ndarray or leaf.dtype not in arrays.CANONICAL_DTYPES:
                leaves = self._converted(item)
                break
            leaves[index] = leaf.copy()  # Sources reuse buffers, and devices may share them.
        self.leaves: list[np.ndarray | jax.Array] = leaves
        self.types: LeafTypes = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])

    def _converted(self, item: object) -> list[np.ndarray | jax.Array]:
        leaves, self.tree = jax.tree_util.tree_flatten(item, arrays.is_number_list)
        if any(type(leaf) is not np.ndarray and isinstance(leaf, Mapping) for leaf in leaves):
            return self._converted(jax.tree.map(_as_dict, item, is_leaf=arrays.is_number_list))
        try:
            return [_own_array(leaf, "") for leaf in leaves]
        except (TypeError, ValueError):
            pass  # Paths are slow to make, so only a batch that fails gets them.
        return [_own_array(leaf, self.name(index)) for index, leaf in enumerate(leaves)]

    def name(self, index: int) -> str:
        """The start of an error message about leaf `index`."""
        return f"In batch {self.number} of the dataset, {leaf_paths(self.tree)[index]}"

    def check_rows(self) -> None:
        """Requires one row count for all leaves."""
        if not self.leaves:
            raise ValueError(f"Batch {self.number} of the dataset holds no array: {self.tree}.")
        for index, (shape, _) in enumerate(self.types):
            if not shape:
                raise ValueError(
                    f"{self.name(index)} is a scalar, which has no rows to deal to the replicas. "
                    "Batch the data first. Pass a value for the whole batch to `run` in `args`."
                )
            if shape[0] != self.types[0][0][0]:
                raise ValueError(
                    f"{self.name(index)} has {shape[0]} rows, but {leaf_paths(self.tree)[0]} has "
                    f"{self.types[0][0][0]}. Give all leaves the same first axis, and pass what "
                    "has no rows to `run` in `args`."
                )

    def checksum(self) -> int:
        """Tells batches with different contents apart, in any process."""
        total = 0
        for leaf in self.leaves:
            total = zlib.crc32(np.asarray(to_bits(leaf)).tobytes(), total)
        return total


def _as_dict(leaf: object) -> object:
    return dict(leaf) if isinstance(leaf, Mapping) else leaf


def _own_array(leaf: Any, what: str) -> np.ndarray | jax.Array:
    if isinstance(leaf, jax.Array):
        if not leaf.is_fully_addressable:
            raise ValueError(f"{what} is spread over several hosts. Yield this host's own arrays.")
        devices = leaf.devices()
        on_one_accelerator = len(devices) == 1 and next(iter(devices)).platform != "cpu"
        if on_one_accelerator or arrays.is_key(leaf.dtype):
            # Work on several devices from this thread could overtake a step's collectives.
            return jax.device_put(leaf, min(devices, key=lambda device: device.id))
        return np.array(leaf)
    if hasattr(leaf, "detach"):  # PyTorch, whose bfloat16 NumPy cannot read.
        leaf = leaf.detach().cpu()
        if str(leaf.dtype).endswith("bfloat16"):
            return leaf.float().numpy().astype(jnp.bfloat16)
    return np.array(arrays.as_array(leaf, what))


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

"""The paths by which users name the arrays of a model, in sharding rules and in weight files."""

import sys
from collections.abc import Iterator, Sequence

from jax.tree_util import KeyPath, PyTreeDef

from replicax.core import nnx_graph


def without_box_keys(paths: Sequence[KeyPath], tree: PyTreeDef) -> list[KeyPath]:
    """Drops the "value" that ends the path of an array in one of Flax's parameter boxes.

    The paths start with those of the leaves of `tree`. A layer's own `value` attribute stays.
    """
    boxed = list(_is_boxed(tree, _box_types()))
    return [path[:-1] if i < len(boxed) and boxed[i] else path for i, path in enumerate(paths)]


def _box_types() -> tuple[type, ...]:
    nnx, meta = nnx_graph.loaded_nnx(), sys.modules.get("flax.core.meta")
    return (*([nnx.Variable] if nnx else []), *([meta.AxisMetadata] if meta else []))


def _is_boxed(tree: PyTreeDef, boxes: tuple[type, ...]) -> Iterator[bool]:
    if (node := tree.node_data()) is None:
        yield False
        return
    for child in tree.children():
        if child.node_data() is None:
            yield issubclass(node[0], boxes)
        else:
            yield from _is_boxed(child, boxes)

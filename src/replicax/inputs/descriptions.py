"""A batch's structure and types as JSON, for hosts that have no batch of their own to go by."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from replicax.inputs import containers
from replicax.inputs.batches import LeafTypes
from replicax.inputs.leaves import HOST_COLUMN, HostType

_CONTAINERS = {f"builtins.{cls.__name__}": cls for cls in (dict, list, tuple, type(None))}


def describe_types(types: LeafTypes) -> list[Any]:
    return [[list(shape), dtype.name] for shape, dtype in types]


def read_types(description: list[Any]) -> LeafTypes:
    return tuple((tuple(shape), _dtype_named(name)) for shape, name in description)


def _dtype_named(name: str) -> Any:
    if name == HOST_COLUMN.name:
        return HOST_COLUMN
    if name in ("True", "False") or not re.fullmatch(r"\w+|key<\w+>", name):
        return HostType(name)
    if not name.startswith("key<"):
        return jnp.dtype(name)
    dtypes = map(jax.random.key_dtype, ("threefry2x32", "rbg", "unsafe_rbg"))
    return next(dtype for dtype in dtypes if dtype.name == name)


def describe_tree(tree: PyTreeDef) -> Any:
    if (node := tree.node_data()) is None:
        return None
    cls, settings = node
    return [_full_name(cls), repr(settings), [describe_tree(child) for child in tree.children()]]


def read_tree(description: Any) -> Any:
    """The structure again, from classes that this process has. It runs no code from elsewhere."""
    if description is None:
        return jax.tree.structure(0)
    name, settings, children = description
    try:
        cls = _CONTAINERS.get(name) or next(c for c in _all_classes() if _full_name(c) == name)
        if containers.is_record_class(cls) and not jax.tree_util.is_tree_node(cls):
            cls = containers.pytree_subclass(cls)
        node = (cls, ast.literal_eval(settings))
    except (StopIteration, ValueError, SyntaxError):
        raise TypeError(
            f"This host has no batches, and cannot make an empty {name} like the other hosts'. "
            "Use dicts, tuples or named tuples for batches, or yield one batch with no rows."
        ) from None
    return jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, node, [read_tree(child) for child in children]
    )


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _all_classes(base: type = object) -> Iterator[type]:
    """Newest first, and also those that were defined inside a function."""
    subclasses: list[type] = type.__subclasses__(base)
    for cls in reversed(subclasses):
        yield cls
        yield from _all_classes(cls)

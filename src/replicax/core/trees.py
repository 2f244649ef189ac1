"""Words for a pytree that are the same in every process, unlike its `repr`."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax


def describe_tree(tree: Any, leaves: Sequence[str]) -> str:
    """The structure `tree` with these texts for its leaves.

    >>> describe_tree(jax.tree.structure({"b": [0, 0], "a": 0}), ["x", "y", "z"])
    "{'a': x, 'b': [y, z]}"
    """
    return _describe(tree, iter(leaves))


def sorted_leaf_order(tree: Any) -> list[int]:
    """The leaves' numbers, in an order that does not depend on how any `OrderedDict` was filled."""
    return _order(tree, itertools.count())


def path_names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The keys of a path as plain text, so that an attribute equals a dict key of its name."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def common_ending(one: Sequence[str], other: Sequence[str]) -> int:
    """The number of keys with which both paths end."""
    pairs = zip(reversed(one), reversed(other))
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _keys(tree: Any) -> list[str] | None:
    cls, data = tree.node_data()
    if cls in (dict, collections.OrderedDict, collections.defaultdict):
        return [repr(key) for key in (data[1] if cls is collections.defaultdict else data)]
    return None


def _describe(tree: Any, leaves: Iterator[str]) -> str:
    if tree.node_data() is None:
        return next(leaves)
    cls, parts = tree.node_data()[0], [_describe(child, leaves) for child in tree.children()]
    if (keys := _keys(tree)) is not None:
        return "{" + ", ".join(sorted(f"{key}: {part}" for key, part in zip(keys, parts))) + "}"
    forms = {list: "[{}]", tuple: "({})", type(None): "None"}
    return forms.get(cls, cls.__name__ + "({})").format(", ".join(parts))


def _order(tree: Any, numbers: Iterator[int]) -> list[int]:
    if tree.node_data() is None:
        return [next(numbers)]
    parts = [_order(child, numbers) for child in tree.children()]
    if (keys := _keys(tree)) is not None:
        parts = [part for _, part in sorted(zip(keys, parts))]
    return [number for part in parts for number in part]

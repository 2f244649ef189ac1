"""Describes the arrays of a format 1 checkpoint as today's items hold them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from replicax.checkpoints.array_groups import ArraysOfVariable
from replicax.checkpoints.items import ArraysItem, Item


def ties_of(items: Iterable[Item]) -> dict[str, str]:
    """The first place of each later place of a tied weight, over all items.

    An Optimizer's state has the places of a Variable that is another item.
    """
    ties: dict[str, str] = {}
    for item in items:
        for group in item.groups if isinstance(item, ArraysItem) else ():
            if isinstance(group, ArraysOfVariable):
                ties |= group.tied_names()
    return ties


def migrated(
    item: ArraysItem, entry: Mapping[str, Any], ties: Mapping[str, str]
) -> tuple[Mapping[str, Any], dict[str, str]]:
    """The manifest's entry to compare with `item`, and why each array left out of it is skipped.

    Format 1 has an array for each place of a tied weight, of which the first is the weight. It has
    an Optimizer's state in the dtypes of Optax's `init`, which an Optimizer widens.
    """
    if (saved := entry.get("arrays")) is None:
        return entry, {}
    types = item.types
    copies = {name for name in saved if name not in types and _is_copy(name, types, ties)}
    arrays = {name: text for name, text in saved.items() if name not in copies}
    for name in item.optimizer_state & arrays.keys():
        if _widens(arrays[name], types[name]):
            arrays[name] = types[name]
    skipped = dict.fromkeys(sorted(copies), "a later place of a tied weight")
    return {**entry, "arrays": arrays}, skipped


def _is_copy(name: str, types: Mapping[str, str], ties: Mapping[str, str]) -> bool:
    firsts = (f"{name}.".replace(f".{later}.", f".{first}.")[:-1] for later, first in ties.items())
    return any(first in types for first in firsts)


def _widens(saved: str, wanted: str) -> bool:
    (old, _, old_shape), (new, _, new_shape) = saved.partition("["), wanted.partition("[")
    try:
        with jax.numpy_dtype_promotion("standard"):
            return old_shape == new_shape and jnp.promote_types(old, new) == jnp.dtype(new)
    except (TypeError, ValueError):  # Random keys and 8-bit floats have no wider dtype.
        return False

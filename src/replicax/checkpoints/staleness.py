"""Notices a functional tree that training has left behind in `manager.items`."""

import logging
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

import jax

from replicax.checkpoints.items import ArraysItem, Item

_logger = logging.getLogger("replicax")


class TrackedItems(dict[str, Any]):
    """A manager's items, which remember the arrays that were last saved or restored.

    A step returns new arrays, so a tree that still has the very same ones was not replaced.
    Assigning to an item says that it is current, even if it has not changed.
    """

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__(items)
        self._seen: dict[str, tuple[int, list[weakref.ref[jax.Array]]]] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        self._seen.pop(name, None)
        super().__setitem__(name, value)

    def remember(self, items: Mapping[str, Item], step: int) -> None:
        for name, item in items.items():
            if isinstance(item, ArraysItem) and item.loose_arrays:
                self._seen[name] = step, list(map(weakref.ref, item.loose_arrays))

    def require_current(self, items: Mapping[str, Item], step: int) -> None:
        """Frozen weights never change, so one unchanged tree is no error in itself."""
        with_arrays = [item for item in items.values() if isinstance(item, ArraysItem)]
        unchanged = [item for item in with_arrays if self._is_unchanged(item, step)]
        is_all = len(unchanged) == len(with_arrays)
        for item in unchanged:
            text = (
                f"Item {item.name!r} has the very arrays that it had at step "
                f"{self._seen[item.name][0]}, so it looks stale at step {step}. Set "
                f"`manager.items[{item.name!r}]` to the step's latest result before each save."
            )
            is_container = isinstance(item.value, (MutableMapping, list))
            if _has_optax_state(item.value) or (is_all and not is_container):
                raise ValueError(text)
            if is_all:
                _logger.warning("replicax: %s", text)

    def _is_unchanged(self, item: ArraysItem, step: int) -> bool:
        seen_at, seen = self._seen.get(item.name, (step, []))
        now = item.loose_arrays
        return seen_at != step and [id(ref()) for ref in seen] == list(map(id, now))


def _has_optax_state(tree: Any) -> bool:
    def is_state(node: object) -> bool:
        return isinstance(node, tuple) and type(node).__module__.startswith("optax.")

    return any(is_state(node) for node in jax.tree.leaves(tree, is_state))

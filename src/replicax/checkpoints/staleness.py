"""Notices a functional tree that training has left behind in `manager.items`."""

import logging
import weakref
from collections.abc import Mapping
from typing import Any

import jax

from replicax.checkpoints.items import ArraysItem, Item
from replicax.core.state_tree import is_optax_state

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

    def warn_if_stale(self, items: Mapping[str, Item], step: int) -> None:
        """It never raises: frozen weights, or two saves with no step between, look the same."""
        with_arrays = [item for item in items.values() if isinstance(item, ArraysItem)]
        unchanged = [item for item in with_arrays if self._is_unchanged(item, step)]
        is_all = len(unchanged) == len(with_arrays)
        for item in unchanged:
            if is_all or _has_optax_state(item.value):
                _logger.warning(
                    "replicax: item %r has the very arrays that it had at step %d, so it may be "
                    "stale at step %d. Set `manager.items[%r]` to the step's latest result before "
                    "each save.",
                    *(item.name, self._seen[item.name][0], step, item.name),
                )

    def _is_unchanged(self, item: ArraysItem, step: int) -> bool:
        seen_at, seen = self._seen.get(item.name, (step, []))
        now = item.loose_arrays
        return seen_at != step and [id(ref()) for ref in seen] == list(map(id, now))


def _has_optax_state(tree: Any) -> bool:
    return any(map(is_optax_state, jax.tree.leaves(tree, is_optax_state)))

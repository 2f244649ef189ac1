"""`CheckpointManager`."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax

from replicax.checkpoints import saving
from replicax.checkpoints.items import ArraysItem, checked_items, groups_of
from replicax.checkpoints.preemption import Watcher
from replicax.checkpoints.staleness import TrackedItems
from replicax.core import jax_compat
from replicax.core.context import current
from replicax.core.counts import require_count
from replicax.core.hosts import Hosts
from replicax.core.preemption_notice import PREEMPTED_STATUS
from replicax.inputs.iterator import DistributedIterator
from replicax.multihost.startup import current_hosts
from replicax.variables.variable import Variable

if TYPE_CHECKING:
    from replicax.checkpoints.folder import Folder


class CheckpointManager:
    """Saves numbered checkpoints in the background, and restores them under any strategy.

    On several hosts, all make the same calls, with a directory that they share.

    Args:
        directory: A local path, or any other that Orbax takes, such as `gs://bucket/run`.
        items: What to save, by name: Variables, Optimizers, KeyStreams, pytrees of those, and
            iterators with `get_state` and `set_state`. To replace one later, as with a new epoch's
            iterator, assign to `manager.items[name]`.
        max_to_keep: Deletes older checkpoints once this many newer ones are complete.

    >>> import tempfile
    >>> weights = rx.Variable([1.0, 2.0])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     manager = rx.CheckpointManager(directory, {"weights": weights})
    ...     manager.save(10)
    ...     _ = weights.assign([0.0, 0.0])
    ...     manager.restore(), weights.numpy().tolist()
    (10, [1.0, 2.0])
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        items: Mapping[str, Any],
        *,
        max_to_keep: int | None = None,
    ) -> None:
        if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
            raise TypeError(f"`directory` must be a path, but is {directory!r:.60}.")
        path = os.fspath(directory)
        self._directory = path if "://" in path else os.path.abspath(os.path.expanduser(path))
        self._hosts = _hosts_of(items)
        self._items = TrackedItems(items)
        self._keep = None if max_to_keep is None else require_count("max_to_keep", max_to_keep, 1)
        self._own_step: int | None = None  # The step that this manager last saved or restored.
        self._sigterm = Watcher()

    @property
    def directory(self) -> str:
        """Where the checkpoints are. A local path is absolute."""
        return self._directory

    @property
    def items(self) -> dict[str, Any]:
        """What is saved, by name. A functional tree is read from here, and restored to here."""
        return self._items

    @items.setter
    def items(self, items: Mapping[str, Any]) -> None:
        self._items = TrackedItems(items)

    @functools.cached_property
    def _folder(self) -> "Folder":
        from replicax.checkpoints.folder import Folder

        return Folder(self._directory)

    def save(self, step: int) -> None:
        """Starts to save the items as they are now. Training may go on at once.

        It first waits for the previous save, and raises that one's error if it failed.

        Args:
            step: The checkpoint's number, which the directory must not have yet.
        """
        _require_no_trace("save")
        step, items = _checked_step(step), checked_items(self.items)
        self._items.require_current(items, step)
        self.wait()
        saving.start(self._folder, step, items, self._hosts, self._keep)
        self._items.remember(items, step)
        self._own_step = step

    def wait(self) -> None:
        """Returns once the last save is complete. Raises `OSError` if it failed."""
        try:
            saving.finish(self._folder)
        except OSError:
            self._own_step = None
            raise

    def restore(self, step: int | None = None, *, items: Iterable[str] | None = None) -> int | None:
        """Restores a checkpoint. If anything does not fit, it raises and changes no Variable.

        Args:
            step: By default the newest.
            items: The names to restore. Without it, the checkpoint must have exactly the manager's.

        Returns:
            The step, or None if there is no checkpoint yet.
        """
        from replicax.checkpoints.restoring import restore

        _require_no_trace("restore")
        step = None if step is None else _checked_step(step)
        names = list(self.items if items is None else [items] if isinstance(items, str) else items)
        for name in names:
            if not isinstance(name, str) or name not in self.items:
                raise ValueError(
                    f"`items` names {name!r:.60}, but this manager has {list(self.items)}. Pass a "
                    "list of those names."
                )
        chosen = checked_items({name: self.items[name] for name in names})
        self.wait()
        restored = restore(self._folder, step, chosen, self._hosts, is_partial=items is not None)
        if restored is not None:
            refilled: set[int] = set()
            for name, item in chosen.items():
                if isinstance(item, ArraysItem):
                    self._items[name] = item.restored_value(refilled)
            self._items.remember(checked_items({x: self._items[x] for x in chosen}), restored)
        self._own_step = restored if items is None else None
        return restored

    def save_if_preempted(self, step: int) -> bool:
        """Saves if any process has had SIGTERM. Call it after every step, on every host.

        Args:
            step: The checkpoint's number.

        Returns:
            True on all hosts once that save is complete. Otherwise False, without waiting.
        """
        _require_no_trace("save_if_preempted")
        if not isinstance(step, (jax.Array, Variable)):  # Reading one would wait for the device.
            _checked_step(step)
        if not self._hosts.any_asked(f"SIGTERM for {self._directory}", self._sigterm.poll()):
            return False
        self._sigterm.asked_at = None
        if _checked_step(step) != self._own_step:
            self.save(step)
        self.wait()
        return True

    def exit_if_preempted(self, step: int) -> None:
        """Like `save_if_preempted`, but then exits with status 143, which schedulers can retry.

        Args:
            step: The checkpoint's number.

        Raises:
            SystemExit: On all hosts, once the save is complete.
        """
        if self.save_if_preempted(step):
            raise SystemExit(PREEMPTED_STATUS)

    def all_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, oldest first, once any save has ended."""
        saving.join(self._folder)
        return self._folder.steps()

    def latest_step(self) -> int | None:
        """Returns the last of `all_steps()`, or None if there is none."""
        return max(self.all_steps(), default=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"CheckpointManager({self._directory!r}, {list(self.items)})"


def _hosts_of(items: Any) -> Hosts:
    """The processes that hold the items between them. It checks the items too."""
    found = [group.hosts for group in groups_of(checked_items(items)) if group.hosts]
    found += [item._hosts for item in items.values() if isinstance(item, DistributedIterator)]
    return max(found, key=lambda hosts: hosts.count) if found else current_hosts()


def _checked_step(step: Any) -> int:
    if hasattr(step, "dtype") and getattr(step, "shape", None) == ():
        step = step.item()
    return require_count("step", step, 0)


def _require_no_trace(method: str) -> None:
    if current.trace_state is not None or current.replica is not None or not jax_compat.is_eager():
        raise RuntimeError(
            f"`CheckpointManager.{method}` cannot be part of a step or a compiled function. Call "
            "it between steps."
        )

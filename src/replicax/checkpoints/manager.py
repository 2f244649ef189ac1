"""`CheckpointManager`."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import jax

from replicax.checkpoints.history import History
from replicax.checkpoints.items import ArraysItem, checked_items, groups_of
from replicax.checkpoints.locations import checked_directory
from replicax.checkpoints.preemption import Watcher
from replicax.checkpoints.retention import Retention
from replicax.checkpoints.staleness import TrackedItems
from replicax.core import jax_compat
from replicax.core.context import current
from replicax.core.counts import require_count
from replicax.core.hosts import Hosts
from replicax.core.preemption_notice import PREEMPTED_STATUS
from replicax.inputs.iterator import DistributedIterator
from replicax.inputs.plain import from_plain, to_plain
from replicax.multihost.startup import current_hosts
from replicax.variables.variable import Variable

if TYPE_CHECKING:
    from replicax.checkpoints.folder import Folder, Listing


class CheckpointManager:
    """Saves numbered checkpoints in the background, and restores them under any strategy.

    On several hosts, all make the same calls, with a directory that they share.

    Args:
        directory: A local or mounted path, `s3://bucket/run` or `gs://bucket/run`.
        items: What to save, by name: Variables, Optimizers, KeyStreams, NNX objects, pytrees of
            those or of arrays, and iterators with `get_state` and `set_state`. To replace one, as
            with a step's new state or a new epoch's iterator, assign to `manager.items[name]`.
        max_to_keep: Deletes older saves once this many newer ones are complete.
        keep_every: Spares the steps that are multiples of this from `max_to_keep`.
        keep_best: A metric's name, and "min" or "max". Spares the best step from `max_to_keep`.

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
        keep_every: int | None = None,
        keep_best: tuple[str, Literal["min", "max"]] | None = None,
    ) -> None:
        self._directory = checked_directory(directory)
        self._hosts = _hosts_of(items)
        self._items = TrackedItems(items)
        self._retention = Retention(max_to_keep, keep_every, keep_best)
        self._history = History(self._directory)
        self._skipped: dict[str, str] = {}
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

    @property
    def skipped(self) -> dict[str, str]:
        """The arrays and items that the last restore passed over, each with the reason."""
        return dict(self._skipped)

    def save(
        self,
        step: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts to save the items as they are now. Training may go on at once.

        It first waits for the previous save, and raises that one's error if it failed.

        Args:
            step: The checkpoint's number. It must be new, or one that a restore went back from.
            metrics: Numbers by name, by which `keep_best` ranks the steps.
            metadata: Anything else to note: strings, bytes, numbers, small arrays and containers.
        """
        from replicax.checkpoints import saving

        _require_no_trace("save")
        step, items = _checked_step(step), checked_items(self.items)
        metrics, metadata = self._retention.checked_metrics(metrics), _checked_metadata(metadata)
        self._items.warn_if_stale(items, step)
        self.wait()
        request = saving.SaveRequest(step, items, metrics, metadata)
        saving.start(self._folder, request, self._hosts, self._history, self._retention)
        self._items.remember(items, step)
        self._own_step = step

    def wait(self) -> None:
        """Returns once the last save is complete. Raises `OSError` if it failed."""
        from replicax.checkpoints import saving

        try:
            saving.finish(self._directory)
        except OSError:
            self._own_step = None
            raise

    def restore(
        self, step: int | None = None, *, items: Iterable[str] | None = None, partial: bool = False
    ) -> int | None:
        """Restores a checkpoint. If anything does not fit, it raises and changes no Variable.

        Args:
            step: By default the one that was saved last.
            items: The names to restore. Without it, the checkpoint must have exactly the manager's.
            partial: Restores the arrays whose names and shapes match, converts between float
                dtypes, and lists all else in `skipped`.

        Returns:
            The step, or None if there is no checkpoint yet.
        """
        from replicax.checkpoints.restoring import RestoreRequest, restore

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
        request = RestoreRequest(step, chosen, items is not None, bool(partial))
        restored = restore(self._folder, request, self._hosts, self._history)
        self._own_step, self._skipped = None, {}
        if restored is None:
            return None
        refilled: set[int] = set()
        for name, item in chosen.items():
            if isinstance(item, ArraysItem):
                self._items[name] = item.restored_value(refilled)
        self._skipped = restored.skipped
        if items is None and not partial:
            self._items.remember(checked_items(self._items), restored.step)
            self._own_step = restored.step if restored.is_newest else None
        return restored.step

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
        """Returns the steps of the complete checkpoints, oldest save first, once any has ended."""
        return [checkpoint.step for checkpoint in self._listing().saved]

    def latest_step(self) -> int | None:
        """Returns the step that was saved last, or None if there is none."""
        return next(reversed(self.all_steps()), None)

    def best_step(self) -> int | None:
        """Returns the best step by `keep_best`, or None if none has a number for that metric."""
        if self._retention.keep_best is None:
            raise ValueError(
                "This manager does not know what is best. Make it with `keep_best=('loss', 'min')`."
            )
        return self._retention.best(self._listing().saved)

    def metrics(self, step: int) -> dict[str, float]:
        """Reads the `metrics` that a step was saved with.

        Args:
            step: The checkpoint's number.

        Returns:
            Python numbers by name. It is empty if there were none.
        """
        return dict(self._folder.require(self._listing(), _checked_step(step)).record.metrics)

    def metadata(self, step: int) -> dict[str, Any]:
        """Reads the `metadata` that a step was saved with.

        Args:
            step: The checkpoint's number.

        Returns:
            The dict, which is empty if there was none.
        """
        checkpoint = self._folder.require(self._listing(), _checked_step(step))
        try:
            return from_plain(self._folder.manifest(checkpoint.name).get("metadata", {}))
        except ValueError as error:
            raise ValueError(f"Cannot read step {step} in {self._directory}: {error}") from None

    def _listing(self) -> "Listing":
        from replicax.checkpoints import saving

        saving.join(self._directory)
        return self._folder.listing()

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


def _checked_metadata(metadata: Mapping[str, Any] | None) -> Any:
    try:
        return json.loads(json.dumps(to_plain({} if metadata is None else {**metadata})))
    except TypeError as error:
        raise TypeError(
            f"`metadata` cannot be saved without pickling: {error}. Pass a dict of strings, bytes, "
            "numbers, arrays and containers of those."
        ) from None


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

"""One save: a snapshot on the caller's thread, and the writing in the background."""

import atexit
import contextlib
import logging
import os
import threading
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from replicax.checkpoints.agreement import Agreement, cause_of
from replicax.checkpoints.items import ArraysItem, Item, IteratorItem, groups_of
from replicax.core.hosts import Hosts
from replicax.variables.storage import state_lock

if TYPE_CHECKING:
    from replicax.checkpoints.folder import Folder

_logger = logging.getLogger("replicax")

# By directory, so that a new manager, as from a notebook cell run again, finds the old one's save.
_unreported: dict[str, "_Save"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)


class _Save(threading.Thread):
    def __init__(
        self, folder: "Folder", step: int, items: Mapping[str, Item], hosts: Hosts, keep: int | None
    ) -> None:
        super().__init__(name="replicax-checkpoint", daemon=False)
        self._folder, self._step, self._keep = folder, step, keep
        self._agreement = Agreement(hosts, f"save {sorted(items)} as step {step} in {folder.path}")
        self._files = folder.draft_arrays(step)
        self.error: Exception | None = None
        hosts.verify_arguments()
        groups = groups_of(items)
        iterators = [item for item in items.values() if isinstance(item, IteratorItem)]

        def prepare() -> dict[str, Any]:
            if folder.has(step):
                raise ValueError(
                    f"{folder.path} already has a checkpoint for step {step}. To go on from the "
                    "newest, call `restore` and count on from the step that it returns. To start "
                    "again, use another directory."
                )
            return {item.name: item.state() for item in iterators}

        states = self._agreement.on_all(prepare)
        self._entries: dict[str, Any] = {
            name: {"arrays": item.types}
            if isinstance(item, ArraysItem)
            else {"per_host": item.is_per_host, "states": [each[name] for each in states]}
            for name, item in items.items()
        }
        self._paths = [path for group in groups for path in group.paths]
        with state_lock:  # All are of one moment, also while another thread trains.
            self._snapshots = [group.snapshot(hosts, i) for i, group in enumerate(groups)]

    def begin(self) -> None:
        """Orbax's part stays on this thread: it starts others, which an exiting Python refuses."""

        def make_draft() -> None:
            self._folder.begin(self._step)
            self._files.write_tree(self._paths, self._entries)

        try:
            self._agreement.on_chief(make_draft)
        except Exception as error:
            raise self._failure(error) from error
        self.start()

    def run(self) -> None:
        try:
            self._write()
        except Exception as error:
            self.error = self._failure(error)
            traceback.clear_frames(error.__traceback__)
        finally:
            self._snapshots = []

    def _write(self) -> None:
        arrays = dict(zip(self._paths, (x for each in self._snapshots for x in each)))
        self._agreement.on_chief(lambda: self._files.create(arrays))
        self._agreement.on_all(lambda: self._files.write(arrays))
        self._agreement.on_chief(self._commit)

    def _failure(self, cause: Exception) -> OSError:
        folder, step, agreement = self._folder, self._step, self._agreement
        with contextlib.suppress(Exception):
            agreement.on_chief(lambda: folder.discard(step))
        error = OSError(
            f"Step {step} could not be saved in {folder.path}: {cause_of(cause)}. Older "
            "checkpoints are as they were. Check that the directory is writable"
            f"{', is the same on all hosts' * (agreement.hosts.count > 1)} and has room."
        )
        error.__cause__ = cause
        return error

    def _commit(self) -> None:
        self._folder.commit(self._step, self._entries)
        try:
            if self._keep is not None:
                self._folder.keep_newest(self._keep, also=self._step)
        except OSError as error:
            _logger.warning("replicax: an old checkpoint could not be deleted: %s", error)


def start(
    folder: "Folder", step: int, items: Mapping[str, Item], hosts: Hosts, keep: int | None
) -> None:
    """Saves the items as they are now. The last save to this directory must have ended."""
    save = _Save(folder, step, items, hosts, keep)
    save.begin()
    _unreported[str(folder.path)] = save


def join(folder: "Folder") -> None:
    """Waits for the save to this directory, and leaves its error for `finish`."""
    if save := _unreported.get(str(folder.path)):
        save.join()


def finish(folder: "Folder") -> None:
    """Waits for the save to this directory, and raises its error, once."""
    join(folder)
    save = _unreported.pop(str(folder.path), None)
    if save and save.error:
        raise save.error


@atexit.register
def _report_at_exit() -> None:
    for save in _unreported.values():
        if save.error:
            _logger.error("replicax: %s", save.error)

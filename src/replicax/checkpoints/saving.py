"""One save: a snapshot on the caller's thread, and the writing in the background."""

import atexit
import contextlib
import json
import logging
import os
import threading
import traceback
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from replicax.checkpoints import orbax_compat
from replicax.checkpoints.agreement import Agreement, cause_of
from replicax.checkpoints.array_files import REPLICAS, ArrayFiles, chunk_sizes, tree_structure
from replicax.checkpoints.array_groups import ArrayGroup, ArraysOfVariable, array_name, folder_name
from replicax.checkpoints.draft import Draft
from replicax.checkpoints.folder import Folder
from replicax.checkpoints.history import AnotherJobError, History
from replicax.checkpoints.items import ArraysItem, Item, IteratorItem, groups_of
from replicax.checkpoints.orbax_compat import STEP_FILE, TREE, TREE_FILE
from replicax.checkpoints.retention import Retention
from replicax.core.hosts import Hosts
from replicax.variables.storage import SavedArray, state_lock

_logger = logging.getLogger("replicax")

# By directory, so that a new manager, as from a notebook cell run again, finds the old one's save.
_unreported: dict[str, "_Save"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)


class SaveRequest(NamedTuple):
    step: int
    items: Mapping[str, Item]
    metrics: Mapping[str, float]
    metadata: Any  # As JSON can hold it.


class _Save(threading.Thread):
    def __init__(
        self,
        folder: Folder,
        request: SaveRequest,
        hosts: Hosts,
        history: History,
        retention: Retention,
    ) -> None:
        super().__init__(name="replicax-checkpoint", daemon=False)
        step, items = request.step, request.items
        self._folder, self._step, self._retention = folder, step, retention
        self._agreement = Agreement(hosts, f"save {sorted(items)} as step {step} in {folder.path}")
        self.error: Exception | None = None
        hosts.verify_arguments()  # No step on which the hosts disagreed may reach a checkpoint.
        groups = groups_of(items)
        found = (group.replica_copies() for group in groups if isinstance(group, ArraysOfVariable))
        copies = [group for group in found if group]
        self._paths = [path for group in groups for path in group.paths]

        def prepare() -> dict[str, Any]:
            if hosts.index == 0:
                record = history.next_record(folder.listing(), step, request.metrics)
                self._draft = Draft(folder, step, record, history)
            return {k: item.state() for k, item in items.items() if isinstance(item, IteratorItem)}

        states = self._agreement.on_all(prepare)
        self._fields: dict[str, Any] = {
            "metadata": request.metadata,
            "items": {
                name: {"arrays": item.types}
                if isinstance(item, ArraysItem)
                else {"per_host": item.is_per_host, "states": [each[name] for each in states]}
                for name, item in items.items()
            },
            REPLICAS: {name: text for group in copies for name, text in group.types.items()},
        }
        self._arrays: dict[str, SavedArray] = {}
        trees: list[tuple[str, ArrayGroup]] = [(TREE, group) for group in groups]
        with state_lock:  # All are of one moment, also while another thread trains.
            for turn, (tree, group) in enumerate(trees + [(REPLICAS, x) for x in copies]):
                names = (f"{tree}/{folder_name(array_name(path))}" for path in group.paths)
                self._arrays |= zip(names, group.snapshot(hosts, turn))

    def begin(self) -> None:
        """Orbax's part stays on this thread: it starts others, which an exiting Python refuses."""

        def make_draft() -> str:
            name = self._draft.begin()
            tree = tree_structure(self._paths, self._fields["items"])
            self._files = {TREE_FILE: tree, STEP_FILE: orbax_compat.step_file()}
            self._folder.store.write_many({f"{name}/{k}": x for k, x in self._files.items()})
            return name

        try:
            self._draft_name = self._agreement.on_chief(make_draft)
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
            self._arrays = {}

    def _write(self) -> None:
        store, hosts = self._folder.store, self._agreement.hosts
        files = ArrayFiles(store, self._draft_name)
        # The chunks' checksums are too many for the side channel, so they pass through the store.
        notes = [f"{self._draft_name}/checksums.{host}" for host in range(1, hosts.count)]
        checksums: dict[str, int] = {}

        def write_own() -> None:
            checksums.update(files.write(self._arrays))
            if hosts.index:
                store.write_many({notes[hosts.index - 1]: json.dumps(checksums).encode()})

        def commit() -> None:
            for note in store.read_many(notes):
                checksums.update(json.loads(note or "{}"))
            store.delete_many(notes)
            self._commit(checksums)

        self._agreement.on_chief(lambda: files.create(self._arrays))
        self._agreement.on_all(write_own)
        self._agreement.on_chief(commit)

    def _commit(self, checksums: Mapping[str, int]) -> None:
        names = [f"{name}/zarr.json" for name in self._arrays]
        read = self._folder.store.read_many(f"{self._draft_name}/{name}" for name in names)
        files = self._files | {name: data or b"" for name, data in zip(names, read)}
        sizes = chunk_sizes(self._arrays)
        if unwritten := sizes.keys() - checksums.keys():
            raise OSError(f"no host has written {min(unwritten)} there")
        fields = {"files": {k: zlib.crc32(x) for k, x in files.items()}, "chunks": checksums}
        self._draft.commit(self._fields | fields, sizes | {k: len(x) for k, x in files.items()})
        try:
            with contextlib.closing(self._draft):
                self._draft.delete_older(self._retention)
        except AnotherJobError:
            pass  # This save is whole. The other job now decides what stays.
        except OSError as error:
            _logger.warning("replicax: an old checkpoint could not be deleted: %s", error)

    def _failure(self, cause: Exception) -> OSError:
        folder, step, agreement = self._folder, self._step, self._agreement

        def clean_up() -> bool:
            # Writes fail too once the other job has removed their folder.
            has_lost = self._draft.has_lost_token()
            self._draft.close()
            return has_lost or isinstance(cause, AnotherJobError)

        with contextlib.suppress(Exception):
            if agreement.on_chief(clean_up):
                return AnotherJobError(folder.path, step)
        error = OSError(
            f"Step {step} could not be saved in {folder.path}: {cause_of(cause)}. Older "
            "checkpoints are as they were. Check that the directory is writable"
            f"{', is the same on all hosts' * (agreement.hosts.count > 1)} and has room."
        )
        error.__cause__ = cause
        return error


def start(
    folder: Folder, request: SaveRequest, hosts: Hosts, history: History, retention: Retention
) -> None:
    """Saves the items as they are now. The last save to this directory must have ended."""
    save = _Save(folder, request, hosts, history, retention)
    save.begin()
    _unreported[folder.path] = save


def join(directory: str) -> None:
    """Waits for the save to this directory, and leaves its error for `finish`."""
    if save := _unreported.get(directory):
        save.join()


def finish(directory: str) -> None:
    """Waits for the save to this directory, and raises its error, once."""
    join(directory)
    save = _unreported.pop(directory, None)
    if save and save.error:
        raise save.error


@atexit.register
def _report_at_exit() -> None:
    for save in _unreported.values():
        if save.error:
            _logger.error("replicax: %s", save.error)

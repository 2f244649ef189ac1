"""How a checkpoint becomes complete, and how old ones go. Only the chief does either.

A save holds a fencing token: it writes a random token to one file, and may commit and delete only
while that is still there. A later save overwrites it, so it never waits for a killed job. Each save
writes to a folder of its own, so a job that has lost the token can spoil nothing.

Orbax's temporary paths do neither, and cannot replace a step, so only their file names are used.
"""

import contextlib
import logging
import uuid
from collections.abc import Mapping
from typing import Any

from replicax.checkpoints import manifest
from replicax.checkpoints.folder import SPARE_SUFFIX, UNFINISHED_FILE, Folder, Listing
from replicax.checkpoints.history import AnotherJobError, History
from replicax.checkpoints.manifest import MANIFEST, SaveRecord
from replicax.checkpoints.orbax_compat import COMMIT_FILE, UNFINISHED_SUFFIX
from replicax.checkpoints.retention import Retention

_logger = logging.getLogger("replicax")
_TOKEN_FILE = "replicax.lock"


def _random_ending() -> str:
    return uuid.uuid4().hex[:8]


class Draft:
    """One save's folder, from empty to committed."""

    def __init__(self, folder: Folder, step: int, record: SaveRecord, history: History) -> None:
        self._folder, self._store, self._step = folder, folder.store, step
        self._record, self._history = record, history
        self._token = _random_ending()
        self._spare = f"{step}{SPARE_SUFFIX}{self._token}"
        self._mark = f"{UNFINISHED_FILE}-{self._token}"
        self._commit_file = manifest.seal({"save": record.to_json()})
        self._name: str | None = None
        self._took_token = self._is_committed = False

    def begin(self) -> str:
        """Takes the token, and returns the name of an empty folder."""
        store = self._store
        store.write_many({_TOKEN_FILE: self._token.encode()})
        self._took_token = True
        listing = self._checked_listing()
        if store.renames_folders:
            for name in listing.unfinished:  # A killed job's draft may be what fills the disk.
                with contextlib.suppress(OSError):
                    self._delete(name)
            self._name = f"{self._step}{UNFINISHED_SUFFIX}-{self._token}"
            return self._name
        is_free = str(self._step) not in listing.names
        self._name = str(self._step) if is_free and self._claim(str(self._step)) else self._spare
        if self._name == self._spare:
            self._claim(self._spare)
        return self._name

    def _claim(self, name: str) -> bool:
        """Each job writes its mark before it looks, so at most one finds itself alone."""
        marks = {UNFINISHED_FILE, self._mark}
        self._store.write_many({f"{name}/{mark}": b"." for mark in marks})
        return self._store.sizes(name).keys() == marks

    def commit(self, fields: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        """Completes the checkpoint, if its folder has files of these sizes."""
        store, name = self._store, self._name
        sealed = manifest.seal({"save": self._record.to_json(), **fields})
        store.write_many({f"{name}/{MANIFEST}": sealed})
        sizes = {**sizes, MANIFEST: len(sealed)}
        lost = self._lost_files(sizes)
        listing = self._checked_listing()
        if lost:
            raise OSError(f"{len(lost)} of its files are missing or cut short, such as {lost[0]}")
        store.write_many({f"{name}/{COMMIT_FILE}": self._commit_file})
        if store.renames_folders:
            self.require_token()
            self._move(self._spare if str(self._step) in listing.names else str(self._step))
        if self.has_lost_token() and (self._lost_files(sizes) or self._has_rival()):
            raise AnotherJobError(self._folder.path, self._step)
        self._is_committed = True
        self._history.note_save(self._record)

    def _lost_files(self, sizes: Mapping[str, int]) -> list[str]:
        assert self._name is not None
        found = self._store.sizes(self._name)
        return [file for file, size in sizes.items() if found.get(file) != size]

    def _has_rival(self) -> bool:
        """Whether another job has committed in this save's place in the order."""
        listing = self._folder.listing()
        others = (x for x in listing.saved + listing.replaced if x.name != self._name)
        return any(x.record.sequence == self._record.sequence for x in others)

    def _move(self, name: str) -> None:
        assert self._name is not None
        try:
            self._store.rename(self._name, name)
        except NotADirectoryError:  # Someone else's file has the step's name.
            self._store.rename(self._name, name := self._spare)
        self._name = name

    def delete_older(self, retention: Retention) -> None:
        """Follows `commit`. What cannot be deleted now is tried again after the next save."""
        store, listing = self._store, self._checked_listing()
        if not store.renames_folders:
            store.delete_many(f"{self._name}/{x}" for x in (UNFINISHED_FILE, self._mark))
        if not listing.saved or listing.saved[-1].name != self._name:
            return
        expired = listing.replaced + retention.expired(listing.saved)
        for name in listing.unfinished + [x.name for x in expired]:
            self.require_token()
            try:
                self._delete(name)
            except OSError as error:
                _logger.warning("replicax: %s could not be deleted: %s", name, error)
        if left_behind := [x.step for x in expired if x.step >= self._step]:
            _logger.warning(
                "replicax: step %d in %s is complete, so the abandoned steps %s are deleted.",
                *(self._step, self._folder.path, left_behind),
            )
        was_replaced = any(x.name == str(self._step) for x in listing.replaced)
        if store.renames_folders and was_replaced and str(self._step) not in store.folders():
            self._move(str(self._step))

    def close(self) -> None:
        """Removes the folder unless it was committed, and gives up the token."""
        store, name = self._store, self._name
        try:
            if name is not None and not self._is_committed and self._owns(name):
                self._delete(name)
        finally:
            if store.read(_TOKEN_FILE) in (self._token.encode(), b""):  # A full disk leaves b"".
                store.delete_many([_TOKEN_FILE])

    def require_token(self) -> None:
        if self.has_lost_token():
            raise AnotherJobError(self._folder.path, self._step)

    def has_lost_token(self) -> bool:
        return self._took_token and self._store.read(_TOKEN_FILE) != self._token.encode()

    def _checked_listing(self) -> Listing:
        listing = self._folder.listing()
        self._history.require_no_other_job(listing, self._step)
        self.require_token()
        return listing

    def _owns(self, name: str) -> bool:
        """Another job may have cleared the step's own name, and be using it by now."""
        if name != str(self._step):
            return True
        if (commit := self._store.read(f"{name}/{COMMIT_FILE}")) is not None:
            return commit == self._commit_file
        marks = {x for x in self._store.sizes(name) if x.startswith(f"{UNFINISHED_FILE}-")}
        return marks <= {self._mark}

    def _delete(self, name: str) -> None:
        """First the folder stops being complete, so that no half-deleted one is ever listed."""
        store = self._store
        if store.is_link(name):
            return
        if store.renames_folders:
            trash = f"{name.partition('.')[0]}{UNFINISHED_SUFFIX}-{_random_ending()}"
            with contextlib.suppress(FileNotFoundError):
                store.rename(name, trash)
            store.delete_folder(trash)
            return
        store.write_many({f"{name}/{UNFINISHED_FILE}": b"."})
        store.delete_many([f"{name}/{COMMIT_FILE}"])
        store.delete_many(f"{name}/{x}" for x in store.sizes(name) if x != UNFINISHED_FILE)
        store.delete_folder(name)

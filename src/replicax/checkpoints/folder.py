"""The numbered checkpoints in one directory, local or remote, and how one becomes complete."""

import json
import os
import re
from typing import Any

from etils import epath

from replicax.checkpoints import orbax_compat
from replicax.checkpoints.array_files import ArrayFiles
from replicax.checkpoints.orbax_compat import (
    COMMIT_FILE,
    STEP_FILE,
    TREE,
    TREE_FILE,
    UNFINISHED_SUFFIX,
)

FORMAT_VERSION = 1
OLDER = "Restore an older step, or move this one away."

_MANIFEST = "replicax.json"
_STEP_NAME = "0|[1-9][0-9]*"


class Folder:
    """A directory with a checkpoint for each step. Only the chief changes which there are."""

    def __init__(self, directory: str) -> None:
        self.path = epath.Path(directory)
        self._renames = orbax_compat.commits_by_rename(self.path)

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, oldest first."""
        numbers = (int(path.name) for path in self._entries(_STEP_NAME))
        return sorted(filter(self.has, numbers))

    def has(self, step: int) -> bool:
        path = self.path / str(step)
        return path.is_dir() if self._renames else (path / COMMIT_FILE).exists()

    def _entries(self, pattern: str) -> list[epath.Path]:
        found = self.path.iterdir() if self.path.exists() else ()
        return [path for path in found if re.fullmatch(pattern, path.name)]

    def _draft(self, step: int) -> epath.Path:
        return self.path / f"{step}{UNFINISHED_SUFFIX * self._renames}"

    def draft_arrays(self, step: int) -> ArrayFiles:
        return ArrayFiles(self._draft(step) / TREE)

    def arrays(self, step: int) -> ArrayFiles:
        return ArrayFiles(self.path / str(step) / TREE)

    def begin(self, step: int) -> None:
        """Makes an empty draft, and removes those of processes that were killed."""
        for path in self._entries(f"({_STEP_NAME}){re.escape(UNFINISHED_SUFFIX)}"):
            path.rmtree()
        self.discard(step)
        self._draft(step).mkdir(parents=True)

    def commit(self, step: int, items: dict[str, Any]) -> None:
        """Completes a draft whose arrays are all written."""
        draft = self._draft(step)
        manifest = {"format_version": FORMAT_VERSION, "items": items}
        orbax_compat.write_step_file(draft)
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1))
        for name in (TREE_FILE, STEP_FILE, _MANIFEST, TREE, "."):
            self._flush(draft / name)
        (draft / COMMIT_FILE).write_text("Complete.\n")
        if self._renames:
            draft.rename(self.path / str(step))
        self._flush(self.path)

    def _flush(self, path: epath.Path) -> None:
        """Guards against a power cut. TensorStore does the same for the arrays."""
        if self._renames and os.name == "posix" and os.path.exists(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def discard(self, step: int) -> None:
        """Removes a draft, which may be what fills the disk."""
        if self._renames or not self.has(step):
            self._draft(step).rmtree(missing_ok=True)

    def keep_newest(self, count: int, also: int) -> None:
        """Deletes all other checkpoints, but never a folder that replicax did not write."""
        ours = [step for step in self.steps() if (self.path / str(step) / _MANIFEST).exists()]
        for step in ours[:-count]:
            if step != also:
                # First it stops being complete, so that no half-deleted one is ever listed.
                if self._renames:
                    (self.path / str(step)).rename(self._draft(step))
                else:
                    (self.path / str(step) / COMMIT_FILE).unlink()
                self.discard(step)

    def items(self, step: int) -> dict[str, Any]:
        """What a checkpoint says of each of its items."""
        manifest = self._read_json(step, _MANIFEST)
        version, items = manifest.get("format_version"), manifest.get("items")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this replicax reads up to version "
                f"{FORMAT_VERSION}. Upgrade replicax."
            )
        if version != FORMAT_VERSION or not isinstance(items, dict):
            raise ValueError(f"its {_MANIFEST} has no valid format version or items. {OLDER}")
        for name in (STEP_FILE, TREE_FILE):
            self._read_json(step, name)
        return items

    def _read_json(self, step: int, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / str(step) / name).read_text()))
        except FileNotFoundError:
            raise ValueError(
                f"it has no {name}, so it is damaged or replicax did not write it. {OLDER}"
            ) from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"its {name} is damaged ({error}). {OLDER}") from None

"""Finds the checkpoints in a directory, in the order in which they were saved. It only reads."""

import re
import zlib
from typing import Any, NamedTuple

from replicax.checkpoints import manifest
from replicax.checkpoints.locations import open_store
from replicax.checkpoints.manifest import MANIFEST, OLDER, SaveRecord
from replicax.checkpoints.orbax_compat import COMMIT_FILE, STEP_FILE, TREE_FILE, UNFINISHED_SUFFIX
from replicax.checkpoints.stores import LocalStore

# In a folder that is written or deleted in place. It tells our leftovers from other people's files.
UNFINISHED_FILE = "replicax.unfinished"
SPARE_SUFFIX = ".replicax-"  # With a random ending, where the step's own name is taken.

_STEP = re.compile(rf"(0|[1-9][0-9]*)({re.escape(SPARE_SUFFIX)}[0-9a-f]{{8}})?")
_DRAFT = re.compile(rf"[0-9]+{re.escape(UNFINISHED_SUFFIX)}(-[0-9a-f]{{8}})?")


class Checkpoint(NamedTuple):
    step: int
    name: str  # That of its folder.
    record: SaveRecord

    @property
    def identity(self) -> tuple[int, int]:
        return self.step, self.record.sequence


class Listing(NamedTuple):
    saved: list[Checkpoint]  # One for each step, the oldest save first.
    replaced: list[Checkpoint]  # Whole, but their steps have been saved again.
    linked: list[Checkpoint]  # They belong to another directory.
    unfinished: list[str]
    names: list[str]  # All folders, whoever made them.

    @property
    def last_sequence(self) -> int:
        return self.saved[-1].record.sequence if self.saved else 0

    def find(self, step: int) -> Checkpoint | None:
        return next((x for x in self.saved + self.linked if x.step == step), None)


class Folder:
    """A directory with a checkpoint for each step."""

    def __init__(self, directory: str) -> None:
        self.path, self.store = directory, open_store(directory)

    def listing(self) -> Listing:
        store, names = self.store, self.store.folders()
        steps = {name: int(match[1]) for name in names if (match := _STEP.fullmatch(name))}
        unfinished = [x for x in names if _DRAFT.fullmatch(x) and not store.is_link(x)]
        records: dict[str, SaveRecord | None] = {}
        for name, commit in zip(steps, store.read_many(f"{x}/{COMMIT_FILE}" for x in steps)):
            if record := manifest.read_record(commit):
                records[name] = record
            elif store.read(f"{name}/{UNFINISHED_FILE}") is not None:
                unfinished += [name] * (not store.is_link(name))
            elif commit is None and not isinstance(store, LocalStore):
                continue  # Format 1 left its drafts in a bucket like this.
            elif (data := store.read(f"{name}/{MANIFEST}")) is not None:
                # A damaged checkpoint stays listed, or a restore would pass over it in silence.
                records[name] = manifest.read_record(data)

        def unreadable(name: str) -> Checkpoint:
            """Its place in the order is lost, so it follows all lower steps."""
            below = [x.sequence for other, x in records.items() if x and steps[other] < steps[name]]
            return Checkpoint(steps[name], name, records[name] or SaveRecord(max(below, default=0)))

        found = [Checkpoint(steps[k], k, x) if x else unreadable(k) for k, x in records.items()]
        found.sort(key=lambda x: (x.record.sequence, x.step, x.name))
        linked = [x for x in found if store.is_link(x.name)]
        own = [x for x in found if x not in linked]
        last = {x.step: x for x in own}
        saved = [x for x in own if last[x.step] is x]
        replaced = [x for x in own if last[x.step] is not x]
        return Listing(saved, replaced, linked, unfinished, names)

    def require(self, listing: Listing, step: int) -> Checkpoint:
        if found := listing.find(step):
            return found
        steps = [x.step for x in listing.saved]
        newest = f"Its newest steps are {steps[-10:]}" if steps else "It has none at all"
        raise ValueError(f"{self.path} has no checkpoint for step {step}. {newest}.")

    def manifest(self, name: str) -> dict[str, Any]:
        """What the checkpoint in the folder `name` says of itself."""
        fields = manifest.unseal(self.store.read(f"{name}/{MANIFEST}"), MANIFEST)
        if not isinstance(fields.get("items"), dict):
            raise ValueError(f"its {MANIFEST} is damaged: it lists no items. {OLDER}")
        if fields["format_version"] == 1:
            for file in (STEP_FILE, TREE_FILE):
                manifest.parse(self.store.read(f"{name}/{file}"), file)
            return fields
        self.check_files(name, fields, [STEP_FILE, TREE_FILE])
        if self.store.read(f"{name}/{COMMIT_FILE}") != manifest.seal({"save": fields["save"]}):
            raise ValueError(f"its {COMMIT_FILE} is damaged or missing. {OLDER}")
        return fields

    def check_files(self, name: str, fields: dict[str, Any], files: list[str]) -> None:
        """Compares small files with the manifest's checksums, which format 1 does not have."""
        if "files" in fields:
            for file, data in zip(files, self.store.read_many(f"{name}/{x}" for x in files)):
                if data is None or zlib.crc32(data) != fields["files"].get(file):
                    raise ValueError(f"its {file} is damaged or missing. {OLDER}")

"""The two files in which a checkpoint describes itself. Each carries its own checksum."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 2
MANIFEST = "replicax.json"
OLDER = "Restore an older step, or move this one away."
VERSION_1_COMMIT = b"Complete.\n"


@dataclasses.dataclass(frozen=True)
class SaveRecord:
    """What a listing must know of a save. The commit file holds it, and the manifest a copy."""

    sequence: int = 0  # Counts the directory's saves. Format 1 did not, so its steps come first.
    job: str = ""  # The process that saved it.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The step and sequence of each checkpoint that the run had gone back from.
    abandoned: tuple[tuple[int, int], ...] = ()

    def to_json(self) -> dict[str, Any]:
        # JSON has no NaN or infinity, so floats are written as text.
        metrics = {k: repr(x) if isinstance(x, float) else x for k, x in self.metrics.items()}
        return vars(self) | {"metrics": metrics}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "SaveRecord":
        metrics = {k: float(x) if isinstance(x, str) else x for k, x in fields["metrics"].items()}
        abandoned = tuple((step, sequence) for step, sequence in fields["abandoned"])
        return cls(fields["sequence"], fields["job"], metrics, abandoned)


def seal(fields: Mapping[str, Any]) -> bytes:
    """JSON whose last member is the CRC-32 of all the bytes before it."""
    start = json.dumps({"format_version": FORMAT_VERSION, **fields}).encode()[:-1]
    return start + _ending(start)


def _ending(start: bytes) -> bytes:
    return b', "checksum": "%08x"}\n' % zlib.crc32(start)


def parse(data: bytes | None, name: str) -> dict[str, Any]:
    if data is None:
        raise ValueError(f"it has no {name}, so it is damaged. {OLDER}")
    try:
        return dict(json.loads(data))
    except (TypeError, ValueError) as error:
        raise ValueError(f"its {name} is damaged ({error}). {OLDER}") from None


def unseal(data: bytes | None, name: str) -> dict[str, Any]:
    """The fields of a file that `seal` or format 1 has written, or an error that says why not."""
    fields, length = parse(data, name), len(_ending(b""))
    assert data is not None
    version = fields.get("format_version")
    if version == 1 and set(fields) == {"format_version", "items"}:
        return fields
    is_intact = data[-length:] == _ending(data[:-length])
    if (
        isinstance(version, int)
        and version > FORMAT_VERSION
        and (is_intact or "save" not in fields)
    ):
        raise ValueError(
            f"it has format version {version}, and this replicax reads up to version "
            f"{FORMAT_VERSION}. Upgrade replicax."
        )
    if not is_intact:
        raise ValueError(f"its {name} is damaged (its checksum does not match). {OLDER}")
    return fields


def read_record(data: bytes | None) -> SaveRecord | None:
    """The record in a commit file or a manifest, or None if that cannot be read."""
    if data == VERSION_1_COMMIT:
        return SaveRecord()
    try:
        fields = unseal(data, "record")
        return SaveRecord.from_json(fields["save"]) if "save" in fields else SaveRecord()
    except (ValueError, KeyError):
        return None

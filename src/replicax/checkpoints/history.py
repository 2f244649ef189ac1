"""What a manager has seen of its directory, which decides whether it may save a step there."""

import dataclasses
import logging
import os
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING

from replicax.checkpoints.manifest import SaveRecord

if TYPE_CHECKING:
    from replicax.checkpoints.folder import Checkpoint, Listing

_logger = logging.getLogger("replicax")
_PROCESS = uuid.uuid4().hex[:12]


class AnotherJobError(OSError):
    """A save was refused, as another job saves in the same directory."""

    def __init__(self, directory: str, step: int) -> None:
        super().__init__(
            f"Step {step} was not saved, as another job is saving or has since saved in "
            f"{directory}. Its checkpoints are untouched. End one of the two jobs, give each its "
            "own directory, or call `restore()` to go on from the other's work."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return OSError, (str(self),)


def _this_job() -> str:
    return f"{_PROCESS}-{os.getpid()}"  # A forked process is another job.


@dataclasses.dataclass
class History:
    """Only the chief's counts."""

    directory: str
    seen: int | None = None  # The last sequence number at the last restore or save.
    restored: "Checkpoint | None" = None  # Until the next save is complete.

    def note_restore(self, listing: "Listing", restored: "Checkpoint | None") -> None:
        self.seen, self.restored = listing.last_sequence, restored

    def note_save(self, record: SaveRecord) -> None:
        self.seen, self.restored = record.sequence, None

    def require_no_other_job(self, listing: "Listing", step: int) -> None:
        """A job saves only on top of what it has seen, so two cannot take turns."""
        if self.seen is None:
            self.seen = listing.last_sequence
        if listing.last_sequence > self.seen and listing.saved[-1].record.job != _this_job():
            raise AnotherJobError(self.directory, step)

    def next_record(
        self, listing: "Listing", step: int, metrics: Mapping[str, float]
    ) -> SaveRecord:
        """The record for a save of `step`, or an error if it may not be saved."""
        self.require_no_other_job(listing, step)
        saved, base = listing.saved, self.restored
        known = set(saved[-1].record.abandoned) if saved else set()
        abandoned = [x for x in saved if x.identity in known and (not base or x.step > base.step)]
        if base is not None and any(x.step >= step for x in saved):
            later = [
                x for x in saved if x.step > base.step and x.record.sequence <= (self.seen or 0)
            ]
            # Saving an older step again makes it the one that a restart resumes from.
            again = [x for x in saved[:-1] if x.identity == base.identity and x.step == step]
            abandoned = again + later
        if any(x.step == step and x not in abandoned for x in saved):
            raise ValueError(
                f"{self.directory} already has a checkpoint for step {step}. To go on from the "
                "newest, call `restore` and count on from the step that it returns. To go back, "
                "restore an earlier step first. To start again, use another directory."
            )
        ahead = [x.step for x in saved if x.step > step and x.identity not in known]
        if ahead and (base is not None or saved[-1].step > step):
            _logger.warning(
                "replicax: step %d in %s is saved after the steps %s, so `restore()` now resumes "
                "from it. Those can be restored by number until they are saved again, or "
                "`max_to_keep` drops them as older saves.",
                *(step, self.directory, ahead),
            )
        identities = tuple(x.identity for x in abandoned if x.step != step)
        return SaveRecord(listing.last_sequence + 1, _this_job(), metrics, identities)

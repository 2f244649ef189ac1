"""The errors of a cluster, and how a call's own error travels to the coordinator."""

import concurrent.futures
import contextlib
import pickle
import traceback
from typing import NamedTuple, Self

from replicax.core.pickling import pickle_code


class TaskLostError(RuntimeError):
    """A task that the job cannot do without has died, or never came."""


class CallCancelledError(concurrent.futures.CancelledError, RuntimeError):
    """A scheduled call did not run, because an earlier one failed."""


class CannotShipError(ValueError):
    """Something that pickles well enough has no meaning on a worker."""


class RemoteError(NamedTuple):
    """An exception in a form that always pickles."""

    pickled: bytes
    summary: str
    note: str

    @classmethod
    def capture(cls, error: BaseException, task: object) -> Self:
        summary = f"{type(error).__name__}: {error}"
        note = f"Raised on {task}:\n{''.join(traceback.format_exception(error)).rstrip()}"
        if isinstance(error, StopIteration):
            # Raised from `join`, it would silently end whatever loop the caller is in.
            summary = (
                "StopIteration: a worker's iterator ran out. Repeat the dataset, or go through "
                "it once with `coordinator.run_epoch(fn, per_worker_dataset)`."
            )
        elif isinstance(error, Exception):
            with contextlib.suppress(Exception):
                return cls(pickle_code(error), summary, note)
        return cls(b"", summary, note)

    def rebuild(self) -> Exception:
        """The original exception where it unpickles, and otherwise a `RuntimeError`."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(self.summary)
        error.add_note(self.note)
        return error

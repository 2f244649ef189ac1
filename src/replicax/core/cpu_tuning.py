"""Settings of the operating system that make steps on CPU devices faster."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def sched_batch_threads() -> Iterator[None]:
    """Threads that start inside get their fair share of a core, but interrupt nobody to get it.

    Gloo's network thread spins on a lock that a sender holds. If it has just taken that sender's
    core, both are stuck until the scheduler's next tick, which is milliseconds away.
    """
    is_changed = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some sandboxes refuse.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

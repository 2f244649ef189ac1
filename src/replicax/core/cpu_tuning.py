"""Settings of the operating system that make steps on CPU devices faster."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def sched_batch_threads() -> Iterator[None]:
    """Threads that start inside get Linux's SCHED_BATCH policy, so they preempt no other thread.

    Gloo's network thread spins on a lock that a sender holds. If it has just taken that sender's
    core, both are stuck until the scheduler's next tick, which is milliseconds away.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some sandboxes refuse.
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield

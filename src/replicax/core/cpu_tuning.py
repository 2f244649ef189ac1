"""Settings of the operating system that make steps on CPU devices faster."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.


@functools.cache
def keep_freed_memory(spare_megabytes: int = 0) -> None:
    """Lets glibc reuse blocks of up to 64 MB, unless the environment sets its allocator.

    XLA allocates a step's temporaries at each call. By default glibc often hands them back to the
    kernel in between, and the step then faults in every page again.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    # Before 2.35, glibc refuses a threshold over 32 MB, and so keeps the first.
    settings = [(_MMAP_THRESHOLD, 32), (_MMAP_THRESHOLD, 64), (_TRIM_THRESHOLD, 128)]
    for option, megabytes in settings + [(_TOP_PAD, spare_megabytes)] * bool(spare_megabytes):
        ctypes.CDLL(None).mallopt(option, megabytes << 20)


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

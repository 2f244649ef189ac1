"""Observes what this host is doing, for the status reports that the watchdog reads."""

import collections
import os
import sys
import sysconfig
import threading
from itertools import filterfalse

import jax

from replicax.core.jax_compat import COMPILE_EVENTS
from replicax.multihost.fingerprints import is_local, is_ready

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PROGRAM_FOLDERS = (f"{_PACKAGE}tracing{os.sep}", f"{_PACKAGE}collectives{os.sep}")
_LIBRARY_FOLDERS = (
    _PACKAGE,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)


class ActivityMonitor:
    """Follows the thread that runs the user's loop, and all that JAX compiles on it."""

    def __init__(self) -> None:
        self.loop_thread = threading.get_ident()
        self._depths: collections.Counter[int] = collections.Counter()
        jax.monitoring.register_scalar_listener(self._on_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_end)

    @property
    def is_compiling(self) -> bool:
        return self._depths[self.loop_thread] > 0

    def awaits_devices(self) -> bool:
        """Whether a program that spans the hosts has been started and has not ended."""
        frame = sys._current_frames().get(self.loop_thread)
        while frame and not frame.f_code.co_filename.startswith(_PROGRAM_FOLDERS):
            frame = frame.f_back
        # Small programs, and those with callbacks, run on the calling thread.
        return frame is not None or not all(map(is_ready, filterfalse(is_local, jax.live_arrays())))

    def where(self) -> str:
        """The innermost line of the user's own code that the loop's thread is in."""
        frame = innermost = sys._current_frames().get(self.loop_thread)
        while frame and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
            frame = frame.f_back
        if (frame := frame or innermost) is None:
            return "the end of its script"
        return f"{frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"

    def _on_start(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(COMPILE_EVENTS):
            self._depths[threading.get_ident()] += 1

    def _on_end(self, event: str, *_: object, **__: object) -> None:
        thread = threading.get_ident()
        if event.startswith(COMPILE_EVENTS) and self._depths[thread]:
            self._depths[thread] -= 1

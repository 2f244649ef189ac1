"""Turns SIGTERM into a request to save, and still lets it end a process that does not answer."""

import os
import signal
import threading
import time
import weakref
from typing import Any

# How long a script that has never polled may take to do so, and what counts as a second SIGTERM:
# a scheduler and a launcher may both pass on the same one.
_GRACE_SECONDS = 5.0

_watchers: weakref.WeakSet["Watcher"] = weakref.WeakSet()


class Watcher:
    """One manager's view of the signal."""

    def __init__(self) -> None:
        self.asked_at: float | None = None
        self.has_polled = False
        _watchers.add(self)
        _install()

    def poll(self) -> bool:
        """Whether a SIGTERM is still to be answered."""
        if not self.has_polled:
            _install()
            if not _Handler.was_installed:
                raise RuntimeError(
                    "Python lets only the main thread catch SIGTERM, so `save_if_preempted` would "
                    "never see one. Make the CheckpointManager on the main thread."
                )
            self.has_polled = True
        return self.asked_at is not None


class _Handler:
    was_installed = False

    def __init__(self, previous: Any) -> None:
        self._previous, self._pid = previous, os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        watchers = list(_watchers) if os.getpid() == self._pid else []  # Not in a forked loader.
        listening = [watcher for watcher in watchers if watcher.has_polled] or watchers
        for watcher in watchers:
            watcher.asked_at = watcher.asked_at or now
        if callable(self._previous):
            self._previous(number, frame)
        elif self._previous is signal.SIG_IGN:
            return
        elif all(now - (watcher.asked_at or now) >= _GRACE_SECONDS for watcher in listening):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not listening[0].has_polled:
            timer = threading.Timer(_GRACE_SECONDS, _repeat_unless_polled)
            timer.daemon = True
            timer.start()


def _repeat_unless_polled() -> None:
    if not any(watcher.has_polled for watcher in list(_watchers)):
        os.kill(os.getpid(), signal.SIGTERM)


def _install() -> None:
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is threading.main_thread() and not isinstance(previous, _Handler):
        signal.signal(signal.SIGTERM, _Handler(previous))
        _Handler.was_installed = True

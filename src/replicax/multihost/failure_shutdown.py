"""Ends this process when the job has failed: by an exception if it can, and by force if not."""

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax

_SECONDS_TO_LEAVE = 10.0
_SECONDS_FOR_OWN_ERROR = 1.0
_SECONDS_TO_DETACH = 2.0


class FailureShutdown:
    """Raises the job's failure on the main thread. `text` is its message, or None until then."""

    def __init__(self) -> None:
        self.text: str | None = None
        self.culprits: Sequence[int] = ()
        self.exiting = False
        self._raised = False
        self._lost = False
        self._begun, self._detached = threading.Event(), threading.Event()
        is_main = threading.current_thread() is threading.main_thread()
        self._can_interrupt = is_main and hasattr(signal, "SIGURG")  # Windows lacks it.
        if self._can_interrupt:
            # SIGURG is ignored by default and rarely used, unlike SIGUSR1 and SIGUSR2 under Slurm.
            signal.signal(signal.SIGURG, self._on_interrupt)
        # The thread starts now, because an interpreter that is exiting cannot start one.
        threading.Thread(target=self._wind_down, name="replicax-shutdown", daemon=True).start()

    def begin(self, text: str, culprits: Sequence[int], lost: bool) -> None:
        """Starts to end the process. `lost` means that a host is gone, so JAX cannot shut down."""
        self.culprits, self._lost = culprits, lost
        # Print at once, since the main thread may be blocked where no exception can reach it.
        print(f"replicax: {text}", file=sys.stderr)
        _flush()
        self.text = text
        # This timer needs no GIL, and still runs while the interpreter shuts down.
        sink = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_SECONDS_TO_LEAVE, exit=True, file=sink)
        self._begun.set()

    def throw(self) -> NoReturn:
        self._raised = True
        raise RuntimeError(self.text)

    def leave(self, is_culprit: bool, has_host_gone: Callable[[], bool]) -> None:
        """Runs at exit. Keeps the script's exit status, unless that would hide the failure."""
        while not self._lost and not self._detached.wait(_SECONDS_TO_DETACH):
            self._lost = has_host_gone()  # JAX's shutdown would wait for a dead host for ever.
        if self._lost or not (self._raised or is_culprit):
            _flush()
            logging.shutdown()
            os._exit(1)

    def _wind_down(self) -> None:
        self._begun.wait()
        if self._lost:
            time.sleep(_SECONDS_FOR_OWN_ERROR)
        self._interrupt()
        if not self._lost:
            # All hosts leave JAX's service together: it aborts those that outlive the chief.
            with contextlib.suppress(RuntimeError):
                jax.distributed.shutdown()
            self._detached.set()
        while self._interrupt():
            time.sleep(0.2)

    def _interrupt(self) -> bool:
        main = threading.main_thread().ident
        if not main or not self._can_interrupt or self._raised or self.exiting:
            return False
        signal.pthread_kill(main, signal.SIGURG)
        return True

    def _on_interrupt(self, *_: object) -> None:
        if self.text and not (self._raised or self.exiting or uncaught_error()):
            self.throw()


def uncaught_error() -> BaseException | None:
    """The exception that is ending the script, if one is."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()

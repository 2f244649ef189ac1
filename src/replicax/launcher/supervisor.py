"""Runs a local job to its end: signals, the first failure, restarts."""

import contextlib
import dataclasses
import pathlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from replicax.core.preemption_notice import NOTICE_VARIABLE, PREEMPTED_STATUS
from replicax.launcher.processes import ProcessExit, ProcessGroup, ProcessSpec

RESTART_VARIABLE = "REPLICAX_RESTART_COUNT"


def _signals(*names: str) -> tuple[signal.Signals, ...]:
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))  # Windows


_STOP_SIGNALS = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_OTHER_SIGNALS = _signals("SIGUSR1", "SIGUSR2")
# After a failure the other tasks usually explain it and end by themselves.
_SECONDS_TO_EXPLAIN = 2.0
_SECONDS_TO_TERMINATE = 3.0


class Supervisor:
    """Starts `make_tasks()`, and starts it anew after a failure, up to `max_restarts` times.

    A job with a chief ends when the chief does, and outlives a lost worker, which is restarted
    alone. Tasks have `grace_period` seconds to end after a signal to stop. With `notices`, a
    folder, a task that stopped because it was preempted has failed, whatever its exit status.
    """

    def __init__(
        self,
        make_tasks: Callable[[], list[ProcessSpec]],
        max_restarts: int = 0,
        grace_period: float = 0,
        notices: pathlib.Path | None = None,
    ) -> None:
        self._notices = notices
        self._make_tasks = make_tasks
        self._max_restarts = max_restarts
        self._grace_period = grace_period
        self._restarts = 0
        self._signals: list[int] = []
        self._stop_by: float | None = None

    def run(self) -> ProcessExit | None:
        """Returns the first failure of the last attempt, or None if it succeeded."""
        while True:
            with ProcessGroup() as group:
                for task in self._make_tasks():
                    self._start(group, task)
                failure = self._watch(group)
                if failure and self._stop_by is None:
                    group.wait(_SECONDS_TO_EXPLAIN)
                group.send_signal(signal.SIGTERM)
                group.wait(_SECONDS_TO_TERMINATE)
            if failure is None or not self._restart(failure, "the job"):
                return failure

    @contextlib.contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        """Passes the signals that this process gets on to the tasks."""
        numbers = _STOP_SIGNALS + _OTHER_SIGNALS
        if threading.current_thread() is not threading.main_thread():
            numbers = ()  # type: ignore[assignment]
        with contextlib.ExitStack() as stack:
            for number in numbers:
                if number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # nohup
                previous = signal.signal(number, lambda got, _: self._signals.append(got))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    def _start(self, group: ProcessGroup, task: ProcessSpec) -> None:
        env = {**task.env, RESTART_VARIABLE: str(self._restarts)}
        if self._notices:
            (self._notices / task.name).unlink(missing_ok=True)
            env[NOTICE_VARIABLE] = str(self._notices / task.name)
        group.start(dataclasses.replace(task, env=env))

    def _watch(self, group: ProcessGroup) -> ProcessExit | None:
        deciding = "chief" if _has(group, "chief") else "worker"
        first: ProcessExit | None = None
        while _has(group, deciding):
            self._forward_signals(group)
            # Code 1 and an abort are often effects of another exit, so they are judged last.
            exits = sorted(group.poll(), key=lambda e: e.returncode in (1, -signal.SIGABRT))
            for ended in exits:
                if ended.returncode in (0, PREEMPTED_STATUS) and self._was_preempted(ended.task):
                    # The others have saved too, and may take as long as they need to end.
                    first = first or ProcessExit(ended.task, PREEMPTED_STATUS, was_preempted=True)
                    continue
                if ended.returncode == 0:
                    continue
                if self._stop_by is not None:  # The others may still be saving.
                    first = first or (ended if ended.task.job == deciding else None)
                elif ended.task.job != "worker" or deciding == "worker":
                    return ended
                elif self._restart(ended, "it"):
                    self._start(group, ended.task)
                elif _has(group, "worker"):
                    report(f"{ended}; the other workers carry on.")
                else:
                    return ended
        return first

    def _was_preempted(self, task: ProcessSpec) -> bool:
        return self._notices is not None and (self._notices / task.name).exists()

    def _forward_signals(self, group: ProcessGroup) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number == signal.SIGINT and self._stop_by is not None:
                self._stop_by = 0  # A second Ctrl-C.
            elif number in _STOP_SIGNALS and self._stop_by is None:
                self._stop_by = time.monotonic() + self._grace_period
                report(
                    f"passing {signal.Signals(number).name} on; tasks still running in "
                    f"{self._grace_period:g} s will be killed."
                )
            # Servers outlive the signal, so that the chief can still save what they hold.
            group.send_signal(number, "chief" if _has(group, "chief") else None)
        if self._stop_by is not None and time.monotonic() > self._stop_by:
            group.send_signal(signal.SIGKILL)

    def _restart(self, failure: ProcessExit, what: str) -> bool:
        stopping = self._stop_by is not None or any(n in _STOP_SIGNALS for n in self._signals)
        if stopping or self._restarts >= self._max_restarts:
            return False
        self._restarts += 1
        report(f"{failure}; restarting {what} ({self._restarts} of {self._max_restarts}).")
        return True


def report(message: str) -> None:
    """A line from the launcher itself."""
    with contextlib.suppress(BrokenPipeError):
        print(f"[launch] {message}", file=sys.stderr, flush=True)


def _has(group: ProcessGroup, job: str) -> bool:
    return any(task.job == job for task in group.running)

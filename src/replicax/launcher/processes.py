"""Child processes on this machine: started together, their output prefixed, none left behind."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO

_POLL_SECONDS = 0.02
_LONGEST_LINE = 1 << 20
# gloo prints this for every device and group, and has no setting against it.
_NOISE = re.compile(rb"\[Gloo\] Rank \d+ is connected to (\d+) peer ranks\. [\w ]+ : \1\n")

# Asks Linux to kill the child when the launcher dies, then becomes the real command. A
# `preexec_fn` would do the same, but is unsafe in a parent that has JAX's threads.
_DIE_WITH_PARENT = """\
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 9)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@dataclasses.dataclass(frozen=True)
class ProcessSpec:
    """One process to start."""

    job: str
    index: int
    command: Sequence[str]
    env: Mapping[str, str]

    @property
    def name(self) -> str:
        return f"{self.job} {self.index}"


@dataclasses.dataclass(frozen=True)
class ProcessExit:
    """How a task ended. `returncode` is minus the signal's number for one that was killed."""

    task: ProcessSpec
    returncode: int
    was_preempted: bool = False

    @property
    def shell_status(self) -> int:
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def __str__(self) -> str:
        if self.was_preempted:
            return f"{self.task.name} saved and stopped, because the job was preempted"
        if self.returncode >= 0:
            return f"{self.task.name} exited with code {self.returncode}"
        names = {member.value: member.name for member in signal.Signals}
        cause = names.get(-self.returncode, f"signal {-self.returncode}")
        return f"{self.task.name} was killed by {cause}"


class ProcessGroup:
    """Running tasks. Leaving the `with` block kills what is left of them and of their children."""

    def __init__(self) -> None:
        self._running: list[tuple[ProcessSpec, subprocess.Popen[bytes]]] = []
        self._pipes = selectors.DefaultSelector()

    @property
    def running(self) -> list[ProcessSpec]:
        return [task for task, _ in self._running]

    def start(self, task: ProcessSpec) -> int:
        """Starts a task, and returns its process id."""
        command = list(task.command)
        if sys.platform == "linux":
            command[:0] = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid())]
        # In its own session it gets Ctrl-C only from us, and we can kill its children with it.
        process = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **task.env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._running.append((task, process))
        for pipe, stream in ((process.stdout, "stdout"), (process.stderr, "stderr")):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, _Forwarder(task.name, pipe, stream))
        return process.pid

    def poll(self) -> list[ProcessExit]:
        """Relays output for a moment, and returns the tasks that have ended since the last call."""
        self._relay(_POLL_SECONDS)
        ended = [entry for entry in self._running if entry[1].poll() is not None]
        for entry in ended:
            self._running.remove(entry)
            _kill_session(entry[1])
        if ended:
            self._drain()
        return [ProcessExit(task, process.returncode) for task, process in ended]

    def wait(self, seconds: float) -> list[ProcessExit]:
        """Gives the tasks that long to end by themselves."""
        deadline, exits = time.monotonic() + seconds, []
        while self._running and time.monotonic() < deadline:
            exits += self.poll()
        return exits

    def send_signal(self, number: int, job: str | None = None) -> None:
        """Signals the tasks of one job, or all."""
        for task, process in self._running:
            if job in (None, task.job):
                process.send_signal(number)

    def __enter__(self) -> ProcessGroup:
        return self

    def __exit__(self, *error: object) -> None:
        for _, process in self._running:
            _kill_session(process)
        for _, process in self._running:
            process.wait()
        self._running.clear()
        self._drain()
        for key in list(self._pipes.get_map().values()):
            key.data.close()
        self._pipes.close()

    def _relay(self, timeout: float) -> bool:
        ready = self._pipes.select(timeout)
        for key, _ in ready:
            if not key.data.copy():
                self._pipes.unregister(key.fileobj)
                key.data.close()
        return bool(ready)

    def _drain(self) -> None:
        """Copies what is waiting in the pipes; bounded, since other tasks may still be writing."""
        for _ in range(8):
            if not self._relay(0):
                return


class _Forwarder:
    """Copies a pipe to one of our streams, in whole lines so that tasks do not interleave."""

    def __init__(self, name: str, pipe: IO[bytes], stream: str) -> None:
        self._prefix, self._pipe, self._stream = f"[{name}] ", pipe, stream
        self._partial = b""

    def copy(self) -> bool:
        """Copies what the pipe holds now. Returns False at its end."""
        data = os.read(self._pipe.fileno(), 1 << 16)
        lines = (self._partial + data).splitlines(keepends=True)
        # The last line may be incomplete, even if it ends in "\r".
        is_open = data and not lines[-1].endswith(b"\n") and len(lines[-1]) <= _LONGEST_LINE
        self._partial = lines.pop() if is_open else b""
        self._write(lines)
        return bool(data)

    def close(self) -> None:
        self._pipe.close()
        self._write([self._partial] if self._partial else [])

    def _write(self, lines: list[bytes]) -> None:
        stream = getattr(sys, self._stream)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        kept = [line for line in lines if not _NOISE.fullmatch(line)]
        ended = (line if line.endswith((b"\r", b"\n")) else line + b"\n" for line in kept)
        text = "".join(self._prefix + line.decode("utf-8", "backslashreplace") for line in ended)
        with contextlib.suppress(BrokenPipeError):  # `| head` must not end the job.
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


def _kill_session(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)

"""`launch`: a function in several processes on this machine."""

from __future__ import annotations

import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import TypeVar

from replicax.core.counts import require_count

T = TypeVar("T")


def launch(fn: Callable[[], T], *, workers: int, devices_per_worker: int = 1) -> list[T]:
    """Calls `fn()` in `workers` new processes, and returns their results in task order.

    Each process has `TF_CONFIG` set and `devices_per_worker` GPUs, or CPU devices where there is no
    GPU, so `fn` starts by making its strategy. `fn` may be defined in a notebook. JAX arrays in the
    results come back as NumPy arrays. If a process fails, the others are ended and `RuntimeError`
    shows the first failure.

    >>> import os
    >>> len(set(rx.launch(os.getpid, workers=2)))
    2
    """
    from replicax.launcher import calls
    from replicax.launcher.local_job import local_tasks
    from replicax.launcher.supervisor import Supervisor

    if not callable(fn):
        raise TypeError(f"launch needs a function, but got {fn!r}. Pass `train`, not `train()`.")
    require_count("workers", workers)
    require_count("devices_per_worker", devices_per_worker)
    with tempfile.TemporaryDirectory(prefix="replicax-launch-") as name:
        folder = pathlib.Path(name)
        calls.write_call(folder, fn)
        # The parent's path comes first, so that the child imports the same replicax and modules.
        program = f"import sys; sys.path[:] = sys.argv[2:]; import {calls.__name__} as c; c.main()"
        command = [sys.executable, "-c", program, name, *map(str, sys.path)]
        failure = Supervisor(lambda: local_tasks(command, workers, devices_per_worker)).run()
        return calls.read_results(folder, workers, failure)

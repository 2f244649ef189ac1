"""`launch`: calls a function in several processes on this machine, and returns their results."""

import contextlib
import io
import pathlib
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from replicax.cluster.tf_config import TFConfigClusterResolver
from replicax.core import arrays
from replicax.core.counts import require_count
from replicax.core.jax_settings import current_settings
from replicax.core.pickling import CodePickler, pickle_code
from replicax.launcher.local_job import local_tasks
from replicax.launcher.processes import ProcessExit
from replicax.launcher.supervisor import Supervisor
from replicax.multihost.startup import connect
from replicax.multihost.timeouts import Timeouts

T = TypeVar("T")


def launch(fn: Callable[[], T], *, workers: int, devices_per_worker: int = 1) -> list[T]:
    """Calls `fn()` in new processes, each with `TF_CONFIG` set and its own devices.

    If a process fails, the others are ended and `RuntimeError` shows the first failure.

    Args:
        fn: A function that starts by making its strategy. It may be defined in a notebook.
        workers: The number of processes.
        devices_per_worker: The GPUs of each process, or its CPU devices where there is no GPU.

    Returns:
        Each process's result, in task order. JAX arrays come back as NumPy arrays.

    >>> import os
    >>> len(set(rx.launch(os.getpid, workers=2)))
    2
    """
    if not callable(fn):
        raise TypeError(f"launch needs a function, but got {fn!r}. Pass `train`, not `train()`.")
    require_count("workers", workers)
    require_count("devices_per_worker", devices_per_worker)
    with tempfile.TemporaryDirectory(prefix="replicax-launch-") as name:
        folder = pathlib.Path(name)
        _write_call(folder, fn)
        # The parent's path comes first, so that the child imports the same replicax and modules.
        program = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as c; c.main()"
        command = [sys.executable, "-c", program, name, *map(str, sys.path)]
        failure = Supervisor(lambda: local_tasks(command, workers, devices_per_worker)).run()
        return _read_results(folder, workers, failure)


class _CallPickler(CodePickler):
    holds_arrays = False

    def reducer_override(self, obj: object) -> Any:
        self.holds_arrays |= isinstance(obj, jax.Array)
        return super().reducer_override(obj)


class _NumpyResultPickler(CodePickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, jax.Array) and not arrays.is_key(obj.dtype):
            return np.array, (np.asarray(obj),)
        return super().reducer_override(obj)


def _write_call(folder: pathlib.Path, fn: Callable[[], object]) -> None:
    pickler = _CallPickler(buffer := io.BytesIO())
    try:
        pickler.dump(fn)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"launch cannot send the function to other processes: {error}. Make strategies, "
            "Variables, open files and the like inside the function."
        ) from error
    settings = {"jax_platforms": jax.config.jax_platforms, **current_settings()}
    (folder / "call").write_bytes(pickle.dumps((settings, pickler.holds_arrays, buffer.getvalue())))


def main() -> None:
    """Runs in each child: makes the call, and writes its result or its error."""
    folder, resolver = pathlib.Path(sys.argv[1]), TFConfigClusterResolver()
    del sys.argv[1:]
    index = resolver.task_id
    try:
        settings, holds_arrays, call = pickle.loads((folder / "call").read_bytes())
        for name, value in settings.items():
            jax.config.update(name, value)
        if holds_arrays:  # Loading them starts JAX, and then it would be too late to connect.
            connect(resolver, Timeouts.choose())
        result = pickle.loads(call)()
        _NumpyResultPickler(buffer := io.BytesIO()).dump(result)
        (folder / f"result {index}").write_bytes(buffer.getvalue())
    except Exception as error:
        (folder / f"traceback {index}").write_text(traceback.format_exc(), "utf-8", "replace")
        with contextlib.suppress(Exception):
            (folder / f"error {index}").write_bytes(pickle_code(error))
        raise


def _read_results(folder: pathlib.Path, workers: int, failure: ProcessExit | None) -> list[Any]:
    """Returns all results, or raises the first failure."""
    if failure:
        trace, cause = folder / f"traceback {failure.task.index}", None
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            cause = pickle.loads((folder / f"error {failure.task.index}").read_bytes())
        detail = f":\n{trace.read_text('utf-8')}" if trace.exists() else ". See its output above."
        raise RuntimeError(f"{failure}{detail}") from cause
    results = [folder / f"result {index}" for index in range(workers)]
    for index, result in enumerate(results):
        if not result.exists():
            raise RuntimeError(f"worker {index} exited without a result. Return; do not exit.")
    return [pickle.loads(result.read_bytes()) for result in results]

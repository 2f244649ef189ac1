"""Carries the function of `launch` to its processes, and their results or errors back."""

from __future__ import annotations

import contextlib
import io
import pathlib
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from replicax.cluster.tf_config import TFConfigClusterResolver
from replicax.core import arrays
from replicax.core.pickling import CodePickler, pickle_code
from replicax.launcher.processes import Exit
from replicax.multihost.startup import connect
from replicax.multihost.timeouts import Timeouts

# Settings that change results, which the caller may have made in code and not in the environment.
_SETTINGS = (
    "jax_platforms",
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


class _CallPickler(CodePickler):
    holds_arrays = False

    def reducer_override(self, obj: Any) -> Any:
        self.holds_arrays |= isinstance(obj, jax.Array)
        return super().reducer_override(obj)


class _ResultPickler(CodePickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.Array) and not arrays.is_key(obj.dtype):
            return np.array, (np.asarray(obj),)
        return super().reducer_override(obj)


def write_call(folder: pathlib.Path, fn: Callable[[], Any]) -> None:
    """In the parent."""
    pickler = _CallPickler(buffer := io.BytesIO())
    try:
        pickler.dump(fn)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"launch cannot send the function to other processes: {error}. Make strategies, "
            "Variables, open files and the like inside the function."
        ) from error
    settings = {name: getattr(jax.config, name) for name in _SETTINGS}
    (folder / "call").write_bytes(pickle.dumps((settings, pickler.holds_arrays, buffer.getvalue())))


def main() -> None:
    """In a child: makes the call, and writes its result or its error."""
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
        _ResultPickler(buffer := io.BytesIO()).dump(result)
        (folder / f"result {index}").write_bytes(buffer.getvalue())
    except Exception as error:
        (folder / f"traceback {index}").write_text(traceback.format_exc(), "utf-8", "replace")
        with contextlib.suppress(Exception):
            (folder / f"error {index}").write_bytes(pickle_code(error))
        raise


def read_results(folder: pathlib.Path, workers: int, failure: Exit | None) -> list[Any]:
    """In the parent: all results, or the first failure as an exception."""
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

"""The settings of the coordinator's process that its tasks take over."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import jax

from replicax.parameter_server.batch import Terms

# Each changes results, and has a context manager of the same name in `jax`.
_JAX_OPTIONS = (
    "enable_x64",
    "default_matmul_precision",
    "default_prng_impl",
    "threefry_partitionable",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
)


def jax_options() -> dict[str, Any]:
    return {name: getattr(jax.config, f"jax_{name}") for name in _JAX_OPTIONS}


def python_path() -> list[str]:
    """The folders that modules are imported from, without those of this Python's installation."""
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return [folder for folder in folders if not folder.startswith(installed)]


def extend_python_path(terms: Terms) -> None:
    """Lets a task import the modules beside the script, where it sees the same files."""
    sys.path.extend(f for f in terms.python_path if f not in sys.path and os.path.isdir(f))


@contextlib.contextmanager
def coordinator_settings(terms: Terms) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in terms.jax_options.items():
            if getattr(jax.config, f"jax_{name}") != value:
                stack.enter_context(getattr(jax, name)(value))
        yield

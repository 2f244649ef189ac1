"""Which strategy, replica and trace the calling thread is in."""

import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from replicax.core import jax_compat

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
jax_compat.hide_from_tracebacks(_PACKAGE_FOLDER)


class _Current(threading.local):
    strategy: Any = None  # None under the default strategy.
    in_scope: bool = False  # The strategy comes from a `with` block, not from `set_strategy`.
    replica: Any = None  # The ReplicaContext, inside a step but not in its `merge_call`.
    merging: bool = False  # Inside `merge_call`.
    trace_state: Any = None  # That of the step or `rx.function` that is being traced.
    update_device: Any = None
    colocated_with: Any = None


current = _Current()

_trace_key = jax.make_user_context(default_value=None)
_trace_keys = itertools.count()


@contextlib.contextmanager
def entered(**fields: Any) -> Iterator[None]:
    """Sets fields of `current`, and restores what it found."""
    saved = {name: getattr(current, name) for name in fields}
    vars(current).update(fields)
    try:
        yield
    finally:
        vars(current).update(saved)


def new_trace_key() -> contextlib.AbstractContextManager[Any]:
    """Within this, JAX reuses no earlier trace of a function."""
    return _trace_key(next(_trace_keys))


@contextlib.contextmanager
def entered_for_tracing(**fields: Any) -> Iterator[None]:
    """Like `entered`, and a `jax.jit` called inside reuses no trace from another context."""
    with new_trace_key(), entered(**fields):
        yield


def is_cross_replica() -> bool:
    return current.replica is None and (current.strategy is not None or current.merging)


def warn(message: str) -> None:
    """Warns at the user's own line, however deep in replicax or JAX the cause is found."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE_FOLDER, _JAX_FOLDER)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)

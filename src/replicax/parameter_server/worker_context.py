"""What a scheduled function can know of the worker that runs it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from replicax.inputs.options import InputContext
from replicax.strategies.base import Strategy


class WorkerContext(NamedTuple):
    """The worker that the running code acts for."""

    strategy: Strategy
    input_context: InputContext
    """It has one pipeline for each worker."""
    load: Callable[[int], Any]
    """Turns the token of a `SharedPickle` into its object."""


_current: contextvars.ContextVar[WorkerContext] = contextvars.ContextVar("worker")


@contextlib.contextmanager
def acting_as(context: WorkerContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


def current_worker() -> WorkerContext:
    context = _current.get(None)
    if context is None:
        raise RuntimeError(
            "This is the coordinator, not a worker. Make the call inside a function that is "
            "passed to `coordinator.schedule`, or inside a per-worker dataset function."
        )
    return context


def load_shared(token: int) -> Any:
    """The object of a `SharedPickle`, which this worker fetches and unpickles on first use."""
    return current_worker().load(token)


def get_current_worker_index() -> int:
    """Says which worker runs this scheduled function or dataset function.

    Returns:
        The worker's place in task order, from 0.

    Raises:
        RuntimeError: On the coordinator.
    """
    return current_worker().input_context.input_pipeline_id

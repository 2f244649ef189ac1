"""What a scheduled function can know of the worker that runs it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from replicax.inputs.options import InputContext

if TYPE_CHECKING:
    from replicax.parameter_server.runner import Runner


class WorkerContext(NamedTuple):
    runner: Runner
    number: int

    def input_context(self) -> InputContext:
        return InputContext(len(self.runner.terms.roster.workers), self.number, 1)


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


def get_current_worker_index() -> int:
    """The place, in task order, of the worker that runs this scheduled or dataset function."""
    return current_worker().number

"""The calls that were scheduled and have no result yet."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

from replicax.parameter_server.errors import CallCancelledError
from replicax.parameter_server.ledger import CallLedger
from replicax.parameter_server.protocol import EpochPosition
from replicax.parameter_server.roster import TaskId
from replicax.parameter_server.shipping import Pickled, SharedPickle

MAX_CALLS = 4096
MAX_ARGUMENT_BYTES = 256 << 20


@dataclasses.dataclass(slots=True)
class CallOutcome:
    """A call's pickled result or its error, once it has ended. It outlasts the `Call`."""

    value: bytes | Exception | None = None
    keep_alive: object = None
    """Holds the coordinator until then, so that its connection stays open."""


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """A function and its arguments, ready to send."""

    function: SharedPickle
    arguments: Pickled
    nbytes: int
    kind: Hashable
    """Calls of one kind are expected to take about as long as each other."""
    outcome: CallOutcome = dataclasses.field(default_factory=CallOutcome)
    number: int | None = None
    """Its number in the ledger, from the first time that it is sent."""


class PendingBatch(NamedTuple):
    """Calls for the dispatcher to send together, from the queue or from an epoch."""

    group: str
    calls: list[Call]
    finish: Callable[[list[bytes], Exception | None, bool], None]
    """Takes the results of the first calls, the error of the next, and whether the data ran out."""
    worker: TaskId | None = None
    position: EpochPosition | None = None


class CallQueue:
    """Applies back-pressure to a caller that is far ahead, and reports each error once.

    An error ends a generation, whose waiting calls are cancelled. The next `put`, `join` or
    `result` raises it.
    """

    def __init__(self, wake_dispatcher: Callable[[], None]) -> None:
        self.ledger = CallLedger()
        self._generation = 0
        self._wake_dispatcher = wake_dispatcher
        self._changed = threading.Condition()
        self._waiting: collections.deque[Call] = collections.deque()
        self._unfinished: set[Call] = set()
        self._nbytes = 0
        self._cause: Exception | None = None
        self._unreported: Exception | None = None
        self._fatal: Exception | None = None

    def put(self, call: Call) -> None:
        with self._changed:
            self._wait_for(self._has_room)
            self._raise_any_error()
            self._waiting.append(call)
            self._unfinished.add(call)
            self._nbytes += call.nbytes
            was_empty = len(self._waiting) == 1
        if was_empty:
            self._wake_dispatcher()

    def join(self) -> None:
        with self._changed:
            self._wait_for(lambda: not self._unfinished)
            self._raise_any_error()

    def done(self) -> bool:
        with self._changed:
            if not self._unfinished:
                self._raise_any_error()
            return not self._unfinished

    def result(self, outcome: CallOutcome) -> bytes:
        """Waits for a call. If this raises its error, `join` will not raise it again."""
        value = self.wait(outcome)
        if isinstance(value, bytes):
            return value
        with self._changed:
            if value is self._unreported:
                self._unreported = None
                self._forget_cause()
        raise value

    def wait(self, outcome: CallOutcome) -> bytes | Exception:
        with self._changed:
            self._wait_for(lambda: outcome.value is not None)
            assert outcome.value is not None
            return outcome.value

    # The rest is for the dispatcher.

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def take(self, fits: Callable[[Call], bool]) -> PendingBatch:
        """The calls at the head of the queue, for as long as they fit."""
        calls = []
        with self._changed:
            while self._waiting and fits(self._waiting[0]):
                calls.append(self._waiting.popleft())
        finish = functools.partial(self._finish, self._generation, calls)
        return PendingBatch(f"generation {self._generation}", calls, finish)

    def close(self, error: Exception) -> None:
        """Fails every unfinished call, and all that come later."""
        with self._changed:
            self._fatal = error
            self._waiting.clear()
            for call in list(self._unfinished):
                self._end(call, error)
            self._changed.notify_all()

    def _finish(
        self,
        generation: int,
        calls: list[Call],
        results: list[bytes],
        error: Exception | None,
        exhausted: bool,
    ) -> None:
        """Calls that did not run go back to the head of the queue, or are cancelled."""
        with self._changed:
            values: list[bytes | Exception] = [*results, *([error] if error else [])]
            for call, value in zip(calls, values):
                self._end(call, value)
            rest = calls[len(values) :]
            if error and generation == self._generation:
                self._generation += 1
                self._cause = self._unreported = error
                rest += self._waiting
                self._waiting.clear()
            if generation == self._generation:
                self._waiting.extendleft(reversed(rest))
            else:
                for call in rest:
                    self._end(call, self._cancellation())
            self._forget_cause()
            self._changed.notify_all()

    def _forget_cause(self) -> None:
        """Once raised, an error holds the script's frames, and so their Variables."""
        if not self._unreported and not self._unfinished:
            self._cause = None

    def _cancellation(self) -> Exception:
        error = CallCancelledError(
            f"This call was cancelled, because an earlier one failed with {self._cause!r}. "
            "Schedule it again after `join` has raised that error."
        )
        error.__cause__ = self._cause
        return error

    def _end(self, call: Call, value: bytes | Exception) -> None:
        if call.outcome.value is None:
            call.outcome.value, call.outcome.keep_alive = value, None
        if call in self._unfinished:
            self._unfinished.remove(call)
            self._nbytes -= call.nbytes
            self.ledger.finish(call.number)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Wakes now and then, to handle a Ctrl-C or SIGTERM that another thread has received."""
        while not condition():
            self._changed.wait(0.5)

    def _has_room(self) -> bool:
        return len(self._unfinished) < MAX_CALLS and self._nbytes < MAX_ARGUMENT_BYTES

    def _raise_any_error(self) -> None:
        error, self._unreported = self._unreported or self._fatal, None
        if error:
            self._forget_cause()
            try:
                raise error
            finally:
                del error  # This frame is in its traceback, and a cycle is freed only later.

"""The calls that were scheduled and have no result yet."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

from replicax.parameter_server.errors import CallCancelledError
from replicax.parameter_server.remote_value import RemoteValue
from replicax.parameter_server.shipping import Parcel, Pickled

MAX_CALLS = 4096
MAX_ARGUMENT_BYTES = 256 << 20


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """A function and its arguments, ready to send."""

    function: Parcel
    arguments: Pickled
    nbytes: int
    kind: Hashable
    """Calls of one kind are expected to take about as long as each other."""
    result: RemoteValue[Any] | None = None
    number: int | None = None
    """Its number in the ledger, from the first time that it is sent."""


class CallQueue:
    """Holds back a caller that is far ahead, and reports an error once.

    An error ends a `generation`: its waiting calls are cancelled, as is any call that comes
    before someone has been told of the error.
    """

    def __init__(self, wake_dispatcher: Callable[[], None]) -> None:
        self.generation = 0
        self._wake_dispatcher = wake_dispatcher
        self._changed = threading.Condition()
        self._waiting: collections.deque[Call] = collections.deque()
        self._unfinished: set[Call] = set()
        self._nbytes = 0
        self._cause: Exception | None = None
        self._unreported: Exception | None = None
        self._refused = 0
        self._fatal: Exception | None = None

    def put(self, call: Call) -> None:
        with self._changed:
            self._wait_for(self._has_room)
            # A loop of `schedule` is not interrupted for an error that `join` will report,
            # unless it goes on for so long that it may have no `join`.
            if self._unreported and self._refused < MAX_CALLS:
                self._refused += 1
                _resolve(call, self._cancellation())
                return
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

    def result(self, value: RemoteValue[Any]) -> bytes:
        outcome = self.outcome(value)
        if isinstance(outcome, bytes):
            return outcome
        with self._changed:
            if outcome is self._unreported:
                self._unreported = None
        raise outcome

    def outcome(self, value: RemoteValue[Any]) -> bytes | Exception:
        with self._changed:
            self._wait_for(lambda: value._outcome is not None)
            assert value._outcome is not None
            return value._outcome

    # The rest is for the dispatcher.

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def take(self, fits: Callable[[Call], bool]) -> list[Call]:
        """The calls at the head of the queue, for as long as they fit."""
        taken = []
        with self._changed:
            while self._waiting and fits(self._waiting[0]):
                taken.append(self._waiting.popleft())
        return taken

    def finish(
        self, generation: int, calls: list[Call], results: list[bytes], error: Exception | None
    ) -> list[Call]:
        """Takes the results of the first calls, then perhaps the error of the next.

        The others go back to the head of the queue, or are cancelled. Returns those that ended.
        """
        with self._changed:
            outcomes: list[bytes | Exception] = [*results, *([error] if error else [])]
            ended = calls[: len(outcomes)]
            for call, outcome in zip(calls, outcomes):
                self._end(call, outcome)
            self._waiting.extendleft(reversed(calls[len(outcomes) :]))
            if generation != self.generation:
                ended += self._cancel([self._waiting.popleft() for _ in calls[len(outcomes) :]])
            elif error:
                ended += self.fail(error)
            self._changed.notify_all()
            return ended

    def fail(self, error: Exception) -> list[Call]:
        """Ends the generation, and returns the waiting calls, which it has cancelled."""
        with self._changed:
            self.generation += 1
            self._cause = self._unreported = error
            self._refused = 0
            waiting = list(self._waiting)
            self._waiting.clear()
            self._changed.notify_all()
            return self._cancel(waiting)

    def close(self, error: Exception) -> None:
        """Fails every unfinished call, and all that come later."""
        with self._changed:
            self._fatal = error
            self._waiting.clear()
            for call in list(self._unfinished):
                self._end(call, error)
            self._changed.notify_all()

    def _cancel(self, calls: list[Call]) -> list[Call]:
        for call in calls:
            self._end(call, self._cancellation())
        return calls

    def _cancellation(self) -> Exception:
        error = CallCancelledError(
            f"This call was cancelled, because an earlier one failed with {self._cause!r}. "
            "Schedule it again after `join` has raised that error."
        )
        error.__cause__ = self._cause
        return error

    def _end(self, call: Call, outcome: bytes | Exception) -> None:
        if call in self._unfinished:
            self._unfinished.remove(call)
            self._nbytes -= call.nbytes
            _resolve(call, outcome)

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        """Wakes now and then, to handle a Ctrl-C or SIGTERM that another thread has received."""
        while not condition():
            self._changed.wait(0.5)

    def _has_room(self) -> bool:
        return len(self._unfinished) < MAX_CALLS and self._nbytes < MAX_ARGUMENT_BYTES

    def _raise_any_error(self) -> None:
        error, self._unreported = self._unreported or self._fatal, None
        if error:
            raise error


def _resolve(call: Call, outcome: bytes | Exception) -> None:
    assert call.result is not None
    call.result._outcome = outcome
    call.result._owner = None

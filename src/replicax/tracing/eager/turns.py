"""Runs one function for each replica in turns, and lets them meet at their collectives.

Each has a thread, but only one runs at a time, so that prints and a debugger's prompt do not mix.
"""

import dataclasses
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any


class _Abandoned(BaseException):
    """Unwinds a replica's thread after another replica has failed."""


@dataclasses.dataclass
class Meeting:
    """A replica waits here for all the others."""

    description: str
    value: Any
    combine: Callable[[list[Any]], Sequence[Any]]  # From each replica's value to each one's answer.


class ReplicaThread(threading.Thread):
    def __init__(self, replica: int, fn: Callable[[], Any]) -> None:
        super().__init__(name=f"replica {replica}", daemon=True)
        self.replica, self._fn = replica, fn
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self._next_answer()
            self._events.put(("result", self._fn()))
        except BaseException as error:
            self._events.put(("error", error))

    def _next_answer(self) -> Any:
        if (answer := self.answers.get()) is _Abandoned:
            raise _Abandoned
        return answer

    def ask(self, request: Meeting | Callable[[], Any]) -> Any:
        """Waits for a meeting's answer, or has the caller of the step run a function."""
        self._events.put(("meeting" if isinstance(request, Meeting) else "call", request))
        return self._next_answer()

    def advance(self, answer: Any) -> tuple[str, Any]:
        """Lets the thread run up to its next meeting or its end."""
        self.answers.put(answer)
        while (event := self._events.get())[0] == "call":
            self.answers.put(event[1]())
        if event[0] == "error":
            event[1].add_note(f"This is replica {self.replica}.")
            raise event[1]
        return event


def run_in_turns(threads: Sequence[ReplicaThread]) -> list[Any]:
    """Each thread's result."""
    answers: Sequence[Any] = [None] * len(threads)
    for thread in threads:
        thread.start()
    try:
        while True:
            events = [thread.advance(answer) for thread, answer in zip(threads, answers)]
            doing = [x.description if kind == "meeting" else "its end" for kind, x in events]
            for thread, what in zip(threads, doing):
                if what != doing[0]:
                    raise ValueError(
                        f"Replica {threads[0].replica} has reached {doing[0]}, and replica "
                        f"{thread.replica} {what}, so some would wait for ever. Call the same "
                        "collectives, on the same shapes, on every replica."
                    )
            if events[0][0] == "result":
                return [result for _, result in events]
            answers = events[0][1].combine([meeting.value for _, meeting in events])
    finally:
        for thread in threads:
            thread.answers.put(_Abandoned)

"""One host's connection to the hub: rounds of shared values, status reports and failures."""

import collections
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from replicax.cluster.roles import join_names
from replicax.core.hosts import Ticket
from replicax.multihost import tree
from replicax.multihost.activity import ActivityMonitor
from replicax.multihost.failure_shutdown import FailureShutdown, uncaught_error
from replicax.multihost.json_socket import JsonSocket, Message
from replicax.multihost.rounds import spread
from replicax.multihost.timeouts import REPORT_SECONDS, Timeouts
from replicax.multihost.watchdog import (
    EXIT,
    FINISHED,
    HostStatus,
    Wait,
    describe_loss,
    describe_silence,
)

_logger = logging.getLogger("replicax")

_SECONDS_FOR_CULPRITS = 3.0
_SECONDS_FOR_VERDICT = 3.0
_BUSY_CHARACTERS = 300


class LateHostError(TimeoutError, RuntimeError):
    """Not all hosts came to a round in time. It is a RuntimeError like the hosts' other errors."""


class HubClient:
    """The client of the host `names[index]`. `programs` counts those that it has started."""

    def __init__(
        self, channel: JsonSocket, names: Sequence[str], index: int, timeouts: Timeouts
    ) -> None:
        self.names, self.index = names, index
        self.programs = 0
        self.last_program = HostStatus().last_program
        self.activity = ActivityMonitor()
        self.shutdown = FailureShutdown()
        self.on_request: Callable[[str, int], None]  # Set by `PreemptionSync`.
        self.send = channel.send
        self._channel, self._timeouts = channel, timeouts
        # The hosts through which messages come down from the hub.
        self._above = [subtree.start for subtree in tree.path_to(index, len(names))[:-1]] or [0]
        self._unanswered = 0
        self._changed = threading.Condition()
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self._results: dict[Ticket, Message] = {}
        self._gone: set[int] = set()
        self._waits: dict[int, Wait] = {}  # By thread.
        self._dropped: set[str] = set()
        self._finished = threading.Event()

    def start(self, before_report: Callable[[], None]) -> None:
        """Starts to receive, and to report this host's status, twice a second in a small job."""
        tasks = {"receive": self._receive, "report": lambda: self._report(before_report)}
        for name, target in tasks.items():
            threading.Thread(target=target, name=f"replicax-{name}", daemon=True).start()

    def post(self, topic: str, value: object, number: int | None = None) -> Ticket:
        """Gives this host's value for the topic's next round, without waiting for the others."""
        number = next(self._numbers[topic]) if number is None else number
        runs = [[self.index, self.index + 1, value]]
        self.send({"kind": "post", "topic": topic, "number": number, "runs": runs})
        return Ticket(topic, number)

    def collect(
        self, key: Ticket, doing: str, expected: str | None = None, timeout: float | None = None
    ) -> list[Any]:
        """Waits for every host's value of a round that this one has posted to.

        After `timeout` seconds the hub fails the round, for the hosts that come later too.
        """
        thread = threading.get_ident()
        with self._changed:
            self._waits[thread] = Wait(key.topic, key.number, doing, expected)
        try:
            if (values := self.poll(key, timeout, doing)) is None:
                self.send({"kind": "give up", "topic": key.topic, "number": key.number})
                values = self.poll(key, _SECONDS_FOR_VERDICT, doing)
        finally:
            with self._changed:
                del self._waits[thread]
        if values is None:
            raise LateHostError(self._describe_lateness(self._above, doing))
        return values

    def poll(self, key: Ticket, seconds: float | None, doing: str = "waits") -> list[Any] | None:
        """The round's values, or None if it is still open after `seconds`."""
        with self._changed:
            if not self._changed.wait_for(
                lambda: key in self._results or key.topic in self._dropped or self.shutdown.text,
                seconds and min(seconds, threading.TIMEOUT_MAX),
            ):
                return None
            if key.topic in self._dropped:
                raise EOFError(f"This host no longer shares {key.topic}.")
            if key not in self._results:
                self.shutdown.throw()
            answer = self._results.pop(key)
        if "late" in answer:
            raise LateHostError(self._describe_lateness(answer["late"], doing))
        return spread(answer["runs"])

    def _describe_lateness(self, late: Sequence[int], doing: str) -> str:
        return (
            f"The time-out passed before {join_names([self.names[host] for host in late])} came to "
            f"this call. {self.names[self.index]} {doing}. The call fails on every process. Find "
            "what holds the late ones up, or pass a longer `timeout`."
        )

    def drop(self, topic: str) -> None:
        """Wakes the threads that wait on `topic`, and ignores its rounds from now on."""
        with self._changed:
            self._dropped.add(topic)
            self._results = {key: x for key, x in self._results.items() if key.topic != topic}
            self._changed.notify_all()

    def leave(self, flush: Callable[[], None]) -> None:
        """Runs at exit: tells the others of an error, or waits until they have finished too."""
        self.shutdown.exiting = True
        if error := uncaught_error():
            text = f"{type(error).__name__}: {error}"[:2000]
            self.send({"kind": "failed", "host": self.index, "error": text})
        elif not self.shutdown.text:
            flush()
            self.activity.loop_thread = threading.get_ident()
            ticket = self.post(EXIT, [self.programs, self.last_program])
            self._waits[self.activity.loop_thread] = Wait(EXIT, ticket.number, FINISHED)
        with self._changed:
            self._changed.wait_for(lambda: self._finished.is_set() or self.shutdown.text)
            if not self.shutdown.text:
                return
            is_culprit = self.index in self.shutdown.culprits
            # Culprits exit first, so that a launcher reports the cause and not an effect.
            others = set() if is_culprit else set(self.shutdown.culprits)
            self._changed.wait_for(lambda: others <= self._gone, _SECONDS_FOR_CULPRITS)
        self.shutdown.leave(is_culprit, lambda: bool(self._gone))

    def _receive(self) -> None:
        while (messages := self._channel.receive()) is not None:
            for message in messages:
                self._handle(message)
        parent = self._above[-1]
        text = describe_loss(self.names[parent])
        self._handle({"kind": "end", "text": text, "culprits": [parent], "lost": True})
        with self._changed:
            self._gone.update(range(len(self.names)))
            self._changed.notify_all()

    def _handle(self, message: Message) -> None:
        if message["kind"] == "request":
            self.on_request(message["topic"], message["number"])
        with self._changed:
            match message["kind"]:
                case "round" if message["topic"] not in self._dropped:
                    self._results[Ticket(message["topic"], message["number"])] = message
                    if message["topic"] == EXIT:
                        self._finished.set()
                case "notice":
                    _logger.warning("replicax: %s", message["text"])
                case "heard":
                    self._unanswered = 0
                case "gone":
                    self._gone.add(message["host"])
                case "end" if not (self.shutdown.text or self._finished.is_set()):
                    self.shutdown.begin(message["text"], message["culprits"], message["lost"])
            self._changed.notify_all()

    def _report(self, before_report: Callable[[], None]) -> None:
        last_programs, idle_reports = 0, 0
        stride, turns = self._timeouts.report_stride(len(self.names)), itertools.count(self.index)
        while not self._finished.wait(REPORT_SECONDS):
            before_report()
            if next(turns) % stride:
                continue
            with self._changed:  # The wait and the count must be read at the same moment.
                wait, programs = self._waits.get(self.activity.loop_thread), self.programs
            compiling, where = self.activity.is_compiling, self.activity.where()
            idle_reports = idle_reports + 1 if programs == last_programs else 0
            last_programs = programs
            # Asking every array whether it is ready is slow, so only an idle host does it.
            running = idle_reports > 1 and not compiling and self.activity.awaits_devices()
            # A description can be long, and is needed whole only once this host has stopped.
            last = self.last_program if idle_reports else self.last_program[:_BUSY_CHARACTERS]
            status = HostStatus(programs, last, compiling, running, where, wait)
            self.send({"kind": "status", "statuses": [[self.index, status]]})
            self._unanswered += 1
            is_silent = self._unanswered == self._timeouts.silence // (stride * REPORT_SECONDS) + 2
            if is_silent and not self.shutdown.text:
                above = " or ".join(self.names[host] for host in self._above)
                _logger.warning("replicax: %s", describe_silence(above, self._timeouts))

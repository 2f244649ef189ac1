"""One host's connection to the hub: rounds of shared values, status reports and failures."""

from __future__ import annotations

import collections
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from replicax.multihost.activity import Activity
from replicax.multihost.channel import Channel, Message
from replicax.multihost.failure_shutdown import Ending, uncaught_error
from replicax.multihost.hub import describe_loss
from replicax.multihost.preemption_sync import Requests
from replicax.multihost.timeouts import Timeouts
from replicax.multihost.watchdog import EXIT, FINISHED, Round, Status, Wait, describe_silence

_logger = logging.getLogger("replicax")

_REPORT_SECONDS = 0.5
_SECONDS_FOR_CULPRITS = 3.0


class Link:
    """The host `index` of `names`. The thread that runs the user's loop keeps the counters."""

    def __init__(
        self, channel: Channel, names: Sequence[str], index: int, timeouts: Timeouts
    ) -> None:
        self.names, self.index = names, index
        self.programs = 0
        self.last_program = Status().last_program
        self.activity = Activity()
        self.ending = Ending()
        self.requests = Requests(self)
        self._channel, self._timeouts = channel, timeouts
        self._unanswered = 0
        self._changed = threading.Condition()
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self._results: dict[Round, list[Any]] = {}
        self._gone: set[int] = set()
        self._waits: dict[int, Wait] = {}  # By thread.
        self._dropped: set[str] = set()
        self._finished = threading.Event()

    def start(self, received: Sequence[Message], before_report: Callable[[], None]) -> None:
        """`received` came before the link did. `before_report` runs twice a second."""
        for target, argument in ((self._receive, received), (self._report, before_report)):
            name = f"replicax{target.__name__.replace('_', '-')}"
            threading.Thread(target=target, args=(argument,), name=name, daemon=True).start()

    def send(self, message: Message) -> None:
        self._channel.send(message)

    def post(self, topic: str, value: Any, number: int | None = None) -> Round:
        """Gives this host's value for the topic's next round, without waiting for the others."""
        number = next(self._numbers[topic]) if number is None else number
        self.send({"kind": "post", "topic": topic, "number": number, "value": value})
        return topic, number

    def collect(self, key: Round, doing: str, expected: str | None = None) -> list[Any]:
        """Waits for every host's value of a round that this one has posted to."""
        topic, thread = key[0], threading.get_ident()
        with self._changed:
            try:
                self._waits[thread] = Wait(*key, doing, expected)
                self._changed.wait_for(
                    lambda: key in self._results or topic in self._dropped or self.ending.text
                )
            finally:
                del self._waits[thread]
            if topic in self._dropped:
                raise EOFError(f"This host no longer shares {topic}.")
            if key not in self._results:
                self.ending.throw()
            values = self._results.pop(key)
        return values if len(values) == len(self.names) else values * len(self.names)

    def drop(self, topic: str) -> None:
        """Wakes the threads that wait on `topic`, and ignores its rounds from now on."""
        with self._changed:
            self._dropped.add(topic)
            self._results = {key: x for key, x in self._results.items() if key[0] != topic}
            self._changed.notify_all()

    def leave(self, last_words: Callable[[], None]) -> None:
        """At exit: tells the others of an error, or else waits until they have finished too."""
        self.ending.exiting = True
        if error := uncaught_error():
            self.send({"kind": "failed", "error": f"{type(error).__name__}: {error}"[:2000]})
        elif not self.ending.text:
            last_words()
            self.activity.driver = threading.get_ident()
            ticket = self.post(EXIT, [self.programs, self.last_program])
            self._waits[self.activity.driver] = Wait(*ticket, FINISHED)
        with self._changed:
            self._changed.wait_for(lambda: self._finished.is_set() or self.ending.text)
            if not self.ending.text:
                return
            is_culprit = self.index in self.ending.culprits
            # Culprits exit first, so that a launcher reports the cause and not an effect.
            others = set() if is_culprit else set(self.ending.culprits)
            self._changed.wait_for(lambda: others <= self._gone, _SECONDS_FOR_CULPRITS)
        self.ending.leave(is_culprit, lambda: bool(self._gone))

    def _receive(self, received: Sequence[Message] | None) -> None:
        while received is not None:
            for message in received:
                self._handle(message)
            received = self._channel.receive()
        lost = {"kind": "end", "text": describe_loss(self.names[0]), "culprits": [0], "lost": True}
        self._handle(lost)
        with self._changed:
            self._gone.update(range(len(self.names)))
            self._changed.notify_all()

    def _handle(self, message: Message) -> None:
        if message["kind"] == "request":
            self.requests.answer(message["topic"], message["number"])
        with self._changed:
            match message["kind"]:
                case "round" if message["topic"] not in self._dropped:
                    self._results[message["topic"], message["number"]] = message["values"]
                    if message["topic"] == EXIT:
                        self._finished.set()
                case "notice":
                    _logger.warning("replicax: %s", message["text"])
                case "heard":
                    self._unanswered = 0
                case "gone":
                    self._gone.add(message["host"])
                case "end" if not (self.ending.text or self._finished.is_set()):
                    self.ending.begin(message["text"], message["culprits"], message["lost"])
            self._changed.notify_all()

    def _report(self, before_report: Callable[[], None]) -> None:
        last_programs, idle_reports = 0, 0
        while not self._finished.wait(_REPORT_SECONDS):
            before_report()
            with self._changed:  # A wait and the count of programs must be of one moment.
                wait, programs = self._waits.get(self.activity.driver), self.programs
            compiling, where = self.activity.is_compiling, self.activity.where()
            idle_reports = idle_reports + 1 if programs == last_programs else 0
            last_programs = programs
            # Asking the arrays takes time, which a loop that moves should not pay.
            running = idle_reports > 1 and not compiling and self.activity.awaits_devices()
            status = Status(programs, self.last_program, compiling, running, where, wait)
            self.send({"kind": "status", "status": status})
            self._unanswered += 1
            if self._unanswered == self._timeouts.silence // _REPORT_SECONDS + 2:
                _logger.warning("replicax: %s", describe_silence(self.names[0], self._timeouts))

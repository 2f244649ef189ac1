"""The root of the side channel: a thread on the chief that completes rounds and ends the job."""

import itertools
import time
from collections.abc import Mapping, Sequence

from replicax.core.hosts import Ticket
from replicax.multihost import tree
from replicax.multihost.fingerprints import differ
from replicax.multihost.json_socket import JsonSocket, Message
from replicax.multihost.relay import TICK_SECONDS, TreeNode
from replicax.multihost.rounds import Round, Run, spread
from replicax.multihost.timeouts import Timeouts
from replicax.multihost.watchdog import (
    EXIT,
    HostStatus,
    Wait,
    Watchdog,
    describe_arguments,
    describe_loss,
    describe_mismatch,
)

# A collective may fail on one host before the death that broke it is noticed here.
_SECONDS_FOR_CAUSE = 0.3


class Hub(TreeNode):
    """Serves the hosts `names`, through the chief's own client and its `children` in the tree."""

    def __init__(
        self, children: Mapping[int, JsonSocket], names: Sequence[str], timeouts: Timeouts
    ) -> None:
        super().__init__(children, len(names), names)
        self._watchdog = Watchdog(names, timeouts, time.monotonic())
        self._ticks, self._stride = itertools.count(), timeouts.report_stride(len(names))
        self._open_rounds: dict[Ticket, Round] = {}
        self._expiring: dict[Ticket, float] = {}
        self._expired: dict[Ticket, Round] = {}  # Kept until the late hosts have posted too.
        # Each level of relays may hold a post back for two ticks.
        self._relay_delay = 2 * TICK_SECONDS * (tree.depth(len(names)) - 1)
        self._failure: tuple[float, str, int] | None = None  # Due time, text and host.
        self._over = self._has_failed = False

    def _handle(self, message: Message) -> None:
        match message["kind"]:
            case "post":
                self._collect(Ticket(message["topic"], message["number"]), message["runs"])
            case "status":
                now = time.monotonic()
                for host, (*fields, wait) in message["statuses"]:
                    self._watchdog.hear(host, HostStatus(*fields, wait and Wait(*wait)), now)  # type: ignore[call-arg]
            case "arguments":
                for _, runs in self._complete_arguments(message):
                    self._compare(runs)
            case "request":
                self._broadcast(message)
            case "give up":
                now, ticket = time.monotonic(), Ticket(message["topic"], message["number"])
                self._expiring.setdefault(ticket, now + self._relay_delay)
                self._expire(now)
            case "failed":
                host = message["host"]
                text = f"{self._names[host]} failed with {message['error']}"
                self._failure = self._failure or (time.monotonic() + _SECONDS_FOR_CAUSE, text, host)
            case "lost":
                host = message["host"]
                self._end(describe_loss(self._names[host]), [host], lost=True)
                self._broadcast({"kind": "gone", "host": host})

    def _collect(self, key: Ticket, runs: list[Run]) -> None:
        """Adds values to their round, and broadcasts the round once every host has given one."""
        rounds = self._expired if key in self._expired else self._open_rounds
        if (given := rounds.get(key)) is None:
            given = rounds[key] = Round()
        given.add(runs)
        if len(given) < self._size:
            return
        del rounds[key]
        runs = given.runs()
        if key.topic == EXIT and len(runs) > 1:
            doing = [f"finished after call {count}: {last}" for count, last in spread(runs)]
            self._end(describe_mismatch(self._names, dict(enumerate(doing))), [])
        if not self._has_failed and rounds is self._open_rounds:
            self._over |= key.topic == EXIT
            self._answer(key, runs=runs)

    def _expire(self, now: float) -> None:
        """Fails the rounds on which a host has given up, for all hosts alike."""
        for key in [key for key, due in self._expiring.items() if due <= now]:
            del self._expiring[key]
            if key in self._open_rounds:
                given = self._expired[key] = self._open_rounds.pop(key)
                self._answer(key, late=[host for host in range(self._size) if host not in given])

    def _answer(self, key: Ticket, **outcome: object) -> None:
        self._broadcast({"kind": "round", "topic": key.topic, "number": key.number, **outcome})

    def _compare(self, runs: list[Run]) -> None:
        # An empty fingerprint stands for arguments that could no longer be read.
        if len(runs) > 1 and differ(fingerprints for _, _, fingerprints in runs if fingerprints):
            given = dict(enumerate(spread(runs)))
            self._end(describe_arguments(self._names, "a step that has just run", given), [])

    def _tick(self, now: float) -> None:
        if self._over:
            return
        self._expire(now)
        if self._failure:
            due, text, host = self._failure
            if now > due:
                self._end(text, [host])
            return
        if next(self._ticks) % self._stride:
            return
        self._broadcast({"kind": "heard"})
        for finding in self._watchdog.inspect(self._open_rounds, now):
            if finding.fatal:
                self._end(finding.text, finding.culprits)
            else:
                self._broadcast({"kind": "notice", "text": finding.text})

    def _end(self, text: str, culprits: Sequence[int], lost: bool = False) -> None:
        if not self._over:
            self._over = self._has_failed = True
            self._broadcast({"kind": "end", "text": text, "culprits": culprits, "lost": lost})

"""An inner node of the side channel: merges what its subtree sends, and passes answers down."""

import abc
import selectors
import time
from collections.abc import Mapping, Sequence
from typing import Any

from replicax.core.hosts import Ticket
from replicax.multihost.json_socket import JsonSocket, Message, encode
from replicax.multihost.rounds import Round
from replicax.multihost.watchdog import describe_loss

TICK_SECONDS = 0.25


class TreeNode(abc.ABC):
    """Serves `children`, a connection to each by its index. The first is this host's own client."""

    def __init__(self, children: Mapping[int, JsonSocket], size: int, names: Sequence[str]) -> None:
        self._children, self._size, self._names = dict(children), size, names
        self._selector = selectors.DefaultSelector()
        for host, channel in children.items():
            self._selector.register(channel, selectors.EVENT_READ, host)
        self._arguments: dict[int, Round] = {}

    def serve(self) -> None:
        """Runs until all children have closed."""
        with self._selector:
            tick_at = 0.0
            while self._children:
                self.read_ready(TICK_SECONDS)
                if (now := time.monotonic()) > tick_at:
                    tick_at = now + TICK_SECONDS
                    self._tick(now)

    def read_ready(self, timeout: float) -> None:
        """Handles the messages that have come, and waits for at most `timeout` for the first."""
        for key, _ in self._selector.select(timeout):
            self._read(key.data)

    def _read(self, host: int) -> None:
        messages = self._children[host].receive()
        if messages is None:
            self._selector.unregister(self._children[host])
            self._children.pop(host).close()
            messages = [{"kind": "lost", "host": host}]
        for message in messages:
            self._handle(message)

    def _complete_arguments(self, message: Message) -> list[Any]:
        """Adds fingerprints of arguments, and returns those that the whole subtree has given."""
        complete = []
        for program, runs in message["entries"]:
            if (given := self._arguments.get(program)) is None:
                given = self._arguments[program] = Round()
            given.add(runs)
            if len(given) == self._size:
                complete.append([program, self._arguments.pop(program).runs()])
        return complete

    def _broadcast(self, message: Message) -> None:
        data = encode(message)
        for channel in reversed(self._children.values()):  # This host last, as it may then exit.
            channel.send(data)

    @abc.abstractmethod
    def _handle(self, message: Message) -> None:
        """Takes a message from below."""

    @abc.abstractmethod
    def _tick(self, now: float) -> None:
        """Is called a few times a second."""


class Relay(TreeNode):
    """Speaks for a subtree of `size` hosts, over the connection `upward` to the host `parent`."""

    def __init__(
        self,
        children: Mapping[int, JsonSocket],
        size: int,
        names: Sequence[str],
        parent: int,
        upward: JsonSocket,
    ) -> None:
        super().__init__(children, size, names)
        self._parent, self._upward = parent, upward
        self._selector.register(upward, selectors.EVENT_READ, parent)
        self._rounds: dict[Ticket, Round] = {}
        self._statuses: list[Any] = []

    def _read(self, host: int) -> None:
        if host != self._parent:
            if host in self._children:
                super()._read(host)
            return
        messages = self._upward.receive()
        if messages is None:
            self._upward.close()
            text = describe_loss(self._names[host])
            self._broadcast({"kind": "end", "text": text, "culprits": [host], "lost": True})
            while self._children:
                self._children.popitem()[1].close()
        for message in messages or ():
            self._broadcast(message)

    def _handle(self, message: Message) -> None:
        match message["kind"]:
            case "post":
                ticket = Ticket(message["topic"], message["number"])
                if (given := self._rounds.get(ticket)) is None:
                    given = self._rounds[ticket] = Round()
                given.add(message["runs"])
                if len(given) == self._size:
                    self._upward.send({**message, "runs": self._rounds.pop(ticket).take_runs()})
            case "arguments":
                if entries := self._complete_arguments(message):
                    self._upward.send({"kind": "arguments", "entries": entries})
            case "status":
                self._statuses += message["statuses"]
            case _:
                self._upward.send(message)

    def _tick(self, now: float) -> None:
        self._report_rounds()
        if self._statuses:
            self._upward.send({"kind": "status", "statuses": self._statuses})
            self._statuses = []

    def _report_rounds(self) -> None:
        """Passes on what it has of incomplete rounds, so that the hub knows who is missing."""
        for (topic, number, _), given in self._rounds.items():
            if runs := given.take_runs():
                self._upward.send({"kind": "post", "topic": topic, "number": number, "runs": runs})

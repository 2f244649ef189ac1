"""The server of the side channel: a thread on the chief that completes rounds and ends the job."""

import selectors
import time
from collections.abc import Sequence
from typing import Any

from replicax.core.hosts import Ticket
from replicax.multihost.json_socket import JsonSocket, Message, encode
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

_INSPECT_SECONDS = 0.25
# A collective may fail on one host before the death that broke it is noticed here.
_SECONDS_FOR_CAUSE = 0.3


class Hub:
    """Serves `channels`, one to each host in order, until all of them have closed."""

    def __init__(self, channels: Sequence[JsonSocket], names: Sequence[str], timeouts: Timeouts):
        self._channels = dict(enumerate(channels))
        self._names = names
        self._watchdog = Watchdog(names, timeouts, time.monotonic())
        self._open_rounds: dict[Ticket, dict[int, Any]] = {}
        self._arguments: dict[int, dict[int, str]] = {}
        self._failure: tuple[float, str, int] | None = None  # Due time, text and host.
        self._over = False

    def serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            for host, channel in self._channels.items():
                selector.register(channel, selectors.EVENT_READ, host)
            inspect_at = 0.0
            while self._channels:
                for key, _ in selector.select(_INSPECT_SECONDS):
                    messages = self._channels[key.data].receive()
                    if messages is None:
                        selector.unregister(key.fileobj)
                        self._lose(key.data)
                    for message in messages or ():
                        self._handle(key.data, message)
                if not self._over and (now := time.monotonic()) > inspect_at:
                    inspect_at = now + _INSPECT_SECONDS
                    self._inspect(now)

    def _handle(self, host: int, message: Message) -> None:
        if message["kind"] == "post":
            self._collect(host, Ticket(message["topic"], message["number"]), message["value"])
        elif message["kind"] == "status":
            *fields, wait = message["status"]
            status = HostStatus(*fields)._replace(wait=wait and Wait(*wait))
            self._watchdog.hear(host, status, time.monotonic())
            self._channels[host].send({"kind": "heard"})
        elif message["kind"] == "arguments":
            for program, arguments in message["entries"]:
                self._compare(host, program, arguments)
        elif message["kind"] == "request":
            self._broadcast(message)
        elif message["kind"] == "failed":
            text = f"{self._names[host]} failed with {message['error']}"
            self._failure = self._failure or (time.monotonic() + _SECONDS_FOR_CAUSE, text, host)

    def _collect(self, host: int, key: Ticket, value: object) -> None:
        """Adds a value to its round, and broadcasts the round once every host has given one."""
        values = self._open_rounds.setdefault(key, {})
        values[host] = value
        if len(values) < len(self._names):
            return
        del self._open_rounds[key]
        ordered = [values[index] for index in range(len(values))]
        # Usually all are equal, and then the traffic need not grow with the square of the hosts.
        if len(set(map(repr, ordered))) == 1:
            ordered = ordered[:1]
        if key.topic == EXIT:
            if len(ordered) > 1:
                doing = {h: f"finished after call {n}: {last}" for h, (n, last) in values.items()}
                self._end(describe_mismatch(self._names, doing), [])
            if self._over:
                return
            self._over = True
        self._broadcast(
            {"kind": "round", "topic": key.topic, "number": key.number, "values": ordered}
        )

    def _compare(self, host: int, program: int, arguments: str) -> None:
        given = self._arguments.setdefault(program, {})
        given[host] = arguments
        if len(given) == len(self._names):
            del self._arguments[program]
            if all(given.values()) and len(set(given.values())) > 1:
                self._end(describe_arguments(self._names, "a step that has just run", given), [])

    def _inspect(self, now: float) -> None:
        if self._failure:
            due, text, host = self._failure
            if now > due:
                self._end(text, [host])
            return
        for finding in self._watchdog.inspect(self._open_rounds, now):
            if finding.fatal:
                self._end(finding.text, finding.culprits)
            else:
                self._broadcast({"kind": "notice", "text": finding.text})

    def _lose(self, host: int) -> None:
        self._channels.pop(host).close()
        self._end(describe_loss(self._names[host]), [host], lost=True)
        self._broadcast({"kind": "gone", "host": host})

    def _end(self, text: str, culprits: Sequence[int], lost: bool = False) -> None:
        if not self._over:
            self._over = True
            self._broadcast({"kind": "end", "text": text, "culprits": culprits, "lost": lost})

    def _broadcast(self, message: Message) -> None:
        data = encode(message)
        for channel in reversed(self._channels.values()):  # The chief last, as it may then exit.
            channel.send(data)

"""Hosts find each other, in any order, and name whoever does not come.

The chief listens on its own port only until all are there. The connections stay open for the
checks between hosts, and the port passes to JAX's coordination service.
"""

from __future__ import annotations

import hashlib
import logging
import select
import selectors
import socket
import time
from collections.abc import Iterable

from replicax.cluster.roles import Roster
from replicax.multihost.channel import Channel, Message
from replicax.multihost.timeouts import NOTICE_SECONDS

_logger = logging.getLogger("replicax")

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 0.05
_LONGEST_GREETING = 1 << 16


def gather_hosts(listener: socket.socket, roster: Roster, timeout: float) -> dict[int, Channel]:
    """On the chief: waits for all other hosts, and returns a channel to each by its index."""
    clock = _Clock(roster, timeout)
    present: dict[int, Channel] = {}
    expected = set(range(1, len(roster.names)))
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        try:
            told, told_at = expected, 0.0
            while missing := expected - present.keys():
                if missing != told and time.monotonic() > told_at + _TICK_SECONDS:
                    _tell(present.values(), {"kind": "missing", "hosts": sorted(missing)})
                    told, told_at = missing, time.monotonic()
                clock.check(sorted(missing))
                for key, _ in selector.select(_TICK_SECONDS):
                    _attend(key.fileobj, selector, present, roster)
        except BaseException as error:
            _tell(present.values(), {"kind": "refused", "why": str(error) or "The chief gave up."})
            present.clear()
            raise
        finally:
            for key in selector.get_map().values():
                if key.fileobj not in present.values():
                    key.fileobj.close()  # type: ignore[union-attr]
    return present


def report_to_chief(roster: Roster, timeout: float) -> tuple[Channel, list[Message]]:
    """On the other hosts: returns the channel to the chief, and what came after its go-ahead."""
    clock = _Clock(roster, timeout)
    while True:
        try:
            connection = socket.create_connection(roster.addresses[0], min(timeout, 5))
        except OSError as error:
            clock.check([0], f" Connecting to it gives: {error.strerror or error}.")
        else:
            channel = Channel(connection)
            try:
                if (rest := _await_go_ahead(channel, roster, clock)) is not None:
                    return channel, rest
            except BaseException:
                channel.close()
                raise
            channel.close()
            clock.check([0], " Something else answers at its port.")
        time.sleep(_RETRY_SECONDS * (1 + min(clock.elapsed, 20)))


def _await_go_ahead(channel: Channel, roster: Roster, clock: _Clock) -> list[Message] | None:
    channel.send({"kind": "hello", "index": roster.index, "cluster": _digest(roster)})
    missing = [0]
    while True:
        if select.select([channel], [], [], _TICK_SECONDS)[0]:
            if (messages := channel.receive()) is None:
                return None
            for position, message in enumerate(messages):
                if message["kind"] == "go":
                    return messages[position + 1 :]
                if message["kind"] == "refused":
                    raise RuntimeError(message["why"])
                missing = message.get("hosts", missing)
        clock.check(missing)


def _attend(
    source: object, selector: selectors.BaseSelector, present: dict[int, Channel], roster: Roster
) -> None:
    """Accepts a connection or reads its greeting. Strangers, such as health probes, are dropped."""
    if isinstance(source, socket.socket):
        selector.register(Channel(source.accept()[0]), selectors.EVENT_READ)
        return
    assert isinstance(source, Channel)
    messages = source.receive(_LONGEST_GREETING)
    if messages == []:
        return
    if messages and messages[0]["kind"] == "hello":
        index, chief = messages[0].get("index", -1), roster.list_hosts([0])
        if messages[0].get("cluster") != _digest(roster) or index not in range(len(roster.names)):
            why = (
                f"This process and {chief} were given different clusters; the chief's has "
                f"{roster.list_hosts(range(len(roster.names)))}. Give every task the same one."
            )
        elif index == 0 or index in present:
            why = f"Two processes say they are {roster.names[index]}. Give each its own task index."
        else:
            present[index] = source
            return
        _logger.warning("A process was turned away: %s", why)
        source.send({"kind": "refused", "why": why})
    for index in [index for index, channel in present.items() if channel is source]:
        del present[index]  # It may be started again before the time-out.
    selector.unregister(source)
    source.close()


def _tell(channels: Iterable[Channel], message: Message) -> None:
    for channel in channels:
        channel.send(message)


def _digest(roster: Roster) -> str:
    # Host names are left out: behind NAT, tasks know each other by different ones.
    ports = [address.port for address in roster.addresses]
    return hashlib.sha256(repr((roster.names, ports)).encode()).hexdigest()


class _Clock:
    def __init__(self, roster: Roster, timeout: float) -> None:
        self._roster, self._timeout = roster, timeout
        self._started = time.monotonic()
        self._next_notice = NOTICE_SECONDS

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def check(self, missing: list[int], detail: str = "") -> None:
        if self.elapsed > self._timeout:
            raise RuntimeError(
                f"{self._roster.list_hosts(missing)} did not start within {self._timeout:g} s."
                f"{detail} Check that every task was started and can reach the chief's port, or "
                "allow more time with startup_timeout= or REPLICAX_STARTUP_TIMEOUT."
            )
        if self.elapsed > self._next_notice:
            self._next_notice *= 2
            hosts = self._roster.list_hosts(missing)
            _logger.warning("Waiting for %s to start (%.0f s).%s", hosts, self.elapsed, detail)

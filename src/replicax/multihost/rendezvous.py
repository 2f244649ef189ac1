"""The rendezvous: hosts connect to the chief in any order, and name any that does not come.

The chief listens on its own port only until all are there. The connections stay open for the
side channel, and the port passes to JAX's coordination service. In a large job, hosts then meet
their parents in the side channel's tree in the same way.
"""

import contextlib
import hashlib
import logging
import select
import selectors
import socket
import time
from collections.abc import Callable, Iterable

from replicax.cluster.address import Address
from replicax.cluster.roles import HostList
from replicax.multihost import tree
from replicax.multihost.json_socket import JsonSocket, Message
from replicax.multihost.timeouts import NOTICE_SECONDS

_logger = logging.getLogger("replicax")

_TICK_SECONDS = 0.25
_RETRY_SECONDS = 0.05
_MOST_LISTED = 64
_LONGEST_GREETING = 1 << 16


class _Deadline:
    """Logs who is missing from time to time, and raises at the time-out."""

    def __init__(self, members: HostList, timeout: float) -> None:
        self._members, self._timeout = members, timeout
        self._started = time.monotonic()
        self._next_notice = NOTICE_SECONDS

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def check(self, missing: list[int], detail: str = "") -> None:
        if self.elapsed > self._timeout:
            raise RuntimeError(
                f"{self._members.describe(missing)} did not start within {self._timeout:g} s."
                f"{detail} Check that every task was started and can reach the chief's port, or "
                "allow more time with startup_timeout= or REPLICAX_STARTUP_TIMEOUT."
            )
        if self.elapsed > self._next_notice:
            self._next_notice *= 2
            hosts = self._members.describe(missing)
            _logger.warning("Waiting for %s to start (%.0f s).%s", hosts, self.elapsed, detail)


def gather_hosts(
    listener: socket.socket, members: HostList, timeout: float, expected: set[int] | None = None
) -> dict[int, JsonSocket]:
    """Waits for the `expected` hosts, by default all others, and returns a channel to each."""
    deadline = _Deadline(members, timeout)
    present: dict[int, JsonSocket] = {}
    expected = expected or set(range(1, len(members.names)))
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        try:
            told, told_at = expected, 0.0
            while missing := expected - present.keys():
                if missing != told and time.monotonic() > told_at + _TICK_SECONDS:
                    listed = sorted(missing)[:_MOST_LISTED]
                    _send_all(present.values(), {"kind": "missing", "hosts": listed})
                    told, told_at = missing, time.monotonic()
                deadline.check(sorted(missing))
                for key, _ in selector.select(_TICK_SECONDS):
                    _admit(key.fileobj, selector, present, members)
        except BaseException as error:
            _send_all(
                present.values(), {"kind": "refused", "why": str(error) or "The chief gave up."}
            )
            present.clear()
            raise
        finally:
            for key in selector.get_map().values():
                if key.fileobj not in present.values():
                    key.fileobj.close()  # type: ignore[union-attr]
    return present


def report_to_chief(
    members: HostList,
    timeout: float,
    gatherer: tuple[int, Address] | None = None,
    introduce: Callable[[JsonSocket], Message] = lambda _: {},
) -> JsonSocket:
    """Returns the connection to the chief, or to another `gatherer`, once it has all its hosts.

    `introduce` gives further fields for the greeting.
    """
    host, address = gatherer or (0, members.addresses[0])
    deadline = _Deadline(members, timeout)
    while True:
        try:
            channel = JsonSocket(socket.create_connection(address, min(timeout, 5)))
        except OSError as error:
            deadline.check([host], f" Connecting to {address} gives: {error.strerror or error}.")
        else:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(channel.close)
                hello = {
                    "kind": "hello",
                    "index": members.index,
                    "cluster": _cluster_digest(members),
                }
                channel.send(hello | introduce(channel))
                if _await_go_ahead(channel, host, deadline):
                    cleanup.pop_all()
                    return channel
            deadline.check([host], " Something else answers at its port.")
        time.sleep(_RETRY_SECONDS * (1 + min(deadline.elapsed, 20)))


def _await_go_ahead(channel: JsonSocket, gatherer: int, deadline: _Deadline) -> bool:
    """False if the peer closes the connection, or does not speak our protocol."""
    missing = [gatherer]
    while True:
        if select.select([channel], [], [], _TICK_SECONDS)[0]:
            # Reading byte by byte leaves all that follows "go" in the socket, for `HubClient`.
            match channel.receive(size=1):
                case None:
                    return False
                case [{"kind": "go"} as go]:
                    channel.greeting = go
                    return True
                case [{"kind": "refused", "why": why}]:
                    raise RuntimeError(why)
                case [{"kind": "missing", "hosts": hosts}]:
                    missing = hosts
        deadline.check(missing)


def _admit(
    source: object,
    selector: selectors.BaseSelector,
    present: dict[int, JsonSocket],
    members: HostList,
) -> None:
    """Accepts a connection or reads its greeting. Strangers, such as health probes, are dropped."""
    if isinstance(source, socket.socket):
        selector.register(JsonSocket(source.accept()[0]), selectors.EVENT_READ)
        return
    assert isinstance(source, JsonSocket)
    messages = source.receive(limit=_LONGEST_GREETING)
    if messages == []:
        return
    if messages and messages[0]["kind"] == "hello":
        index, chief = messages[0].get("index", -1), members.describe([0])
        if messages[0].get("cluster") != _cluster_digest(members) or index not in range(
            len(members.names)
        ):
            why = (
                f"This process and {chief} were given different clusters; the chief's has "
                f"{members.describe(range(len(members.names)))}. Give every task the same one."
            )
        elif index == 0 or index in present:
            name = members.names[index]
            why = f"Two processes say they are {name}. Give each its own task index."
        else:
            present[index], source.greeting = source, messages[0]
            return
        _logger.warning("A process was turned away: %s", why)
        source.send({"kind": "refused", "why": why})
    for index in [index for index, channel in present.items() if channel is source]:
        del present[index]  # It may be started again before the time-out.
    selector.unregister(source)
    source.close()


def _send_all(channels: Iterable[JsonSocket], message: Message) -> None:
    for channel in channels:
        channel.send(message)


def _cluster_digest(members: HostList) -> str:
    # Host names are left out: behind NAT, tasks know each other by different ones.
    ports = [address.port for address in members.addresses]
    return hashlib.sha256(repr((members.names, ports, tree.fan_out())).encode()).hexdigest()

"""JSON messages, one a line, over a socket between two hosts. Nothing received is executed."""

import contextlib
import json
import socket
import threading
from typing import Any

Message = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), default=lambda array: array.tolist()).encode


def encode(message: Message) -> bytes:
    try:
        return _encode(message).encode() + b"\n"
    except AttributeError:
        raise TypeError(f"Hosts can only share JSON-like values, but got {message!r}.") from None


class JsonSocket:
    """One connection of the side channel. Any thread may send, and one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self.socket = connection
        self.greeting: Message = {}  # What the peer said at the rendezvous.
        self._sending = threading.Lock()
        self._buffer = bytearray()

    def send(self, message: Message | bytes) -> None:
        """A lost peer is not an error here: the receiving side reports it."""
        data = message if isinstance(message, bytes) else encode(message)
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(data)

    def receive(self, size: int = 1 << 16, limit: float = float("inf")) -> list[Message] | None:
        """Reads up to `size` bytes, and returns the messages that they complete.

        None means that the peer has gone, or sent other data or a line of over `limit` bytes.
        """
        try:
            data = self.socket.recv(size)
        except OSError:
            return None
        self._buffer += data
        if not data or len(self._buffer) > limit:
            return None
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        try:
            messages = [json.loads(line) for line in lines]
        except (ValueError, RecursionError):
            return None
        return messages if all(isinstance(m, dict) and "kind" in m for m in messages) else None

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

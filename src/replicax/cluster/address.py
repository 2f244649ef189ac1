"""Task addresses: `host:port`, with an IPv6 host in brackets."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import re
import socket
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
MAX_PORT = 65535

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_HOST_NAME = re.compile(r"[\w.-]+")


class Address(NamedTuple):
    """Where a task listens. `str()` gives it back as `host:port`."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach the address. Looks up no name."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def explicit(self) -> Address:
        """The same address with `localhost` spelled 127.0.0.1, so that nothing is looked up."""
        return Address(LOOPBACK, self.port) if self.host == "localhost" else self


def parse_address(text: str) -> Address:
    """Splits `host:port`, ignoring spaces round it and a scheme such as `grpc://`.

    >>> parse_address(" [::1]:2222 ")
    Address(host='::1', port=2222)
    """
    bare = text.strip()
    if scheme := _SCHEME.match(bare):
        bare = bare[scheme.end() :]
    host, colon, port = (part.strip() for part in bare.rpartition(":"))
    if not colon or bare.endswith("]"):
        raise ValueError(f"The address {text!r} has no port. Write it as '{bare}:2222'.")
    if host.startswith("[") and host.endswith("]") and _is_ipv6(host[1:-1]):
        host = host[1:-1]
    elif ":" in host:
        raise ValueError(
            f"The address {text!r} is not host:port. An IPv6 host goes in brackets, followed by "
            "its port: '[::1]:2222'."
        )
    elif not _HOST_NAME.fullmatch(host):
        raise ValueError(
            f"The address {text!r} has no valid host. Write one host:port, such as 'node1:2222'."
        )
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > MAX_PORT:
        raise ValueError(
            f"The address {text!r} has the bad port {port!r}. Use a number up to {MAX_PORT}."
        )
    return Address(host.lower(), int(port))


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def free_addresses(count: int) -> list[str]:
    """Different addresses on 127.0.0.1 at which nothing listens now."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [f"{LOOPBACK}:{held.getsockname()[1]}" for held in sockets]


def address_to_bind(address: Address) -> Address:
    """The address itself if other machines can reach this one there, and otherwise a wildcard.

    Behind NAT or a Kubernetes Service the name belongs to no interface, and Debian maps a
    machine's own name to 127.0.1.1.
    """
    if address.is_loopback:
        return address
    with contextlib.suppress(OSError):
        family, *_, found = socket.getaddrinfo(address.host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(found)
        if not Address(str(found[0]), 0).is_loopback:
            return address
    return Address("::" if ":" in address.host else "0.0.0.0", address.port)


def listen(address: Address) -> socket.socket:
    """Listens on a task's own port: on loopback for a loopback address, else on all interfaces.

    A host's public name often belongs to no interface of its own (NAT, a Kubernetes Service).
    """
    try:
        if address.is_loopback:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            return socket.create_server(address.explicit(), family=family, backlog=4096)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(
            ("", address.port), family=family, backlog=4096, dualstack_ipv6=both
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise RuntimeError(
                f"The port of {address} is already in use. End the process that holds it (often "
                "an earlier run of this job), or give this task another port."
            ) from None
        raise RuntimeError(
            f"Cannot listen on {address}: {error.strerror}. Give this task another address."
        ) from None

"""The scheduler that a coordinator hosts at the chief's address."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from replicax.cluster.address import Address
from replicax.parameter_server.engine.hosting import CannotListenError, Host
from replicax.parameter_server.engine.security import Access
from replicax.parameter_server.roster import CHIEF_JOBS, Roster

_lock = threading.Lock()
_hosts: dict[Address, tuple[Host, int]] = {}


@contextlib.contextmanager
def chief_scheduler(roster: Roster, access: Access) -> Iterator[None]:
    """Runs the scheduler, unless a `Server` does. The strategies of one process share it."""
    address = roster.addresses[roster.scheduler]
    host = None
    if roster.scheduler.job in CHIEF_JOBS:
        with _lock, contextlib.suppress(CannotListenError):
            host, users = _hosts.get(address) or (Host(roster.scheduler, roster, access), 0)
            _hosts[address] = (host, users + 1)
    try:
        yield
    finally:
        if host:
            with _lock:
                _, users = _hosts.pop(address)
                if users > 1:
                    _hosts[address] = (host, users - 1)
                else:
                    host.stop()

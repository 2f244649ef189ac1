"""The hosts of a multi-process job, which check that they all run the same programs.

Asking every host before every program would cost a round trip a step. Instead all hosts learn the
same rule for what comes next, from the programs that they have agreed on. A host whose next
program follows the rule starts it at once. Any other first waits until all have named theirs. So
two different programs never meet in a collective, and a steady loop sends nothing.
"""

from __future__ import annotations

import atexit
import itertools
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from replicax.core.arrays import describe
from replicax.core.hosts import Hosts
from replicax.multihost.channel import Message
from replicax.multihost.fingerprints import ArgumentLog, checksum, fingerprint, is_local
from replicax.multihost.hub_client import Link
from replicax.multihost.program_prediction import Routine
from replicax.multihost.transfers import from_first_host
from replicax.multihost.watchdog import PROGRAMS, describe_arguments, describe_mismatch


class ClusterHosts(Hosts):
    """All processes of this job. There is one in each, shared by its strategies."""

    def __init__(self, link: Link, received: Sequence[Message] = ()) -> None:
        self.count, self.index = len(link.names), link.index
        self._link = link
        self._order = list(range(self.count))
        self._routine = Routine()
        self._arguments = ArgumentLog()
        self._variables = itertools.count(1)
        self._pid = os.getpid()
        link.start(received, self._send_arguments)
        # JAX registered its own earlier, so this runs first.
        atexit.register(self._leave)

    @property
    def names(self) -> list[str]:
        """The task of each host, such as "worker 1"."""
        return [self._link.names[host] for host in self._order]

    def renumber(self, index: int) -> None:
        """Takes JAX's process index, which on a TPU pod follows the chips and not the tasks."""
        indices = self.share("process indices", index)
        self._order = [self._order[indices.index(i)] for i in range(self.count)]
        self.index = index

    def announce(self, description: str, shared_arguments: Sequence[Any] = ()) -> None:
        link = self._link
        if self._routine.expected != description or link.ending.text:
            self._agree(description, shared_arguments)
        else:
            if shared_arguments:
                self._arguments.add(link.programs, shared_arguments)
            link.programs += 1
        link.last_program = description
        self._routine.advance(description)

    def share(self, topic: str, value: Any) -> list[Any]:
        return self.collect(self.post(topic, value), f"waits to share {topic}")

    def post(self, topic: str, value: Any) -> Any:
        return self._link.post(topic, value)

    def collect(self, ticket: Any, doing: str) -> list[Any]:
        values = self._link.collect(ticket, doing)
        return [values[host] for host in self._order]

    def drop_topic(self, topic: str) -> None:
        self._link.drop(topic)

    def any_asked(self, topic: str, asks: bool) -> bool:
        return self._link.requests.poll(topic, asks)

    def agree_on_write(self, name: str, arrays: list[Any]) -> list[Any]:
        self.announce(f"assign to {name}", arrays)
        return arrays

    def name_variable(self, name: str) -> str:
        return f"{name} (Variable {next(self._variables)} of the job)"

    def have_same(self, topic: str, arrays: Iterable[Any]) -> bool:
        self.announce(topic)
        return len(set(self.share("checksums", checksum(", ".join(map(fingerprint, arrays)))))) == 1

    def from_chief(self, name: str, arrays: list[Any]) -> list[Any]:
        types = ", ".join(describe(x.shape, x.dtype) for x in arrays)
        self.announce(f"start {name} from the chief's {types}")
        # An array that spans the hosts has one value already.
        return [from_first_host(x) if is_local(x) else x for x in arrays]

    def _agree(self, description: str, shared_arguments: Sequence[Any]) -> None:
        link = self._link
        if link.ending.text:
            link.ending.throw()
        link.activity.driver = threading.get_ident()
        arguments = ", ".join(map(fingerprint, shared_arguments))
        ticket = link.post(PROGRAMS, [description, arguments], link.programs)
        try:
            versions = link.collect(ticket, description, self._routine.expected)
        finally:
            link.programs += 1
        # No host has started anything, so after these errors the job can go on.
        if any(version[0] != description for version in versions):
            doing = {host: version[0] for host, version in enumerate(versions)}
            raise RuntimeError(describe_mismatch(link.names, doing))
        if any(version[1] != arguments for version in versions):
            given = {host: version[1] for host, version in enumerate(versions)}
            raise RuntimeError(describe_arguments(link.names, description, given))

    def _send_arguments(self, wait: bool = False) -> None:
        if entries := self._arguments.drain(wait):
            self._link.send({"kind": "arguments", "entries": entries})

    def _leave(self) -> None:
        if os.getpid() == self._pid:  # Not in a forked data loader.
            self._link.leave(lambda: self._send_arguments(wait=True))

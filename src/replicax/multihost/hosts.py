"""The hosts of a multi-process job, which check that they all run the same programs.

Asking every host before every program would cost a round trip a step. Instead all hosts learn the
same rule for what comes next, from the programs that they have agreed on. A host whose next
program follows the rule starts it at once. Any other first waits until all have named theirs. So
two different programs never meet in a collective, and a steady loop sends nothing.
"""

import atexit
import itertools
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from replicax.core.arrays import describe
from replicax.core.hosts import Hosts, Ticket
from replicax.core.mesh import own_copy
from replicax.multihost.fingerprints import (
    ArgumentLog,
    checksum,
    differ,
    fingerprint,
    fingerprint_arguments,
    is_local,
    mark_results,
)
from replicax.multihost.hub_client import HubClient
from replicax.multihost.preemption_sync import PreemptionSync
from replicax.multihost.program_prediction import NextProgramPredictor
from replicax.multihost.transfers import from_first_host
from replicax.multihost.watchdog import PROGRAMS, describe_arguments, describe_mismatch


class ClusterHosts(Hosts):
    """All processes of this job. There is one in each, shared by its strategies."""

    def __init__(self, client: HubClient) -> None:
        self.count, self.index = len(client.names), client.index
        self._client = client
        self._order = list(range(self.count))  # The hub's number for each of JAX's processes.
        self._is_in_order = True
        self._predictor = NextProgramPredictor()
        self._preemption = PreemptionSync(client)
        self._arguments = ArgumentLog()
        self._variables = itertools.count(1)
        self._pid = os.getpid()
        client.start(self._send_arguments)
        # Exit handlers run in reverse order, so this runs before JAX's own.
        atexit.register(self._leave)

    def renumber(self, index: int) -> None:
        """Takes JAX's process index, which on a TPU pod follows the chips and not the tasks."""
        indices = self.share("process indices", index)
        self._order = [host for _, host in sorted(zip(indices, self._order))]
        self._is_in_order = self._order == sorted(self._order)
        self.index = index

    def announce(
        self, description: str, shared_arguments: Sequence[object] = (), may_donate: bool = False
    ) -> None:
        client = self._client
        if self._predictor.expected != description or client.shutdown.text:
            self._agree(description, shared_arguments)
        else:
            if shared_arguments:
                self._arguments.add(client.programs, shared_arguments, may_donate)
            client.programs += 1
        client.last_program = description
        self._predictor.advance(description)

    def note_results(self, results: Sequence[object]) -> None:
        mark_results(self._client.programs, results)

    def verify_arguments(self) -> None:
        self._send_arguments(wait=True)
        # The hub reads each host's arguments before its post, and completes no round once it has
        # found a difference.
        self.share("checked arguments", None)

    def post(self, topic: str, value: object) -> Ticket:
        return self._client.post(topic, value)

    def collect(self, ticket: Ticket, doing: str, timeout: float | None = None) -> list[Any]:
        return self._in_order(self._client.collect(ticket, doing, timeout=timeout))

    def poll(self, ticket: Ticket, seconds: float = 0) -> list[Any] | None:
        values = self._client.poll(ticket, seconds)
        return values and self._in_order(values)

    def _in_order(self, values: list[Any]) -> list[Any]:
        return values if self._is_in_order else [values[host] for host in self._order]

    def drop_topic(self, topic: str) -> None:
        self._client.drop(topic)

    def _agree_to_act(self, topic: str, asks: bool) -> bool:
        return self._preemption.poll(topic, asks)

    def name_variable(self, name: str) -> str:
        return f"{name} (Variable {next(self._variables)} of the job)"

    def have_same(self, topic: str, arrays: Iterable[Any]) -> bool:
        self.announce(topic)
        return len(set(self.share("checksums", checksum(", ".join(map(fingerprint, arrays)))))) == 1

    def from_chief(self, name: str, arrays: list[Any]) -> list[Any]:
        types = ", ".join(describe(x.shape, x.dtype) for x in arrays)
        # Each host has its own copy of a replicated array. A sharded one can only be compared.
        arrays = [own_copy(x) for x in arrays]
        sharded = [x for x in arrays if not is_local(x)]
        self.announce(f"start {name} from the chief's {types}", sharded)
        return [from_first_host(x) if is_local(x) else x for x in arrays]

    def _agree(self, description: str, shared_arguments: Sequence[object]) -> None:
        """Waits until all hosts have named their next program, and raises if those differ."""
        client = self._client
        if client.shutdown.text:
            client.shutdown.throw()
        client.activity.loop_thread = threading.get_ident()
        arguments = fingerprint_arguments(shared_arguments)
        ticket = client.post(PROGRAMS, [description, arguments], client.programs)
        try:
            versions = client.collect(ticket, description, self._predictor.expected)
        finally:
            client.programs += 1
        # No host has started anything, so after these errors the job can go on.
        if any(version[0] != description for version in versions):
            doing = {host: version[0] for host, version in enumerate(versions)}
            raise RuntimeError(describe_mismatch(client.names, doing))
        if differ(version[1] for version in versions):
            given = {host: version[1] for host, version in enumerate(versions)}
            raise RuntimeError(describe_arguments(client.names, description, given))

    def _send_arguments(self, wait: bool = False) -> None:
        client = self._client
        with self._arguments.drain(wait) as drained:
            own = client.index, client.index + 1
            if entries := [[program, [[*own, text]]] for program, text in drained]:
                client.send({"kind": "arguments", "entries": entries})

    def _leave(self) -> None:
        if os.getpid() == self._pid:  # Not in a forked data loader.
            self._client.leave(lambda: self._send_arguments(wait=True))

"""Picks the step at which all hosts save, after any one of them has received SIGTERM.

Each host counts its polls. On a request, every host gives its count from the receiving thread, and
all act at the highest: no host has passed that poll, and none has to wait for a slower loop.
"""

import collections
import dataclasses
import threading

from replicax.core.hosts import Ticket
from replicax.multihost.hub_client import HubClient


@dataclasses.dataclass
class _Polls:
    polls: int = 0
    answered: int = 0  # The requests for which this host has given its count.
    undecided: list[Ticket] = dataclasses.field(default_factory=list)
    act_at: set[int] = dataclasses.field(default_factory=set)


class PreemptionSync:
    """This host's side of the protocol, with separate counts for each topic."""

    def __init__(self, client: HubClient) -> None:
        self._client = client
        self._topics: dict[str, _Polls] = collections.defaultdict(_Polls)
        self._lock = threading.Lock()
        client.on_request = self._answer

    def poll(self, topic: str, asks: bool) -> bool:
        """Whether all hosts act at this poll."""
        with self._lock:
            state = self._topics[topic]
            if asks and not (state.undecided or state.act_at):
                self._client.send({"kind": "request", "topic": topic, "number": state.answered})
                self._post(topic, state)
            poll, tickets = state.polls, state.undecided
            state.polls, state.undecided = poll + 1, []
        for ticket in tickets:
            state.act_at.add(max(self._client.collect(ticket, f"waits to agree on {topic}")))
        acts = poll in state.act_at
        state.act_at.discard(poll)
        return acts

    def _answer(self, topic: str, number: int) -> None:
        """Called when a request arrives. Several hosts may have made the same one."""
        with self._lock:
            if number == (state := self._topics[topic]).answered:
                self._post(topic, state)

    def _post(self, topic: str, state: _Polls) -> None:
        state.undecided.append(self._client.post(f"request {topic}", state.polls, state.answered))
        state.answered += 1

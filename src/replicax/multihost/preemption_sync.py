"""Lets one host ask all to act at the same point of their loops, as after SIGTERM.

Each host counts its polls. On a request, every host gives its count from the receiving thread, and
the highest is the poll at which all act: no host has passed it, and none waits for a slower loop.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from typing import TYPE_CHECKING

from replicax.multihost.watchdog import Round

if TYPE_CHECKING:
    from replicax.multihost.hub_client import Link


@dataclasses.dataclass
class _Topic:
    polls: int = 0
    answered: int = 0
    undecided: list[Round] = dataclasses.field(default_factory=list)
    act_at: set[int] = dataclasses.field(default_factory=set)


class Requests:
    """This host's side of the requests, by topic."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._topics: dict[str, _Topic] = collections.defaultdict(_Topic)
        self._lock = threading.Lock()

    def poll(self, topic: str, asks: bool) -> bool:
        """Whether all hosts act at this poll."""
        with self._lock:
            state = self._topics[topic]
            if asks and not (state.undecided or state.act_at):
                self._link.send({"kind": "request", "topic": topic, "number": state.answered})
                self._post(topic, state)
            poll, tickets = state.polls, state.undecided
            state.polls, state.undecided = poll + 1, []
        for ticket in tickets:
            state.act_at.add(max(self._link.collect(ticket, f"waits to agree on {topic}")))
        acts = poll in state.act_at
        state.act_at.discard(poll)
        return acts

    def answer(self, topic: str, number: int) -> None:
        """Called when a request arrives. Several hosts may have made the same one."""
        with self._lock:
            if number == (state := self._topics[topic]).answered:
                self._post(topic, state)

    def _post(self, topic: str, state: _Topic) -> None:
        state.undecided.append(self._link.post(f"request {topic}", state.polls, state.answered))
        state.answered += 1

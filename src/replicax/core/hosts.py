"""The interface through which the library talks to the other processes of its job."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from replicax.core import preemption_notice


class Ticket(NamedTuple):
    """Identifies a round, in which every host gives one value and gets those of all hosts."""

    topic: str
    number: int = 0
    own_value: object = None  # Set by a single process, which has no hub to hold the value.


class Hosts:
    """The processes that a strategy spans. This base class is a single process."""

    count = 1
    index = 0

    def announce(
        self, description: str, shared_arguments: Sequence[object] = (), may_donate: bool = False
    ) -> None:
        """Checks that all hosts are about to run this program, with the same arguments."""

    def note_results(self, results: Sequence[object]) -> None:
        """Takes the arrays that the announced program made. As arguments they need no reading."""

    def verify_arguments(self) -> None:
        """Raises if any program so far had arguments that differ. Any thread may call it."""

    def share(self, topic: str, value: object) -> list[Any]:
        """Every host's small JSON-like `value`, in host order. Waits for all."""
        return self.collect(self.post(topic, value), f"waits to share {topic}")

    def post(self, topic: str, value: object) -> Ticket:
        """The first half of `share`, which waits for nobody. Returns a ticket for `collect`."""
        return Ticket(topic, own_value=value)

    def collect(self, ticket: Ticket, doing: str, timeout: float | None = None) -> list[Any]:
        """The second half of `share`. `doing` tells the watchdog what this host waits for.

        After `timeout` seconds it raises `TimeoutError` on all hosts, and names the late ones.
        """
        return [ticket.own_value]

    def poll(self, ticket: Ticket, seconds: float = 0) -> list[Any] | None:
        """Like `collect`, but None if a host has not posted after `seconds`. Ask again later."""
        return [ticket.own_value]

    def drop_topic(self, topic: str) -> None:
        """Ends this host's use of a topic, and frees the rounds that it has not collected."""

    def any_asked(self, topic: str, asks: bool) -> bool:
        """Whether a host has asked to save and stop. True once, in the same call on all hosts.

        All hosts call it equally often. Until one `asks`, it sends nothing and waits for nothing.
        """
        acts = self._agree_to_act(topic, asks)
        preemption_notice.record(topic, acts)
        return acts

    def _agree_to_act(self, topic: str, asks: bool) -> bool:
        return asks

    def name_variable(self, name: str) -> str:
        """A name for a new Variable that tells it from all others, and is the same on all hosts."""
        return name

    def have_same(self, topic: str, arrays: Iterable[Any]) -> bool:
        """Whether these arrays are equal on all hosts. Waits for all."""
        return True

    def from_chief(self, name: str, arrays: list[Any]) -> list[Any]:
        """The chief's version of the arrays of the Variable `name`, which each host holds whole."""
        return arrays

    def agree_on_write(self, name: str, arrays: list[Any]) -> list[Any]:
        """Checks that all hosts write these arrays to the Variable `name` outside any step."""
        self.announce(f"assign to {name}", arrays)
        return arrays

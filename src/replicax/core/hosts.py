"""What the processes of one job ask of each other. A one-process job asks nothing."""

from collections.abc import Iterable, Sequence
from typing import Any


class Hosts:
    """The processes that a strategy spans. This base class is a single process."""

    count = 1
    index = 0

    def announce(self, description: str, shared_arguments: Sequence[Any] = ()) -> None:
        """Called just before a program that all hosts must run, with the same arguments."""

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every host's small JSON-like `value`, in host order. Waits for all."""
        return [value]

    def post(self, topic: str, value: Any) -> Any:
        """The first half of `share`, which waits for nobody. Returns a ticket for `collect`."""
        return [value]

    def collect(self, ticket: Any, doing: str) -> list[Any]:
        """The second half of `share`. `doing` tells the watchdog what this host waits for."""
        return ticket

    def drop_topic(self, topic: str) -> None:
        """Ends this host's use of a topic, and frees the rounds that it has not collected."""

    def any_asked(self, topic: str, asks: bool) -> bool:
        """True once, in the same call on all hosts, at or soon after the one in which any `asks`.

        All hosts call it equally often. Until one asks, it sends nothing and waits for nothing.
        """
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
        """Called with what this host writes to the Variable `name` outside any step."""
        return arrays

"""What the processes of one job ask of each other. A one-process job asks nothing."""

import contextlib
from collections.abc import Sequence
from typing import Any


class Hosts:
    """The processes that a strategy spans. This base class is a single process."""

    count = 1
    index = 0

    def announce(self, description: str, shared_arguments: Sequence[Any] = ()) -> None:
        """Called just before a program that all hosts must run, with the same arguments."""

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """Wraps tracing and compiling, which may be slow without the host being stuck."""
        return contextlib.nullcontext()

    def share(self, topic: str, value: Any) -> list[Any]:
        """Every host's small JSON-like `value`, in host order. Waits for all."""
        return [value]

    def from_chief(self, arrays: list[Any]) -> list[Any]:
        """The chief's version of arrays that each host holds whole."""
        return arrays

    def agree_on_write(self, name: str, arrays: list[Any]) -> list[Any]:
        """Called with what this host writes to the Variable `name` outside any step."""
        return arrays

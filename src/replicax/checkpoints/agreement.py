"""Keeps hosts in step through a save or restore: what fails on one fails on all."""

import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from replicax.core.hosts import Hosts

_KINDS = (OSError, TypeError, ValueError)
_numbers: weakref.WeakKeyDictionary[Hosts, Iterator[int]] = weakref.WeakKeyDictionary()


class Agreement:
    """One operation that all hosts begin at the same point of their scripts."""

    def __init__(self, hosts: Hosts, description: str) -> None:
        hosts.announce(description)
        self.hosts, self._description = hosts, description
        self._topic = f"checkpoint {next(_numbers.setdefault(hosts, itertools.count()))}"

    def on_all(self, fn: Callable[[], Any]) -> list[Any]:
        """Every host's JSON-like result of `fn`, once all have one."""
        if self.hosts.count == 1:
            return [fn()]
        try:
            result = fn()
        except Exception as error:
            kind = next((cls.__name__ for cls in _KINDS if isinstance(error, cls)), None)
            self._share({"error": str(error)[:2000], "kind": kind})
            raise
        answers = self._share({"result": result})
        for host, answer in enumerate(answers):
            if "error" in answer:
                cls = next((cls for cls in _KINDS if cls.__name__ == answer["kind"]), RuntimeError)
                raise cls(f"On host {host}: {answer['error']}")
        return [answer["result"] for answer in answers]

    def on_chief(self, fn: Callable[[], Any]) -> Any:
        """The result of `fn`, which only the first host calls."""
        return self.on_all(fn if self.hosts.index == 0 else lambda: None)[0]

    def _share(self, answer: Any) -> list[Any]:
        ticket = self.hosts.post(self._topic, answer)
        return self.hosts.collect(ticket, f"waits to {self._description}")


def cause_of(error: BaseException) -> str:
    """An error's message without the pages of details that TensorStore appends."""
    return re.split(r" \[\w[\w ]*='", str(error))[0].rstrip(".") or type(error).__name__

"""Lets a checkpoint find the arrays in another library's objects, such as a Keras model."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias


class ArrayHolder(Protocol):
    """Another library's variable."""

    @property
    def value(self) -> Any: ...
    def assign(self, value: Any, /) -> object: ...


# From an object to its `ArrayHolder`s by name, which may be nested in dicts and lists.
FindHolders: TypeAlias = Callable[[Any], Mapping[str, Any]]

_adapters: list[tuple[Callable[[Any], bool], FindHolders]] = []


def register(matches: Callable[[Any], bool], variables: FindHolders) -> None:
    """Makes every object that `matches` a checkpoint item, with these variables as its state."""
    _adapters.append((matches, variables))


def adapter_for(value: object) -> FindHolders | None:
    return next((variables for matches, variables in _adapters if matches(value)), None)

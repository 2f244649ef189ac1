"""The check on every argument that counts something."""

import numbers
from typing import Any


def require_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or an error that names it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a whole number, but is {value!r:.60}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}, but is {value}.")
    return int(value)

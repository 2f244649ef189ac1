"""Fingerprints of a step's plain arguments, which hosts compare to find out if theirs differ."""

import collections
import threading
import zlib
from collections.abc import Sequence

import jax
import numpy as np

from replicax.core import arrays

_SHOWN_ELEMENTS = 4
_SMALL_ELEMENTS = 1 << 12
# Larger arrays are slow to read, so they are compared when a loop starts and now and then.
_LARGE_EVERY = 61  # A prime, so that every call of a loop has its turn.


def is_local(value: object) -> bool:
    """False for an array that spans several hosts."""
    return getattr(value, "is_fully_addressable", True)


def checksum(value: object) -> int:
    """The CRC-32 of the value's `repr`."""
    return zlib.crc32(repr(value).encode())


def fingerprint(value: object) -> str:
    """The value itself if it is short, and otherwise its checksum."""
    if isinstance(value, jax.Array):
        if not value.is_fully_addressable:
            return "a global array"
        if arrays.is_key(value.dtype):
            value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.size <= _SHOWN_ELEMENTS:
        return repr(array.tolist())
    crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{arrays.describe(array.shape, array.dtype)} with checksum {crc:08x}"


class ArgumentLog:
    """The plain arguments of recent programs, kept until they can be read without waiting."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[int, list[object]]] = collections.deque()
        self._draining = threading.Lock()

    def add(self, program: int, values: Sequence[object]) -> None:
        kept = []
        for value in values:
            if getattr(value, "size", 1) > _SMALL_ELEMENTS and program % _LARGE_EVERY:
                value = "a large array"
            elif isinstance(value, np.ndarray):
                value = value.copy()  # The caller may write to it again.
            kept.append(value)
        self._entries.append((program, kept))

    def drain(self, wait: bool = False) -> list[tuple[int, str]]:
        """Takes out the programs whose arguments are ready, each with their fingerprints."""
        drained = []
        with self._draining:
            while self._entries and (wait or all(map(is_ready, self._entries[0][1]))):
                program, values = self._entries.popleft()
                try:
                    forms = [v if isinstance(v, str) else fingerprint(v) for v in values]
                except RuntimeError:  # The user has since donated the array.
                    forms = []
                drained.append((program, ", ".join(forms)))
        return drained


def is_ready(value: object) -> bool:
    """False while reading `value` would wait for a device."""
    try:
        return not hasattr(value, "is_ready") or value.is_ready()
    except RuntimeError:  # It has been donated, or its program has failed.
        return True

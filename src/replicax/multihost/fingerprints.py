"""Fingerprints of a step's plain arguments, which hosts compare to find out if theirs differ."""

import collections
import contextlib
import threading
import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.mesh import own_copy

_SHOWN_ELEMENTS = 4
_SMALL_ELEMENTS = 1 << 12
# Larger arrays are slow to read, so they are compared when a loop starts and now and then.
_LARGE_EVERY = 61  # A prime, so that every call of a loop has its turn.
_ORIGIN = "_replicax_origin"


def is_local(value: object) -> bool:
    """False for an array that spans several hosts."""
    return getattr(value, "is_fully_addressable", True)


def checksum(value: object) -> int:
    """The CRC-32 of the value's `repr`."""
    return zlib.crc32(repr(value).encode())


def fingerprint(value: object) -> str:
    """The value itself if it is short, and otherwise its checksum."""
    if isinstance(value, jax.Array):
        # An eager operation on a replicated array works on each host's own copy, so it can differ.
        value = own_copy(value)
        if not value.is_fully_addressable:
            return "a sharded array"
        if arrays.is_key(value.dtype):
            value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.size <= _SHOWN_ELEMENTS:
        return repr(array.tolist())
    crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{arrays.describe(array.shape, array.dtype)} with checksum {crc:08x}"


def mark_results(program: int, results: Sequence[object]) -> None:
    """Labels each array with where it came from, which then stands for its contents.

    So the state that a loop passes from step to step is never read back.
    """
    for origin, result in enumerate(results, program << 24):
        setattr(result, _ORIGIN, origin)


def fingerprint_arguments(values: Sequence[object]) -> str:
    """The fingerprints of a call's plain arguments, in one text."""
    return _as_text(_without_results(values))


def _without_results(values: Sequence[object]) -> list[object]:
    """The values, with one label in place of all those that programs have made."""
    origins = [getattr(value, _ORIGIN, -1) for value in values]
    others = [value for value, origin in zip(values, origins) if origin < 0]
    if len(others) < len(values):
        others.append(f"results of earlier calls ({hash(tuple(origins)) & 0xFFFFFFFF:08x})")
    return others


def _as_text(values: Sequence[object]) -> str:
    return ", ".join(value if isinstance(value, str) else fingerprint(value) for value in values)


class ArgumentLog:
    """The plain arguments of recent programs, kept until they can be read without waiting."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[int, list[object]]] = collections.deque()
        self._draining = threading.Lock()

    def add(self, program: int, values: Sequence[object], may_donate: bool = False) -> None:
        kept = []
        for value in _without_results(values):
            if getattr(value, "size", 1) > _SMALL_ELEMENTS and program % _LARGE_EVERY:
                value = "a large array"
            elif isinstance(value, np.ndarray):
                value = value.copy()  # The caller may write to it again.
            elif isinstance(value, jax.Array):
                if not is_local(value := own_copy(value)):
                    value = fingerprint(value)
                elif may_donate:
                    value = jax.device_put(value, may_alias=False)
            kept.append(value)
        self._entries.append((program, kept))

    @contextlib.contextmanager
    def drain(self, wait: bool = False) -> Iterator[list[tuple[int, str]]]:
        """Takes out the programs whose arguments are ready, each with their fingerprints.

        Send them inside the `with` block: a caller that waits then knows that all have been sent.
        """
        if not self._draining.acquire(blocking=wait):
            yield []
            return
        try:
            drained = []
            for _ in range(len(self._entries)):
                if not wait and not all(map(is_ready, self._entries[0][1])):
                    break
                program, values = self._entries.popleft()
                try:
                    drained.append((program, _as_text(values)))
                except RuntimeError:  # The user has since donated the array.
                    drained.append((program, ""))
            yield drained
        finally:
            self._draining.release()


def is_ready(value: object) -> bool:
    """False while reading `value` would wait for a device."""
    try:
        return not hasattr(value, "is_ready") or value.is_ready()
    except RuntimeError:  # It has been donated, or its program has failed.
        return True

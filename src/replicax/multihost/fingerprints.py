"""Fingerprints of a step's plain arguments, which hosts compare to find out if theirs differ."""

import collections
import contextlib
import functools
import re
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.devices import Device
from replicax.core.mesh import in_new_buffers, own_copy

_SHOWN_ELEMENTS = 4
_SMALL_ELEMENTS = 1 << 12
# Larger arrays are slow to read, so they are compared when a loop starts and now and then.
_LARGE_EVERY = 61  # A prime, so that every call of a loop has its turn.
_ORIGIN = "_replicax_origin"
_SHARDED = "a sharded array"
# Stands for shards that only some hosts hold: which they are, and their checksum.
_SOME_SHARDS = re.compile(r"shards ([0-9a-f]{8}) with checksum ([0-9a-f]{8})")


def is_local(value: object) -> bool:
    """False for an array that spans several hosts."""
    return getattr(value, "is_fully_addressable", True)


def checksum(value: object) -> int:
    """The CRC-32 of the value's `repr`."""
    return zlib.crc32(repr(value).encode())


def fingerprint(value: object, by_shards: bool = False) -> str:
    """The value itself if it is short, and otherwise its checksum.

    With `by_shards` it covers shards that only some hosts hold, and `differ` must compare it.
    """
    if isinstance(value, jax.Array):
        # An eager operation on a replicated array works on each host's own copy, so it can differ.
        value = own_copy(value)
        if not value.is_fully_addressable:
            return _fingerprint_shards(value, by_shards)
        if arrays.is_key(value.dtype):
            value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.size <= _SHOWN_ELEMENTS:
        return repr(array.tolist())
    crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{arrays.describe(array.shape, array.dtype)} with checksum {crc:08x}"


def _fingerprint_shards(array: jax.Array, by_shards: bool) -> str:
    """An array that is split along one mesh axis has copies along the others, which can differ."""
    _, parts = _count_parts(array.sharding, array.shape)
    if not _has_copies(array) or (parts > 1 and not by_shards):
        return _SHARDED
    own = {str(shard.index): shard.data for shard in array.addressable_shards}
    crc = checksum([fingerprint(own[index]) for index in sorted(own)])
    which = _SHARDED if parts == 1 else f"shards {checksum(sorted(own)):08x}"
    return f"{which} with checksum {crc:08x}"


def _has_copies(array: jax.Array) -> bool:
    """Whether two hosts hold the same shards."""
    hosts, parts = _count_parts(array.sharding, array.shape)
    return parts < hosts


@functools.lru_cache(1024)
def _count_parts(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> tuple[int, int]:
    """The hosts that hold an array, and how many different sets of shards those have."""
    held = collections.defaultdict(set)
    indices: Mapping[Device, object] = sharding.devices_indices_map(shape)
    for device, index in indices.items():
        held[device.process_index].add(str(index))
    return len(held), len(set(map(frozenset, held.values())))


def differ(texts: Iterable[str]) -> bool:
    """Whether hosts' arguments differ. Shards are compared between the hosts that hold them."""
    texts, seen = set(texts), dict[tuple[int, str], str]()
    return len({_SOME_SHARDS.sub("", text) for text in texts}) > 1 or any(
        seen.setdefault((place, which), crc) != crc
        for text in texts
        for place, (which, crc) in enumerate(_SOME_SHARDS.findall(text))
    )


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
    return ", ".join(x if isinstance(x, str) else fingerprint(x, by_shards=True) for x in values)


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
                if not is_local(value := own_copy(value)) and not _has_copies(value):
                    value = _SHARDED
                elif may_donate:
                    (value,) = in_new_buffers([value])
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

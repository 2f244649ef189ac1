"""Moves whole arrays between hosts, over the devices' own interconnect."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.devices import Device
from replicax.core.mesh import ReplicaMesh, outside_user_mesh

_WORD = np.dtype(np.uint32)
# Arrays travel as words in pieces of a few sizes, which bounds both memory and compilations.
_PIECE_WORDS = (1 << 8, 1 << 14, 1 << 18, 1 << 22)


def from_first_host(value: Any) -> Any:
    """Process 0's array, on all hosts. The caller has announced it."""
    return send_bits(value if jax.process_index() == 0 else None, value, _add_over_hosts)


def send_bits(value: Any | None, like: Any, add: Callable[[np.ndarray], np.ndarray]) -> Any:
    """The one sender's `value`, bit for bit: `add` sums its words and the receivers' zeros."""
    if arrays.is_key(like.dtype):
        data = None if value is None else jax.random.key_data(value)
        data = send_bits(data, jax.eval_shape(jax.random.key_data, like), add)
        return jax.random.wrap_key_data(data, dtype=like.dtype)
    size = -(-like.size * like.dtype.itemsize // _WORD.itemsize)
    words = np.zeros(size, _WORD) if value is None else _to_words(np.asarray(value))
    return _from_words(add(words) if size else words, like)


def one_device_each() -> list[Device]:
    """The first device of every process."""
    return [jax.local_devices(host)[0] for host in range(jax.process_count())]


def _to_words(array: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if extra := -data.size % _WORD.itemsize:
        data = np.pad(data, (0, extra))
    return data.view(_WORD)


def _from_words(words: np.ndarray, like: Any) -> np.ndarray:
    data = words.view(np.uint8)[: like.size * like.dtype.itemsize]
    return data.view(like.dtype).reshape(like.shape)


@outside_user_mesh
def _add_over_hosts(words: np.ndarray) -> np.ndarray:
    processes, add = _program()
    piece = next((size for size in _PIECE_WORDS if size >= words.size), _PIECE_WORDS[-1])
    result = np.empty(words.shape, _WORD)
    with jax.core.eval_context():
        for start in range(0, words.size, piece):
            part = words[start : start + piece]
            rows = processes.stack([arrays.pad_to(part, (piece,))])
            result[start : start + piece] = np.asarray(add(rows))[: part.size]
    return result


@functools.cache
def _program() -> tuple[ReplicaMesh, Any]:
    processes = ReplicaMesh.over(one_device_each())
    return processes, jax.jit(lambda rows: rows.sum(0, _WORD), out_shardings=processes.replicated)

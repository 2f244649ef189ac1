"""Broadcasts whole arrays between hosts, bit for bit, over the devices' own interconnect.

`multihost_utils.broadcast_one_to_all` compiles for every new shape, turns -0.0 into 0.0 and needs
the same number of devices on every host. This adds 32-bit words in a few fixed sizes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh, outside_user_mesh

_WORD = np.dtype(np.uint32)
_MESSAGE_WORDS = (1 << 8, 1 << 14, 1 << 18, 1 << 22)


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
    received = (add(words) if size else words).view(np.uint8)
    return received[: like.size * like.dtype.itemsize].view(like.dtype).reshape(like.shape)


def _to_words(array: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if extra := -data.size % _WORD.itemsize:
        data = np.pad(data, (0, extra))
    return data.view(_WORD)


@outside_user_mesh
def _add_over_hosts(words: np.ndarray) -> np.ndarray:
    replicas, add = _program()
    size = next((size for size in _MESSAGE_WORDS if size >= words.size), _MESSAGE_WORDS[-1])
    zeros, result = [np.zeros(size, _WORD)] * (jax.local_device_count() - 1), np.empty_like(words)
    with jax.core.eval_context():
        for start in range(0, words.size, size):
            message = words[start : start + size]
            rows = replicas.stack([arrays.pad_to(message, (size,)), *zeros])
            result[start : start + size] = np.asarray(add(rows))[: message.size]
    return result


@functools.cache
def _program() -> tuple[ReplicaMesh, Callable[[jax.Array], jax.Array]]:
    # All devices take part, as in JAX's own broadcast: a TPU may not run a program on fewer.
    replicas = ReplicaMesh.over(jax.devices())
    return replicas, jax.jit(lambda rows: rows.sum(0, _WORD), out_shardings=replicas.replicated)

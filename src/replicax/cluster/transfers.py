"""Moves whole arrays between hosts, over the devices' own interconnect."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from replicax.core import arrays
from replicax.core.hosts import Hosts
from replicax.core.mesh import outside_user_mesh

_WORD = np.dtype(np.uint32)
# Arrays travel as words in pieces of a few sizes, which bounds both memory and compilations.
_PIECE_WORDS = (1 << 8, 1 << 14, 1 << 18, 1 << 22)


def broadcast_from(hosts: Hosts, values: Sequence[Any], source: int, doing: str) -> list[Any]:
    """Every bit of host `source`'s arrays, on all hosts. The others give only shapes and dtypes."""
    hosts.announce(f"{doing} {', '.join(arrays.describe(v.shape, v.dtype) for v in values)}")
    return [_broadcast(value, hosts.index == source) for value in values]


def gather_from_all(value: np.ndarray) -> np.ndarray:
    """Every host's `value`, stacked in host order. The caller has announced it."""
    words = _exchange(_to_words(value), add=False)
    return np.stack([_from_words(row, value) for row in words])


def _broadcast(value: Any, is_source: bool) -> Any:
    if arrays.is_key(value.dtype):
        data = _broadcast(jax.random.key_data(value), is_source)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    size = -(-value.size * value.dtype.itemsize // _WORD.itemsize)
    words = _to_words(np.asarray(value)) if is_source else np.zeros(size, _WORD)
    return _from_words(_exchange(words, add=True), value)


def _to_words(array: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if extra := -data.size % _WORD.itemsize:
        data = np.pad(data, (0, extra))
    return data.view(_WORD)


def _from_words(words: np.ndarray, like: Any) -> np.ndarray:
    data = words.view(np.uint8)[: like.size * like.dtype.itemsize]
    return data.view(like.dtype).reshape(like.shape)


@outside_user_mesh
def _exchange(words: np.ndarray, add: bool) -> np.ndarray:
    """The sum of all hosts' words, or a row for each host."""
    split, combine = _program(add)
    (device,), count = split.addressable_devices, split.num_devices
    piece = next((size for size in _PIECE_WORDS if size >= words.size), _PIECE_WORDS[-1])
    result = np.empty(words.shape if add else (count, *words.shape), _WORD)
    with jax.core.eval_context():
        for start in range(0, words.size, piece):
            part = words[start : start + piece]
            mine = jax.device_put(arrays.pad_to(part, (piece,))[None], device)
            rows = jax.make_array_from_single_device_arrays((count, piece), split, [mine])
            result[..., start : start + piece] = np.asarray(combine(rows))[..., : part.size]
    return result


@functools.cache
def _program(add: bool) -> tuple[NamedSharding, Any]:
    one_each = [jax.local_devices(host)[0] for host in range(jax.process_count())]
    mesh = Mesh(np.array(one_each), ("host",))
    combine = jax.jit(
        lambda rows: rows.sum(0, _WORD) if add else rows,
        out_shardings=NamedSharding(mesh, PartitionSpec()),
    )
    return NamedSharding(mesh, PartitionSpec("host")), combine

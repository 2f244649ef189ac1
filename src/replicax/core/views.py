"""Notebook views of what replicas hold. They read a few numbers, and only on this host."""

import math
from typing import Any

import jax
import numpy as np

from replicax.core import arrays, html
from replicax.core.devices import device_name
from replicax.core.mesh import ReplicaMesh, outside_user_mesh

_MOST_VALUES = 6


def devices_of(replicas: ReplicaMesh, replica: int) -> str:
    """Where a replica is, such as "GPU:1" or "host 2, TPU:8"."""
    devices = replicas.grid.reshape(replicas.size, -1)[replica]
    names = " ".join(map(device_name, devices[:4])) + " …" * (len(devices) > 4)
    return f"host {devices[0].process_index}, {names}" if replicas.hosts.count > 1 else names


def shown_replicas(replicas: ReplicaMesh) -> range:
    return range(min(replicas.size, html.MOST_ROWS))


@outside_user_mesh
def first_values(shard: jax.Array | None, shape: arrays.Shape) -> str | html.Html:
    """The first numbers of `shard`, of which only `shape` is not padding."""
    if shard is None:
        return "on another host"
    if arrays.is_key(shard.dtype) or 0 in shape:
        return ""
    limits: list[int] = []
    wanted = _MOST_VALUES
    for length in reversed(shape):
        limits.insert(0, min(length, wanted))
        wanted = -(-wanted // length)
    corner = np.asarray(jax.lax.slice(shard, [0] * len(shape), limits)).ravel()[:_MOST_VALUES]
    text = ", ".join(
        f"{x:.4g}" if arrays.is_inexact(shard.dtype) else str(x) for x in corner.tolist()
    )
    return html.code(text + ", …" * (math.prod(shape) > _MOST_VALUES), limit=200)


def per_replica_html(array: Any, spec: Any) -> str | None:
    """The view of a PerReplica, or None while it is traced or has no buffers."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array) or array.is_deleted():
        return None
    replicas = spec.replicas
    shards = dict(zip(replicas.local_devices, replicas.local_shards(array)))
    rows = [
        (
            i,
            devices_of(replicas, i),
            html.code(arrays.describe(spec.shapes[i], spec.dtype)),
            first_values(shards.get(i), (1, *spec.shapes[i])),
        )
        for i in shown_replicas(replicas)
    ]
    summary = html.counted(replicas.size, "replica") + ", of unequal shapes" * (not spec.is_even)
    columns = ("replica", "device", "type", "values")
    return html.card("PerReplica", summary, html.table(columns, rows, replicas.size))

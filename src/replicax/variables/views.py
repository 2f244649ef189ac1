"""Says where a Variable's arrays are, in words and for notebooks."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from replicax.core import arrays, html
from replicax.core.devices import device_name
from replicax.core.views import devices_of, first_values, shown_replicas
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.storage import state_lock
from replicax.variables.structure import Structure


def num_bytes(shape: arrays.Shape, dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def bytes_per_device(storage: BufferStorage, layout: Layout) -> int:
    """What one array takes on each device that holds it, padding included."""
    if storage.replicas is None:
        return num_bytes(layout.shape, layout.dtype)
    sharding = layout.stored_sharding(storage.replicas)
    return num_bytes(sharding.shard_shape(layout.stored_shape(storage.replicas)), layout.dtype)


def has_value(storage: BufferStorage) -> bool:
    return storage.has_value or storage.deferred is not None


def contents(structure: Structure, layouts: Sequence[Layout]) -> str:
    if structure.is_single:
        return arrays.describe(layouts[0].shape, layouts[0].dtype)
    size = sum(num_bytes(layout.shape, layout.dtype) for layout in layouts)
    return f"{html.counted(len(layouts), 'array')} of {html.format_bytes(size)}"


def placement(storage: BufferStorage) -> str:
    """Such as "mirrored on 4 replicas"."""
    if storage.replicas is None:
        return f"on {device_name(storage.home)}" if storage.home else "of no strategy"
    kind = "mirrored"
    if any(layout.per_replica for layout in storage.layouts):
        kind = "sync-on-read"
    elif any(layout.spec for layout in storage.layouts):
        kind = "sharded"
    return f"{kind} on {html.counted(storage.replicas.size, 'replica')}"


def path_of(structure: Structure, index: int) -> html.Html:
    return html.code(jax.tree_util.keystr(structure.paths[index], simple=True, separator="/"))


def index_text(axis: int, start: int, stop: int) -> html.Html:
    return html.code(f"[{':, ' * axis}{start}:{stop}]")


def variable_html(name: str, structure: Structure, storage: BufferStorage) -> str:
    """A row for each replica of a single array, or for each array of a pytree."""
    sections = [_by_replica(storage) if structure.is_single else _by_array(structure, storage)]
    size = html.format_bytes(sum(bytes_per_device(storage, layout) for layout in storage.layouts))
    sections.append(
        html.note(f"{size} per device" + ", once it has a value" * (not has_value(storage)))
    )
    return html.card(
        name, f"{contents(structure, storage.layouts)}, {placement(storage)}", *sections
    )


def _by_array(structure: Structure, storage: BufferStorage) -> html.Html:
    rows = []
    for index, layout in enumerate(storage.layouts[: html.MOST_ROWS]):
        held = bytes_per_device(storage, layout)
        cuts = [f"axis {dim.axis} in {dim.num_shards}" for dim in layout.sharded_dims]
        for i, axes in enumerate(layout.spec):
            cuts += [f"axis {i} over {x.name!r}" for x in axes if not x.counts_replicas]
        rows.append(
            (
                path_of(structure, index),
                html.code(arrays.describe(layout.shape, layout.dtype)),
                ", ".join(cuts) or "whole",
                html.bar(0, held, num_bytes(layout.shape, layout.dtype)),
                html.format_bytes(held),
            )
        )
    return html.table(("array", "type", "split", "on each device", ""), rows, len(storage.layouts))


def _by_replica(storage: BufferStorage) -> html.Html:
    (layout,), replicas = storage.layouts, storage.replicas
    # Reading under the lock, and not through `lend`, lets the next step still donate the buffers.
    with state_lock:
        stored = storage.arrays[0] if storage.arrays else None
        if replicas is None:
            values = "" if stored is None else first_values(stored, layout.shape)
            return html.table(("values",), [(values,)])
        shards = {}
        if stored is not None and not layout.uses_other_axes:
            shards = dict(zip(replicas.local_devices, replicas.local_shards(stored)))
        rows = []
        for i in shown_replicas(replicas):
            shape, holds = (1,) * layout.per_replica + layout.shape, (html.bar(0, 1, 1), "all")
            if own := {dim.axis: dim.indices_on(i) for dim in layout.sharded_dims}:
                shape = tuple(len(own.get(axis, range(n))) for axis, n in enumerate(shape))
                axis, first = next(iter(own.items()))
                ends = (
                    f"{own[a].start}:{own[a].stop}" if a in own else ":"
                    for a in range(max(own) + 1)
                )
                bar = html.bar(first.start, first.stop, layout.shape[axis])
                holds = (bar, html.code(f"[{', '.join(ends)}]"))
            values = first_values(shards.get(i), shape) if shards else ""
            rows.append((i, devices_of(replicas, i), *holds, values))
    return html.table(("replica", "device", "holds", "", "values"), rows, replicas.size)

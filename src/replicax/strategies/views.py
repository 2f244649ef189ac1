"""The notebook view of a strategy."""

from collections.abc import Sequence

from replicax.core import html
from replicax.core.devices import Device, device_name
from replicax.core.mesh import ReplicaMesh
from replicax.core.views import devices_of, shown_replicas
from replicax.variables.buffers import BufferStorage
from replicax.variables.views import bytes_per_device, has_value


def strategy_html(
    name: str,
    replicas: ReplicaMesh,
    storages: Sequence[BufferStorage],
    parameter_device: Device | None,
) -> str:
    """Each replica's devices, and what the strategy's Variables take there."""
    storages = list(filter(has_value, storages))
    size = html.format_bytes(sum(bytes_per_device(c, x) for c in storages for x in c.layouts))
    where = "per device" if parameter_device is None else f"on {device_name(parameter_device)}"
    rows = [
        (i, devices_of(replicas, i), replicas.grid[i, ...].flat[0].device_kind)
        for i in shown_replicas(replicas)
    ]
    summary = (
        f"{html.counted(replicas.size, 'replica')} on {html.counted(replicas.hosts.count, 'host')}"
    )
    if len(replicas.mesh.shape) > 1:
        summary += f", along {replicas.axis_name!r} of the mesh {dict(replicas.mesh.shape)}"
    return html.card(
        name,
        summary,
        html.table(("replica", "device", "kind"), rows, replicas.size),
        html.note(f"{html.counted(len(storages), 'Variable')}, {size} {where}"),
    )

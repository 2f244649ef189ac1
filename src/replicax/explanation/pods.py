"""TPU pods that exist only for the compiler."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from replicax.cluster import hardware
from replicax.core.devices import Device
from replicax.core.mesh import ReplicaMesh
from replicax.core.named_mesh import AxisSizes, mesh_of

# Gigabytes on each JAX device, as Google lists them for each generation.
_CAPACITY = {"TPU v2": 8, "TPU v3": 16, "TPU v4": 32, "TPU v5 lite": 16, "TPU v5": 95}
_CAPACITY |= {"TPU v5e": 16, "TPU v5p": 95, "TPU v6 lite": 32, "TPU v6e": 32}


def capacity_bytes(device: Device, is_real: bool) -> int | None:
    if is_real and (limit := (device.memory_stats() or {}).get("bytes_limit")):
        return limit
    gigabytes = _CAPACITY.get(device.device_kind)
    return gigabytes and gigabytes * 10**9


def replicas_for(topology: str | None, sizes: AxisSizes | None, like: ReplicaMesh) -> ReplicaMesh:
    """Replicas on the pod, or else on the devices of `like`.

    With no `sizes`, the mesh's other axes keep theirs, and the replicas take the rest.
    """
    if not isinstance(sizes, Mapping | None):
        raise TypeError(
            f"`mesh` must be sizes such as {{'data': -1, 'model': 8}}, not {sizes!r:.80}."
        )
    devices = list(like.mesh.devices.flat) if topology is None else pod_devices(topology)
    if sizes is None:
        sizes = {**like.mesh.shape, like.axes[0]: -1}
    mesh = mesh_of(sizes, devices)
    has_axes = set(like.axes) <= set(mesh.axis_names)
    return ReplicaMesh(mesh, like.axis_name if has_axes else mesh.axis_names[0])


def pod_devices(topology: str) -> Sequence[Device]:
    if not isinstance(topology, str) or not re.fullmatch(r"\w+:\d+(x\d+)+", topology.strip()):
        raise ValueError(
            f"`topology` is {topology!r}. Give a TPU generation and a grid of chips, such as "
            "'v5e:16x16' or 'v4:4x4x4'."
        )
    if not hardware.has_libtpu():
        raise RuntimeError(
            "Compiling for a TPU needs its compiler. Run `pip install 'replicax[tpu]'`; it works "
            "on Linux without a TPU."
        )
    return _described(topology.strip().lower())


@functools.cache
def _described(topology: str) -> Sequence[Device]:
    from jax.experimental import topologies

    # Without these, libtpu would ask a cloud metadata server what machine it is on.
    wanted = {"TPU_SKIP_MDS_QUERY": "1"}
    if not hardware.has_tpu_chips():
        wanted |= {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_WORKER_HOSTNAMES": "localhost"}
        wanted |= {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}  # It holds no chips, so it needs no lock.
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"The TPU compiler does not take the topology {topology!r}: {error}\nTry one such as "
            "'v5e:16x16' or 'v4:4x4x4'."
        ) from None
    finally:
        for name in added.keys() - {"TPU_SKIP_MDS_QUERY"}:  # They would mislead `auto_strategy`.
            del os.environ[name]

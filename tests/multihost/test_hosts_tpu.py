"""`TPUStrategy` over chips that exist only for the compiler."""

import importlib.util

import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def chips_in_replica_order():
    """Runs in a process of its own, since it loads libtpu."""
    from jax.experimental import topologies

    from replicax.explanation.pods import pod_devices

    slices = {"ring": pod_devices("v5e:4x4"), "two cores": pod_devices("v4:2x2x2")}
    slices["two slices"] = topologies.get_topology_desc("v5e:2x2", "tpu", num_slices=2).devices
    return {
        name: [
            (getattr(device, "slice_index", 0), *device.coords, device.core_on_chip)
            for device in rx.TPUStrategy(devices=devices[::-1]).mesh.devices
        ]
        for name, devices in slices.items()
    }


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")
def test_replicas_follow_the_chips():
    (found,) = rx.launch(chips_in_replica_order, workers=1)
    assert [len(set(chips)) for chips in found.values()] == [16, 16, 8]
    ring = np.array(found["ring"])
    assert np.abs(ring - np.roll(ring, 1, axis=0)).sum(axis=1).tolist() == [1] * 16
    assert [chip[-1] for chip in found["two cores"]] == [0, 1] * 8
    assert [chip[0] for chip in found["two slices"]] == [0] * 4 + [1] * 4

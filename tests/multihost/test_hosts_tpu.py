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


# A pod of each generation, and two of several slices: the topology, and the number of slices.
PODS = [
    "v2:4x4",
    "v3:4x4",
    "v4:2x2x4",
    "v5p:2x2x4",
    "v5e:4x8",
    "v6e:4x4",
    "v5e:4x4 2",
    "v4:2x2x2 3",
]


def start_on_each_pod():
    """For each pod: its hosts, and the replicas of each, once a step has been traced for it."""
    import jax
    from jax.experimental import topologies

    from replicax.explanation.pods import pod_devices
    from replicax.tracing.arguments import Arguments

    pod_devices("v5e:2x2")  # Loads libtpu so that it asks no metadata server.
    found = {}
    for pod in PODS:
        name, _, slices = pod.partition(" ")
        devices = topologies.get_topology_desc(name, "tpu", num_slices=int(slices or 1)).devices
        strategy = rx.TPUStrategy(devices=devices)
        with strategy.scope():  # Enough small arrays to be packed.
            weights = rx.Variable([jax.ShapeDtypeStruct((3,), "float32")] * 10)

        def step(weights=weights):
            weights.assign(rx.get_replica_context().all_reduce("sum", weights.value))

        text = strategy._program(step, Arguments((), None)).lower().as_text()
        found[pod] = (
            "all_reduce" in text,
            sorted(device.id for device in strategy.mesh.devices) == sorted(d.id for d in devices),
            [getattr(device, "slice_index", 0) for device in strategy.mesh.devices],
            len({device.process_index for device in devices}),
        )
    return found


@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")
def test_a_strategy_starts_on_a_pod_of_each_generation():
    (found,) = rx.launch(start_on_each_pod, workers=1)
    for pod, (has_collective, has_all_chips, slices, hosts) in found.items():
        assert has_collective and has_all_chips and hosts > 1, pod
        assert slices == sorted(slices), pod
        assert len(set(slices)) == int(pod.partition(" ")[2] or 1), pod

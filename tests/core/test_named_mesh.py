"""Meshes that are given by the names and sizes of their axes."""

import jax
import numpy as np
import pytest
from tools import local

import replicax as rx


@pytest.mark.parametrize("cls", [rx.MirroredStrategy, rx.CentralStorageStrategy])
def test_replicas_lie_along_the_first_axis_and_devices_keep_their_order(cls):
    strategy = cls(jax.devices()[5::-1], mesh={"data": -1, "model": 2})
    assert (strategy.axis_name, strategy.num_replicas_in_sync) == ("data", 3)
    assert strategy.mesh.device_ids.tolist() == [[5, 4], [3, 2], [1, 0]]
    with strategy.scope():
        total = rx.Variable(0.0, aggregation="sum")
    (batch,) = strategy.distribute_dataset([np.arange(5.0)])
    strategy.run(lambda x: total.assign_add(x.sum()), (batch,))
    assert local(strategy, batch) == [[0, 1], [2, 3], [4]] and float(total) == 10


def test_other_axes_can_count_replicas():
    sizes = {"stage": 2, "data": 2, "shard": -1}
    assert rx.MirroredStrategy(mesh=sizes, axis_name=("data", "shard")).num_replicas_in_sync == 4
    assert rx.MultiWorkerMirroredStrategy(mesh=sizes).axis_name == "stage"


@pytest.mark.parametrize(
    ("mesh", "error", "message"),
    [
        ({"data": -1, "model": 3}, ValueError, "'model': 3.* a multiple of 3, and there are 8"),
        ({"data": -1, "model": 16}, ValueError, "sizes that divide 8"),
        ({"data": 2, "model": 2}, ValueError, "product is 8, or give one -1"),
        ({"data": -1, "model": -1}, ValueError, r"\['data', 'model'\] all have the size -1"),
        ({"data": 0}, ValueError, "'data' has the size 0"),
        ({"data": "8"}, TypeError, "'data' has the size '8'"),
        ({0: 8}, TypeError, "with a string"),
        ({}, ValueError, "no axis"),
        ((4, 2), TypeError, "or sizes such as"),
    ],
)
def test_bad_sizes(mesh, error, message):
    with pytest.raises(error, match=message):
        rx.MirroredStrategy(mesh=mesh)

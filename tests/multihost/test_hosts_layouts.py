"""Packs and layouts on meshes that span hosts."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import replicax as rx

pytestmark = pytest.mark.slow


def test_packs_where_the_hosts_devices_interleave(two_hosts):
    def work(_):
        mesh = Mesh(np.array(jax.devices())[[0, 2, 3, 1]], ("replica",))
        strategy = rx.MultiWorkerMirroredStrategy(mesh=mesh)
        with strategy.scope():
            v = rx.Variable([np.full(i, i, np.float32) for i in range(1, 10)])

        def step():
            v.assign_add(v.value)

        strategy.run(step)
        return len(v._storage.buffers), [float(x[-1]) for x in v.numpy()]

    assert two_hosts(work) == [(1, [2.0 * i for i in range(1, 10)])] * 2


def test_two_sharded_dimensions_with_padding(two_hosts):
    table = np.arange(15, dtype=np.float32).reshape(5, 3)

    def work(strategy):
        with strategy.scope():
            w = rx.Variable(table, partitioner=lambda shape, dtype: [2, 2])
            optimizer = rx.Optimizer(optax.sgd(1.0), w)

        def step():
            optimizer.apply_gradients(w.value * rx.get_replica_context().replica_id_in_sync_group)

        strategy.run(step)
        return w.sharding.shard_shape((6, 4)), w.numpy().tolist()

    assert two_hosts(work) == [((3, 2), (table - 6 * table).tolist())] * 2

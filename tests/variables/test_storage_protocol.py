"""One Variable and one Optimizer, whatever holds their arrays."""

import threading

import jax
import numpy as np
import optax
import pytest

import replicax as rx
from replicax.core.mesh import ReplicaMesh
from replicax.explanation.arguments import program_on

STRATEGIES = {
    "none": rx.get_strategy,
    "one device": lambda: rx.OneDeviceStrategy("CPU:1"),
    "mirrored": lambda: rx.MirroredStrategy(jax.devices()[:2]),
    "central": lambda: rx.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:2"),
}


class Weights(rx.Variable):
    def __init__(self, size):
        super().__init__([np.full(2, float(i)) for i in range(size)])
        self.count = size


class Halving(rx.Optimizer):
    def apply_gradients(self, grads):
        super().apply_gradients(jax.tree.map(lambda g: g / 2, grads))


@pytest.mark.parametrize("size", [1, 8], ids=["loose", "packed"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_subclasses_train_under_every_local_strategy(name, size):
    strategy = STRATEGIES[name]()
    with strategy.scope():
        w = Weights(size)
        optimizer = Halving(optax.sgd(1.0), w)
    strategy.run(lambda: optimizer.apply_gradients([np.ones(2)] * w.count))
    step = strategy.num_replicas_in_sync / 2
    assert [x.tolist() for x in w.numpy()] == [[i - step] * 2 for i in range(size)]


def test_any_object_that_names_its_variables_is_a_checkpoint_item(tmp_path):
    class Average:
        def __init__(self, total):
            self.total, self.keys = rx.Variable(total), rx.KeyStream(int(total))

        def state_variables(self):
            return {"total": self.total, "nested": [self.keys]}

    saved, restored = Average(3.0), Average(0.0)
    manager = rx.CheckpointManager(tmp_path, {"average": saved})
    manager.save(1)
    manager.wait()
    rx.CheckpointManager(tmp_path, {"average": restored}).restore()
    assert float(restored.total) == 3 and restored.keys.next() == saved.keys.next()


def test_tracing_for_other_devices_leaves_the_strategy_usable_by_other_threads():
    strategy = rx.MirroredStrategy(
        jax.devices()[:2], variable_partitioner=rx.FullyShardedPartitioner()
    )
    with strategy.scope():
        w = rx.Variable(np.arange(16.0))
    seen = []

    def look():
        seen.append((strategy.num_replicas_in_sync, float(w.numpy().sum())))

    def step():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        seen.append((strategy.num_replicas_in_sync, w.local.shape))

    program_on(ReplicaMesh.over(jax.devices()), strategy, step, ())
    assert seen == [(2, 120.0), (8, (2,))]

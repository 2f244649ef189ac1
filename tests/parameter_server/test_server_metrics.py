"""Metrics that two workers add to at once."""

import flax.struct
import jax.numpy as jnp
import numpy as np
import pytest
from tools import mirrored

import replicax as rx

pytestmark = pytest.mark.slow


def test_no_update_is_lost_and_the_totals_restore_on_devices(strategy, coordinator, tmp_path):
    @flax.struct.dataclass
    class Largest:
        value: float

        def merge(self, other):
            return Largest(jnp.maximum(self.value, other.value))

        def compute(self):
            return self.value

    def make(strategy):
        with strategy.scope():
            sums = rx.metrics.Sum("int64"), rx.metrics.Sum()
            return [*sums, rx.metrics.ConfusionMatrix(2), rx.metrics.Adapter(Largest(0.0))]

    count, total, confusion, largest = metrics = make(strategy)

    def step(i):
        count.update_state(2**30 + i)
        total.update_state(1.0)
        confusion.update_state(i % 2, 1)
        largest.update_state(Largest(-1.0 - i))

    total.update_state(2.0**25)
    for i in range(20):
        coordinator.schedule(strategy.run, args=(step, (i,)))
    coordinator.join()
    want = [20 * 2**30 + 190, 2**25 + 20, [[0, 10], [0, 10]], -1]
    assert [np.asarray(metric.result()).tolist() for metric in metrics] == want
    manager = rx.CheckpointManager(tmp_path, {"metrics": metrics})
    manager.save(1)
    manager.wait()
    restored = make(mirrored(2))
    rx.CheckpointManager(tmp_path, {"metrics": restored}).restore()
    assert [np.asarray(metric.result()).tolist() for metric in restored] == want

"""Length buckets and shared packs, across real processes."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def test_length_buckets_are_traced_once_wherever_they_fall(two_hosts):
    orders = [(1, 2, 3, 3), (3, 1, 1, 2), (2, 2, 3, 1)]

    def work(strategy):
        traces, found = [], []

        def step(x):
            traces.append(x.shape)
            return rx.compute_average_loss(x.sum(1)), x[:, 0]

        for order in orders:
            parts = [np.full((n, 4 - n), i, "f4") for i, n in enumerate(order)]
            x = strategy.distribute_values_from_function(
                lambda context, parts=parts: parts[context.replica_id_in_sync_group]
            )
            loss, rows = strategy.run(step, (x,))
            total, mean = strategy.reduce("sum", loss), strategy.reduce("mean", rows, axis=0)
            found.append((float(total), float(mean), len(traces)))
        return found

    for found in two_hosts(work):
        for (total, mean, traces), order in zip(found, orders, strict=True):
            ids = np.repeat(np.arange(4), order)
            assert total == pytest.approx(np.mean(ids * (4 - np.take(order, ids))))
            assert mean == pytest.approx(ids.mean())
            assert traces == found[0][2]


def test_one_host_alone_reads_and_drops_variables_of_a_shared_pack(two_hosts):
    def work(strategy):
        with strategy.scope():
            variables = [rx.Variable(np.float32([i])) for i in range(10)]
        kept = variables[:8]

        def adding(some):
            def step():
                replicas = rx.get_replica_context().all_reduce("sum", jnp.ones(1))
                for each in some:
                    each.assign_add(replicas)

            return step

        strategy.run(adding(variables))
        assert len({each._storage.shared_pack for each in variables} - {None}) == 1
        if jax.process_index() == 1:
            assert variables.pop().numpy() == [13]
            gc.collect()
        kept[3].assign([50])
        strategy.run(adding(kept[1:]))
        return [float(each.numpy()[0]) for each in kept]

    assert two_hosts(work) == [[4, 9, 10, 54, 12, 13, 14, 15]] * 2

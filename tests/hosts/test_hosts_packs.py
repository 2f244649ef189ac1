"""Packed Variables across real processes."""

import jax
import numpy as np

import replicax as rx


def test_one_host_alone_can_read_a_packed_variable(hosts):
    def work(strategy):
        with strategy.scope():
            v = rx.Variable([np.full((2, i), i, np.float32) for i in range(1, 10)])

        def step():
            v.assign_add(rx.get_replica_context().all_reduce("sum", v.value))

        read = []
        for _ in range(2):
            strategy.run(step)
            if jax.process_index() == 0:
                read.append([float(x[-1, -1]) for x in v.numpy()])
        return [*read, [float(x[0, 0]) for x in v.value]]

    first, second = ([i * (hosts.replicas + 1.0) ** n for i in range(1, 10)] for n in (1, 2))
    assert hosts(work) == [[first, second, second]] + [[second]] * (hosts.workers - 1)

"""What makes steps fast, across real processes."""

import contextlib
import os
import sys

import jax
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def test_one_host_alone_can_read_a_packed_variable(hosts):
    def work(strategy):
        with strategy.scope():
            v = rx.Variable([np.full((2, i), i, np.float32) for i in range(1, 10)])

        def step():
            v.assign_add(rx.get_replica_context().all_reduce("sum", v.value))

        read = []
        for _ in range(2):
            strategy.run(step)
            assert len(v._storage.buffers) == 1  # All nine arrays are in one pack.
            if jax.process_index() == 0:
                read.append([float(x[-1, -1]) for x in v.numpy()])
        return [*read, [float(x[0, 0]) for x in v.value]]

    first, second = ([i * (hosts.replicas + 1.0) ** n for i in range(1, 10)] for n in (1, 2))
    assert hosts(work) == [[first, second, second]] + [[second]] * (hosts.workers - 1)


@pytest.mark.skipif(sys.platform != "linux", reason="The scheduling policy is Linux's.")
def test_only_the_network_thread_gives_way(two_hosts):
    def work(strategy):
        policies = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                policies.append(os.sched_getscheduler(int(thread)))
        return os.sched_getscheduler(0), policies.count(os.SCHED_BATCH)

    assert two_hosts(work) == [(os.SCHED_OTHER, 1)] * 2

"""Tasks are killed here. The tests share a cluster, and each starts what the last one killed."""

import concurrent.futures
import ctypes
import os
import random
import signal
import time

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cluster_tools import first_time, on_each_worker, wait_until

import replicax as rx
from replicax.parameter_server.servers import Servers

pytestmark = pytest.mark.slow

TASKS = [("worker", 0), ("worker", 1), ("worker", 2), ("ps", 0), ("ps", 1)]


@pytest.fixture(scope="module")
def shared():
    with rx.local_cluster(workers=3, ps=2) as resolver:
        yield resolver


@pytest.fixture
def cluster(shared):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda task: shared.pid(*task) or shared.restart(*task), TASKS))
    return shared


def die_once(marker):
    if first_time(marker):
        os.kill(os.getpid(), signal.SIGKILL)


def die_once_while_writing(marker, moment):
    """Makes this worker's next write die once it has staged, or has committed on one server."""
    if not first_time(marker):
        return
    ask = Servers.ask

    def dying_ask(self, requests):
        if requests and requests[0].method == "commit":
            if moment == "committed":
                ask(self, [min(requests, key=lambda request: request.task)])
            os.kill(os.getpid(), signal.SIGKILL)
        return ask(self, requests)

    Servers.ask = dying_ask


def test_a_lost_workers_calls_run_elsewhere_and_it_gets_work_again(cluster, coordinator, tmp_path):
    pids = coordinator.create_per_worker_values(os.getpid)
    before = on_each_worker(coordinator, int, tmp_path, pids)

    def square(n):
        if n == 7:
            die_once(tmp_path / "died")
        return n * n

    assert sum(coordinator.fetch([coordinator.schedule(square, (n,)) for n in range(20)])) == 2470
    wait_until(lambda: not all(cluster.pid("worker", i) for i in range(3)))
    (lost,) = [i for i in range(3) if not cluster.pid("worker", i)]
    cluster.restart("worker", lost)
    after = on_each_worker(coordinator, int, tmp_path, pids)
    assert [old != new for old, new in zip(before, after)] == [i == lost for i in range(3)]


def test_writes_over_two_servers_are_applied_once_wherever_the_worker_dies(coordinator, tmp_path):
    strategy = coordinator.strategy
    with strategy.scope():
        first, second = rx.Variable(0), rx.Variable(0)
        table = rx.Variable(jnp.zeros(4), partitioner=rx.FixedShardsPartitioner(2))
        clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
        optimizer = rx.Optimizer(clipped, table)
    assert first.sharding != second.sharding

    def step():
        first.assign_add(1)
        optimizer.apply_gradients(jnp.full(4, 3.0))
        second.assign_add(1)

    def call(moment):
        die_once_while_writing(tmp_path / moment, moment)
        strategy.run(step)

    for calls, moment in enumerate(["staged", "committed"], start=1):
        coordinator.schedule(call, (moment,)).fetch()
        assert (int(first), int(second)) == (calls, calls)
        np.testing.assert_allclose(table.numpy(), -0.5 * calls)


def test_600_additions_leave_600_under_random_kills(cluster, coordinator):
    with coordinator.strategy.scope():
        counter = rx.Variable(0)
        spread = rx.Variable(jnp.zeros(2, int), partitioner=rx.FixedShardsPartitioner(2))

    def add():
        counter.assign_add(1)
        spread.assign_add([1, 1])

    for _ in range(150):
        coordinator.schedule(add)
    rng, restarts = random.Random(0), []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for victim in range(3):
            for _ in range(150):
                coordinator.schedule(add)
            moment = 150 * victim + rng.randrange(15, 90)
            wait_until(lambda moment=moment: int(counter) >= moment)
            restarts.append(pool.submit(cluster.restart, "worker", victim))
        coordinator.join()
    for restart in restarts:
        restart.result()
    assert int(counter) == 600
    assert spread.numpy().tolist() == [600, 600]


def test_a_worker_that_is_told_to_stop_fails_no_call(cluster, coordinator, tmp_path):
    with coordinator.strategy.scope():
        counter = rx.Variable(0)

    def add():
        if first_time(tmp_path / "stopped"):
            os.kill(os.getpid(), signal.SIGTERM)
            while True:
                counter.numpy()
        counter.assign_add(1)

    coordinator.fetch([coordinator.schedule(add) for _ in range(20)])
    assert int(counter) == 20
    wait_until(lambda: not all(cluster.pid("worker", i) for i in range(3)))


def test_an_epoch_covers_the_share_of_a_worker_that_dies(coordinator, tmp_path):
    with coordinator.strategy.scope():
        total = rx.Variable(0)

    def add(n):
        total.assign_add(n)
        if n == 140:
            die_once(tmp_path / "died")
        return n

    def share():
        start = 100 * rx.get_current_worker_index()
        return range(start, start + 100)

    assert coordinator.run_epoch(add, coordinator.create_per_worker_dataset(share)) == [*range(300)]
    assert int(total) == sum(range(300))


def test_a_frozen_worker_is_replaced_and_its_late_write_is_ignored(cluster, tmp_path):
    # Whatever the time-out, Dask drops no worker that has been silent for less than 5 s.
    with rx.ParameterServerStrategy(cluster, timeout=7.5) as strategy:
        coordinator = rx.ClusterCoordinator(strategy)
        with strategy.scope():
            counter = rx.Variable(0)

        def add():
            if first_time(tmp_path / "frozen"):
                (tmp_path / "pid").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            counter.assign_add(1)

        coordinator.schedule(add).fetch()
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
        assert len(set(on_each_worker(coordinator, os.getpid, tmp_path))) == 3
        assert int(counter) == 1


def test_a_call_that_holds_the_gil_raises_with_that_cause(cluster, tmp_path):
    def hold_the_gil():
        (tmp_path / str(os.getpid())).touch()
        ctypes.PyDLL(None).sleep(600)

    with rx.ParameterServerStrategy(cluster, timeout=7.5) as strategy:
        coordinator = rx.ClusterCoordinator(strategy)
        assert len(on_each_worker(coordinator, os.getpid, tmp_path)) == 3
        try:
            with pytest.raises(RuntimeError, match="2 workers stopped answering.*GIL"):
                coordinator.schedule(hold_the_gil).fetch()
        finally:
            held = [i for i in range(3) if (tmp_path / str(cluster.pid("worker", i))).exists()]
            for index in held:
                cluster.kill("worker", index)
    assert len(held) == 2


@pytest.mark.parametrize("index", [1, 0])
def test_a_lost_server_is_named_and_a_new_run_resumes(cluster, tmp_path, index):
    def start_run():
        strategy = rx.ParameterServerStrategy(cluster, rx.FixedShardsPartitioner(2), timeout=120)
        with strategy.scope():
            counts = rx.Variable(jnp.zeros(4))
        return (
            rx.ClusterCoordinator(strategy),
            counts,
            rx.CheckpointManager(tmp_path, {"c": counts}),
        )

    coordinator, counts, manager = start_run()
    coordinator.schedule(counts.assign_add, (np.arange(4),)).fetch()
    manager.save(1)
    manager.wait()
    pending = [coordinator.schedule(time.sleep, (0.5,)) for _ in range(200)]
    cluster.kill("ps", index)
    for blocked in (coordinator.join, pending[-1].fetch, counts.numpy):
        with pytest.raises(RuntimeError, match=f"ps {index} at"):
            blocked()

    cluster.restart("ps", index)
    coordinator, counts, manager = start_run()
    assert manager.restore() == 1
    assert coordinator.schedule(counts.numpy).fetch().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("index", [1, 0])
def test_a_frozen_server_is_named(cluster, index):
    with rx.ParameterServerStrategy(cluster, timeout=4) as strategy:
        with strategy.scope():
            spread = rx.Variable(jnp.zeros(2), partitioner=rx.FixedShardsPartitioner(2))
        os.kill(cluster.pid("ps", index), signal.SIGSTOP)
        try:
            with pytest.raises(RuntimeError, match=f"ps {index} at"):
                rx.ClusterCoordinator(strategy).schedule(spread.numpy).fetch()
        finally:
            os.kill(cluster.pid("ps", index), signal.SIGCONT)


def test_with_no_live_worker_join_names_them(cluster):
    with rx.ParameterServerStrategy(cluster, timeout=3) as strategy:
        coordinator = rx.ClusterCoordinator(strategy)
        assert coordinator.schedule(abs, (-1,)).fetch() == 1
        for index in range(3):
            cluster.kill("worker", index)
        coordinator.schedule(abs, (-1,))
        with pytest.raises(RuntimeError, match="No worker is alive.*worker 0, worker 1, worker 2"):
            coordinator.join()

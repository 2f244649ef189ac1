import gc
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
from cluster_tools import elements_by_server, on_each_server, on_each_worker, wait_until
from jax import lax
from scatters import START, after_each_scatter, scatter_in_every_way
from tools import assert_close, variable

import replicax as rx
from replicax.parameter_server.servers import Servers

pytestmark = pytest.mark.slow

TABLE = np.arange(26, dtype=np.float32).reshape(13, 2)


def run(coordinator, step, *args):
    return coordinator.schedule(coordinator.strategy.run, (step, args)).fetch()


def with_traffic(fn, *args):
    """On a worker: the result of `fn`, and the bytes that it sent to and got from the servers."""
    ask, nbytes = Servers.ask, 0

    def counting_ask(self, requests):
        nonlocal nbytes
        answers = ask(self, requests)
        nbytes += len(pickle.dumps((requests, answers)))
        return answers

    Servers.ask = counting_ask
    try:
        return fn(*args), nbytes
    finally:
        Servers.ask = ask


def test_variables_are_placed_by_size_and_freed_when_dropped(strategy):
    with strategy.scope():
        variables = [rx.Variable(jnp.zeros(size)) for size in (1000, 10, 1000, 10)]
    assert elements_by_server(strategy) == [1010, 1010]
    assert [v.sharding for v in variables] == [("ps 0",), ("ps 1",), ("ps 1",), ("ps 0",)]
    del variables[:3]
    gc.collect()
    wait_until(lambda: elements_by_server(strategy) == [10, 0])


def test_colocation(strategy):
    with strategy.scope():
        first = rx.Variable(jnp.zeros(100))
        with strategy.extended.colocate_vars_with(first):
            assert rx.Variable(0.0).sharding == first.sharding
    assert strategy.extended.variable_created_in_scope(first)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sharded_table_reads_like_the_dense_one(coordinator, axis):
    strategy, count = coordinator.strategy, [5, 2][axis]
    with strategy.scope():
        table = rx.Variable(TABLE, partitioner=rx.fixed_size_partitioner(count, axis))
    sizes = [[3, 3, 3, 2, 2], [1, 1]][axis]
    assert [shard.shape[axis] for shard in table.shards] == sizes
    assert sum(on_each_server(strategy, lambda store: len(store.sizes()))) == count
    assert (table.shape, len(table), table.ndim) == ((13, 2), 13, 2)

    def read(ids):
        return rx.embedding_lookup(table, ids), table[-4], table[2:10, 1], jnp.mean(table)

    ids = np.array([[12, 0, 8], [9, 9, 3]])
    want = TABLE[ids], TABLE[-4], TABLE[2:10, 1], TABLE.mean()
    for got in (read(ids), coordinator.schedule(read, (ids,)).fetch(), run(coordinator, read, ids)):
        jax.tree.map(np.testing.assert_array_equal, got, want)
    assert run(coordinator, read, np.zeros(0, int))[0].shape == (0, 2)


def test_each_shard_is_initialised_on_its_server(cluster, strategy):
    watched = [psutil.Process(cluster.pid("ps", index)) for index in range(2)] + [psutil.Process()]
    halves, key = rx.FixedShardsPartitioner(2), jax.random.key(3)

    def make(rows):
        with strategy.scope():
            table = rx.Variable(lambda: jax.random.uniform(key, (rows, 16)), partitioner=halves)
        return table, np.array([process.memory_info().rss for process in watched])

    small, before = make(101)
    np.testing.assert_array_equal(small.numpy(), jax.random.uniform(key, (101, 16)))
    large, after = make(4_000_000)  # 256 MB.
    assert np.all(after - before < [230e6, 230e6, 80e6])
    np.testing.assert_array_equal(large[:101], small.value)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_checkpoint_moves_a_table_in_blocks(strategy, tmp_path, monkeypatch, axis):
    want = np.random.default_rng(0).random((100_003, 31), np.float32)  # 12 MB.
    with strategy.scope():
        table = rx.Variable(want, partitioner=rx.fixed_size_partitioner(2, axis))
        shapes = jax.ShapeDtypeStruct(want.shape, want.dtype)
        empty = rx.Variable(shapes, partitioner=rx.fixed_size_partitioner(3, 1 - axis))
    ask, sizes = Servers.ask, []

    def measuring_ask(*args):
        answers = ask(*args)
        sizes.append(len(pickle.dumps((args[1:], answers))))
        return answers

    with monkeypatch.context() as patch:
        patch.setattr(Servers, "ask", measuring_ask)
        manager = rx.CheckpointManager(tmp_path, {"table": table})
        manager.save(1)
        manager.wait()
        rx.CheckpointManager(tmp_path, {"table": empty}).restore()
    assert max(sizes) < 1.1e6
    np.testing.assert_array_equal(empty.numpy(), want)
    wait_until(lambda: sum(elements_by_server(strategy)) == 2 * want.size)  # No copy remains.


def test_only_the_rows_asked_for_travel(coordinator):
    strategy = coordinator.strategy
    with strategy.scope():
        table = rx.Variable(jnp.ones((100_000, 8)), partitioner=rx.FixedShardsPartitioner(3))
        optimizer = rx.Optimizer(optax.sgd(0.5), table)

    def step(ids):
        rows = rx.embedding_lookup(table, ids)
        optimizer.apply_gradients(rx.IndexedSlices(rows, ids))
        return rx.embedding_lookup(table, ids).sum()

    ids = np.arange(0, 100_000, 1000)
    total, nbytes = coordinator.schedule(with_traffic, (strategy.run, step, (ids,))).fetch()
    assert total == 400
    assert nbytes < 20_000  # The rows are 3,200 bytes, and the table a thousand times that.


def test_additions_from_two_workers_are_atomic(coordinator, tmp_path):
    strategy = coordinator.strategy
    with strategy.scope():
        state = rx.Variable({"n": 0, "x": jnp.zeros(5)}, partitioner=rx.FixedShardsPartitioner(2))

    def step():
        state.assign_add({"n": 3, "x": jnp.full(5, 2.0)})
        state.assign_sub({"n": 1, "x": jnp.ones(5)})

    on_each_worker(coordinator, lambda: [strategy.run(step) for _ in range(40)], tmp_path)
    assert state.numpy()["n"] == 160
    assert state.numpy()["x"].tolist() == [80] * 5


def test_a_step_sees_its_own_writes_under_control_flow(coordinator):
    with coordinator.strategy.scope():
        count = rx.Variable(0)
        table = rx.Variable(TABLE, partitioner=rx.FixedShardsPartitioner(2))

    def add_if_odd(_, n):
        lax.cond(n % 2, lambda: count.assign_add(n).value, lambda: count.value)
        return None, count.value

    def step():
        history = lax.scan(jax.jit(add_if_odd), None, jnp.arange(6))[1]
        table.assign_add(jnp.ones((13, 2)))
        rows = jax.vmap(lambda i: rx.embedding_lookup(table, i))(jnp.array([12, 1]))
        return history, rows, jax.grad(lambda x: x * count.assign_add(1).value)(1.0)

    history, rows, gradient = run(coordinator, step)
    assert history.tolist() == [0, 1, 1, 4, 4, 9]
    np.testing.assert_array_equal(rows, TABLE[[12, 1]] + 1)
    assert gradient == int(count) == 10


def test_a_step_is_compiled_once_on_each_worker(coordinator, tmp_path):
    strategy = coordinator.strategy
    with strategy.scope():
        total = rx.Variable(0.0, synchronization="on_read", aggregation="sum")

    def step(x):
        with open(tmp_path / "traces", "a") as file:
            print(os.getpid(), file=file)
        total.assign_add(rx.get_replica_context().all_reduce("sum", x))
        return x

    @rx.function
    def outer(x):
        return strategy.reduce("sum", strategy.run(step, (x,)), axis=None)

    assert sum(coordinator.fetch([coordinator.schedule(outer, (1.0,)) for _ in range(60)])) == 60
    assert float(total) == 60
    traces = (tmp_path / "traces").read_text().split()
    assert len(traces) == len(set(traces))


def test_every_dtype_and_random_keys_keep_their_bits(coordinator):
    value = {
        "bfloat16": jnp.array([1.5, -0.0, jnp.nan], jnp.bfloat16),
        "bool": jnp.array([True, False, True]),
        "empty": jnp.zeros((0, 3)),
        "key": jax.random.split(jax.random.key(4), 3),
    }
    with coordinator.strategy.scope():
        source = rx.Variable(value, partitioner=rx.FixedShardsPartitioner(2))
        target = rx.Variable(jax.eval_shape(lambda: value))
    with pytest.raises(RuntimeError, match="no value yet"):
        target.numpy()
    run(coordinator, lambda: target.assign(source.value).shape)
    got = target.value
    assert jnp.all(got.pop("key") == value["key"])
    for name, array in got.items():
        assert (array.dtype, array.tobytes()) == (value[name].dtype, value[name].tobytes())


def test_a_step_that_fails_writes_nothing_more(coordinator):
    with coordinator.strategy.scope():
        count, table = rx.Variable(0), rx.Variable(TABLE, name="table")

    def step(ids):
        rows = rx.embedding_lookup(table, ids)
        count.assign_add(1)
        return rows

    def wrong_shape():
        count.assign_add(1)
        table.assign(jnp.zeros(3))

    for wrong in (13, -1):
        with pytest.raises(ValueError, match=f"'table' include {wrong}, which is out of range"):
            run(coordinator, step, np.array([0, wrong]))
    with pytest.raises(ValueError, match="has shape"):
        run(coordinator, wrong_shape)
    assert int(count) == 0
    np.testing.assert_array_equal(run(coordinator, step, np.array([0, 12])), TABLE[[0, 12]])


def test_variables_in_the_wrong_place(cluster, coordinator):
    local = rx.Variable(0)
    with pytest.raises(ValueError, match=r"inside `with strategy.scope\(\)"):
        coordinator.schedule(local.assign_add, (1,))
    with pytest.raises(RuntimeError, match="must be made on the coordinator"):
        coordinator.schedule(rx.Variable, (0,)).fetch()
    with rx.ParameterServerStrategy(cluster) as other, other.scope():
        foreign = rx.Variable(0)
        with pytest.raises(ValueError, match="another ParameterServerStrategy"):
            coordinator.schedule(lambda: foreign.value)
        with pytest.raises(RuntimeError, match="outside replicax"):
            jax.jit(lambda: foreign.value)()


def test_no_cached_function_keeps_a_dropped_variable_on_its_server(strategy, coordinator):
    with strategy.scope():
        table = rx.Variable(jnp.ones(1000))

    def total():
        return table.value.sum()

    calls = [total, lambda: table.value.max()]
    assert coordinator.fetch([coordinator.schedule(fn) for fn in calls]) == [1000, 1]
    table = None
    gc.collect()
    wait_until(lambda: sum(elements_by_server(strategy)) == 0, 20)


@pytest.mark.parametrize("fetches", [False, True])
def test_a_reported_error_keeps_no_variable_on_its_server(strategy, coordinator, fetches):
    def trial():
        table = variable(strategy, jnp.ones(1000))
        result = coordinator.schedule(lambda: len(table.value) / 0)
        result.fetch() if fetches else coordinator.join()

    with pytest.raises(ZeroDivisionError):
        trial()
    gc.collect()
    wait_until(lambda: sum(elements_by_server(strategy)) == 0, 20)


def test_scatters_on_the_servers_match_a_loop(strategy):
    for partitioner in (None, rx.FixedShardsPartitioner(3), lambda shape, dtype, axis=0: [1, 2]):
        v = variable(strategy, START, partitioner=partitioner)
        assert_close(scatter_in_every_way(v, v.numpy), after_each_scatter())
    whole = variable(strategy, [-7, 7]).scatter_div(rx.IndexedSlices(2, [0, 1]))
    assert whole.scatter_add(rx.IndexedSlices([], [])).numpy().tolist() == [-3, 3]
    with pytest.raises(IndexError, match="out of range"):
        v[5]


def test_workers_scatter_into_a_table_that_does_not_travel(strategy, coordinator):
    table = variable(strategy, np.zeros((20_000, 4)), partitioner=rx.FixedShardsPartitioner(2))

    def step(ids):
        table.scatter_add(rx.IndexedSlices(1.0, ids))
        return rx.embedding_lookup(table, ids)

    ids = np.array([19_999, 3, 3])
    calls = [coordinator.schedule(with_traffic, (strategy.run, step, (ids,))) for _ in range(4)]
    for rows, nbytes in coordinator.fetch(calls):
        assert rows[1, 0] >= 2 and nbytes < 10_000
    assert (table[3][0], table[-1][0], table.numpy().sum()) == (8, 4, 48)
    coordinator.schedule(strategy.run, (step, (np.array([0, 1, 20_000]),)))
    with pytest.raises(IndexError, match="index 20000 is out of range"):
        coordinator.join()
    assert table.numpy().sum() == 48

"""Values, Variables and collectives across real processes."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cluster_tools import wait_until
from jax.sharding import NamedSharding, PartitionSpec

import replicax as rx

pytestmark = pytest.mark.slow


def replica_ids(strategy):
    return strategy.distribute_values_from_function(lambda c: c.replica_id_in_sync_group)


def test_every_host_gets_whole_results_and_its_own_parts(two_hosts):
    def work(strategy):
        ids = replica_ids(strategy)
        squares = strategy.run(lambda x, offset: x * x + offset, args=(ids, 1))
        total = strategy.reduce("sum", squares, axis=None)
        again = strategy.run(lambda x: x, args=(total,))
        ragged = strategy.distribute_values_from_function(
            lambda c: [[1, 2], [3], [], []][c.replica_id_in_sync_group]
        )
        return {
            "total": int(total),
            "again": int(strategy.reduce("max", again, axis=None)),
            "rows": np.asarray(strategy.gather(ragged, axis=0)).tolist(),
            "dtype": ragged.dtype.name,
            "own": [int(x) for x in strategy.local_results(squares)],
            "chief": strategy.extended.should_checkpoint,
        }

    whole = {"total": 18, "again": 18, "rows": [1, 2, 3], "dtype": "int32"}
    assert two_hosts(work) == [
        whole | {"own": [1, 2], "chief": True},
        whole | {"own": [5, 10], "chief": False},
    ]


def test_variables_start_from_the_chiefs_value(two_hosts):
    def work(strategy):
        host = jax.process_index()
        outside = rx.Variable(7.0 + host)
        with strategy.scope():
            tree = rx.Variable({"w": np.float32([-0.0, np.nan]) + host, "on": np.bool_(not host)})
            split = rx.FixedShardsPartitioner(4)
            sharded = rx.Variable(jnp.arange(8) * (host + 1), partitioner=split)
            drawn = rx.Variable(
                lambda: jax.random.normal(jax.random.key(host), (6,)), partitioner=split
            )
            keys = rx.KeyStream(host)
        seen = strategy.run(lambda: jnp.stack([outside.value, sharded.value.sum()])[None])
        outside.assign_add(1.0)
        values = [*tree.numpy().values(), sharded.value, drawn.numpy(), outside.value]
        values += [jax.random.key_data(keys.next()), strategy.gather(seen, axis=0)]
        return [np.asarray(x) for x in values]

    key = jax.random.key_data(rx.KeyStream(0).next())
    drawn = jax.random.normal(jax.random.key(0), (6,))
    for found in two_hosts(work):
        expected = [True, [0, np.nan], np.arange(8), drawn, 8, key, [[7, 28]] * 4]
        for got, want in zip(found, expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_value_that_one_host_holds_outlives_the_next_step(two_hosts):
    def work(strategy):
        with strategy.scope():
            state = rx.Variable({"count": 1, "key": jax.random.key(0)})
        before = state.value if jax.process_index() == 0 else None
        strategy.run(lambda: state.assign({"count": 2, "key": jax.random.key(1)}))
        return before and int(before["count"]), int(state.numpy()["count"])

    assert two_hosts(work) == [(1, 2), (None, 2)]


def test_sharded_and_sync_on_read_variables(hosts):
    table = np.arange(26, dtype=np.float32).reshape(13, 2)

    def work(strategy):
        with strategy.scope():
            count = rx.Variable(0, synchronization="on_read", aggregation="sum")
            rows = rx.Variable(table, partitioner=rx.FixedShardsPartitioner(5))
        count.assign(7)
        strategy.run(lambda: count.assign_add(1))
        rows.assign_add(table)
        held = sum(part.size for part in strategy.local_results(rows))
        found = rx.embedding_lookup(rows, np.array([0, 12]))
        return int(count), held, [np.asarray(x) for x in (rows.value, rows.shards[4], found)]

    results = hosts(work)
    assert sum(held for _, held, _ in results) == table.size
    for count, _, found in results:
        assert count == 7 + hosts.replicas
        for got, want in zip(found, (table, table[11:], table[[0, 12]])):
            np.testing.assert_array_equal(got, 2 * want)


def test_a_function_and_a_one_host_strategy_beside_the_job(two_hosts):
    def work(strategy):
        with strategy.scope():
            total = rx.Variable(0)

        @rx.function
        def add(ids):
            total.assign_add(strategy.reduce("sum", strategy.run(lambda x: x + 1, (ids,))))

        add(replica_ids(strategy))
        if strategy.extended.should_save_summary:  # Alone, as in an evaluation.
            local = rx.MirroredStrategy()
            with local.scope():
                copy = rx.Variable(total.value)
            return int(local.reduce("sum", local.run(lambda x: x + copy, (total.value,))))

    assert two_hosts(work) == [40, None]


def test_a_second_strategy_on_a_mesh_with_a_model_axis(two_hosts):
    w, x = np.arange(8, dtype=np.float32).reshape(2, 4), np.float32([[1, 2], [3, 4], [5, 6]])

    def work(_):
        devices = np.array(jax.devices()).reshape(2, 2).T  # The model axis spans the hosts.
        strategy = rx.MultiWorkerMirroredStrategy(
            mesh=lambda: jax.sharding.Mesh(devices, ("data", "model")), axis_name="data"
        )
        sharding = NamedSharding(strategy.mesh, PartitionSpec(None, "model"))
        with strategy.scope():
            weights = rx.Variable(jax.make_array_from_callback(w.shape, sharding, w.__getitem__))
        (batch,) = strategy.distribute_dataset([x])
        y = strategy.gather(strategy.run(lambda x: x @ weights.value, (batch,)), axis=0)
        with pytest.raises(ValueError, match=r"no device of the processes \[1\]"):
            rx.MultiWorkerMirroredStrategy(mesh=jax.sharding.Mesh(jax.devices()[:2], ("x",)))
        return np.asarray(y), weights.numpy(), weights.value.addressable_shards[0].data.shape

    for y, weights, held in two_hosts(work):
        np.testing.assert_array_equal(y, x @ w)
        np.testing.assert_array_equal(weights, w)
        assert held == (2, 2)


def test_the_same_keys_in_another_order_work(two_hosts):
    def work(strategy):
        ids = replica_ids(strategy)
        pairs = [("a", ids), ("b", strategy.run(lambda x: 10 * x, (ids,)))]
        pairs = pairs[::-1] if jax.process_index() else pairs
        sums = [strategy.reduce("sum", cls(pairs)) for cls in (dict, collections.OrderedDict)]
        return [{key: int(x) for key, x in each.items()} for each in sums]

    assert two_hosts(work) == [[{"a": 6, "b": 60}] * 2] * 2


def test_collectives_between_processes(three_hosts):
    ops = rx.collective_ops

    def work(_):
        host = jax.process_index()
        x = np.float32([host + 1, np.nan if host == 2 else 0])
        if host == 1:
            sent = ops.broadcast_send(np.float32([-0.0, 5]), (2,), np.float32, 3, 1, 4)
        else:
            sent = ops.broadcast_recv((2,), np.float32, 3, 1, 4)
        with pytest.raises(ValueError, match="no sender"):
            ops.broadcast_recv((), np.int32, 3, 1, 5)
        with pytest.raises(ValueError, match=r"senders \[0, 1, 2\]"):
            ops.broadcast_send(1, (), np.int32, 3, 1, 5)
        with pytest.raises(ValueError, match="group_size=2 does not divide this job's 3"):
            ops.all_reduce(x, 2, 1, 1)
        with pytest.raises(ValueError, match=r"\[1, 0\], and process 1 with \[1, 1\]"):
            ops.all_reduce(x, 3, 1, host)
        with pytest.raises(RuntimeError, match=r"(?s)float32\[1\].*float32\[2\]"):
            ops.all_reduce(x[: 1 + bool(host)], 3, 1, 1)
        with pytest.raises(RuntimeError, match=r"(?s)'a'.*'b'"):
            ops.all_reduce({"b" if host else "a": 1}, 3, 1, 1)
        assert ops.all_reduce({"a": host, "b": 2}, 3, 1, 1) == {"a": 3, "b": 6}
        results = [
            ops.all_reduce(x, 3, 1, 1, "Add", "Div"),
            ops.all_reduce(x, 3, 1, 2, "Max"),
            ops.all_reduce(host + 2, 3, 1, 2, "Mul", "Div"),
            ops.all_reduce(host, 1, host, 2),
            ops.all_gather(np.full(host, host), 3, 1, 3),
            np.signbit(sent),
            sent,
        ]
        return [np.asarray(result) for result in results]

    for host, found in enumerate(three_hosts(work)):
        expected = [[2, np.nan], [3, np.nan], 8, host, [1, 2, 2], [True, False], [0, 5]]
        for got, want in zip(found, expected, strict=True):
            np.testing.assert_array_equal(got, want)


def test_a_collective_spreads_over_each_hosts_devices(two_hosts):
    def work(_):
        host, ops = jax.process_index(), rx.collective_ops
        rows = np.arange(3 * (host + 1), dtype=np.int32).reshape(-1, 3) + 10 * host
        keys = ops.all_gather(jax.random.split(jax.random.key(host), 1), 2, 1, 1)
        assert keys[1] == jax.random.split(jax.random.key(1), 1)[0]
        return ops.all_reduce(rows[0], 2, 1, 1).tolist(), ops.all_gather(rows, 2, 1, 1).tolist()

    assert two_hosts(work) == [([10, 12, 14], [[0, 1, 2], [10, 11, 12], [13, 14, 15]])] * 2


def test_a_late_process_is_named_on_all_and_the_job_goes_on(three_hosts, tmp_path):
    def work(_):
        host = jax.process_index()
        if host == 2:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        with pytest.raises(TimeoutError, match="before worker 2 came"):
            rx.collective_ops.all_reduce(1, 3, 1, 1, timeout=1 if host == 1 else 0)
        (tmp_path / str(host)).touch()
        return int(rx.collective_ops.all_reduce(host, 3, 1, 1, timeout=60))

    assert three_hosts(work) == [3] * 3


def test_hosts_of_one_device_reduce_their_plain_values(three_hosts):
    def work(strategy):
        own = jax.process_index() + 1.0
        total = strategy.reduce("SUM", own, axis=None)
        with pytest.raises(ValueError, match="only once"):
            strategy.reduce("SUM", total, axis=None)
        return float(total), float(strategy.reduce("mean", np.full(int(own), own), axis=0))

    assert three_hosts(work) == [(6, pytest.approx(14 / 6))] * 3

import dataclasses
import gc
import subprocess
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tools import local, mirrored, per_replica, replica_id, variable

import replicax as rx


def test_ids_follow_the_device_list_in_any_spelling():
    strategy = rx.MirroredStrategy(["/cpu:3", "/device:CPU:0", jax.devices()[5], "CPU:1"])
    ids = strategy.local_results(strategy.run(replica_id))
    assert [(int(x), x.device.id) for x in ids] == [(0, 3), (1, 0), (2, 5), (3, 1)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rx.MirroredStrategy(["CPU:8"]), ValueError, "CPU:7"),
        (lambda: rx.OneDeviceStrategy("GPU:0"), ValueError, "Unknown device"),
        (lambda: rx.MirroredStrategy(["CPU:0", "/cpu:0"]), ValueError, "repeats CPU:0"),
        (lambda: rx.MirroredStrategy([]), ValueError, "empty"),
        (lambda: rx.MirroredStrategy("CPU:0"), TypeError, "list"),
        (lambda: rx.MirroredStrategy(cross_device_ops=3), TypeError, "NcclAllReduce"),
        (lambda: rx.MirroredStrategy(variable_partitioner=4), TypeError, "partitioner"),
        (lambda: rx.Strategy(), TypeError, "MirroredStrategy"),
        (lambda: rx.set_cpu_device_count(3), RuntimeError, "restart"),
        (lambda: mirrored(2).run(3), TypeError, "function"),
        (lambda: mirrored(2).run(len, (iter([1]),)), TypeError, r"next\(iterator\)"),
        (lambda: mirrored(2).run(abs, (mirrored(3).run(replica_id),)), ValueError, "another"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.slow
def test_importing_starts_no_backend_and_loads_no_heavy_dependency():
    code = """
import sys, replicax as rx
rx.get_strategy(), rx.get_replica_context().num_replicas_in_sync
assert not {"optax", "orbax", "distributed", "google.protobuf"} & set(sys.modules)
rx.set_cpu_device_count(3)
print(rx.MirroredStrategy().num_replicas_in_sync)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "3"


def test_numbers_are_traced_and_other_arguments_are_static():
    @dataclasses.dataclass(frozen=True)
    class Config:
        power: int

    strategy, traces = mirrored(2), []

    def step(x, negate, config):
        traces.append(1)
        return (-x if negate else x) ** config.power

    calls = [(2, False, 1), (3, False, 1), (3, True, 1), (3, True, 2), (4, True, 2)]
    got = [local(strategy, strategy.run(step, (x, flag, Config(n))))[0] for x, flag, n in calls]
    assert (got, len(traces)) == ([2, 3, -3, 9, 16], 3)


def test_retracing_warns_once_and_says_why():
    strategy = mirrored(2)
    with pytest.warns(UserWarning, match="new function object") as caught:
        for _ in range(7):
            strategy.run(lambda: None)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match=r"args\[0\] was float32\[8\] and is now float32\[9\]"):
        for n in range(10):
            strategy.run(len, (np.zeros(n, "f4"),))


def test_a_step_sees_a_variable_that_was_made_anew_and_frees_the_old():
    strategy = mirrored(2)

    def step():
        return v.value[0]

    for size in (1231, 1232):
        v = variable(strategy, np.full(size, size))
        assert local(strategy, strategy.run(step)) == [size] * 2
    gc.collect()
    assert not [x for x in jax.live_arrays() if x.shape == (1231,)]


def test_set_strategy_belongs_to_the_thread_and_not_to_a_scope():
    strategy, seen = mirrored(2), []
    rx.set_strategy(strategy)
    try:
        assert rx.get_strategy() is strategy and rx.in_cross_replica_context()
        assert strategy.extended.variable_created_in_scope(rx.Variable(0))
        thread = threading.Thread(target=lambda: seen.append(rx.has_strategy()))
        thread.start()
        thread.join()
        with strategy.scope(), pytest.raises(RuntimeError, match="inside a scope"):
            rx.set_strategy(None)
        with pytest.raises(RuntimeError, match=r"set_strategy\(None\)"):
            mirrored(3).run(replica_id)
    finally:
        rx.set_strategy(None)
    assert seen == [False] and not rx.has_strategy()


def test_a_saved_or_missing_replica_context_raises():
    strategy, saved = mirrored(2), []
    strategy.run(lambda: saved.append(rx.require_replica_context(rx.get_replica_context())))
    with pytest.raises(RuntimeError, match="instead of saving it"):
        strategy.run(lambda: saved[0].all_reduce("sum", 1))
    with strategy.scope(), pytest.raises(RuntimeError, match="strategy.run"):
        rx.require_replica_context()


def test_update_has_a_device_and_reaches_each_copy_of_a_sync_on_read_variable():
    strategy = mirrored(2)
    v = variable(strategy, 1, synchronization="on_read", aggregation="sum")
    x = per_replica(strategy, [10, 20])
    assert strategy.extended.update(v, lambda v, x: v.assign_add(x), (x,)) is v
    assert (local(strategy, v), int(strategy.reduce("max", v, None))) == ([11, 21], 21)
    w = variable(strategy, 1)
    assert strategy.extended.update(w, lambda _: rx.get_update_device()) == jax.devices()[0]
    with pytest.raises(ValueError, match="reduce_to"):
        strategy.extended.update(w, rx.Variable.assign, (x,))
    with rx.UpdateContext("CPU:1"):
        assert rx.get_update_device() == "CPU:1"
    assert rx.get_update_device() is None


def test_broadcast_to_and_colocation():
    strategy = mirrored(3)
    v = variable(strategy, 1)
    copies = strategy.local_results(strategy.extended.broadcast_to(7, ["CPU:4", "CPU:2"]))
    assert [(int(x), x.device.id) for x in copies] == [(7, 4), (7, 2)]
    with strategy.scope(), strategy.extended.colocate_vars_with(v):
        assert rx.Variable(0).sharding == v.sharding
    with strategy.scope(), pytest.raises(ValueError, match="of this strategy"):
        strategy.extended.colocate_vars_with(1)


def test_function_compiles_runs_reductions_and_writes_once():
    strategy, traces = mirrored(3), []
    total = variable(strategy, 0.0)
    seen = variable(strategy, 0, synchronization="on_read", aggregation="sum")

    @rx.function
    def accumulate(x):
        traces.append(1)
        strategy.run(lambda x: seen.assign_add(len(x)), (x,))
        squares = strategy.run(jnp.square, (x,))
        jax.lax.fori_loop(
            0, 2, lambda *_: total.assign_add(strategy.reduce("sum", squares, 0)).value, 0.0
        )
        return strategy.gather(squares, 0), seen.value

    for batch in strategy.distribute_dataset([np.float32([1, 2, 3, 4])] * 2):
        squares, count = accumulate(batch)
    assert (squares.tolist(), int(count), float(total), len(traces)) == ([1, 4, 9, 16], 8, 120, 1)


def test_function_advances_an_iterator_on_each_call():
    strategy = mirrored(2)

    @rx.function
    def two_steps(iterator):
        return [strategy.reduce("sum", next(iterator), 0) for _ in range(2)]

    iterator = iter(strategy.distribute_dataset([np.full(2, i) for i in range(6)]))
    assert [int(x) for _ in range(3) for x in two_steps(iterator)] == [0, 2, 4, 6, 8, 10]
    with pytest.raises(StopIteration):
        two_steps(iterator)
    closed_over = iter(strategy.distribute_dataset([np.ones(2)] * 2))
    with pytest.raises((RuntimeError, TypeError), match="next"):
        rx.function(lambda: next(closed_over))()


def test_v1_views():
    v1 = rx.compat.StrategyV1(mirrored(2))
    rows = v1.experimental_make_numpy_dataset({"x": np.arange(5)})
    iterator = v1.make_dataset_iterator(rows.batch(4).repeat(2))
    for _ in range(2):
        iterator.initialize()
        out = v1.group(v1.experimental_run(lambda batch: batch["x"].sum(), iterator))
        assert [int(x) for x in v1.unwrap(out)] == [1, 5]
    steps = variable(v1, 0, aggregation="sum")
    extended = v1.extended
    assert isinstance(extended, rx.compat.StrategyExtendedV2)

    def step(context, batch):
        extended.update_non_slot(extended.non_slot_devices([steps]), steps.assign_add, (1,))
        context.set_last_step_output("sum", v1.run(jnp.sum, (batch,)), "sum")

    iterator = v1.make_input_fn_iterator(lambda _: [np.full(2, i) for i in range(8)])
    with warnings.catch_warnings(action="error"):
        context = extended.experimental_run_steps_on_iterator(step, iterator, 3)
    assert (int(steps), int(context.last_step_outputs["sum"])) == (3, 18)
    assert local(v1, iterator.get_next()) == [[6, 6], [7, 7]]


def test_a_value_function_may_give_keys():
    strategy = mirrored(3)
    keys = strategy.distribute_values_from_function(
        lambda context: jax.random.key(context.replica_id_in_sync_group)
    )
    want = [int(jax.random.bits(jax.random.key(i))) for i in range(3)]
    assert local(strategy, strategy.run(jax.random.bits, (keys,))) == want


@pytest.mark.parametrize("use", [jnp.asarray, np.mean, lambda x: jnp.ones(()) * x])
def test_a_per_replica_used_as_an_array_points_to_reduce(use):
    with pytest.raises(TypeError, match="strategy.reduce"):
        use(per_replica(mirrored(2), [1.0, 2.0]))


def test_a_function_may_take_as_many_batches_as_an_argument_says():
    strategy = mirrored(2)
    iterator = iter(strategy.distribute_dataset([np.full(2, i) for i in range(9)]))

    @rx.function
    def means(iterator, steps):
        return [strategy.reduce("mean", next(iterator), axis=0) for _ in range(steps)]

    taken = [[int(x) for x in means(iterator, steps)] for steps in (2, 2, 1, 3)]
    assert taken == [[0, 1], [2, 3], [4], [5, 6, 7]]


def test_a_function_that_cannot_be_traced_takes_no_batch():
    strategy = mirrored(2)
    iterator = iter(strategy.distribute_dataset([np.full(2, i) for i in range(3)]))
    on_host = rx.function(lambda it: np.asarray(strategy.gather(next(it), axis=0)))
    assert on_host(iterator).tolist() == [0, 0]
    with pytest.raises(jax.errors.TracerArrayConversionError):
        on_host(iterator)
    assert local(strategy, next(iterator)) == [[1], [1]]


def test_values_can_be_distributed_inside_a_function():
    strategy = mirrored(3)

    def ragged():
        return strategy.distribute_values_from_function(
            lambda context: np.arange(context.replica_id_in_sync_group)
        )

    assert local(strategy, rx.function(ragged)()) == [[], [0], [0, 1]]
    total = rx.function(lambda: strategy.reduce("sum", strategy.run(jnp.size, (ragged(),)), None))
    assert total() == 3
    from_array = rx.function(lambda x: rx.PerReplica.from_array(x, strategy))
    ids = from_array(np.arange(3))
    assert local(strategy, ids) == local(strategy, rx.function(lambda: ids)()) == [0, 1, 2]


def test_a_merge_function_can_give_each_replica_its_own_value():
    def merge(strategy, ids):
        tens = strategy.distribute_values_from_function(lambda c: 10 * c.replica_id_in_sync_group)
        return tens, rx.PerReplica(strategy.local_results(ids)[::-1])

    strategy = mirrored(2)
    result = strategy.run(lambda: rx.get_replica_context().merge_call(merge, (replica_id(),)))
    assert local(strategy, result) == [(0, 1), (10, 0)]


def test_a_function_returns_copies_on_devices_that_are_no_replicas():
    strategy, other = mirrored(2), jax.devices()[3]
    total = rx.function(lambda: strategy.extended.reduce_to("sum", strategy.run(replica_id), other))
    assert [(int(x), x.device) for x in strategy.local_results(total())] == [(1, other)]


def test_a_merge_function_sees_the_true_rows_of_each_replica():
    def step(x):
        return rx.get_replica_context().merge_call(lambda s, x: s.local_results(x), (x,))

    strategy = mirrored(3)
    (batch,) = strategy.distribute_dataset([np.arange(2)])
    assert local(strategy, strategy.run(step, (batch,))) == [([0], [1], [])] * 3

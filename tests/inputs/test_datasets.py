"""Which rows reach which replica, from which kinds of source."""

import collections
import types

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tools import mirrored

import replicax as rx

Pair = collections.namedtuple("Pair", "x y")


def in_batches(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def by_replica(strategy, dataset):
    return [[rows.tolist() for rows in strategy.local_results(batch)] for batch in dataset]


def gathered(strategy, dataset):
    return [row for batch in dataset for row in strategy.gather(batch, axis=0).tolist()]


@pytest.mark.parametrize("replicas, size, rows", [(3, 6, 10), (2, 4, 7), (2, 4, 8), (2, 4, 9)])
def test_each_row_comes_once_in_each_epoch(replicas, size, rows):
    strategy = mirrored(replicas)
    dataset = strategy.distribute_dataset(in_batches(np.arange(rows), size))
    assert gathered(strategy, dataset) == gathered(strategy, dataset) == list(range(rows))
    assert len(dataset) == -(-rows // size)


def test_rows_are_dealt_in_order_and_evenly():
    strategy = mirrored(4)
    dataset = strategy.distribute_dataset([np.arange(5), np.arange(2), np.arange(0)])
    assert by_replica(strategy, dataset) == [[[0, 1], [2], [3], [4]], [[0], [1], [], []], [[]] * 4]


def test_each_replica_holds_only_its_rows_on_its_device():
    devices = jax.devices()[5:1:-1]
    (batch,) = rx.MirroredStrategy(devices).distribute_dataset([np.arange(8)])
    held = {shard.device: shard.data.ravel().tolist() for shard in batch.array.addressable_shards}
    assert held == {device: [2 * i, 2 * i + 1] for i, device in enumerate(devices)}


def test_an_empty_replica_leaves_the_mean_right_and_the_gradients_finite():
    strategy = mirrored(4)
    gradient = jax.grad(lambda w, x: rx.compute_average_loss(jnp.log(w * x)))
    total = rows = 0
    for batch in strategy.distribute_dataset(in_batches(np.arange(1.0, 10.0), 8)):
        total += float(strategy.reduce("sum", batch, axis=0))
        rows += len(strategy.gather(batch, axis=0))
        local = strategy.local_results(strategy.run(gradient, args=(2.0, batch)))
        assert np.isfinite(local).all()
        assert sum(map(float, local)) == pytest.approx(0.5)
    assert total / rows == 5


@pytest.mark.slow
@settings(max_examples=6)
@example(rows=0, size=3, replicas=2)
@example(rows=7, size=5, replicas=8)
@given(rows=st.integers(0, 25), size=st.integers(1, 12), replicas=st.integers(1, 8))
def test_training_metrics_and_predictions_equal_one_device(rows, size, replicas):
    rng = np.random.default_rng(rows)
    x, y = rng.normal(size=(rows, 3)).astype("f"), rng.normal(size=rows).astype("f")
    batches = list(zip(in_batches(x, size), in_batches(y, size)))
    w, squares, predictions = np.ones(3, "f"), 0.0, []
    for xs, ys in batches:
        errors = xs @ w - ys
        predictions += list(xs @ w)
        squares += errors @ errors
        w = w - 0.05 * 2 * errors @ xs / len(xs)

    strategy = mirrored(replicas)
    with strategy.scope():
        weights = rx.Variable(np.ones(3, "f"))
        metric = rx.Variable(0.0, synchronization="on_read", aggregation="sum")
        optimizer = rx.Optimizer(optax.sgd(0.05), weights)

    def step(xs, ys):
        predicted = xs @ weights.value
        metric.assign_add(jnp.sum((predicted - ys) ** 2))
        loss = lambda w: rx.compute_average_loss((xs @ w - ys) ** 2)  # noqa: E731
        optimizer.apply_gradients(jax.grad(loss)(weights.value))
        return predicted

    outputs = (strategy.run(step, args=batch) for batch in strategy.distribute_dataset(batches))
    np.testing.assert_allclose(gathered(strategy, outputs), predictions, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(weights.numpy(), w, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(metric.numpy(), squares, rtol=1e-5)


def reusing_one_buffer():
    buffer = np.empty(3, np.int32)
    for start in (0, 3):
        buffer[:] = np.arange(start, start + 3)
        yield buffer


SOURCES = {
    "python lists": lambda: [[0, 1, 2], [3, 4, 5]],
    "numpy array": lambda: np.arange(6).reshape(2, 3),
    "jax array": lambda: jnp.arange(6).reshape(2, 3),
    "jax batches": lambda: in_batches(jnp.arange(6), 4),
    "generator": lambda: (batch for batch in in_batches(np.arange(6), 4)),
    "reused buffer": reusing_one_buffer,
    "grain": lambda: grain.MapDataset.range(6).batch(4),
    "grain iterable": lambda: grain.MapDataset.range(6).to_iter_dataset().batch(4),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_kinds_of_source(kind):
    strategy = mirrored(2)
    batches = list(strategy.distribute_dataset(SOURCES[kind]()))
    assert gathered(strategy, batches) == list(range(6))


@pytest.mark.parametrize("replicas", [1, 2])
def test_structures_and_dtypes_survive(replicas):
    strategy = mirrored(replicas)
    keys = jax.random.split(jax.random.key(0), 3)
    pair = Pair(np.ones((3, 2), jnp.bfloat16), np.array([True, False, True]))
    item = types.MappingProxyType({"pair": pair, "none": None, "keys": keys, "f": np.ones(3)})
    (batch,) = strategy.distribute_dataset([item])
    whole = strategy.gather(batch, axis=0)
    assert whole["none"] is None
    assert (whole["pair"].x.dtype, whole["f"].dtype) == (jnp.bfloat16, jnp.float32)
    assert whole["pair"].y.tolist() == [True, False, True]
    assert (whole["keys"] == keys).all()


def test_drop_remainder():
    strategy = mirrored(2)
    batches = in_batches(np.arange(11), 4)
    dataset = strategy.distribute_dataset(batches, drop_remainder=True)
    assert (gathered(strategy, dataset), len(dataset)) == (list(range(8)), 2)
    with pytest.raises(TypeError, match="not known"):
        len(strategy.distribute_dataset(iter(batches), drop_remainder=True))


def test_get_next_and_optional():
    batches = iter(mirrored(1).distribute_dataset([np.array([1]), np.array([2])]))
    assert batches.get_next().tolist() == [1]
    assert batches.get_next_as_optional().get_value().tolist() == [2]
    end = batches.get_next_as_optional()
    assert not end.has_value()
    with pytest.raises(ValueError, match="has_value"):
        end.get_value()
    with pytest.raises(StopIteration):
        batches.get_next()


def test_a_dataset_function_per_worker_deals_whole_batches():
    strategy, contexts = mirrored(3), []

    def read(context):
        contexts.append(context)
        return in_batches(np.arange(7), context.get_per_replica_batch_size(6))

    dataset = strategy.distribute_datasets_from_function(read)
    assert by_replica(strategy, dataset) == [[[0, 1], [2, 3], [4, 5]], [[6], [], []]]
    assert (contexts, len(dataset)) == ([rx.InputContext(1, 0, 3)], 2)


def test_a_dataset_function_per_replica_gives_each_its_own():
    strategy, homes = mirrored(3), []

    def read(context):
        homes.extend(jnp.zeros(()).devices())
        assert context.num_input_pipelines == 3
        return [np.array([context.input_pipeline_id])] * context.input_pipeline_id

    options = rx.InputOptions(replication_mode="per_replica", place_dataset_on_device=True)
    dataset = strategy.distribute_datasets_from_function(read, options)
    assert by_replica(strategy, dataset) == [[[], [1], [2]], [[], [], [2]]]
    assert homes == jax.devices()[:3]


GOOD = {"x": np.ones((4, 2)), "y": np.ones(4, int)}


@pytest.mark.parametrize(
    "bad, error, words",
    [
        (GOOD | {"y": {1, 2}}, TypeError, r"batch 2 .*batch\['y'\] is a set"),
        (GOOD | {"y": [[1], [2, 3], [4], [5]]}, ValueError, r"batch\['y'\] is not a rectangular"),
        (GOOD | {"y": np.full(4, 2**31)}, ValueError, r"batch\['y'\] holds 2147483648"),
        (GOOD | {"z": np.ones(4)}, ValueError, r"it has batch\['z'\]"),
        ({"x": GOOD["x"]}, ValueError, r"it lacks batch\['y'\]"),
    ],
)
@pytest.mark.parametrize("from_function", [False, True])
def test_a_bad_batch_is_named_and_the_others_are_not_lost(bad, error, words, from_function):
    source = [GOOD, bad, GOOD]
    if from_function:
        batches = iter(mirrored(1).distribute_datasets_from_function(lambda _: source))
    else:
        batches = iter(mirrored(2).distribute_dataset(source))
    next(batches)
    with pytest.raises(error, match=words):
        next(batches)
    assert len(list(batches)) == 1


def test_a_global_batch_needs_one_row_count():
    with pytest.raises(ValueError, match=r"batch\['y'\] has 3 rows, but batch\['x'\] has 4"):
        list(mirrored(2).distribute_dataset([GOOD | {"y": np.ones(3)}]))


def test_large_integers_pass_with_64_bits():
    with jax.enable_x64(True):
        (batch,) = mirrored(2).distribute_dataset([np.array([2**40, 1])])
        assert batch.array.tolist() == [[2**40], [1]]


@pytest.mark.parametrize("make", [reusing_one_buffer, lambda: iter([np.ones(2)])])
def test_a_one_shot_source_refuses_a_second_epoch(make):
    dataset = mirrored(2).distribute_dataset(make())
    assert list(dataset)
    with pytest.raises(RuntimeError, match="only once"):
        list(dataset)


def test_bad_arguments():
    strategy = mirrored(2)
    dataset = strategy.distribute_dataset([GOOD])
    for source, words in [(GOOD, "in a list"), (list, "Call it"), (dataset, "already")]:
        with pytest.raises(TypeError, match=words):
            strategy.distribute_dataset(source)
    with pytest.raises(TypeError, match="function of an InputContext"):
        strategy.distribute_datasets_from_function([GOOD])
    with pytest.raises(ValueError, match="distribute_datasets_from_function"):
        strategy.distribute_dataset([GOOD], rx.InputOptions(replication_mode="per_replica"))
    with pytest.raises(ValueError, match="at least 0"):
        rx.InputOptions(experimental_per_replica_buffer_size=-1)
    with pytest.raises(TypeError, match="no option 'prefetch'"):
        rx.InputOptions(prefetch=2)
    promise = rx.InputOptions(even_batches=True)
    with pytest.raises(ValueError, match="promised equal batches"):
        list(strategy.distribute_datasets_from_function(lambda _: [GOOD], promise))


def test_next_inside_a_trace_raises_unless_the_iterator_is_an_argument():
    strategy = mirrored(2)
    batches = iter(strategy.distribute_dataset(in_batches(np.arange(8), 2)))
    for compiled in (strategy.run, lambda fn: rx.function(fn)(), lambda fn: jax.jit(fn)()):
        with pytest.raises(RuntimeError, match="for ever"):
            compiled(lambda: next(batches))
    total = rx.function(lambda batches: strategy.reduce("sum", next(batches), axis=0))
    assert [int(total(batches)) for _ in range(4)] == [1, 5, 9, 13]


def test_each_layout_is_traced_once_and_ever_new_ones_warn():
    strategy, traces = mirrored(2), []

    def step(batch):
        traces.append(len(batch))

    dataset = strategy.distribute_dataset(in_batches(np.arange(11), 4))
    for _ in range(3):
        for batch in dataset:
            strategy.run(step, args=(batch,))
    assert sorted(traces) == [1, 2, 2]
    with pytest.warns(UserWarning, match=r"args\[0\] was .* is now") as caught:
        for batch in strategy.distribute_dataset(np.ones((2, n)) for n in range(1, 12)):
            strategy.run(step, args=(batch,))
    assert len(caught) == 1

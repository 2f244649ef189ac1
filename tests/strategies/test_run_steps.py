"""Several steps in one program give what they give one by one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import mirrored

import replicax as rx

RNG = np.random.default_rng(0)
BATCHES = [{"x": RNG.normal(size=(n, 5)).astype("f")} for n in (6, 6, 6, 6, 2, 6, 6, 5)]


def two_by_two():
    return rx.MirroredStrategy(mesh=jax.make_mesh((2, 2), ("data", "model")), axis_name="data")


STRATEGIES = {
    "default": rx.get_strategy,
    "mirrored": lambda: mirrored(3),
    "sharded": lambda: mirrored(2, variable_partitioner=rx.FullyShardedPartitioner()),
    "central": lambda: rx.CentralStorageStrategy(jax.devices()[:2]),
    "mesh": two_by_two,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
def test_training_equals_plain_jax_on_data_that_ends_early_and_unevenly(name):
    transformation = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1, momentum=0.9))
    w, want = jnp.ones(5), []
    state = transformation.init(w)
    for batch in BATCHES:
        loss, gradient = jax.value_and_grad(lambda w, x: jnp.mean((x @ w) ** 2))(w, batch["x"])
        updates, state = transformation.update(gradient, state)
        w, want = w + updates, [*want, loss]

    strategy = STRATEGIES[name]()
    with strategy.scope():
        weights = rx.Variable(jnp.ones(5))
        optimizer = rx.Optimizer(transformation, weights)

    def step(batch):
        def loss_of(w):
            return rx.compute_average_loss((batch["x"] @ w) ** 2)

        loss, gradient = jax.value_and_grad(loss_of)(weights.value)
        optimizer.apply_gradients(gradient)
        return {"loss": loss, "note": "static"}

    batches = iter(strategy.distribute_dataset(BATCHES))
    results = [strategy.run_steps(step, batches, 3) for _ in range(3)]
    losses = [strategy.reduce("sum", each["loss"], axis=None) for each in results]
    assert [(len(x), each["note"]) for x, each in zip(losses, results)] == [
        (n, "static") for n in (3, 3, 2)
    ]
    np.testing.assert_allclose(np.concatenate(losses), want, rtol=1e-5)
    np.testing.assert_allclose(weights.numpy(), w, rtol=1e-5, atol=1e-6)
    with pytest.raises(StopIteration):
        strategy.run_steps(step, batches, 3)


@pytest.mark.slow
def test_keys_counters_and_unequal_shapes_match_single_steps():
    def play(run):
        strategy = mirrored(2)
        with strategy.scope():
            keys = rx.KeyStream(1)
            seen = rx.Variable(0, synchronization="on_read", aggregation="sum")

        def step(x):
            seen.assign_add(len(x))
            return x + jax.random.uniform(keys.next(), x.shape)

        batches = iter(strategy.distribute_dataset(np.arange(12.0).reshape(4, 3)))
        return run(strategy, step, batches), int(seen), batches.get_state()

    def together(strategy, step, batches):
        return [x.tolist() for x in strategy.local_results(strategy.run_steps(step, batches, 3))]

    def singly(strategy, step, batches):
        steps = [strategy.local_results(strategy.run(step, (next(batches),))) for _ in range(3)]
        return [[x.tolist() for x in on_replica] for on_replica in zip(*steps)]

    assert play(together) == play(singly)


def test_one_program_serves_full_calls_and_the_last(caplog):
    strategy = mirrored(2)
    batches = iter(strategy.distribute_dataset([np.ones(4)] * 11))

    def counted(x):
        return jnp.sum(x)

    with jax.log_compiles():
        lengths = [strategy.run_steps(counted, batches, 4).array.shape[1] for _ in range(3)]
    assert lengths == [4, 4, 3]
    assert sum(m.startswith("Compiling") and "counted" in m for m in caplog.messages) == 1


def test_far_more_steps_than_batches_need_no_more_memory():
    strategy = mirrored(1)
    batches = iter(strategy.distribute_dataset([np.ones(4)] * 2))
    assert strategy.run_steps(jnp.sum, batches, 10**12).tolist() == [4, 4]


def test_any_iterator_will_do():
    strategy = mirrored(2)
    epochs = itertools.cycle(
        strategy.distribute_dataset([np.arange(4), np.arange(4), np.arange(3)])
    )
    sums = strategy.run_steps(jnp.sum, epochs, 5)
    assert strategy.reduce("sum", sums, axis=None).tolist() == [6, 6, 3, 6, 6]
    doubled = strategy.run_steps(lambda i: 2 * i, iter(range(3)), 5)
    assert doubled.array.tolist() == [[0, 2, 4]] * 2


def test_an_error_in_the_source_comes_after_the_steps_before_it():
    strategy = mirrored(2)
    with strategy.scope():
        count = rx.Variable(0)

    def step(_):
        count.assign_add(1)

    batches = iter(strategy.distribute_dataset([np.ones(2), np.ones(2), "bad", np.ones(2)]))
    with pytest.raises(TypeError, match="batch 3"):
        strategy.run_steps(step, batches, 4)
    assert int(count) == 2
    assert (strategy.run_steps(step, batches, 4), int(count)) == (None, 3)


def test_bad_calls_take_no_batch_and_change_no_variable():
    strategy = mirrored(2)
    with strategy.scope():
        count = rx.Variable(0)

    def per_row(x):
        count.assign_add(1)
        return x

    dataset = strategy.distribute_dataset([np.ones(4), np.ones(4), np.ones(2)])
    batches = iter(dataset)
    with pytest.raises(ValueError, match=r"float32\[2\].*float32\[1\].*drop_remainder"):
        strategy.run_steps(per_row, batches, 3)
    with pytest.raises(ValueError, match="at least 1"):
        strategy.run_steps(per_row, batches, 0)
    with pytest.raises(TypeError, match="whole number"):
        strategy.run_steps(per_row, batches, 2.0)
    with pytest.raises(TypeError, match=r"iter\(dataset\)"):
        strategy.run_steps(per_row, dataset, 2)
    with pytest.raises(RuntimeError, match="inside a step"):
        strategy.run(lambda: strategy.run_steps(per_row, batches, 2))
    assert (int(count), len(list(batches))) == (0, 3)

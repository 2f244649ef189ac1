"""Keras on a strategy gives what Keras gives on one device."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from keras_models import BATCH, batches, classifier, compiled, data, devices_of, layers, state_of
from tools import assert_close, mirrored

import replicax as rx

pytestmark = pytest.mark.slow

X, Y = data()
CLASS_WEIGHT = {0: 2.0, 2: 0.5}


def train(model, *data, **options):
    options = {"shuffle": False, "class_weight": CLASS_WEIGHT, **options}
    history = model.fit(*data, epochs=2, verbose=0, **options).history
    return history, state_of(model)


@functools.cache
def on_one_device():
    model = classifier()
    start = state_of(model)
    result = train(model, X, Y, batch_size=BATCH)
    assert not np.allclose(start[0], result[1][0]) and devices_of(model) == {1}
    return model, result


def shard_shape(variable):
    return variable.value.addressable_shards[0].data.shape


def test_every_method_outside_the_scope():
    reference, want = on_one_device()
    with mirrored(4).scope():
        model = classifier()
    assert devices_of(model) == {4}
    assert_close(train(model, X, Y, batch_size=BATCH), want)
    weights = np.linspace(0, 2, len(X), dtype="f4")

    def use(model):
        return (
            model.evaluate(X, Y, BATCH, sample_weight=weights, verbose=0),
            model.predict(X, BATCH, verbose=0),
            model.predict_on_batch(X[:3]),
            model.test_on_batch(X[:3], Y[:3], weights[:3]),
        )

    assert_close(use(model), use(reference))
    assert devices_of(model) == {4} and keras.distribution.distribution() is None


def test_each_replica_computes_only_its_rows_of_a_short_batch_too():
    seen = []

    class Spy(keras.layers.Layer):
        def call(self, x):
            def note(sharding):
                seen.append((len(x), sharding.is_fully_replicated))

            jax.debug.inspect_array_sharding(x, callback=note)
            return x

    with mirrored(4).scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), Spy()])
    with jax._src.config.enable_compilation_cache(False):
        model.predict(X[:15], BATCH, verbose=0)
    assert seen == [(8, False), (7, False)]


def test_sharded_weights_and_slots_with_several_steps_per_execution():
    strategy = mirrored(4, variable_partitioner=rx.FixedShardsPartitioner(2))
    with strategy.scope():
        model = classifier(steps_per_execution=2)
        got = train(model, X, Y, batch_size=BATCH)
    assert_close(got, on_one_device()[1])
    assert shard_shape(model.weights[0]) == shard_shape(model.optimizer.momentums[0]) == (2, 8)
    assert shard_shape(model.weights[-1]) == (3,), "A length that does not divide stays whole."
    assert shard_shape(model.layers[2].variables[0]) == (2,), "So does a seed."
    assert_close(model.predict_on_batch(X[:3]), on_one_device()[0].predict_on_batch(X[:3]))


def test_rules_on_a_model_that_fit_builds_from_a_distributed_dataset():
    rules = rx.RulePartitioner({"hidden/kernel": P("data", "model")})
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    strategy = rx.MirroredStrategy(mesh=mesh, axis_name="data", variable_partitioner=rules)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential(layers())
    dataset = strategy.distribute_dataset(batches(X, Y))
    assert_close(train(compiled(model), dataset), on_one_device()[1])
    assert shard_shape(model.weights[0]) == shard_shape(model.optimizer.momentums[0]) == (1, 4)
    assert devices_of(model) == {8}
    with pytest.raises(ValueError, match="`y` cannot be passed beside it"):
        model.fit(dataset, Y)
    with pytest.raises(ValueError, match="built outside any scope"):
        on_one_device()[0].fit(dataset)


def test_bad_data_loses_no_weight():
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.predict_on_batch(X[:2])
    model.set_weights(weights := [np.full((4, 1), 2.0), np.ones(1)])
    for good_batches in (0, 1):
        with pytest.raises(ValueError, match="shape"):
            model.predict((x for x in [(X[:2],)] * good_batches + [(X[:2, :3],)]), verbose=0)
        assert_close(model.get_weights(), weights)


def test_each_kind_of_data():
    strategy = mirrored(4)
    weighted = batches(X, Y, np.array([2.0, 1.0, 0.5], "f4")[Y])

    class Batches(keras.utils.PyDataset):
        num_batches = len(weighted)

        def __getitem__(self, index):
            return weighted[index]

    def fit(source):
        model.fit(source, shuffle=False, verbose=0)

    def by_hand():
        for x, y in strategy.distribute_dataset(batches(X, Y)):
            model.train_on_batch(x, y, class_weight=CLASS_WEIGHT)

    pairs = [tuple(x[i : i + 2] for x in batch) for batch in weighted for i in range(0, 8, 2)][:-2]
    epochs = [
        lambda: fit(Batches()),
        lambda: fit(batch for batch in weighted),
        lambda: fit(strategy.distribute_dataset(iter(weighted))),
        lambda: fit(strategy.distribute_datasets_from_function(lambda _: pairs)),
        by_hand,
    ]
    with strategy.scope():
        model = classifier()
        model.optimizer.build(model.trainable_variables)
    start = state_of(model)
    for epoch in epochs:
        for variable, value in zip((*model.variables, *model.optimizer.variables), start):
            variable.assign(value)
        epoch()
        epoch()
        assert_close(state_of(model), on_one_device()[1][1])


def test_a_checkpoint_from_the_middle_of_an_epoch_resumes_on_another_strategy(tmp_path):
    with mirrored(4).scope():
        model = classifier()
    with rx.CheckpointManager(tmp_path, {"model": model}) as manager:
        save = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs: (
                step == 3 and not manager.all_steps() and manager.save(1)
            )
        )
        train(model, X, Y, batch_size=BATCH, callbacks=[save])
    with mirrored(4, variable_partitioner=rx.FixedShardsPartitioner(2)).scope():
        resumed = classifier(seed=1)
    assert rx.CheckpointManager(tmp_path, {"model": resumed}).restore() == 1
    assert shard_shape(resumed.optimizer.momentums[0]) == (2, 8)
    _, state = train(resumed, X, Y, batch_size=BATCH, initial_epoch=1)
    assert_close(state, on_one_device()[1][1])


def test_a_custom_step_in_mixed_precision():
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, dtype="mixed_bfloat16")

        def call(self, x):
            return self.dense(x)

        def train_step(self, state, data):
            trainable, *others = state
            x, y = data

            def loss_fn(trainable):
                predicted, _ = self.stateless_call(trainable, others[0], x)
                return rx.compute_average_loss((predicted[:, 0].astype("f4") - y) ** 2)

            loss, grads = jax.value_and_grad(loss_fn)(trainable)
            trainable = tuple(w - 0.1 * g for w, g in zip(trainable, grads))
            return {"error": loss, "rows": jnp.float32(len(x))}, (trainable, *others)

    def run():
        keras.utils.set_random_seed(0)
        model = Custom()
        model.compile("sgd")
        return train(model, X, Y, batch_size=16, class_weight=None, shuffle=True)

    want = run()
    with mirrored(4, variable_partitioner=rx.FullyShardedPartitioner()).scope():
        got = run()
    assert got[0]["rows"] == [11, 11]
    assert_close(got, want, rtol=2e-2, atol=5e-3)


def test_a_model_from_outside_is_left_alone_and_a_part_of_one_is_moved(tmp_path):
    def line():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])

    outside, base = line(), line()
    with mirrored(4).scope():
        keras.random.normal((2,))
        outside.compile("sgd", "mse")
        with pytest.warns(UserWarning, match="built outside the scope") as caught:
            outside.train_on_batch(X[:4], Y[:4])
        whole = keras.Sequential([keras.Input((4,)), base])
    assert caught[0].filename == __file__
    assert devices_of(outside) == {1} and len(keras.random.normal((2,)).devices()) == 1
    whole.set_weights(outside.get_weights())
    whole.compile("sgd", "mse", run_eagerly=True)
    assert_close(whole.train_on_batch(X[:3], Y[:3]), outside.train_on_batch(X[:3], Y[:3]))
    assert devices_of(whole) == {4}

    whole.save(path := tmp_path / "whole.keras")
    with mirrored(2).scope():
        loaded = keras.saving.load_model(path)
    assert devices_of(loaded) == {2} and devices_of(keras.saving.load_model(path)) == {1}
    assert_close(loaded.get_weights(), outside.get_weights())

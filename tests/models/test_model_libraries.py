"""Flax NNX, Flax Linen and Equinox under each strategy."""

import equinox as eqx
import jax
import model_recipes
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from model_recipes import BATCHES, LIBRARIES, numbers, prepare, train, train_on_one_device

import replicax as rx

FOUR = [f"CPU:{i}" for i in range(4)]
STRATEGIES = {
    "one device": lambda: rx.OneDeviceStrategy("CPU:1"),
    "mirrored": lambda: rx.MirroredStrategy(FOUR),
    "central": lambda: rx.CentralStorageStrategy(FOUR[:2], "CPU:5"),
    "sharded": lambda: rx.MirroredStrategy(
        FOUR[:3], variable_partitioner=rx.FixedShardsPartitioner(3)
    ),
}


def assert_as_on_one_device(got, library):
    for mine, want in zip(got, train_on_one_device(library), strict=True):
        np.testing.assert_allclose(mine, want, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", STRATEGIES)
def test_weights_and_statistics_are_those_of_one_device(name, library):
    assert_as_on_one_device(train(STRATEGIES[name](), library), library)


@pytest.mark.slow
def test_on_two_hosts():
    def train_all():
        strategy = rx.MultiWorkerMirroredStrategy()
        return [train(strategy, library) for library in LIBRARIES]

    for results in rx.launch(train_all, workers=2):
        for got, library in zip(results, LIBRARIES):
            assert_as_on_one_device(got, library)


@pytest.mark.slow
def test_on_parameter_servers():
    with rx.local_cluster(workers=1, ps=1) as resolver:
        strategy = rx.ParameterServerStrategy(resolver, rx.FixedShardsPartitioner(2), timeout=120)
        coordinator = rx.ClusterCoordinator(strategy)
        for library in LIBRARIES:
            step, read = prepare(strategy, library)
            for batch in BATCHES:
                coordinator.schedule(strategy.run, args=(step, batch)).fetch()
            assert_as_on_one_device(read(), library)


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_dropout_differs_between_replicas_and_steps(library):
    params, state, apply = library(dropout=0.5)
    strategy = rx.MirroredStrategy(FOUR)
    with strategy.scope():
        params, state, keys = rx.Variable(params), rx.Variable(state), rx.KeyStream(0)

    def logits():
        return apply(params.value, state.value, BATCHES[0][0], keys.next())[0][None]

    draws = np.concatenate([strategy.gather(strategy.run(logits), axis=0) for _ in range(2)])
    assert len(np.unique(draws, axis=0)) == 8


@pytest.mark.parametrize("library", LIBRARIES)
def test_statistics_of_one_replica_alone_are_refused(library):
    step, read = prepare(strategy := rx.MirroredStrategy(FOUR), lambda: library(own_norm=True))
    before = read()
    with pytest.raises(ValueError, match="ctx.moments"):
        strategy.run(step, args=next(iter(strategy.distribute_dataset(BATCHES))))
    np.testing.assert_equal(read(), before)


@pytest.mark.slow
def test_a_whole_nnx_module_with_reseeded_dropout():
    def make():
        rngs = nnx.Rngs(params=0, dropout=1)
        return nnx.Sequential(nnx.Linear(2, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    strategy = rx.MirroredStrategy(FOUR, variable_partitioner=rx.FixedShardsPartitioner(2))
    with strategy.scope():
        model, keys = rx.Variable(make), rx.KeyStream(0)
        optimizer = rx.Optimizer(optax.sgd(1.0), model)
    np.testing.assert_allclose(numbers(model.value)[1], numbers(make())[1], rtol=1e-5)

    def step():
        def loss_fn(m):
            m = nnx.clone(m)
            nnx.reseed(m, dropout=keys.next())
            kept = m(np.ones((1, 2), np.float32))
            return kept.sum(), kept != 0

        grads, kept = jax.grad(loss_fn, has_aux=True, allow_int=True)(model.value)
        optimizer.apply_gradients(grads)
        return kept

    kept = np.asarray(strategy.gather(strategy.run(step), axis=0))
    assert len(np.unique(kept, axis=0)) == 4
    np.testing.assert_array_equal(model.value.layers[0].bias[...], -2.0 * kept.sum(0))


def test_a_train_state_keeps_its_own_optimizer():
    strategy = rx.MirroredStrategy(FOUR)
    with strategy.scope():
        initial = TrainState.create(apply_fn=np.dot, params={"w": 1.0}, tx=optax.sgd(0.5))
        state = rx.Variable(initial)

    def step(x):
        grads = jax.grad(lambda p: rx.compute_average_loss(p["w"] * x))(state.value.params)
        grads = rx.get_replica_context().all_reduce("sum", grads)
        state.assign(state.value.apply_gradients(grads=grads))

    for batch in strategy.distribute_dataset([np.float32([1, 2, 3, 10])] * 2):
        strategy.run(step, args=(batch,))
    assert (state.value.step, state.value.params["w"]) == (2, 1 - 2 * 0.5 * 4)


def test_an_equinox_state_takes_what_the_step_computes():
    """`State.set` compares whole JAX types, and those include the mesh."""
    strategy = rx.MirroredStrategy(FOUR)
    model, state, _ = model_recipes.equinox()
    index = model.layers[1].batch_state_index
    with strategy.scope():
        state = rx.Variable(state)

    def step(mean):
        state.assign(state.value.set(index, (mean, 2 * mean)))

    strategy.run(step, args=(np.arange(4, dtype=np.float32),))
    assert isinstance(state.value, eqx.nn.State)
    assert state.value.get(index)[1].tolist() == [0, 2, 4, 6]

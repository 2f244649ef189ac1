"""Steps that overlap their collectives, across real processes that are told their link is slow."""

import functools
import random
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import replicax as rx
from replicax.cross_replica import link
from replicax.multihost import startup

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
START = list(RANDOM.normal(size=(3, 256, 256)).astype("f4") / 16)
BATCHES = list(RANDOM.normal(size=(12, 8, 256)).astype("f4"))
SGD = optax.sgd(0.01, momentum=0.9)


def losses(layers, x):
    for shards in layers:
        x = jax.checkpoint(lambda x, w: jnp.tanh(x @ rx.unshard(w)))(x, shards)
    return jnp.sum(x**2, axis=1)


def trainer(strategy, partitioner=None):
    with strategy.scope():
        weights = rx.Variable(START, partitioner=partitioner)
        optimizer = rx.Optimizer(SGD, weights)

    def step(x):
        loss = lambda p: rx.compute_average_loss(losses(p, x))  # noqa: E731
        optimizer.apply_gradients(jax.grad(loss)(weights.local))

    def train(batches):
        delays = random.Random(jax.process_index())
        for batch in strategy.distribute_dataset(batches):
            time.sleep(delays.choice([0, 0, 0.005]))  # Either host may be the late one.
            strategy.run(step, args=(batch,))

    return train, {"weights": weights, "optimizer": optimizer}


@functools.cache
def on_one_device():
    @jax.jit
    def step(weights, state, x):
        updates, state = SGD.update(jax.grad(lambda p: losses(p, x).mean())(weights), state)
        return optax.apply_updates(weights, updates), state

    return functools.reduce(lambda held, x: step(*held, x), BATCHES, (START, SGD.init(START)))[0]


def test_a_run_moves_between_a_fast_link_and_a_slow_one(two_hosts, tmp_path):
    def work(fast):
        with (
            mock.patch.object(startup, "is_on_loopback", lambda: jax.process_index() == 0),
            mock.patch.object(link, "SLOW_BITS_PER_SECOND", float("inf")),
        ):
            slow = rx.MultiWorkerMirroredStrategy()
        with mock.patch.object(link, "SLOW_BITS_PER_SECOND", 1.0):
            assert not link.is_slow(fast._replicas)
        trainers = [trainer(slow), trainer(fast), trainer(slow, rx.FullyShardedPartitioner())]
        for number, part in enumerate([0, 1, 0, 2]):
            train, items = trainers[part]
            with rx.CheckpointManager(tmp_path, items) as manager:
                manager.restore()
                train(BATCHES[3 * number : 3 * number + 3])
                manager.save(number)
        layouts = [items["optimizer"].state._storage.layouts[0] for _, items in trainers]
        return [bool(x.sharded_dims) for x in layouts], trainers[2][1]["weights"].numpy()

    for is_sharded, weights in two_hosts(work):
        assert is_sharded == [False, True, True]
        np.testing.assert_allclose(weights, on_one_device(), rtol=1e-4, atol=1e-5)

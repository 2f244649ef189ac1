"""Steps that overlap their collectives, across real processes that are told their link is slow."""

import functools
import os
import random
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, train, train_plain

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


def test_hosts_that_sum_from_rows_keep_the_same_bits(two_hosts):
    def row_losses(p, x):
        x = jnp.tanh(x @ p["w"][0] + p["b"][None])
        return jnp.sum(jnp.tanh(x @ p["w"][1] + p["c"][None]) ** 2, axis=1)

    start = {"w": START[:2], "b": np.zeros(256, "f4"), "c": np.ones(256, "f4")}

    def work(fast):
        with (
            mock.patch.object(startup, "is_on_loopback", lambda: False),
            mock.patch.object(link, "SLOW_BITS_PER_SECOND", float("inf")),
        ):
            slow = rx.MultiWorkerMirroredStrategy()
        with mock.patch.object(os, "sched_getaffinity", lambda _: range(1 + jax.process_index())):
            assert not link.has_like_processors(slow._replicas)
        return [trained_on(fast), trained_on(slow)]

    def trained_on(strategy):
        with strategy.scope():
            weights = rx.Variable(start)
            optimizer = rx.Optimizer(SGD, weights)

        def step(x):
            loss_fn = lambda p: rx.compute_average_loss(row_losses(p, x))  # noqa: E731
            loss, grads = jax.value_and_grad(loss_fn)(weights.value)
            optimizer.apply_gradients(grads)
            return loss

        for batch in strategy.distribute_dataset(BATCHES):
            loss = strategy.run(step, (batch,))
        sums = [float(strategy.reduce("sum", loss, axis=None)) for _ in range(2)]
        sent = rx.explain(strategy, step, batch).collectives
        return weights.numpy(), sums, max(x.bytes for x in sent if x.kind != "all-gather")

    first, second = two_hosts(work)
    jax.tree.map(np.testing.assert_array_equal, first, second)
    last_loss = row_losses(train_plain(SGD, start, BATCHES[:-1], row_losses), BATCHES[-1]).mean()
    for weights, sums, largest in first:
        assert_close(weights, train_plain(SGD, start, BATCHES, row_losses), 1e-4, 1e-5)
        assert_close(sums, [last_loss] * 2, 1e-4)
        assert largest < START[0].nbytes / 100


def test_sums_in_the_background_do_not_overtake_each_other(two_hosts):
    # Gloo cannot tell the sums of equal layers apart.
    start, batches = [*START, *(w.T for w in START)], BATCHES * 4

    def work(_):
        with (
            mock.patch.object(startup, "is_on_loopback", lambda: False),
            mock.patch.object(link, "SLOW_BITS_PER_SECOND", float("inf")),
            mock.patch.object(link, "has_like_processors", lambda _: False),
        ):
            slow = rx.MultiWorkerMirroredStrategy()
        return train(slow, SGD, start, batches, row_losses)[0].numpy()

    def row_losses(layers, x):
        return jnp.mean(functools.reduce(lambda x, w: jnp.tanh(x @ w), layers, x) ** 2, axis=1)

    for weights in two_hosts(work):
        assert_close(weights, train_plain(SGD, start, batches, row_losses), 1e-4, 1e-5)

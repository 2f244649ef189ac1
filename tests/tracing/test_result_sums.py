"""A loss that is summed together with the gradients."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import (
    assert_close,
    mirrored,
    mlp_batches,
    mlp_params,
    recording_compiles,
    row_losses,
    train_plain,
)

import replicax as rx

SGD = optax.sgd(0.1)


def training(strategy, results=lambda loss, batch: loss):
    with strategy.scope():
        weights = rx.Variable(mlp_params())
        optimizer = rx.Optimizer(SGD, weights)

    def step(batch):
        loss_fn = lambda p: rx.compute_average_loss(row_losses(p, batch))  # noqa: E731
        loss, grads = jax.value_and_grad(loss_fn)(weights.value)
        returned = results(loss, batch)
        optimizer.apply_gradients(grads)
        return returned

    return weights, step


def first_loss(batch):
    return row_losses(mlp_params(), batch).mean()


@pytest.mark.parametrize("rows", [6, 2])
def test_reduce_runs_no_program_for_the_loss(rows):
    strategy, batches = mirrored(3), mlp_batches([rows])
    weights, step = training(strategy)
    loss = strategy.run(step, tuple(strategy.distribute_dataset(batches)))
    with recording_compiles() as names:
        total = strategy.reduce("sum", loss, axis=None)
    assert not names
    assert total.sharding == jax.NamedSharding(strategy.mesh, jax.P())
    assert_close(total, first_loss(batches[0]))
    assert_close(weights.value, train_plain(SGD, mlp_params(), batches))

    own = np.array(strategy.local_results(loss))
    total.delete()
    for op, want in {"sum": own.sum(), "mean": own.mean(), "max": own.max()}.items():
        assert_close(strategy.reduce(op, loss, axis=None), want)


def test_each_result_gets_its_own_sum():
    def results(loss, batch):
        x = batch["x"]
        return [x.sum(0), loss, "text", (x > 0).sum(), loss, 2.0, *(x[0, i] for i in range(5))]

    strategy = mirrored(2)
    (batch,) = strategy.distribute_dataset(mlp_batches([4]))
    found = strategy.run(training(strategy, results)[1], (batch,))
    assert found.pop(2) == "text"
    for value in found:
        assert_close(strategy.reduce("max", value, axis=None), np.max(value.array, axis=0))
        assert_close(strategy.reduce("sum", value, axis=None), np.sum(value.array, axis=0))


def test_the_step_inside_a_larger_program():
    strategy, batches = mirrored(2), mlp_batches([4, 4])
    dataset = strategy.distribute_dataset(batches)
    _, step = training(strategy)
    whole = rx.function(lambda x: strategy.reduce("sum", strategy.run(step, (x,)), axis=None))
    assert_close(whole(next(iter(dataset))), first_loss(batches[0]))

    weights, other = training(strategy)
    losses = strategy.reduce("sum", strategy.run_steps(other, iter(dataset), 2), axis=None)
    assert_close(losses[0], first_loss(batches[0]))
    assert_close(weights.value, train_plain(SGD, mlp_params(), batches))


def test_the_sum_can_be_differentiated():
    strategy = mirrored(3)

    def step(scale):
        context = rx.get_replica_context()
        own = scale**2 * (1.0 + context.replica_id_in_sync_group)
        return own, context.all_reduce("sum", [jnp.full(2, own), jnp.full(3, own)])

    def total(scale):
        return strategy.reduce("sum", strategy.run(step, (scale,))[0], axis=None)

    assert_close(jax.value_and_grad(total)(jnp.float32(2)), (24, 24))


def with_buckets(x):
    return rx.get_replica_context().all_reduce("sum", [x, x**2])


def beside_a_norm_of_zero(x):
    norm = jnp.linalg.norm(x - 1)
    return sum(with_buckets(x)).sum() / 6, norm


def beside_a_loop(x):
    doubled = jax.lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x.sum())
    return sum(with_buckets(x)).sum() / 6, doubled


def beside_a_bucket_of_roots(x):
    return x.sum(), with_buckets(jnp.sqrt(x - 1))


@pytest.mark.parametrize("step", [beside_a_norm_of_zero, beside_a_loop, beside_a_bucket_of_roots])
@pytest.mark.parametrize("compiled", [lambda fn: fn, rx.function], ids=["eager", "function"])
def test_a_derivative_passes_through_no_other_result(step, compiled):
    strategy = mirrored(2)

    def total(x):
        return strategy.reduce("sum", strategy.run(step, (x,))[0], axis=None)

    assert_close(compiled(jax.grad(total))(jnp.ones(3)), np.full(3, 2))


def test_a_copy_does_not_share_the_sum():
    strategy = mirrored(2)
    value, _ = strategy.run(lambda x: (x.sum(), with_buckets(x)), (jnp.ones(3),))
    other = copy.copy(value)
    strategy.reduce("sum", value, axis=None).delete()
    assert_close(strategy.reduce("sum", other, axis=None), 6)

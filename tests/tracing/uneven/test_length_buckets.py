"""Batches in length buckets compile once for each set of shapes, wherever the shapes fall."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, local, mirrored, per_replica, recording_compiles, variable

import replicax as rx
from replicax.core import values

# Rows and tokens. The first two have as many entries, so only the shapes can order them.
BUCKETS = [(2, 3), (3, 2), (1, 4)]
ASSIGNMENTS = [(0, 1, 2, 0), (2, 1, 0, 1), (1, 2, 2, 0), (0, 1, 2, 0), (2, 2, 1, 0)]
TABLE = np.random.default_rng(0).normal(size=(6, 2)).astype("f4")


def _tokens(assignment, seed=0):
    rng = np.random.default_rng([seed, *assignment])
    return [rng.integers(6, size=BUCKETS[i], dtype="i4") for i in assignment]


def _row_losses(rows):
    return jnp.sum(jnp.mean(jnp.sin(rows), axis=1) ** 2, axis=1)


def _train_plain(steps):
    def loss(table, parts):
        return jnp.mean(jnp.concatenate([_row_losses(table[ids]) for ids in parts]))

    table, losses = TABLE, []
    for parts in steps:  # In one order of shapes, so that this compiles seldom too.
        value, grad = jax.jit(jax.value_and_grad(loss))(table, sorted(parts, key=np.shape))
        table, losses = table - 0.5 * grad, [*losses, value]
    return table, losses


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "function", "run_steps"])
def test_training_compiles_once_and_matches_one_device(way):
    strategy, steps = mirrored(4), [_tokens(each, i) for i, each in enumerate(ASSIGNMENTS)]
    with strategy.scope():
        table = rx.Variable(TABLE)
        optimizer = rx.Optimizer(optax.sgd(0.5), table)

    def step(ids):
        def loss(rows):
            return rx.compute_average_loss(_row_losses(rows)), _row_losses(rows)

        grads, by_row = jax.grad(jax.jit(loss), has_aux=True)(table.value[ids])
        optimizer.apply_gradients(rx.IndexedSlices(grads, ids))
        return by_row

    def reduced(ids):
        return strategy.reduce("mean", {"loss": strategy.run(step, (ids,))}, axis=0)["loss"]

    def looped(ids):
        return strategy.reduce("mean", strategy.run_steps(step, iter([ids]), 1), axis=1)[0]

    train = {"run": reduced, "function": rx.function(reduced), "run_steps": looped}[way]
    batches = [per_replica(strategy, parts) for parts in steps]
    losses = [train(batches[0])]
    with recording_compiles() as compiles:
        losses += map(train, batches[1:])
    assert compiles == []
    assert_close((table.numpy(), losses), _train_plain(steps))


def test_results_have_the_shapes_of_each_assignment_and_other_sets_compile():
    strategy = mirrored(4)

    def doubled(ids):
        return 2 * ids.T

    with recording_compiles() as compiles:
        for assignment in [*ASSIGNMENTS[:2], (0, 1, 1, 1), (1, 0, 1, 0), ASSIGNMENTS[2]]:
            parts = _tokens(assignment)
            result = strategy.run(doubled, (per_replica(strategy, parts),))
            assert local(strategy, result) == [(2 * x.T).tolist() for x in parts]
    assert compiles.count("doubled") == 2


def test_a_function_gives_each_step_its_own_classes_and_gathers_padded_rows():
    strategy, traces = mirrored(3), []

    @rx.function
    def both(x, y):
        traces.append(1)
        flipped = strategy.run(jnp.flip, (y,))
        return flipped, strategy.gather(strategy.run(jnp.negative, (x,)), 0, pad_value=9)

    for order in itertools.permutations([(1, 2), (2, 2), (3, 1)]):
        xs, ys = ([np.arange(1, pair[i] + 1)[None] for pair in order] for i in range(2))
        flipped, gathered = both(per_replica(strategy, xs), per_replica(strategy, ys))
        assert local(strategy, flipped) == [np.flip(y).tolist() for y in ys]
        assert gathered.tolist() == [[*-x[0], 9, 9][:3] for x in xs]
    assert len(traces) == 1


@pytest.mark.parametrize("way", ["all_gather", "all_gather in a function", "gather", "values"])
def test_what_depends_on_the_order_of_lengths_is_right_for_each_assignment(way):
    strategy = mirrored(3)

    def step(x):
        return rx.get_replica_context().all_gather(x, axis=0)

    def in_step(x):
        return strategy.run(step, (x,)).values[0]

    joined = {
        "all_gather": in_step,
        "all_gather in a function": rx.function(in_step),
        "gather": rx.function(lambda x: strategy.gather(x, axis=0)),
        "values": rx.function(lambda x: jnp.concatenate(x.values)),
    }[way]
    for lengths in [(1, 2, 2), (2, 1, 2), (1, 2, 2), (1, 1, 2)]:
        parts = [10 * i + np.arange(n) for i, n in enumerate(lengths)]
        assert joined(per_replica(strategy, parts)).tolist() == np.concatenate(parts).tolist()


def test_an_average_inside_a_custom_derivative():
    strategy = mirrored(3)
    w = variable(strategy, 2.0)

    @jax.custom_vjp
    def average(x):
        return rx.compute_average_loss(x)

    average.defvjp(lambda x: (average(x), rx.compute_average_loss(x) * x), lambda x, g: (g * x,))

    def step(x):
        return jax.grad(jax.jit(lambda w: average(w * x)))(w.value)

    for lengths in [(1, 2, 2), (1, 1, 2)]:
        got = strategy.run(step, (per_replica(strategy, [np.ones(n, "f4") for n in lengths]),))
        assert_close(local(strategy, got), [4 * n * n / sum(lengths) for n in lengths])


def test_assignments_that_have_passed_leave_nothing_behind():
    strategy = mirrored(4)
    for assignment in itertools.permutations((0, 0, 1, 2)):
        strategy.run(jnp.negative, (per_replica(strategy, _tokens(assignment)),))
    gc.collect()
    assert len(values._uneven_specs(strategy._replicas)) == 0

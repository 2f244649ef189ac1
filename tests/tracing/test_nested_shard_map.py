"""A `shard_map` over a model axis, inside a step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from tools import assert_close, variable

import replicax as rx

W = np.random.default_rng(0).normal(size=(4, 6)).astype("f4")
ROWS = np.random.default_rng(1).normal(size=(4, 4)).astype("f4")
COLUMNS, WHOLE = jax.P(None, "model"), jax.P()


@pytest.fixture
def strategy():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    return rx.MirroredStrategy(mesh=mesh, axis_name="data")


def over_model(fn, in_specs, out_specs, **options):
    return jax.shard_map(
        fn, in_specs=in_specs, out_specs=out_specs, axis_names={"model"}, **options
    )


def run(strategy, step, rows):
    (batch,) = strategy.distribute_dataset([rows])
    return strategy.local_results(strategy.run(step, (batch,)))


@pytest.mark.parametrize("count", [4, 3, 1])
def test_training_through_it_matches_one_device(strategy, count):
    w = variable(strategy, W)
    with strategy.scope():
        optimizer = rx.Optimizer(optax.sgd(0.1), w)
    product = over_model(lambda x, w: lax.psum(x @ w, "model"), (COLUMNS, jax.P("model")), WHOLE)

    def step(x):
        def loss(w):
            return rx.compute_average_loss(jnp.sin(product(x, w)).sum(1))

        optimizer.apply_gradients(jax.grad(loss)(w.value))

    run(strategy, step, ROWS[:count])
    assert_close(
        w.numpy(), W - 0.1 * jax.grad(lambda w: jnp.sin(ROWS[:count] @ w).sum(1).mean())(W)
    )


@pytest.mark.parametrize("count", [4, 3])
def test_a_mirrored_value_stays_mirrored_beside_rows(strategy, count):
    w = variable(strategy, W)
    both = over_model(lambda x, w: (x.sum(0), w * 2), (COLUMNS, COLUMNS), (jax.P("model"), COLUMNS))
    run(strategy, lambda x: w.assign(both(x, w.value)[1]), ROWS[:count])
    assert_close(w.numpy(), W * 2)
    with pytest.raises(ValueError, match="may differ between replicas"):
        run(strategy, lambda x: w.assign(W * both(x, w.value)[0][0]), ROWS[:count])


@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("count", [4, 3])
def test_it_may_hold_a_collective_over_the_replicas(strategy, count, check_vma):
    def scaled(x):
        return x / lax.psum(jnp.exp(x).sum(0, keepdims=True), "data")

    step, rows = over_model(scaled, COLUMNS, COLUMNS, check_vma=check_vma), ROWS[:count]
    got = np.concatenate(run(strategy, step, rows))
    assert_close(got, rows / np.exp(rows).sum(0, keepdims=True))


def test_it_may_split_uneven_lengths(strategy):
    total = over_model(lambda x: lax.psum(x.sum(), "model"), jax.P("model"), WHOLE)
    got = run(strategy, lambda x: total(jnp.repeat(x, 2)), ROWS[:3])
    assert_close(list(got), [2 * ROWS[:2].sum(), 2 * ROWS[2].sum()])


def test_uneven_lengths_that_it_splits_are_refused_beside_such_a_collective(strategy):
    total = over_model(
        lambda x: lax.psum(lax.psum(x.sum(), "model"), "data"),
        jax.P("model"),
        WHOLE,
        check_vma=False,
    )
    with pytest.raises(ValueError, match="different shapes"):
        run(strategy, lambda x: total(jnp.repeat(x, 2)), ROWS[:3])


@pytest.mark.parametrize("use", [lambda w: w.value, lambda w: w.assign(W)], ids=["read", "write"])
def test_a_variable_inside_it_is_refused_with_the_fix(strategy, use):
    w = variable(strategy, W, name="w")
    with pytest.raises(RuntimeError, match="inside `shard_map`.*`variable.value` before it"):
        run(strategy, over_model(lambda x: [use(w), x][1], WHOLE, WHOLE), ROWS)


@pytest.mark.parametrize("count", [4, 3])
def test_it_may_lie_in_a_scan_over_checkpointed_layers_that_read_variables(strategy, count):
    layers = np.stack([W[:, :4], W[:, 2:]])
    scale = variable(strategy, np.float32(0.5))
    product = over_model(lambda x, w: lax.psum(x @ w, "model"), (COLUMNS, jax.P("model")), WHOLE)

    def gradient(x, product, scale, combine):
        def layer(x, w):
            return jnp.tanh(product(x, w) * scale() + combine(x.sum()) / 9), None

        return jax.grad(lambda ws: lax.scan(jax.checkpoint(layer), x, ws)[0].sum())(layers)

    def step(x):
        return gradient(x, product, lambda: scale.value, lambda x: lax.psum(x, "data"))

    want = gradient(ROWS[:count], jnp.matmul, lambda: 0.5, lambda x: x)
    assert_close(sum(map(np.asarray, run(strategy, step, ROWS[:count]))), want, 1e-4, 1e-5)

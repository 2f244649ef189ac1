"""Replicas that take different paths, on a mesh where the compiler adds collectives of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tools import assert_close, variable

import replicax as rx

pytestmark = pytest.mark.slow

W = np.random.default_rng(0).normal(size=(4, 12)).astype("f4")
ROWS = np.abs(np.random.default_rng(1).normal(size=(4, 4))).astype("f4") * [[1], [1], [-1], [-1]]
COLUMNS = jax.P(None, "model")


@pytest.fixture
def strategy():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    return rx.MirroredStrategy(mesh=mesh, axis_name="data")


def fused(x, w):
    """Splitting the sharded columns in three makes the compiler exchange them."""
    q, k, v = jnp.split(x @ w, 3, axis=-1)
    return jnp.tanh(q * k + v)


def own_branch(x, w):
    return lax.cond(x.sum() > 0, fused, lambda x, w: -x, x, w)


def own_passes(x, w):
    return lax.fori_loop(0, 1 + 2 * (x.sum() > 0), lambda _, x: fused(x, w), x)


def own_passes_for_each_row(x, w):
    return jax.vmap(lambda row: own_passes(row, w))(x)


def guarded_loop(x, w):
    """On a negative sum the loop would never end."""

    def double(x):
        return lax.while_loop(lambda x: x.sum() < 50, lambda x: 2 * x + abs(fused(x, w)) / 99, x)

    return lax.cond(x.sum() > 0, double, lambda x: x, x)


def over_model(fn, in_specs, **options):
    return jax.shard_map(fn, in_specs=in_specs, out_specs=COLUMNS, axis_names={"model"}, **options)


def run(strategy, step, rows):
    w = variable(strategy, jax.device_put(W, jax.NamedSharding(strategy.mesh, COLUMNS)))
    (batch,) = strategy.distribute_dataset([rows])
    return list(strategy.local_results(strategy.run(lambda x: step(x, w.value), (batch,))))


@pytest.mark.parametrize("count", [4, 3, 1])
def test_each_replica_gets_the_results_of_its_own_path(strategy, count):
    def step(x, w):
        paths = fused, own_branch, own_passes, own_passes_for_each_row, guarded_loop
        return [fn(x, w) for fn in paths], jax.grad(lambda w: own_branch(x, w).sum())(w)

    want = [jax.jit(step)(x, W) for x in np.array_split(ROWS[:count], 2)]
    assert_close(run(strategy, step, ROWS[:count]), want, 1e-4, 1e-5)


@pytest.mark.parametrize("count", [3, 1])
def test_a_shard_map_with_sharded_results_in_a_scan(strategy, count):
    def step(x, w, product):
        def layer(carry, _):
            x, w = carry
            y, w = product(x, w)
            return (jnp.tanh(y[:, 3:7]), w), None

        def loss(w):
            x_and_w = lax.scan(layer, (x, w), length=2)[0]
            return x_and_w[0].sum(), x_and_w[1]

        return jax.grad(loss, has_aux=True)(w)

    def product(x, w):
        return x @ w, w / 2

    def mapped_step(x, w):
        grads, new = step(x, w, over_model(product, (jax.P(), COLUMNS)))
        kept.assign(new)
        return grads

    kept = variable(strategy, W)
    got = sum(map(np.asarray, run(strategy, mapped_step, ROWS[:count]))), kept.numpy()
    assert_close(got, step(ROWS[:count], W, product), 1e-4, 1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_branch_inside_a_shard_map_may_hold_a_permutation(strategy, check_vma):
    def swap(x):
        return lax.ppermute(x, "model", [(0, 1), (1, 0)])

    def body(x):
        return lax.cond(lax.psum(x.sum(), "model") > 0, swap, jnp.negative, x)

    got = run(strategy, lambda x, _: over_model(body, COLUMNS, check_vma=check_vma)(x), ROWS[:3])
    assert_close(got, [np.roll(ROWS[:2], 2, 1), -ROWS[2:3]])


def test_a_callback_runs_only_on_the_replicas_that_reach_it(strategy):
    def step(x, w):
        def noted(x):
            y = fused(x, w)
            jax.debug.callback(lambda y: seen.append(np.asarray(y)), y)
            return y

        return lax.cond(x.sum() < 0, noted, lambda x: x, x)

    seen = []
    jax.block_until_ready(run(strategy, step, ROWS[:3]))
    jax.effects_barrier()
    assert_close(seen, [fused(ROWS[2:3], W)])


def test_a_branch_that_is_not_taken_puts_no_nan_into_a_gradient_from_outside(strategy):
    def step(scale, x):
        return lax.cond(x.sum() > 0, jnp.sqrt, jnp.square, scale * x).sum()

    (batch,) = strategy.distribute_dataset([ROWS[:3]])
    got = jax.grad(lambda scale: strategy.reduce("sum", strategy.run(step, (scale, batch))))(2.0)
    assert_close(got, jax.grad(lambda s: step(s, ROWS[:2]) + step(s, ROWS[2:3]))(2.0))

"""A custom derivative that reads Variables holds for a gradient of the whole step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tools import assert_close, mirrored, variable

import replicax as rx

ROWS = np.random.default_rng(0).normal(size=(3, 3)).astype("f4")
STATE = {"scale": np.float32([1, 2, 3]), "limit": np.float32(0.5)}


def loss_with_rules(read):
    """Neither rule is the true derivative, so to leave one out changes the gradient."""

    @jax.custom_jvp
    def scaled(x, power):
        return read()["scale"] * x**power, power + 1

    @scaled.defjvp
    def _(primals, tangents):
        counted = np.zeros((), jax.dtypes.float0)
        return scaled(*primals), (read()["limit"] * primals[0] * tangents[0], counted)

    clipped = jax.custom_vjp(lambda x: read()["scale"] * x)
    clipped.defvjp(lambda x: (clipped(x), x), lambda x, g: (x * jnp.minimum(g, read()["limit"]),))

    def loss(w, x):
        by_row = lax.map(lambda row: jnp.sin(clipped(w * row)), x)
        return jnp.sum(by_row) + jnp.sum(x.sum(0) * scaled(w, 2)[0])

    return loss


@pytest.mark.slow
@pytest.mark.parametrize("way", ["uneven", "jit", "function"])
def test_the_rule_is_applied(way):
    strategy = mirrored(2)
    state = variable(strategy, STATE)
    loss = loss_with_rules(lambda: state.value)
    (batch,) = strategy.distribute_dataset([ROWS])

    def outside(w):
        if way in ("jit", "function"):
            return strategy.jit(loss)(w, batch) if way == "jit" else rx.function(loss)(w, ROWS)
        return strategy.reduce("sum", strategy.run(loss, (w, batch)), axis=None)

    want = jax.jit(jax.grad(loss_with_rules(lambda: jax.tree.map(jnp.asarray, STATE))))
    for w in ROWS[:2]:
        assert_close(jax.grad(outside)(w), want(w, ROWS), atol=1e-5)


def test_a_rule_that_writes_or_reads_what_its_function_does_not_is_refused():
    strategy = mirrored(1)
    read, other = variable(strategy, 2.0), variable(strategy, 3.0)
    for factor in (lambda: other.value, lambda: read.assign(1.0).value):
        fn = jax.custom_jvp(lambda x: read.value * x)
        fn.defjvp(lambda x, t, fn=fn, factor=factor: (fn(*x), factor() * t[0]))
        with pytest.raises(RuntimeError, match="Take the gradient inside the step"):
            jax.grad(lambda x, fn=fn: strategy.run(fn, (x,)))(1.0)


def test_a_constant_part_of_a_split_vector_gets_no_tangent():
    def step(x, scale, fixed):
        first, second = jnp.split(x, 2)
        return jnp.concatenate([jnp.sqrt(first * scale), jnp.sqrt(second * fixed)])

    strategy, x, ones = mirrored(2), jnp.array([1.0, 2.0, 0.0, 3.0]), jnp.ones(2)

    def mean(scale):
        return strategy.reduce("mean", strategy.run(step, (x, scale, ones)), axis=None)

    assert_close(jax.jacfwd(mean)(ones), jax.jacfwd(step, 1)(x, ones, ones))

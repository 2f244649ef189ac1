"""What the traces for several shapes have in common, and what they only seem to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tools import assert_close, mirrored, variable

import replicax as rx

ROWS = np.random.default_rng(0).normal(size=(7, 3)).astype("f4")
W = np.random.default_rng(1).normal(size=(3, 3)).astype("f4")


def layer(h, u):
    u = jax.nn.softplus(W @ u)
    return jnp.tanh(h @ W) * u[None], u


def scanned(body):
    return lambda *first: lax.scan(lambda carry, _: (body(*carry), None), first, length=2)[0]


def looped(h, u):
    h, u = lax.stop_gradient((h, u))
    return lax.while_loop(lambda c: c[2] < 2, lambda c: (*layer(*c[:2]), c[2] + 1), (h, u, 0))[:2]


def beside_a_loop_over_rows(h, u):
    return layer(lax.map(jnp.sin, h), u)


WRAPPERS = [
    scanned(layer),
    jax.checkpoint(layer),
    lambda h, u: lax.cond(u[0] < 9, layer, lambda h, u: (h, u), h, u),
    scanned(jax.checkpoint(beside_a_loop_over_rows)),
    lambda h, u: lax.optimization_barrier(layer(h, u)),
    lambda h, u: (h, looped(h, u)[1]),
]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [7, 3])
def test_mirrored_state_leaves_control_flow_beside_the_rows(rows):
    def gradient(x, u):
        def loss(h):
            state = h, u
            for wrapper in WRAPPERS:
                state = wrapper(*state)
            return state[0].sum(), state[1]

        return jax.grad(loss, has_aux=True)(x)

    def step(x):
        grads, new = gradient(x, u.value)
        u.assign(new)
        return grads

    strategy = mirrored(4)
    u = variable(strategy, W[0])
    got = strategy.run(step, tuple(strategy.distribute_dataset([ROWS[:rows]])))
    assert_close((strategy.gather(got, 0), u.numpy()), jax.jit(gradient)(ROWS[:rows], W[0]), 1e-4)


def passes_on(count):
    """The last carry takes three passes to hear of the first."""
    return lambda x, u: lax.scan(
        lambda c, _: ((count(x), *c[:-1]), None), (u[0], u[1], u[2]), length=3
    )[0][2]


@pytest.mark.parametrize(
    "value",
    [
        passes_on(lambda x: jnp.float32(len(x))),
        passes_on(jnp.sum),
        lambda x, u: lax.scan(lambda c, _: (c + 1, None), u[0], x)[0],
        lambda x, u: lax.while_loop(lambda c: c < len(x), lambda c: c + 1, u[0]),
        lambda x, u: lax.cond(u[0] < len(x), jnp.sin, jnp.cos, u[0]),
        lambda x, u: jax.checkpoint(lambda x, u: (x, u[len(x)]))(x, u)[1],
    ],
)
def test_state_that_depends_on_the_rows_or_their_number_is_still_refused(value):
    strategy = mirrored(2)
    u, target = variable(strategy, W[0]), variable(strategy, 0.0)
    (x,) = strategy.distribute_dataset([ROWS[:3]])
    with pytest.raises(ValueError, match="may differ between replicas"):
        strategy.run(lambda x: target.assign(value(x, u.value)), (x,))


def test_a_print_beside_mirrored_state_happens_once_on_each_replica():
    def printing(h, u):
        jax.debug.callback(lambda h: seen.append(len(h)), h)
        return layer(h, u)

    strategy, seen = mirrored(2), []
    u = variable(strategy, W[0])
    (x,) = strategy.distribute_dataset([ROWS[:3]])
    strategy.run(lambda x: u.assign(scanned(printing)(x, u.value)[1]), (x,))
    assert_close(u.numpy(), scanned(layer)(ROWS, W[0])[1])
    jax.effects_barrier()
    assert sorted(seen) == [1, 1, 2, 2]


def test_a_jitted_loss_counts_the_rows_of_each_batch_that_it_is_given():
    strategy, loss = mirrored(4), jax.jit(lambda x: rx.compute_average_loss(x**2))
    batches = [ROWS.ravel()[:count] for count in (8, 5, 7)]
    got = strategy.run(lambda *xs: [*map(loss, xs)], tuple(strategy.distribute_dataset(batches)))
    assert_close(strategy.reduce("sum", got), [np.mean(x**2) for x in batches])


def with_gradient(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


def gradient_from_outside(loss, rows=ROWS[:3, 0]):
    strategy = mirrored(2)
    (x,) = strategy.distribute_dataset([rows])
    return jax.grad(lambda w: strategy.reduce("sum", strategy.run(loss, (w, x))))(2.0)


@pytest.mark.slow
def test_equal_functions_keep_their_different_derivatives():
    reverse, halve = with_gradient(jnp.negative), with_gradient(lambda g: g / 2)

    def in_scan(fn, x, w):
        return scanned(lambda x, w: (fn(x), fn(w)))(x, w)

    def loss(w, x):
        h, by_rows = w * x, with_gradient(lambda g: len(x) * (g + 1))
        first, second = in_scan(reverse, h, w), in_scan(halve, h, w)
        in_one_trace = (reverse(h) ** 2 + halve(h)).sum() + reverse(w) ** 2 + halve(w)
        in_loops = (first[0] * first[1] + second[0] ** 2 * second[1]).sum()
        return in_one_trace + in_loops + by_rows(w) ** 2 + in_scan(by_rows, h, w)[1]

    want = jax.jit(jax.grad(lambda w: loss(w, ROWS[:2, 0]) + loss(w, ROWS[2:3, 0])))(2.0)
    assert_close(gradient_from_outside(loss), want)


def test_a_custom_derivative_around_a_collective_is_kept_or_refused():
    def broadcast(w, x):
        return rx.get_replica_context().broadcast((w * x).sum(), 1)

    assert_close(gradient_from_outside(broadcast), 2 * ROWS[2, 0])
    total = jax.custom_jvp(lambda x: lax.psum(x.sum(), "replica"))
    total.defjvp(lambda x, t: (total(*x), 5 * t[0].sum()))
    centred = with_gradient(lambda g: g - lax.psum(g.sum(), "replica"))
    for fn in (total, centred):
        with pytest.raises(RuntimeError, match="Take the gradient inside the step"):
            gradient_from_outside(lambda w, x, fn=fn: fn(w * x).sum())

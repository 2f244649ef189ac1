import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax
from tools import (
    assert_close,
    local,
    lowered,
    mirrored,
    mlp,
    mlp_batches,
    mlp_params,
    on_each,
    per_replica,
    row_losses,
    variable,
)

import replicax as rx

ROWS = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
W = np.random.default_rng(1).normal(size=(3, 3)).astype("f4")


@pytest.mark.slow
@given(st.integers(0, 20), st.integers(1, 10), st.integers(1, 8))
@example(0, 4, 3)
@example(9, 8, 8)
def test_weights_metrics_and_predictions_equal_one_devices(rows, batch_size, replicas):
    batches = mlp_batches([min(batch_size, rows - i) for i in range(0, rows, batch_size)] or [0])
    strategy, want = mirrored(replicas), mlp_params()
    with strategy.scope():
        params = rx.Variable(want)
        optimizer = rx.Optimizer(optax.sgd(0.1), params)
        total = rx.Variable(0.0, synchronization="on_read", aggregation="sum")

    def step(batch):
        before = params.value
        total.assign_add(row_losses(before, batch).sum())
        loss = jax.grad(lambda p: rx.compute_average_loss(row_losses(p, batch)))
        optimizer.apply_gradients(loss(before))
        return mlp(before, batch["x"])

    @jax.jit
    def plain_step(p, batch):
        loss, grads = jax.value_and_grad(lambda p: row_losses(p, batch).sum())(p)
        scale = 0.1 / max(len(batch["x"]), 1)
        return jax.tree.map(lambda p, g: p - scale * g, p, grads), loss, mlp(p, batch["x"])

    want_total = 0.0
    for batch, distributed in zip(batches, strategy.distribute_dataset(batches), strict=True):
        want, loss, predictions = plain_step(want, batch)
        want_total += loss
        got = strategy.gather(strategy.run(step, (distributed,)), axis=0)
        assert_close(got, predictions, atol=1e-5)
    assert_close((params.numpy(), total.numpy()), (want, want_total), atol=1e-5)


def test_an_empty_replica_gives_no_nan():
    strategy, total, count = mirrored(4), 0.0, 0

    def step(x):
        return jax.grad(lambda w: rx.compute_average_loss(jnp.log(w * x)))(2.0), x.sum(), len(x)

    for batch in strategy.distribute_dataset([np.arange(1.0, 9.0), np.array([9.0])]):
        grad, rows_sum, rows = strategy.reduce("sum", strategy.run(step, (batch,)), axis=None)
        assert float(grad) == pytest.approx(0.5)
        total, count = total + rows_sum, count + rows
    assert total / count == 5


def test_reduce_and_gather_of_ragged_values():
    strategy = mirrored(2)
    ragged = per_replica(strategy, [[1.0, 2.0, 3.0], [10.0]])
    got = [float(strategy.reduce(op, ragged, axis=0)) for op in ("mean", "min", "max", "prod")]
    assert got == [4, 1, 10, 60]
    strategy = mirrored(4)
    pieces = [[1, 2], [3], [], [4, 5, 6]]
    ragged = strategy.distribute_values_from_function(lambda c: pieces[c.replica_id_in_sync_group])
    assert strategy.gather(ragged, axis=0).tolist() == [1, 2, 3, 4, 5, 6]
    inside = strategy.run(lambda x: rx.get_replica_context().all_gather(x[::2], 0), (ragged,))
    assert local(strategy, inside) == [[1, 3, 4, 6]] * 4
    wide = per_replica(strategy, [np.ones((1, 2))] * 3 + [np.ones((2, 3))])
    with pytest.raises(ValueError, match=r"replica 3 has \(2, 3\)"):
        strategy.gather(wide, axis=0)


def test_row_counts():
    strategy = mirrored(4)
    (x,) = strategy.distribute_dataset([ROWS])
    v = variable(strategy, 0)
    counts = strategy.run(lambda x: rx.get_replica_context().all_reduce("sum", len(x)), (x,))
    assert local(strategy, counts) == [5] * 4
    with pytest.raises(ValueError, match=r"len\(x\)"):
        strategy.run(lambda x: v.assign_add(len(x)), (x,))
    strategy.run(lambda x: v.assign_add(x.shape[1]), (x,))
    assert int(v) == 3
    moments = on_each([[1.0, 2.0, 3.0], [10.0]], lambda ctx, x: ctx.moments(x, 0))
    assert np.array(moments).tolist() == [[4, 12.5]] * 2


def normalise(x):
    mean, variance = rx.get_replica_context().moments(x, 0, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 0.1)


def layer(x, w):
    return jnp.tanh(normalise(x @ w))


@jax.custom_vjp
def centred_gradient(x):
    return x


centred_gradient.defvjp(lambda x: (x, None), lambda _, g: (normalise(g),))


@jax.custom_jvp
def custom_layer(x, w):
    return layer(x, w)


custom_layer.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))


def scanned(body):
    return lambda x, w: lax.scan(lambda x, w: (body(x, w), None), x, jnp.stack([w, w.T]))[0]


MODELS = {
    "plain": layer,
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "custom_jvp": custom_layer,
    "custom_vjp": lambda x, w: centred_gradient(x @ w),
    "cond": lambda x, w: lax.cond(w.sum() > 0, layer, lambda x, w: layer(x * x, w), x, w),
    "cond in a checkpoint": jax.checkpoint(
        lambda x, w: lax.cond(jnp.sin(w).sum() > 0, layer, lambda x, w: layer(x * x, w), x, w)
    ),
    "scan": scanned(layer),
    "scan of checkpoints": scanned(jax.checkpoint(layer)),
    "vmap": lambda x, w: jax.vmap(layer, (None, 0))(x, jnp.stack([w, w.T])).sum(0),
    "flatten": lambda x, w: layer(x[:, :, None].reshape(len(x), -1), w),
    "rows": lambda x, w: layer(lax.map(lambda row: row @ w, x), w),
}


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [3, 8])
@pytest.mark.parametrize("name", MODELS)
def test_collectives_inside_transformations_and_their_gradients(name, replicas):
    def step(x):
        def loss(w):
            out = MODELS[name](x, w)
            return rx.compute_average_loss(jnp.sin(out + x).sum(axis=1)), out

        return jax.grad(loss, has_aux=True)(W)

    strategy = mirrored(replicas)
    grad, out = strategy.run(step, tuple(strategy.distribute_dataset([ROWS])))
    got = strategy.reduce("sum", grad, axis=None), strategy.gather(out, axis=0)
    assert_close(got, jax.jit(step)(ROWS), atol=1e-5)


def test_a_while_loop_on_an_all_reduced_condition():
    def step(ctx, x):
        return lax.while_loop(lambda x: ctx.all_reduce("sum", x.sum()) < 40, lambda x: 2 * x, x)

    assert [x.tolist() for x in on_each([[1, 2], [3], []], step, "i4")] == [[8, 16], [24], []]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ctx, x: lax.map(lambda row: ctx.all_reduce("sum", row), x), "once after it"),
        (lambda ctx, x: ctx.all_reduce("sum", x), "Reduce over the rows first"),
        (lambda ctx, x: ctx.all_reduce("sum", 1) if len(x) else 0, "same collectives"),
        (lambda ctx, x: x.max(), "Replica 2 is empty(.|\n)*initial"),
    ],
)
def test_what_cannot_be_expressed_names_the_fix(step, message):
    with pytest.raises(ValueError, match=message):
        on_each([[1.0, 2.0], [3.0], []], step)


@pytest.mark.parametrize(
    "mean", [lambda ctx, x: ctx.all_reduce("mean", x), lambda ctx, x: lax.pmean(x, ctx.axis_name)]
)
def test_an_equal_weight_mean_warns_once_and_only_on_an_uneven_batch(mean):
    strategy = mirrored(2)

    def step(x):
        return mean(rx.get_replica_context(), x.mean())

    even, *uneven = strategy.distribute_dataset([np.ones(4), np.ones(3), np.ones(5)])
    with warnings.catch_warnings(action="error"):
        strategy.run(step, (even,))
    with pytest.warns(UserWarning, match="compute_average_loss") as caught:
        for batch in uneven:
            strategy.run(step, (batch,))
    assert len(caught) == 1


def test_each_layout_is_traced_once_and_even_batches_need_no_switch():
    strategy = mirrored(4)
    even, short = strategy.distribute_dataset([np.ones(8), np.ones(5)])
    assert "stablehlo.case" in lowered(strategy, jnp.sum, short)
    assert "stablehlo.case" not in lowered(strategy, jnp.sum, even)
    strategy.run(jnp.sum, (short,))
    with jax.no_tracing():
        assert strategy.run(jnp.sum, (short,)).array.tolist() == [2, 1, 1, 1]


def test_dropout_and_counters_on_a_short_batch():
    strategy = mirrored(4)
    with strategy.scope():
        keys, rows = rx.KeyStream(0), rx.Variable(0, aggregation="sum")

    def step(x):
        rows.assign_add(len(x))
        return jax.random.uniform(keys.next(), x.shape)

    (x,) = strategy.distribute_dataset([ROWS[:3]])
    draws = [strategy.gather(strategy.run(step, (x,)), 0) for _ in range(2)]
    assert (len(np.unique(draws)), int(rows)) == (18, 6)


def test_merge_call_weighs_rows_and_sums_python_numbers():
    def merge(strategy, x, count):
        return strategy.reduce("mean", x, 0), strategy.reduce("sum", count), strategy.gather(x, 0)

    for got in on_each([[1.0, 2.0], [6.0], []], lambda ctx, x: ctx.merge_call(merge, (x, len(x)))):
        assert [x.tolist() for x in got] == [3, 3, [1, 2, 6]]


def test_a_cond_on_a_variable_inside_a_checkpoint():
    def gradient(strategy):
        v = variable(strategy, 1.0)

        @jax.checkpoint
        def block(x, w):
            return lax.cond(v > w[0, 0], layer, lambda x, w: layer(x * x, w), x, w)

        def step(x):
            return jax.grad(lambda w: rx.compute_average_loss(jnp.sin(block(x, w) + x)))(W)

        return strategy.reduce(
            "sum", strategy.run(step, tuple(strategy.distribute_dataset([ROWS])))
        )

    assert_close(gradient(mirrored(3)), gradient(rx.get_strategy()), atol=1e-5)


def test_a_write_in_a_differentiated_cond_beside_an_empty_replica():
    def results(strategy):
        v = variable(strategy, 0.0, aggregation="sum")

        def branch(x, w):
            y = lax.map(lambda row: jnp.sin(row @ w), x)
            return y * v.assign_add(y.sum()).value

        def loss(w, x):
            return rx.compute_average_loss(lax.cond(w[0, 0] > 0, branch, layer, x, w))

        (x,) = strategy.distribute_dataset([ROWS[:3]])
        return strategy.reduce("sum", strategy.run(jax.grad(loss), (abs(W), x))), v.numpy()

    assert_close(results(mirrored(4)), results(rx.get_strategy()), atol=1e-5)

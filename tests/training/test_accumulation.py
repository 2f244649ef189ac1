"""Token losses and micro-batches, against plain JAX on the whole batch."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tools import assert_close, lowered, mirrored

import replicax as rx

W = np.float32([[0.5, -1.0], [2.0, 0.3], [-0.7, 1.0]])


def tokens(rows, density=0.6, dtype="f"):
    rng = np.random.default_rng(rows)
    mask = (rng.random((rows, 2)) < density) * (1 + 2 * rng.random((rows, 2)))
    return {"x": rng.normal(size=(rows, 3)).astype("f"), "mask": mask.astype(dtype)}


def token_losses(w, batch):
    return jnp.tanh(batch["x"] @ w) ** 2


def loss_sum_and_weight(w, batch):
    return jnp.sum(token_losses(w, batch) * batch["mask"]), jnp.sum(batch["mask"])


def on_one_device(batch):
    if not batch["mask"].any():
        return 0.0, np.zeros_like(W)
    return jax.jit(jax.value_and_grad(lambda w: jnp.divide(*loss_sum_and_weight(w, batch))))(W)


def distributed(strategy, batch):
    return next(iter(strategy.distribute_dataset([batch])))


@pytest.mark.slow
@settings(max_examples=3)
@example(rows=0, replicas=2, microbatches=2, density=1, dtype="f")
@example(rows=4, replicas=2, microbatches=1, density=0, dtype="i")
@example(rows=3, replicas=4, microbatches=8, density=1, dtype="?")
@example(rows=11, replicas=2, microbatches=4, density=0.6, dtype="f")
@given(
    rows=st.integers(0, 20),
    replicas=st.integers(1, 8),
    microbatches=st.integers(1, 6),
    density=st.sampled_from([0.2, 0.8]),
    dtype=st.sampled_from("?if"),
)
def test_both_helpers_equal_one_device_in_both_views(rows, replicas, microbatches, density, dtype):
    strategy, batch = mirrored(replicas), tokens(rows, density, dtype)

    def step(batch):
        def loss(w):
            return rx.weighted_average_loss(token_losses(w, batch), batch["mask"])

        accumulated = rx.accumulate_gradients(
            loss_sum_and_weight, W, batch, microbatches=microbatches
        )
        return jax.value_and_grad(loss)(W), accumulated

    want, given = (on_one_device(batch),) * 2, distributed(strategy, batch)
    assert_close(strategy.reduce("sum", strategy.run(step, args=(given,))), want)
    assert_close(strategy.jit(step)(given), want)


def test_weights_line_up_with_rows_and_hide_nans():
    losses = jnp.array([[1.0, 3.0], [np.nan, np.inf], [4.0, 8.0]])
    value, grads = jax.value_and_grad(rx.weighted_average_loss)(losses, np.array([3, 0, 1]))
    assert_close((value, grads * 8), (3, np.array([[3, 3], [0, 0], [1, 1]])))
    assert rx.weighted_average_loss(jnp.full(4, 6e4, jnp.float16), np.ones(4, bool)) == 6e4
    with pytest.raises(ValueError, match="`weights` has shape"):
        rx.weighted_average_loss(losses, np.ones(2))
    with mirrored(2).scope(), pytest.raises(RuntimeError, match="cross-replica"):
        rx.weighted_average_loss(losses, 1)


@pytest.mark.slow
def test_auxiliary_results_metrics_and_other_leaves():
    """The micro-batches have 2 rows, as many as the sums for each column, and then 1 or none."""
    strategy = mirrored(2)
    with strategy.scope():
        seen = rx.metrics.Sum("int64")

    def fn(w, batch):
        assert batch["task"] == "a"
        seen.update_state(len(batch["x"]))
        losses = token_losses(w, batch) * batch["scale"]
        aux = {"rows": losses, "columns": losses.sum(0), "count": len(losses)}
        aux["tokens"] = losses.ravel()
        return loss_sum_and_weight(w, batch), aux

    def step(batch):
        return rx.accumulate_gradients(fn, W, batch, microbatches=4, has_aux=True)[0][1]

    for rows in 13, 5:
        batch = tokens(rows)
        want = 2 * token_losses(W, batch)
        given = distributed(strategy, batch | {"id": ["a"] * rows, "task": "a", "scale": 2})
        for aux in strategy.run(step, args=(given,)), strategy.jit(step)(given):
            assert_close(strategy.gather(aux.pop("rows"), axis=0), want)
            assert_close(strategy.gather(aux.pop("tokens"), axis=0), want.ravel())
            if isinstance(aux["count"], rx.PerReplica):
                aux = strategy.reduce("sum", aux)
            assert_close(aux, {"columns": want.sum(0), "count": rows})
    assert seen.result() == 36


@pytest.mark.slow
@pytest.mark.parametrize("rows", [7, 2])
def test_sharded_parameters_with_collectives_in_every_microbatch(rows):
    strategy, batch = mirrored(3, variable_partitioner=rx.FullyShardedPartitioner()), tokens(rows)
    with strategy.scope():
        w = rx.Variable(W)
        optimizer = rx.Optimizer(optax.sgd(1.0), w)

    def fn(shards, batch):
        return loss_sum_and_weight(rx.unshard(shards), batch)

    def step(batch):
        optimizer.apply_gradients(rx.accumulate_gradients(fn, w.local, batch, microbatches=4)[1])

    for call in strategy.jit(step), lambda batch: strategy.run(step, args=(batch,)):
        w.assign(W)
        call(distributed(strategy, batch))
        assert_close(w.numpy(), W - on_one_device(batch)[1])


def test_a_replica_with_fewer_rows_need_not_run_on_none():
    strategy = mirrored(2)

    def fn(w, x):
        return w * x.max(), len(x)

    def step(x):
        return rx.accumulate_gradients(fn, 1.0, x, microbatches=2)[1]

    batch = distributed(strategy, np.float32([1, 2, 6]))
    assert float(strategy.reduce("sum", strategy.run(step, args=(batch,)))) == 3


def test_the_gradient_is_reduced_once_and_summed_in_float32():
    strategy = mirrored(2)
    with strategy.scope():
        w = rx.Variable(jnp.zeros(5, jnp.bfloat16))
        optimizer = rx.Optimizer(optax.sgd(1.0), w)

    def fn(w, x):
        return jnp.sum(w) * jnp.sum(x), len(x)

    def step(x):
        optimizer.apply_gradients(rx.accumulate_gradients(fn, w.value, x, microbatches=1024)[1])

    batch = distributed(strategy, np.ones(2048, jnp.bfloat16))  # A bfloat16 sum stalls at 256.
    strategy.run(step, args=(batch,))
    assert w.numpy().tolist() == [-1] * 5
    reduced = re.findall(r"\}\) : \(tensor<(\w+)>\)", lowered(strategy, step, batch))
    assert sorted(reduced) == ["5xbf16", "f32"]


@pytest.mark.slow
def test_an_nnx_module_keeps_its_state_from_microbatch_to_microbatch():
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    def fn(model, x):
        return jnp.sum(model(x) ** 3), len(x)

    x, reference, strategy = tokens(9)["x"], make(), mirrored(2)
    gradient = nnx.jit(nnx.grad(lambda model, x: fn(model, x)[0]))
    want = jax.tree.map(lambda a, b: (a + b) / 9, *(gradient(reference, x[i::2]) for i in (0, 1)))
    model = strategy.place(make)
    step = strategy.jit(lambda model, x: rx.accumulate_gradients(fn, model, x, microbatches=2)[1])
    got = step(model, distributed(strategy, x)), nnx.state(model, nnx.BatchStat)
    want = want, nnx.state(reference, nnx.BatchStat)
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), atol=1e-4)


def test_nnx_objects_inside_params_keep_their_state_and_ties():
    class Layer(nnx.Module):
        def __init__(self, w):
            self.w, self.calls = w, nnx.BatchStat(jnp.zeros(()))

    def fn(params, rows):
        first, second = params["layers"]
        second.calls[...] += 1
        w = params["scale"] * (first.w[...] + second.w[...]) / 2
        return loss_sum_and_weight(w, rows), jax.random.uniform(params["rngs"](), (2,))

    tied, batch, fresh = nnx.Param(jnp.asarray(W)), tokens(4), nnx.Rngs(0)
    params = {"layers": (Layer(tied), Layer(tied)), "rngs": nnx.Rngs(0), "scale": 1.0}
    (loss, noise), grads = rx.accumulate_gradients(fn, params, batch, microbatches=2, has_aux=True)
    want_loss, want = on_one_device(batch)
    assert_close([loss, *jax.tree.leaves(grads)], [want_loss, want, np.sum(want * W)])
    assert_close(noise, jax.random.uniform(fresh(), (2,)) + jax.random.uniform(fresh(), (2,)))
    assert [layer.calls[...] for layer in params["layers"]] == [0, 2]
    assert params["rngs"].default.count[...] == 2


@pytest.mark.slow
def test_nested_modules_train_in_both_views_beside_strings_that_were_not_distributed():
    class Block(nnx.Module):
        def __init__(self, w):
            self.w, self.seen = w, nnx.BatchStat(jnp.zeros(()))

    class Model(nnx.Module):
        def __init__(self):
            tied = nnx.Param(jnp.asarray(W))
            self.parts = nnx.Dict(inner=nnx.List([Block(tied), Block(tied)]))

    def fn(params, rows):
        first, second = params["model"].parts["inner"]
        second.seen[...] += len(rows["x"])
        return loss_sum_and_weight((first.w[...] + second.w[...]) / 2, rows), rows.get("id")

    def step(model, rows):
        (loss, names), grads = rx.accumulate_gradients(
            fn, {"model": model}, rows, microbatches=2, has_aux=True
        )
        results = (loss, *jax.tree.leaves(grads)), nnx.state(model, nnx.BatchStat)
        return rx.get_replica_context().all_reduce("sum", results), names

    strategy, batch = mirrored(2), tokens(5)
    with strategy.scope():
        held = rx.Variable(Model)
    placed, given, names = strategy.place(Model), distributed(strategy, batch), np.array([*"abcde"])
    results = [
        strategy.local_results(strategy.run(lambda rows: step(held.value, rows), (given,)))[0],
        strategy.jit(step)(placed, given),
        step(Model(), batch | {"id": names}),
    ]
    for (got, state), _ in results:
        assert_close([got, jax.tree.leaves(state)], [on_one_device(batch), [0, 5]])
    assert placed.parts["inner"][1].seen[...] == 5 and results[2][1] is names


def test_the_settings_of_an_equinox_module_inside_params_are_not_traced():
    def fn(params, x):
        return jnp.sum(x * params[1]) if params[0].p else 0.0, len(x)

    _, grads = rx.accumulate_gradients(fn, (eqx.nn.Dropout(0.5), 1.0), np.ones(2), microbatches=2)
    assert jax.tree.leaves(grads) == [1]


@pytest.mark.parametrize("average", [rx.weighted_average_loss, rx.compute_average_loss])
def test_a_loss_that_is_averaged_twice_warns(average):
    def step(x):
        return rx.accumulate_gradients(lambda w, x: (average(w * x, x), 1), 1.0, x, microbatches=2)

    with pytest.warns(UserWarning, match="divided twice"):
        jax.eval_shape(step, np.ones(4))


@pytest.mark.parametrize(
    "changes, error, words",
    [
        ({"microbatches": 0}, ValueError, "at least 1"),
        ({"params": 1}, TypeError, "arrays of floats"),
        ({"batch": (np.ones(2), np.ones(3))}, ValueError, r"batch\[1\] has 3 rows"),
        ({"batch": 1.0}, ValueError, "has none"),
        ({"fn": lambda w, x: w}, TypeError, "must return"),
        ({"fn": lambda w, x: ((w, 1), x)}, TypeError, "has_aux=True"),
        ({"fn": lambda w, x: (w * x, 1)}, ValueError, "loss_sum .* must be one number"),
        ({"fn": lambda w, x: ((w, 1), jnp.tile(x, 2)), "has_aux": True}, ValueError, "together"),
        ({"fn": lambda w, x: ((w, 1), jnp.r_[x, x]), "has_aux": True}, ValueError, "together"),
        (
            {"fn": lambda w, x: ((w, 1), jnp.c_[x, x].T.ravel()), "has_aux": True},
            ValueError,
            "toget",
        ),
        (
            {"fn": lambda w, x: (len(x[1]), 1), "batch": (W, np.array([*"abc"]))},
            TypeError,
            "strings",
        ),
        ({"fn": lambda w, x: ((w, 1), x[None]), "has_aux": True}, ValueError, "first axis"),
    ],
)
def test_bad_arguments(changes, error, words):
    good = {"fn": lambda w, x: (w, 1), "params": 1.0, "batch": np.ones(4), "microbatches": 2}
    with pytest.raises(error, match=words):
        rx.accumulate_gradients(**good | changes)

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from tools import (
    assert_close,
    lowered,
    mirrored,
    mlp_batches,
    mlp_params,
    per_replica,
    replica_id,
    row_losses,
    train,
    train_plain,
    variable,
)

import replicax as rx

CLIPPED_ADAM = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2))
STRATEGIES = {
    "default": rx.get_strategy,
    "one device": lambda: rx.OneDeviceStrategy("CPU:3"),
    "central": lambda: rx.CentralStorageStrategy(jax.devices()[1:4], "CPU:0"),
    **{f"mirrored {n}": lambda n=n: mirrored(n) for n in (1, 2, 3, 8)},
}


def trainer(strategy, value, transformation, **options):
    with strategy.scope():
        w = rx.Variable(value)
        return w, rx.Optimizer(transformation, w, **options)


@pytest.mark.slow
@pytest.mark.parametrize("transformation", [optax.sgd(0.1), CLIPPED_ADAM], ids=["sgd", "adam"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_training_matches_one_device(name, transformation):
    params, batches = mlp_params(), mlp_batches([24] * 4)
    weights, _ = train(STRATEGIES[name](), transformation, params, batches)
    assert_close(weights.numpy(), train_plain(transformation, params, batches))


@pytest.mark.parametrize("n", [1, 2, 4])
def test_loss_and_regulariser_are_scaled(n):
    strategy = mirrored(n)
    w, optimizer = trainer(strategy, 1.0, optax.sgd(0.1))

    def step(x):
        loss, grad = jax.value_and_grad(
            lambda w: rx.compute_average_loss(w * x) + rx.scale_regularization_loss(0.5 * w**2)
        )(w.value)
        optimizer.apply_gradients(grad)
        return loss

    (x,) = strategy.distribute_dataset([np.float32([1, 2, 3, 4])])
    assert float(strategy.reduce("sum", strategy.run(step, (x,)), axis=None)) == pytest.approx(3)
    assert float(w) == pytest.approx(0.65)


def test_gradients_are_local_and_summed_once():
    strategy = mirrored(2)
    w, optimizer = trainer(strategy, 3.0, optax.sgd(1.0))

    def step(x):
        grad = jax.grad(lambda w: w * x)(w.value)
        optimizer.apply_gradients(grad)
        return grad, w.value

    grads, after = strategy.run(step, (per_replica(strategy, [1.0, 2.0]),))
    assert grads.array.tolist() == [1, 2]
    assert after.array.tolist() == [0, 0]


@pytest.mark.parametrize("shard_state", [False, True])
def test_clipping_sees_the_summed_gradient(shard_state):
    strategy = mirrored(2)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(-1.0, momentum=0.5))
    w, optimizer = trainer(strategy, [0.0, 0.0], clipped, shard_state=shard_state)
    strategy.run(optimizer.apply_gradients, (per_replica(strategy, [[3.0, 0.0], [0.0, 4.0]]),))
    assert_close(w.numpy(), np.array([0.6, 0.8]))


def test_a_step_compiles_once_reduces_once_and_stays_on_the_device():
    strategy, traces = mirrored(4), []
    w, optimizer = trainer(strategy, mlp_params(), optax.adam(0.1))

    def step(batch):
        traces.append(1)
        loss = jax.grad(lambda p: rx.compute_average_loss(row_losses(p, batch)))
        optimizer.apply_gradients(loss(w.value))

    batches = list(strategy.distribute_dataset(mlp_batches([8] * 3)))
    strategy.run(step, (batches[0],))
    with jax.no_tracing(), jax.transfer_guard("disallow"):
        for batch in batches:
            strategy.run(step, (batch,))
    assert len(traces) == 1
    text = lowered(strategy, step, batches[0])
    assert text.count("stablehlo.all_reduce") == 1
    assert "callback" not in text


def test_works_with_no_strategy_and_no_run():
    w = rx.Variable(mlp_params())
    optimizer, batches = rx.Optimizer(CLIPPED_ADAM, w), mlp_batches([6] * 3)
    for batch in batches:
        loss = jax.grad(lambda p, batch: rx.compute_average_loss(row_losses(p, batch)))
        optimizer.apply_gradients(loss(w.value, batch))
    assert_close(w.numpy(), train_plain(CLIPPED_ADAM, mlp_params(), batches))


def test_a_pytree_of_variables_with_labels_and_leaves_that_are_not_trained():
    strategy = mirrored(2)
    with strategy.scope():
        variables = {"a": rx.Variable({"w": 1.0, "n": 5, "f": jnp.tanh}), "b": [rx.Variable(1.0)]}
        labels = {"a": "fast", "b": "slow"}
        both = optax.multi_transform({"fast": optax.sgd(1.0), "slow": optax.adam(0.25)}, labels)
        optimizer = rx.Optimizer(both, variables)
    grads = {"a": {"w": 1.0, "n": None, "f": None}, "b": [1.0]}
    strategy.run(optimizer.apply_gradients, (grads,))
    assert variables["a"].numpy() == {"w": -1.0, "n": 5, "f": jnp.tanh}
    assert float(variables["b"][0]) == pytest.approx(0.75, rel=1e-4)


@pytest.mark.parametrize("shard_state", [False, True])
def test_updates_under_scan_and_cond(shard_state):
    strategy, params, (batch,) = mirrored(4), mlp_params(), mlp_batches([8])
    w, optimizer = trainer(strategy, params, CLIPPED_ADAM, shard_state=shard_state)

    def step(batch):
        def update():
            loss = jax.grad(lambda p: rx.compute_average_loss(row_losses(p, batch)))
            optimizer.apply_gradients(loss(w.value))

        lax.scan(lambda _, i: (lax.cond(i % 2, update, lambda: None), None), None, jnp.arange(6))

    strategy.run(step, tuple(strategy.distribute_dataset([batch])))
    assert_close(w.numpy(), train_plain(CLIPPED_ADAM, params, [batch] * 3))


def test_a_list_of_variables_takes_the_tuple_that_argnums_gives():
    variables = [rx.Variable(2.0), rx.Variable(3.0)]
    rx.Optimizer(optax.sgd(1.0), variables).apply_gradients(jax.grad(jnp.dot, (0, 1))(*variables))
    assert [float(v) for v in variables] == [-1, 1]


def test_extra_arguments_reach_optax_and_must_agree():
    strategy = mirrored(2)
    w, optimizer = trainer(strategy, [1.0, 1.0], optax.polyak_sgd(10.0), shard_state=True)
    loss = per_replica(strategy, [1.0, 3.0])

    def step(loss, combine):
        total = rx.get_replica_context().all_reduce("sum", loss) if combine else loss
        optimizer.apply_gradients(jnp.ones(2), value=total)

    with pytest.raises(ValueError, match="extra argument.*all_reduce"):
        strategy.run(step, (loss, False))
    strategy.run(step, (loss, True))
    assert_close(w.numpy(), np.zeros(2))  # 1 - 4 / |[2, 2]|^2 * 2


def test_a_learning_rate_in_a_variable_or_in_the_state_can_change():
    strategy = mirrored(2)
    rate = variable(strategy, 1.0)
    by_variable = optax.sgd(lambda _: rate.value, momentum=0.0)
    a, first = trainer(strategy, [0.0, 0.0], by_variable, shard_state=True)
    b, second = trainer(strategy, 0.0, optax.inject_hyperparams(optax.sgd)(learning_rate=1.0))

    def step():
        first.apply_gradients(jnp.ones(2))
        second.apply_gradients(1.0)

    strategy.run(step)
    rate.assign(0.5)
    state = second.state.value
    state.hyperparams["learning_rate"] = 0.25
    second.state.assign(state)
    strategy.run(step)
    assert (a.numpy().tolist(), float(b)) == ([-3, -3], -2.5)


def test_state_that_starts_as_the_parameters_has_buffers_of_its_own():
    params, batches = mlp_params(), mlp_batches([8] * 3)
    schedule_free = optax.contrib.schedule_free_sgd(0.1)
    weights, _ = train(mirrored(2), schedule_free, params, batches)
    assert_close(weights.numpy(), train_plain(schedule_free, params, batches))


def test_parameters_made_from_shapes_get_their_state_on_first_use():
    strategy = mirrored(2)
    w, optimizer = trainer(strategy, jax.ShapeDtypeStruct((2,), jnp.float32), optax.sgd(1.0, 0.5))
    with pytest.raises(RuntimeError, match="no value yet"):
        strategy.run(optimizer.apply_gradients, (jnp.ones(2),))
    w.assign([1.0, 2.0])
    strategy.run(optimizer.apply_gradients, (jnp.ones(2),))
    assert w.numpy().tolist() == [-1, 0]


@pytest.mark.parametrize("mistake", ["loss", "gradient", None])
def test_warns_of_summing_twice(mistake):
    strategy = mirrored(2)
    w, optimizer = trainer(strategy, [1.0, 2.0], optax.sgd(0.1))

    def step(x):
        ctx = rx.get_replica_context()

        def loss(w):
            mean, _ = ctx.moments(x * w, 0)
            own = jnp.sum((x * w - mean) ** 2)
            return ctx.all_reduce("sum", own) if mistake == "loss" else own

        grad = jax.grad(loss)(w.value)
        optimizer.apply_gradients(ctx.all_reduce("sum", grad) if mistake == "gradient" else grad)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        strategy.run(step, (per_replica(strategy, [[1.0, 2.0], [3.0, 5.0]]),))
    assert ["too large" in str(w.message) for w in caught] == [True] * bool(mistake)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": np.ones(2)}, "structure"),
        ([np.ones(2), 1.0], "structure"),
        ({"a": np.ones(3), "b": 1.0}, r"\['a'\] has shape \(3,\)"),
        ({"a": None, "b": None}, "Every gradient is None"),
    ],
)
def test_bad_gradients_change_nothing(grads, message):
    strategy = mirrored(2)
    w, optimizer = trainer(strategy, {"a": np.ones(2), "b": 1.0}, optax.adam(0.1))
    with pytest.raises(ValueError, match=message):
        strategy.run(lambda: optimizer.apply_gradients(grads))
    assert (float(w.value["b"]), int(optimizer.state.value[0].count)) == (1, 0)


def test_wrong_contexts_and_arguments():
    strategy = mirrored(2)
    w, optimizer = trainer(strategy, 1.0, optax.sgd(0.1))
    with pytest.raises(RuntimeError, match="strategy.run"):
        optimizer.apply_gradients(1.0)
    with pytest.raises(ValueError, match="another strategy"):
        mirrored(3).run(optimizer.apply_gradients, (1.0,))
    with pytest.raises(ValueError, match="wait for ever"):
        strategy.run(
            lambda: lax.cond(replica_id(), lambda: optimizer.apply_gradients(1.0), lambda: None)
        )
    for args, options, error, message in [
        ((optax.adam, w), {}, TypeError, "Optax transformation"),
        ((optax.sgd(1), jnp.ones(2)), {}, TypeError, "rx.Variable"),
        ((optax.sgd(1), [w, w]), {}, ValueError, "twice"),
        ((optax.sgd(1), rx.Variable(1.0, False)), {}, ValueError, "trainable=False"),
        ((optax.sgd(1), rx.Variable(1)), {}, ValueError, "no float"),
        ((optax.sgd(1), [w, variable(mirrored(2), 1.0)]), {}, ValueError, "different strategies"),
        ((optax.sgd(1), w), {"shard_state": "yes"}, ValueError, "shard_state"),
        ((optax.sgd(1), w), {"loss_scale": -1}, ValueError, "loss_scale"),
        ((optax.sgd(1), w), {"wire_dtype": jnp.int8}, TypeError, "wire_dtype"),
    ]:
        with pytest.raises(error, match=message):
            rx.Optimizer(*args, **options)
    assert float(w) == 1


@pytest.mark.parametrize("pairs", [zip, lambda *both: list(zip(*both))])
def test_tensorflows_pairs_are_named_as_such(pairs):
    weight = rx.Variable(np.ones(3, "f4"))
    optimizer = rx.Optimizer(optax.sgd(0.1), weight)
    with pytest.raises(ValueError, match="pairs of a gradient and a Variable"):
        optimizer.apply_gradients(pairs([jnp.ones(3)], [weight]))

"""Which transformations update only a table's rows, and that all others give the dense result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, mirrored, per_replica

import replicax as rx

TABLE = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")
# As many ids as the table has rows, so that no shape tells the two apart.
IDS = np.int32([[1, 2, 3, 7, 7, 2, 3, 1], [4, 5, 6, 6, 5, 4, 0, 4], [7, 5, 5, 0, 0, 7, 5, 0]] * 2)
WARM_UP = optax.warmup_cosine_decay_schedule(0.05, 0.1, 2, 10)


def stateful(update, init=jnp.zeros_like):
    return optax.GradientTransformation(init, lambda g, state, p=None: update(g, state))


def before_adam(fn):
    return optax.chain(optax.stateless(fn), optax.adam(0.1))


def every_other_step(g, state):
    total = jnp.where(state[1] % 2 == 0, g, state[0] + g)
    return -0.1 * total * (state[1] % 2), (total, state[1] + 1)


LAZY = {
    "adam": optax.adam(0.1),
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "clipped adamw": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(WARM_UP)),
    "ascent": optax.chain(optax.scale(-1), optax.adam(0.1)),
    "narrow moments": optax.adam(0.1, mu_dtype=jnp.bfloat16),
    "injected": optax.inject_hyperparams(optax.adam)(WARM_UP),
    "if finite": optax.apply_if_finite(optax.adam(0.1), 2),
    "l2": optax.chain(optax.zero_nans(), optax.add_decayed_weights(0.1), optax.adam(0.1)),
    "by row": before_adam(lambda g, _: g / (1 + jnp.abs(g).sum(1, keepdims=True))),
    "inner product": before_adam(lambda g, _: g / jnp.vdot(g, g)),
    "a shape in Python": before_adam(lambda g, _: g if len(g) < 12 else -g),
}
DENSE = {
    "padding row": before_adam(lambda g, _: g.at[0].set(0)),
    "old rows": before_adam(lambda g, _: jnp.where(jnp.arange(len(g))[:, None] < 3, 0, g)),
    "constant mask": before_adam(lambda g, _: g * np.arange(8, dtype="f4")[:, None]),
    "neighbours": before_adam(lambda g, _: g + jnp.roll(g, 1, 0)),
    "sum that counts zeros": before_adam(lambda g, _: g / jnp.exp(g).sum()),
    "largest": before_adam(lambda g, _: g - g.max()),
    "mean": optax.chain(optax.clip_by_block_rms(0.1), optax.adam(0.1)),
    "noise": optax.noisy_sgd(0.1, key=0),
    "sm3": optax.sm3(0.1),
    "adafactor": optax.adafactor(0.1, multiply_by_parameter_scale=False, clipping_threshold=None),
    "novograd": optax.novograd(0.1),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05)),
    "apply every": optax.chain(optax.sgd(0.1), optax.apply_every(2)),
    "average of updates": optax.chain(optax.sgd(0.1), optax.ema(0.9)),
    "average of Adam's": optax.chain(optax.adam(WARM_UP), optax.ema(0.9, debias=False)),
    "trace of updates": optax.chain(optax.sgd(WARM_UP), optax.trace(0.9, nesterov=True)),
    "every other step": stateful(every_other_step, lambda p: (jnp.zeros_like(p), jnp.int32(0))),
    "one step late": stateful(lambda g, late: (-0.1 * (g + late), g)),
    "average of weights": optax.GradientTransformation(
        jnp.copy, lambda g, mean, p: (-0.1 * g, (mean + p - 0.1 * g) / 2)
    ),
    "schedule-free": optax.contrib.schedule_free_sgd(0.1),
}


def on_one_device(transformation, is_lazy):
    def step(carry, ids):
        table, state = carry
        updates, new = transformation.update(
            jnp.zeros((8, 3)).at[ids].add(table[ids] - 1), state, table
        )
        is_used = jnp.zeros((8, 1), bool).at[ids].set(True)
        return jax.tree.map(
            lambda x, old: jnp.where(is_used, x, old) if is_lazy and x.shape == (8, 3) else x,
            (optax.apply_updates(table, updates), new),
            carry,
        ), None

    return jax.lax.scan(step, (TABLE, transformation.init(TABLE)), IDS)[0]


@pytest.mark.slow
@pytest.mark.parametrize("is_lazy", [True, False])
def test_only_what_is_like_adam_is_lazy(is_lazy):
    transformations = LAZY if is_lazy else DENSE
    strategy = mirrored(2, variable_partitioner=rx.FixedShardsPartitioner(2))
    with strategy.scope():
        tables = {name: rx.Variable(TABLE) for name in transformations}
        optimizers = {name: rx.Optimizer(transformations[name], tables[name]) for name in tables}

    def step(ids):
        for name, table in tables.items():
            rows = rx.embedding_lookup(table, ids)
            optimizers[name].apply_gradients(rx.IndexedSlices(rows - 1, ids))

    with jax.numpy_rank_promotion("allow"):
        for ids in strategy.distribute_dataset(IDS):
            strategy.run(step, (ids,))
        want = jax.jit(lambda: {n: on_one_device(t, is_lazy) for n, t in transformations.items()})()
    for name, table in tables.items():
        np.testing.assert_allclose(table.numpy(), want[name][0], 1e-4, 1e-4, err_msg=name)
    if not is_lazy:
        name = "average of weights"
        assert_close(optimizers[name].state.numpy(), want[name][1], atol=1e-5)


@pytest.mark.slow
def test_each_table_is_judged_by_itself_in_the_global_view():
    parts = {"lazy": LAZY["adam"], "dense": DENSE["apply every"]}
    strategy = mirrored(2, variable_partitioner=rx.FixedShardsPartitioner(2))
    with strategy.scope():
        tables = {name: rx.Variable(TABLE) for name in parts}
        both = optax.multi_transform(parts, {name: name for name in parts})
        optimizer = rx.Optimizer(both, tables, loss_scale=1.0, track_gradient_norm=True)

    @strategy.jit
    def step(ids):
        grads = {name: rx.embedding_lookup(table, ids) - 1 for name, table in tables.items()}
        optimizer.apply_gradients({name: rx.IndexedSlices(g, ids) for name, g in grads.items()})
        return optimizer.gradient_norm

    norms = list(map(step, strategy.distribute_dataset(IDS)))
    for name, table in tables.items():
        assert_close(table.numpy(), on_one_device(parts[name], name == "lazy")[0], atol=1e-5)
    first = np.bincount(IDS[0])[:, None] * (TABLE - 1)
    assert_close(norms[0], 2**0.5 * np.linalg.norm(first))


@pytest.mark.parametrize("kind", [np.array, jnp.array, list], ids=["numpy", "jax", "list"])
def test_a_dense_shape_of_any_kind_survives_a_step(kind):
    strategy = mirrored(2)
    values, ids = per_replica(strategy, [[2.0], [4.0]]), per_replica(strategy, [[1], [3]])
    for step, args in [
        (lambda v, i: rx.IndexedSlices(v, i, kind([5])), (values, ids)),
        (lambda slices: slices, (rx.IndexedSlices(values, ids, kind([5])),)),
        (lambda v, i, shape: rx.IndexedSlices(v, i, shape), (values, ids, kind([5]))),
    ]:
        for _ in range(2):
            total = strategy.reduce("sum", strategy.run(step, args), None)
            assert (total.values.tolist(), np.array(total.dense_shape).tolist()) == ([2, 4], [5])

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
    replica_id,
    train,
    train_plain,
)

import replicax as rx

TRANSFORMATIONS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adamw": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2, weight_decay=0.1)),
    "lamb": optax.lamb(1e-2),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=2, momentum=0.5),
    "multi-steps": optax.MultiSteps(optax.lamb(1e-2), 2),
}
PLACEMENTS = {
    "mirrored": ({}, {"shard_state": False}),
    "sharded state": ({}, {"shard_state": True}),
    "fully sharded": ({"variable_partitioner": rx.FullyShardedPartitioner()}, {}),
    "two shards, by shard": (
        {"variable_partitioner": rx.FixedShardsPartitioner(2)},
        {"by_shard": True},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_matches_one_device_with_lengths_that_do_not_divide(name, placement):
    on_strategy, options = PLACEMENTS[placement]
    transformation, params, batches = TRANSFORMATIONS[name], mlp_params(), mlp_batches([8] * 4)
    weights, _ = train(mirrored(4, **on_strategy), transformation, params, batches, **options)
    assert_close(weights.numpy(), train_plain(transformation, params, batches))


@pytest.mark.slow
@pytest.mark.parametrize(
    "transformation",
    [
        optax.contrib.muon(1e-2),
        optax.sm3(1e-1),
        optax.novograd(1e-2),
        optax.chain(optax.centralize(), optax.adaptive_grad_clip(0.1), optax.sgd(0.1, 0.5)),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.sgd(0.1, 0.5)),
    ],
    ids=["muon", "sm3", "novograd", "unit-wise", "noise"],
)
def test_transformations_that_mix_rows(transformation):
    strategy = mirrored(3, variable_partitioner=rx.FullyShardedPartitioner())
    params, batches = mlp_params(), mlp_batches([6] * 3)
    with jax.numpy_rank_promotion("allow"):
        weights, _ = train(strategy, transformation, params, batches)
        assert_close(weights.numpy(), train_plain(transformation, params, batches), atol=1e-5)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_the_update_of_a_sharded_variable_gathers_no_matrix(name):
    strategy = mirrored(4, variable_partitioner=rx.FixedShardsPartitioner(4))
    with strategy.scope():
        w = rx.Variable(np.ones((13, 6)))
        optimizer = rx.Optimizer(TRANSFORMATIONS[name], w)
    text = lowered(strategy, lambda: optimizer.apply_gradients(w.local))
    assert not [line for line in text.splitlines() if "all_gather" in line and "16x6" in line]


def test_global_norm_over_sharded_and_mirrored_gradients():
    strategy = mirrored(2)
    with strategy.scope():
        a = rx.Variable([0.0, 0.0], partitioner=rx.FixedShardsPartitioner(2))
        b = rx.Variable([0.0])
        clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(-13.0))
        optimizer = rx.Optimizer(clipped, (a, b))
    strategy.run(optimizer.apply_gradients, ((jnp.array([1.5, 2.0]), jnp.array([6.0])),))
    assert_close((a.numpy(), b.numpy()), (np.array([3, 4]), np.array([12])))


@pytest.mark.parametrize(
    ("shard_state", "rows", "held"),
    [("auto", 8, 8), ("auto", 1024, 256), (True, 8, 2), (False, 1024, 1024)],
)
def test_state_is_sharded_by_size(shard_state, rows, held):
    with mirrored(4).scope():
        w = rx.Variable(np.ones((rows, 64)))
        optimizer = rx.Optimizer(optax.adam(0.1), w, shard_state=shard_state)
    assert optimizer.state.value[0].mu.addressable_shards[0].data.shape == (held, 64)
    assert w.value.addressable_shards[0].data.shape == (rows, 64)


@pytest.mark.slow
def test_unshard_keeps_few_layers_whole_at_once():
    strategy = mirrored(8, variable_partitioner=rx.FullyShardedPartitioner())
    with strategy.scope():
        w = rx.Variable([jax.ShapeDtypeStruct((128, 128), jnp.float32)] * 16)
        optimizer = rx.Optimizer(optax.sgd(0.1), w)

    def loss(layers, x):
        for shards in layers:
            x = jax.checkpoint(lambda x, w: jnp.tanh(x @ rx.unshard(w)))(x, shards)
        return x.sum()

    def step(x):
        optimizer.apply_gradients(jax.grad(loss)(w.local, x))

    assert rx.explain(strategy, step, np.ones((1, 128))).temporary_bytes < 8 * 128 * 128 * 4


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
def test_layer_by_layer_with_a_short_batch(scanned):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(3, 5, 5)).astype("f4") / 2, "b": np.zeros((3, 5), "f4")}
    batches = mlp_batches([8, 5, 3], (5, 5))

    @jax.checkpoint
    def layer(x, p):
        p = rx.unshard(p)
        return jnp.tanh(x @ p["w"] + p["b"][None]), None

    def losses(p, batch):
        x = batch["x"]
        if scanned:
            x, _ = lax.scan(layer, x, p)
        for i in range(0 if scanned else 3):
            x, _ = layer(x, jax.tree.map(lambda a, i=i: a[i], p))
        return jnp.sum((x - batch["y"]) ** 2, axis=1)

    strategy = mirrored(4, variable_partitioner=rx.fixed_size_partitioner(4, axis=1))
    with strategy.scope():
        w = rx.Variable(params)
        optimizer = rx.Optimizer(TRANSFORMATIONS["adamw"], w)

    def step(batch):
        grads = jax.grad(lambda p: rx.compute_average_loss(losses(p, batch)))(w.local)
        optimizer.apply_gradients(grads)

    for batch in strategy.distribute_dataset(batches):
        strategy.run(step, (batch,))
    assert_close(w.numpy(), train_plain(TRANSFORMATIONS["adamw"], params, batches, losses))


@pytest.mark.parametrize("mistake", ["condition", "replica id", "variable", "closure"])
def test_a_sharded_update_that_would_differ_between_replicas_raises(mistake):
    strategy, own = mirrored(4), {}
    rates = {"replica id": replica_id, "variable": lambda: rate.value, "closure": lambda: own["id"]}
    with strategy.scope():
        w = rx.Variable(np.ones(8), partitioner=rx.FixedShardsPartitioner(4))
        rate = rx.Variable(1.0, synchronization="on_read", aggregation="mean")
        optimizer = rx.Optimizer(optax.sgd(lambda _: rates.get(mistake, float)()), w)

    def step():
        own["id"] = replica_id()
        runs = own["id"] > 0 if mistake == "condition" else True
        lax.cond(runs, lambda: optimizer.apply_gradients(w.local), lambda: None)

    with pytest.raises(ValueError, match="differ between replicas"):
        strategy.run(step)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import (
    assert_close,
    lowered,
    mirrored,
    mlp_batches,
    mlp_params,
    per_replica,
    row_losses,
    train,
    train_plain,
)

import replicax as rx

PLACEMENTS = {
    "mirrored": (None, False),
    "sharded state": (None, True),
    "sharded": (rx.FullyShardedPartitioner(), False),
}


def bits(*variables):
    return [x.tobytes() for x in jax.tree.leaves([v.numpy() for v in variables])]


def in_dtype(dtype):
    def losses(params, batch):
        cast = jax.tree.map(lambda x: x.astype(dtype), (params, batch))
        return row_losses(*cast).astype(jnp.float32)

    return losses


def test_a_bfloat16_step_keeps_float32_variables():
    params, batches, losses = mlp_params(), mlp_batches([8] * 3), in_dtype(jnp.bfloat16)
    weights, _ = train(mirrored(4), optax.sgd(0.1), params, batches, losses)
    assert weights.dtype[0]["w"] == jnp.float32
    assert_close(weights.numpy(), train_plain(optax.sgd(0.1), params, batches, losses), atol=3e-3)


@pytest.mark.parametrize("skipping", ["loss scale", "apply_if_finite"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_one_infinite_gradient_skips_the_step_everywhere(placement, skipping):
    partitioner, shard_state = PLACEMENTS[placement]
    strategy, scales = mirrored(4, variable_partitioner=partitioner), skipping == "loss scale"
    adam = optax.adam(0.1) if scales else optax.apply_if_finite(optax.adam(0.1), 5)
    with strategy.scope():
        w = rx.Variable(np.arange(7.0))
        optimizer = rx.Optimizer(
            adam, w, shard_state=shard_state, loss_scale=8.0 if scales else None
        )

    def moments():
        state = optimizer.state.numpy()
        return [x.tobytes() for x in jax.tree.leaves(state if scales else state.inner_state)]

    grads = np.ones((4, 7), "f4")
    strategy.run(optimizer.apply_gradients, (per_replica(strategy, grads),))
    assert_close(w.numpy(), np.arange(7) - 0.1, atol=1e-5)
    before = bits(w), moments()
    grads[2, 0] = np.inf
    strategy.run(optimizer.apply_gradients, (per_replica(strategy, grads),))
    assert (bits(w), moments()) == before
    assert optimizer.scale_loss(1.0) == (4 if scales else 1)


def test_loss_scaling_rescues_float16_gradients_and_grows():
    strategy = mirrored(2)

    def final_weight(loss_scale, steps):
        with strategy.scope():
            w = rx.Variable(0.0)
            optimizer = rx.Optimizer(optax.sgd(2.0**26), w, loss_scale=loss_scale)

        def loss(w):
            return optimizer.scale_loss((w.astype(jnp.float16) * 2.0**-13).astype("f4") * 2.0**-13)

        def step(_):
            optimizer.apply_gradients(jax.grad(loss)(0 * w.value))

        strategy.run(lambda: jax.lax.fori_loop(0, steps, lambda i, _: step(i), None))
        return float(w), optimizer.loss_scale

    assert final_weight(None, 1) == (0, None)
    assert final_weight("dynamic", 1999) == (-2 * 1999, 2**15)
    assert final_weight("dynamic", 2001) == (-2 * 2001, 2**16)


@pytest.mark.parametrize("shard_state", [False, True])
def test_gradients_in_bfloat16_on_the_wire(shard_state):
    strategy = mirrored(2)
    with strategy.scope():
        w = rx.Variable(np.zeros(4))
        optimizer = rx.Optimizer(
            optax.sgd(1.0, 0.5), w, shard_state=shard_state, wire_dtype=jnp.bfloat16
        )
    grads = per_replica(strategy, [[1.001] * 4, [2.0] * 4])
    strategy.run(optimizer.apply_gradients, (grads,))
    assert w.numpy().tolist() == [-3] * 4
    assert "bf16" in lowered(strategy, optimizer.apply_gradients, grads)

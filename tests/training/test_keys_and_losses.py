import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tools import assert_close, mirrored, on_each

import replicax as rx


def masks(seed, steps=2):
    strategy = mirrored(4)
    with strategy.scope():
        keys = rx.KeyStream(seed)

    def step():
        return jnp.stack([jax.random.bernoulli(keys.next(), 0.5, (64,)) for _ in range(2)])

    return np.concatenate([strategy.gather(strategy.run(step), 0) for _ in range(steps)])


def test_masks_differ_between_calls_replicas_steps_and_seeds_and_repeat():
    assert len({row.tobytes() for seed in (0, 1, 2**32) for row in masks(seed)}) == 48
    np.testing.assert_array_equal(masks(0), masks(jax.random.key(0)))


def test_keys_outside_a_step_and_inside_a_scan_are_new():
    keys = rx.KeyStream(jax.random.PRNGKey(3))
    scanned = rx.get_strategy().run(
        lambda: jax.lax.scan(lambda c, _: (c, jax.random.bits(keys.next())), 0, length=3)[1]
    )
    assert len({*scanned.tolist(), int(jax.random.bits(keys.next()))}) == 4


def test_a_key_passed_into_a_checkpoint_works_and_one_drawn_inside_raises():
    strategy = mirrored(2)

    def dropout(x, key):
        return jnp.sum(jnp.where(jax.random.bernoulli(key, 0.5, x.shape), jnp.sin(x), 0))

    def gradient(block):
        with strategy.scope():
            keys = rx.KeyStream(0)
        out = strategy.run(lambda: jax.grad(lambda x: block(x, keys))(jnp.arange(16.0)))
        return out.array, jax.random.key_data(keys.next())

    plain = gradient(lambda x, keys: dropout(x, keys.next()))
    assert_close(gradient(lambda x, keys: jax.checkpoint(dropout)(x, keys.next())), plain)
    with pytest.raises(RuntimeError, match="pass the key in"):
        gradient(lambda x, keys: jax.checkpoint(lambda x: dropout(x, keys.next()))(x))


@pytest.mark.parametrize("seed", [1.5, "0", None, True, np.zeros(3, int)])
def test_bad_seeds(seed):
    with pytest.raises(TypeError, match="int or one JAX key"):
        rx.KeyStream(seed)


@pytest.mark.parametrize("shape", [(2,), (2, 1), (2, 2), ()])
def test_weights_apply_per_row(shape):
    losses = np.float32([[1, 2], [3, 4]])
    weights = np.arange(2.0, 2 + np.prod(shape)).reshape(shape)
    want = np.sum(losses * (weights[:, None] if len(shape) == 1 else weights)) / 2
    assert_close(rx.compute_average_loss(losses, weights), want)


def test_average_loss_checks_its_arguments():
    x = jnp.ones(3)
    assert_close(rx.compute_average_loss(x, np.ones((3, 1))), 1)
    with pytest.raises(ValueError, match="one weight for each"):
        rx.compute_average_loss(x, np.ones(2))
    with pytest.raises(TypeError, match="must be a real number"):
        rx.compute_average_loss(x, global_batch_size=True)
    with pytest.raises(ValueError, match="at least 0"):
        rx.compute_average_loss(x, global_batch_size=np.nan)
    with pytest.raises(ValueError, match="one number"):
        rx.compute_average_loss(x, global_batch_size=[3])


def test_a_traced_batch_size_and_a_float16_sum_that_would_overflow():
    average = jax.jit(lambda n: rx.compute_average_loss(jnp.ones(3), global_batch_size=n))
    counts = 6, 0, 0.5, np.uint8(6), jnp.bfloat16(0)
    assert [float(average(n)) for n in counts] == [0.5, 0, 6, 0.5, 0]
    assert float(rx.compute_average_loss(jnp.ones(3), global_batch_size=1.5)) == 2
    shares = on_each([[40000] * 2] * 2, lambda _, x: rx.compute_average_loss(x), np.float16)
    assert [float(x) for x in shares] == [20000] * 2

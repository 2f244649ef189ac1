"""Variables of many small arrays live in packs, which must change nothing that a user can see."""

import re
import threading

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tools import (
    assert_close,
    lowered,
    mirrored,
    mlp_batches,
    mlp_params,
    row_losses,
    train,
    train_plain,
    variable,
)

import replicax as rx

SIZES = (5, 6, 4, 7, 4, 6, 5, 4, 3)
PARAMS = mlp_params(SIZES)


def _by_kind(params):
    return [{"w": "w", "b": "b"} for _ in params]


TRANSFORMATIONS = {
    "sgd": optax.sgd(0.05),
    "clipped adam": optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01, eps=1e-3)),
    "scheduled": optax.sgd(optax.linear_schedule(0.1, 0.01, 3), momentum=0.9, nesterov=True),
    "masked decay": optax.adamw(
        0.01, eps=1e-3, weight_decay=0.5, mask=[{"w": True, "b": False}] * len(PARAMS)
    ),
    "ratio for each array": optax.lamb(0.01, eps=1e-3),
    "two rules": optax.partition(
        {"w": optax.adagrad(0.05), "b": optax.sgd(0.05, momentum=0.5)}, _by_kind
    ),
    "accumulating": optax.MultiSteps(optax.sgd(0.05, momentum=0.9), 2),
    "selecting": optax.chain(optax.zero_nans(), optax.clip(0.05), optax.rprop(0.01)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_training_matches_one_device(name):
    batches = mlp_batches([6, 6, 6, 6], SIZES)
    weights, _ = train(mirrored(3), TRANSFORMATIONS[name], PARAMS, batches)
    assert weights._storage.packing is not None
    assert_close(weights.numpy(), train_plain(TRANSFORMATIONS[name], PARAMS, batches), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 4])
def test_short_batches_and_large_arrays_beside_packs(replicas):
    sizes = (5, 6, 4, 256, 257, 256, 4, 3)
    params, batches = mlp_params(sizes), mlp_batches([8, 5, 8], sizes)
    transformation = optax.sgd(0.05, momentum=0.9)
    weights, _ = train(mirrored(replicas), transformation, params, batches)
    assert_close(weights.numpy(), train_plain(transformation, params, batches))


def _training(strategy, params=PARAMS, transformation=TRANSFORMATIONS["clipped adam"], **options):
    with strategy.scope():
        weights = rx.Variable(params)
        optimizer = rx.Optimizer(transformation, weights, **options)

    def step(batch):
        def loss(p):
            return optimizer.scale_loss(rx.compute_average_loss(row_losses(p, batch)))

        optimizer.apply_gradients(jax.grad(loss)(weights.value))

    return weights, optimizer, step


@pytest.mark.slow
def test_each_way_to_call_a_step_continues_from_the_others():
    strategy, batches = mirrored(2), mlp_batches([4] * 7, SIZES)
    weights, optimizer, step = _training(strategy)
    once = rx.function(lambda batch: strategy.run(step, (batch,)))
    iterator = iter(strategy.distribute_dataset(batches))
    strategy.run(step, (next(iterator),))
    once(next(iterator))
    strategy.run_steps(step, iterator, 2)
    optimizer.state.assign(optimizer.state.numpy())
    once(next(iterator))
    weights.assign(weights.value)
    strategy.run_steps(step, iterator, 1)
    strategy.run(step, (next(iterator),))
    want = train_plain(TRANSFORMATIONS["clipped adam"], PARAMS, batches)
    assert_close(weights.numpy(), want, atol=1e-5)


@pytest.mark.parametrize("loss_scale", [None, "dynamic"])
def test_the_update_runs_once_for_the_whole_pack(loss_scale):
    strategy = mirrored(2)
    _, _, step = _training(strategy, transformation=optax.adam(0.1), loss_scale=loss_scale)
    (batch,) = strategy.distribute_dataset(mlp_batches([4], SIZES))
    text = lowered(strategy, step, batch)
    assert text.count("stablehlo.sqrt") == text.count("stablehlo.all_reduce") == 1
    assert len(re.findall(r"%arg\d+:", re.search(r"@main\(.*", text)[0])) <= 8


def test_a_conditional_write_inside_run_steps():
    strategy = mirrored(2)
    v = variable(strategy, [np.float32([i]) for i in range(8)])

    def step(x):
        total = rx.get_replica_context().all_reduce("sum", x.sum())

        def scale():
            v.assign([y * total for y in v.value])

        jax.lax.cond(total > 0, scale, lambda: None)

    batches = [np.float32([1, 1]), np.float32([-1, 0]), np.float32([1, 2])]
    strategy.run_steps(step, iter(strategy.distribute_dataset(batches)), 3)
    assert np.ravel(v.numpy()).tolist() == [6 * i for i in range(8)]


def test_values_read_earlier_survive_steps_and_later_reads_are_fresh():
    strategy = mirrored(2)
    first = [np.full(i, i, np.float32) for i in range(10)] + [np.int32(7), np.float32(0.5)]
    v = variable(strategy, first)

    def double():
        v.assign([2 * x for x in v.value])

    held = []
    for _ in range(3):
        held.append(v.value)
        strategy.run(double)
    v.assign_add(first)
    held += [v.value, strategy.local_results(v)[1]]
    for value, factor in zip(held, [1, 2, 4, 9, 9], strict=True):
        assert_close(value, [factor * x for x in first], rtol=0, atol=0)
        assert [x.dtype for x in value] == [x.dtype for x in first]
    assert all(x.sharding == s for x, s in zip(v.value, v.sharding))


def test_another_thread_reads_whole_steps():
    strategy = mirrored(2)
    v = variable(strategy, [np.zeros(3, np.float32)] * 8)
    seen = []

    def add_one():
        v.assign([x + 1 for x in v.value])

    reader = threading.Thread(target=lambda: seen.extend(np.unique(v.numpy()) for _ in range(50)))
    reader.start()
    for _ in range(200):
        strategy.run(add_one)
    reader.join()
    assert [len(values) for values in seen] == [1] * 50
    assert np.unique(v.numpy()).tolist() == [200]


@pytest.mark.slow
def test_a_checkpoint_of_packs_opens_without_them(tmp_path):
    transformation, batches = TRANSFORMATIONS["clipped adam"], mlp_batches([4] * 4, SIZES)
    weights, optimizer = train(mirrored(2), transformation, PARAMS, batches[:2])
    manager = rx.CheckpointManager(tmp_path, {"weights": weights, "optimizer": optimizer})
    manager.save(2)
    manager.wait()
    for strategy in mirrored(4, variable_partitioner=rx.FixedShardsPartitioner(2)), mirrored(4):
        weights, optimizer, step = _training(strategy)
        dataset = list(strategy.distribute_dataset(batches))
        strategy.run(step, (dataset[3],))
        rx.CheckpointManager(tmp_path, {"weights": weights, "optimizer": optimizer}).restore()
        for batch in dataset[2:]:
            strategy.run(step, (batch,))
        assert_close(weights.numpy(), train_plain(transformation, PARAMS, batches), atol=1e-5)


def _long_chain(xs, _):
    for _ in range(60):
        xs = [-x for x in xs]
    return xs


REWRITES = [
    lambda xs, s: [x * s for x in xs],
    lambda xs, s: [x + i for i, x in enumerate(xs)],
    lambda xs, s: [x + 1 if i % 2 else x * 2 for i, x in enumerate(xs)],
    lambda xs, s: [x - jnp.sum(x) for x in xs],
    lambda xs, s: [x - xs[0].sum() for x in xs],
    lambda xs, s: [jnp.where(x > 0, x, s) for x in xs],
    lambda xs, s: [jnp.where(s > 0, x, -x) for x in xs],
    lambda xs, s: [jnp.full_like(x, s * 2) for x in xs],
    lambda xs, s: [x * (0.0 if i else -0.0) for i, x in enumerate(xs)],
    lambda xs, s: [x.T.reshape(x.shape) for x in xs],
    lambda xs, s: [xs[1], xs[0], *xs[2:]],
    lambda xs, s: [x.astype(["i4", "i2"][i % 2]).astype("f4") for i, x in enumerate(xs)],
    lambda xs, s: [x + x[..., :1] if x.ndim else x for x in xs],
    lambda xs, s: [x if x.ndim else 3.0 for x in xs],
    lambda xs, s: jax.lax.cond(s > 0, lambda: xs, lambda: [x + 1 for x in xs]),
    lambda xs, s: jax.flatten_util.ravel_pytree(xs)[1](-jnp.concatenate([*map(jnp.ravel, xs)])),
    _long_chain,
]


@pytest.mark.slow
@given(st.lists(st.sampled_from(REWRITES), max_size=4), st.sampled_from([-2.0, 3.0]))
def test_any_rewrite_of_a_pack_gives_the_bits_of_plain_jax(rewrites, scalar):
    _check_rewrites(rewrites, scalar)


@pytest.mark.parametrize("index", range(len(REWRITES)))
def test_each_rewrite_of_a_pack_gives_the_bits_of_plain_jax(index):
    _check_rewrites([REWRITES[index]], -2.0)


def _check_rewrites(rewrites, scalar):
    rng, strategy = np.random.default_rng(0), mirrored(2)
    shapes = [(2, 3), (2, 3), (), (1,), (4,), (3, 1, 2), (), (2, 2)]
    want = [jnp.asarray(rng.integers(-9, 9, shape), "f4") for shape in shapes]
    v = variable(strategy, want)

    def rewritten(xs, s):
        for rewrite in rewrites:
            xs = [jnp.asarray(x, "f4") for x in rewrite(xs, s)]
        return xs

    def step(s):
        v.assign(rewritten(v.value, s))

    strategy.run(step, (scalar,))
    assert len(v._storage.buffers) == 1  # All eight arrays are in one pack.
    for got, x in zip(v.numpy(), jax.jit(rewritten)(want, scalar), strict=True):
        np.testing.assert_array_equal(got, x, strict=True)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(x))


def test_a_pack_of_scalars_shares_the_cases_of_a_selection():
    strategy, values = mirrored(2), [jnp.float32(x) for x in range(-4, 5)]
    v = variable(strategy, values)

    def rewritten(xs):
        return [jnp.where(x > 0, x, 7.0) + jax.lax.clamp(x, 0.5, x + 2) for x in xs]

    strategy.run(lambda: v.assign(rewritten(v.value)))
    np.testing.assert_array_equal(v.numpy(), rewritten(values))

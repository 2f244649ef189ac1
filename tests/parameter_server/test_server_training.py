"""With one worker, training on the servers gives what plain JAX gives on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cluster_tools import elements_by_server, on_each_worker

import replicax as rx

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
WEIGHTS = {
    "table": RNG.normal(size=(13, 4)).astype(np.float32),
    "w": RNG.normal(size=(4, 3)).astype(np.float32),
    "gain": np.float32(1.5),
}
BATCHES = [
    (RNG.integers(13, size=rows), RNG.normal(size=(rows, 3)).astype(np.float32))
    for rows in (6, 6, 6, 6)
]
CLIP = optax.clip_by_global_norm(0.5)

TRANSFORMATIONS = {
    "sgd": optax.sgd(0.1),
    "clipped adamw": optax.chain(CLIP, optax.adamw(optax.linear_schedule(0.1, 0.01, 3))),
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=3),
    "multi-steps": optax.MultiSteps(optax.chain(CLIP, optax.sgd(0.1, 0.9)), 2),
    "noise if finite": optax.apply_if_finite(optax.noisy_sgd(0.1, key=0), 2),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05)),
    "schedule-free": optax.contrib.schedule_free_sgd(0.1),
}


def losses(rows, params, y):
    return jnp.sum((params["gain"] * jnp.tanh(rows @ params["w"]) - y) ** 2, axis=1)


@functools.cache
def on_one_device(transformation, lazy=False):
    @jax.jit
    def step(params, state, ids, y):
        grads = jax.grad(lambda p: losses(p["table"][ids], p, y).mean())(params)
        updates, new_state = transformation.update(grads, state, params)
        new = optax.apply_updates(params, updates), new_state
        is_used = jnp.zeros((13, 1), bool).at[ids].set(True)

        def keep_other_rows(x, old):
            return jnp.where(is_used, x, old) if lazy and x.shape == (13, 4) else x

        return jax.tree.map(keep_other_rows, new, (params, state))

    carry = WEIGHTS, transformation.init(WEIGHTS)
    for batch in BATCHES:
        carry = step(*carry, *batch)
    assert not np.allclose(carry[0]["table"], WEIGHTS["table"])
    return carry


def make_model(strategy, transformation, partitioner=None, **options):
    """The Variables, their Optimizer, and steps with a dense and a sparse gradient."""
    with strategy.scope():
        params = {name: rx.Variable(x, partitioner=partitioner) for name, x in WEIGHTS.items()}
        optimizer = rx.Optimizer(transformation, params, **options)

    def gradients(rows_of, table, y):
        def loss(p):
            average = rx.compute_average_loss(losses(rows_of(p["table"]), p, y))
            return optimizer.scale_loss(average)

        return jax.grad(loss)({"table": table, "w": params["w"], "gain": params["gain"]})

    def dense(ids, y):
        optimizer.apply_gradients(gradients(lambda table: table[ids], params["table"], y))

    def sparse(ids, y):
        grads = gradients(lambda rows: rows, rx.embedding_lookup(params["table"], ids), y)
        optimizer.apply_gradients(grads | {"table": rx.IndexedSlices(grads["table"], ids)})

    return params, optimizer, dense, sparse


def train(coordinator, step, batches=BATCHES):
    for batch in batches:
        coordinator.schedule(coordinator.strategy.run, (step, batch))
    coordinator.join()


def assert_close(got, want):
    def numbers(tree):
        leaves = jax.tree.leaves(tree)
        return [jax.random.key_data(x) if "key" in str(x.dtype) else x for x in leaves]

    for x, y in zip(numbers(got), numbers(want), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("name", sorted(TRANSFORMATIONS.keys() - {"sam"}))
def test_sharded_training_equals_one_device(alone, name):
    transformation, thirds = TRANSFORMATIONS[name], rx.FixedShardsPartitioner(3)
    params, optimizer, dense, _ = make_model(alone.strategy, transformation, thirds)
    train(alone, dense)
    assert_close((params, optimizer.state), on_one_device(transformation))


@pytest.mark.parametrize(
    ("name", "axis", "lazy"),
    [("clipped adamw", 0, True), ("clipped adamw", 1, True), ("lamb", 0, False)]
    + [("multi-steps", 1, False), ("sam", 0, False)],
)
def test_sparse_gradients_change_only_their_rows_where_that_is_sound(alone, name, axis, lazy):
    transformation, cut = TRANSFORMATIONS[name], rx.fixed_size_partitioner(3, axis)
    params, optimizer, _, sparse = make_model(alone.strategy, transformation, cut)
    train(alone, sparse)
    assert_close((params, optimizer.state), on_one_device(transformation, lazy))


def test_frozen_leaves_a_padding_row_lookahead_and_the_norm(alone):
    padding = optax.stateless(lambda g, _: g | {"table": g["table"].at[0].set(0)})
    decay = optax.chain(optax.add_decayed_weights(0.5), padding, CLIP, optax.adam(0.1))
    lookahead = optax.lookahead(decay, 2, 0.5)
    with alone.strategy.scope():
        first = optax.LookaheadParams.init_synced(WEIGHTS)
        params = rx.Variable(first, partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(lookahead, params, track_gradient_norm=True)

    def step(ids):
        rows = rx.IndexedSlices(jnp.ones((3, 4)), ids)
        optimizer.apply_gradients({"table": rows, "w": None, "gain": 2.0})

    batches = [(np.array(ids),) for ids in ([0, 5, 12], [7, 7, 1])]
    train(alone, step, batches)
    want = optax.LookaheadParams.init_synced(WEIGHTS | {"w": None})
    state = lookahead.init(want)
    for (ids,) in batches:
        grads = {"table": jnp.zeros((13, 4)).at[ids].add(1), "w": None, "gain": jnp.float32(2)}
        updates, state = jax.jit(lookahead.update)(grads, state, want)
        want = optax.apply_updates(want, updates)
    assert_close(params, [part | {"w": WEIGHTS["w"]} for part in want])
    assert_close(optimizer.gradient_norm, optax.tree.norm(grads))


def test_repeated_ids_add_up_however_many_there_are(alone):
    with alone.strategy.scope():
        table = rx.Variable(jnp.zeros(100), partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(optax.sgd(-1.0), table)

    def step(ids):
        optimizer.apply_gradients(rx.IndexedSlices(jnp.ones(ids.shape), ids))

    batches = [np.full(200, 7), RNG.integers(100, size=200), np.zeros(0, int)]
    train(alone, step, [(ids,) for ids in batches])
    with pytest.raises(ValueError, match="include 100, which is out of range"):
        train(alone, step, [(np.arange(-99, 101).clip(0),)])
    assert table.numpy().tolist() == np.bincount(np.concatenate(batches), minlength=100).tolist()


def test_the_norm_spans_servers_and_the_step_sees_the_update(coordinator):
    strategy = coordinator.strategy
    with strategy.scope():
        split = rx.Variable(jnp.zeros(2), partitioner=rx.FixedShardsPartitioner(2))
        whole = rx.Variable(jnp.zeros(1))
        clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(-13.0, momentum=0.0))
        optimizer = rx.Optimizer(clipped, [split, whole])
    assert sorted(elements_by_server(strategy)) == [2, 4]  # The momentum lies beside each shard.

    def step():
        optimizer.apply_gradients([jnp.array([6.0, 8.0]), jnp.array([24.0])])
        return jnp.concatenate([split.value, whole.value])

    assert_close(coordinator.schedule(strategy.run, (step,)).fetch(), np.array([3, 4, 12]))


def test_two_workers_lose_no_update_and_draw_different_keys(coordinator, tmp_path):
    strategy = coordinator.strategy
    with strategy.scope():
        w = rx.Variable(jnp.zeros(4), partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(optax.chain(optax.clip_by_global_norm(2), optax.adam(1.0)), w)
        keys = rx.KeyStream(0)

    def step():
        optimizer.apply_gradients(jnp.full(4, -7.0))
        return jax.random.bits(keys.next())

    draws = on_each_worker(coordinator, lambda: [strategy.run(step) for _ in range(25)], tmp_path)
    assert len(set(np.ravel(draws))) == 50
    assert optax.tree_utils.tree_get(optimizer.state.value, "count") == 50
    np.testing.assert_allclose(w.numpy(), 50, rtol=1e-4)


def test_an_overflow_is_skipped_and_a_stale_loss_scale_is_undone(strategy):
    with strategy.scope():
        w = rx.Variable(jnp.zeros(2), partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(optax.sgd(-1.0), w, loss_scale=8.0)
    optimizer.apply_gradients(jnp.array([jnp.inf, 1.0]))
    assert (w.numpy().tolist(), optimizer.loss_scale) == ([0, 0], 4)

    def halve_the_scale_meanwhile():
        scale = optimizer._scale._storage.remote.assignment(None, np.int32(0), np.float32(2))
        strategy._session.servers.write([scale])

    def step():
        jax.debug.callback(halve_the_scale_meanwhile, ordered=True)
        optimizer.apply_gradients(optimizer.scale_loss(jnp.array([1.0, 3.0])))

    strategy.run(step)
    assert (w.numpy().tolist(), optimizer.loss_scale) == ([1, 3], 2)


def test_extra_arguments_and_hyperparameters_reach_the_servers(alone):
    def update(grads, state, params, *, value, sign):
        return jax.tree.map(lambda g: g * value * {"+": 1, "-": -1}[sign], grads), state

    scaled = optax.GradientTransformationExtraArgs(lambda _: (), update)
    with alone.strategy.scope():
        w = rx.Variable(jnp.zeros(2), partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(optax.chain(scaled, optax.inject_hyperparams(optax.sgd)(1.0)), w)

    def step(value):
        optimizer.apply_gradients(jnp.array([1.0, 2.0]), value=value, sign="-")

    train(alone, step, [(3.0,)])
    optimizer.state.assign(optax.tree_utils.tree_set(optimizer.state.value, learning_rate=10.0))
    batches = iter([np.float32(1), np.float32(2)])
    alone.strategy.run_steps(step, batches, 2)
    assert w.numpy().tolist() == [33, 66]


def test_what_the_servers_cannot_train(strategy):
    outside = rx.Variable(1.0)
    with strategy.scope():
        w, rate = rx.Variable(1.0), rx.Variable(0.1)
        for setting in (rate, lambda _: rate.value):
            with pytest.raises(TypeError, match="inject_hyperparams"):
                rx.Optimizer(optax.sgd(setting), w)
        with pytest.raises(ValueError, match="not on the parameter servers"):
            rx.Optimizer(optax.sgd(0.1), [w, outside])


def test_checkpoints_move_both_ways(alone, tmp_path):
    transformation = TRANSFORMATIONS["clipped adamw"]

    def start(strategy, shards):
        cut = rx.FixedShardsPartitioner(shards)
        params, optimizer, dense, _ = make_model(strategy, transformation, cut)
        with strategy.scope():
            items = {"params": params, "optimizer": optimizer, "keys": rx.KeyStream(shards)}
        return items, dense, rx.CheckpointManager(tmp_path, items)

    first, dense, manager = start(alone.strategy, 3)
    train(alone, dense, BATCHES[:1])
    manager.save(1)
    train(alone, dense)  # The save in flight keeps the values of its moment.
    manager.wait()

    mirrored = rx.MirroredStrategy(jax.devices()[:2])
    _, dense, manager = start(mirrored, 2)
    assert manager.restore() == 1
    for batch in mirrored.distribute_dataset(BATCHES[1:3]):
        mirrored.run(dense, batch)
    manager.save(3)
    manager.wait()

    last, dense, manager = start(alone.strategy, 5)
    assert manager.restore() == 3
    train(alone, dense, BATCHES[3:])
    assert_close((last["params"], last["optimizer"].state), on_one_device(transformation))
    assert last["keys"].next() == first["keys"].next()

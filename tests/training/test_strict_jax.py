"""The library works under JAX's own debugging settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from tools import mirrored, per_replica

import replicax as rx

ROWS = np.arange(15, dtype="f4").reshape(5, 3) / 8
MOMENTUM = optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.5), optax.scale(-0.1))


def training(view):
    strategy = mirrored(4, variable_partitioner=rx.FixedShardsPartitioner(2))
    with strategy.scope():
        w = rx.Variable(lambda: {"a": jnp.ones(3), "b": jnp.ones(3, jnp.float16)})
        table = rx.Variable(jax.nn.initializers.ones, shape=(5, 3))
        options = {"loss_scale": 2.0, "track_gradient_norm": True}
        optimizer = rx.Optimizer(optax.sgd(0.1, 0.5), w, **options)
        by_rows = rx.Optimizer(MOMENTUM, table)
        keys, seen = rx.KeyStream(0), rx.Variable(0, synchronization="on_read", aggregation="sum")

    def step(x, ids):
        def loss(shards, rows):
            p = rx.unshard(shards)
            seen.assign_add(len(x))
            mean, _ = rx.get_replica_context().moments(x, 0)
            losses = jnp.sum((x - mean[None]) ** 2 * rows * (p["a"] * p["b"].astype("f4"))[None], 1)
            penalty = rx.scale_regularization_loss(jnp.sum(p["a"] ** 2))
            return optimizer.scale_loss(rx.compute_average_loss(losses) + penalty)

        keys.next()
        grads, rows = jax.grad(loss, (0, 1))(w.local, rx.embedding_lookup(table, ids))
        lax.cond(ids.size >= 0, lambda: optimizer.apply_gradients(grads), lambda: None)
        by_rows.apply_gradients(rx.IndexedSlices(rows, ids))

    batches = strategy.distribute_dataset([(ROWS[:n], np.arange(n)) for n in (4, 3)])
    for batch in batches:
        strategy.jit(step)(*batch) if view == "jit" else strategy.run(step, batch)
    seen.assign(seen.value + 1)
    return w.numpy(), table.numpy(), seen.numpy(), optimizer.gradient_norm


def in_run():
    return training("run")


def in_jit():
    return training("jit")


def collectives():
    strategy = mirrored(2)
    floats, ints = (per_replica(strategy, [[1, 2], [3, 4]], t) for t in (jnp.bfloat16, "i1"))

    def step(x):
        ctx = rx.get_replica_context()
        reduced = [ctx.all_reduce(op, x) for op in ("sum", "mean", "min", "prod")]
        merged = ctx.merge_call(lambda s, x: s.reduce("mean", x, axis=0), (x,))
        return reduced, merged, ctx.broadcast(x), ctx.reduce_scatter("mean", x), ctx.moments(x, 0)

    (uneven,) = strategy.distribute_dataset([np.arange(3, dtype="i1")])
    with strategy.scope():
        total = rx.Variable(jnp.zeros(2, jnp.float16), synchronization="on_read", aggregation="sum")
        mean = rx.Variable(jnp.zeros(2, jnp.bfloat16), aggregation="mean")
    total.assign(np.float16([3, 5]))
    strategy.run(lambda x: mean.assign_add(x).name, (floats,))

    def weighed(x):
        halves = x.astype(jnp.float16)
        return rx.compute_average_loss(halves, x), rx.scale_regularization_loss(halves)

    results = [strategy.local_results(strategy.run(step, (x,))) for x in (floats, ints)]
    results += [strategy.reduce(op, uneven, axis=0) for op in ("sum", "mean", "max")]
    results += [strategy.reduce("mean", x, axis=None) for x in (floats, ints)]
    results += [strategy.local_results(strategy.run(weighed, (uneven,)))]
    return results, strategy.gather(uneven, 0), total.numpy(), mean.numpy()


def loops():
    strategy = mirrored(2)
    with strategy.scope():
        w = rx.Variable([jnp.zeros(3) for _ in range(40)])  # So many are packed.
        optimizer = rx.Optimizer(MOMENTUM, w)

    def step(x):
        optimizer.apply_gradients([x.sum(0)] * 40)
        return x.sum()

    @rx.function
    def epoch(batches):
        return strategy.reduce("sum", strategy.run(step, (next(batches),)), axis=None)

    batches = iter(strategy.distribute_dataset([ROWS[:4]] * 4))
    sums = strategy.local_results(strategy.run_steps(step, batches, 2))
    return sums, epoch(batches), w.numpy()[0]


@pytest.mark.slow
@pytest.mark.parametrize("program", [in_run, in_jit, collectives, loops])
def test_no_tracer_leaks_and_no_dtype_is_promoted_unasked(program):
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        results = jax.tree.leaves(program())
    assert results
    assert all(np.isfinite(np.float32(x)).all() for x in results)

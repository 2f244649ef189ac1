"""Under `jax.disable_jit()`, `strategy.run` runs the step's Python code on real arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close

import replicax as rx

X = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")


def dealt(strategy, batch):
    return next(iter(strategy.distribute_dataset([batch])))


@pytest.mark.slow
def test_sharded_training_on_a_short_batch_equals_one_device():
    strategy = rx.MirroredStrategy(jax.devices()[:2])
    with strategy.scope():
        w = rx.Variable(np.ones(3, "f4"), partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(optax.chain(optax.clip_by_global_norm(1), optax.sgd(1)), w)
        rows = rx.Variable(0, synchronization="on_read", aggregation="sum")
    seen = []

    def step(x):
        def loss(shard):
            rows.assign_add(len(x))
            return rx.compute_average_loss((x @ jax.checkpoint(rx.unshard)(shard)) ** 2)

        seen.append(np.asarray(x))
        optimizer.apply_gradients(jax.grad(loss)(w.local))
        return jax.lax.psum(x.sum(), strategy.axis_name)

    want = np.ones(3, "f4")
    for _ in range(2):
        with jax.disable_jit():
            total = strategy.reduce("mean", strategy.run(step, (dealt(strategy, X),)))
        grad = 2 * X.T @ (X @ want) / len(X)
        want = want - grad / max(1, np.linalg.norm(grad))
    assert_close((w.numpy(), total, np.concatenate(seen)), (want, X.sum(), np.tile(X, (2, 1))))
    assert int(rows) == 10


@jax.disable_jit()
def test_functions_and_loops_of_steps_run_each_time_too():
    strategy, seen = rx.MirroredStrategy(jax.devices()[:2]), []

    def step(x):
        seen.append(int(x.sum()))
        return x.sum()

    total = rx.function(lambda x: int(strategy.reduce("sum", strategy.run(step, (x,)))))
    batches = iter(strategy.distribute_dataset([np.arange(3), np.arange(4), np.arange(5)]))
    assert total(next(batches)) == 3
    assert strategy.reduce("sum", strategy.run_steps(step, batches, 3)).tolist() == [6, 10]
    assert seen == [1, 2, 1, 5, 3, 7]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda v, i: jnp.log(0.5 - i), FloatingPointError, "(?s)log.*replica 1"),
        (lambda v, i: v.assign(i), ValueError, "written different values"),
        (lambda v, i: i and jax.lax.psum(i, "replica"), ValueError, "wait for ever"),
    ],
)
def test_a_fault_is_named_and_changes_no_variable(fault, error, message):
    strategy = rx.MirroredStrategy(jax.devices()[:2])
    with strategy.scope():
        v = rx.Variable(5)

    def step():
        v.assign_add(1)
        fault(v, rx.get_replica_context().replica_id_in_sync_group)

    with jax.disable_jit(), jax.debug_nans(), pytest.raises(error, match=message):
        strategy.run(step)
    assert int(v) == 5

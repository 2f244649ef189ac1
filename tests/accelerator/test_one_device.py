"""What one device of any kind can show. `make gpu-check` runs this file on a GPU.

It needs nothing from `conftest.py`, which would choose the CPU.
"""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


@pytest.fixture
def strategy():
    return rx.MirroredStrategy(jax.devices()[:1])


def test_collectives_keep_every_bit(strategy):
    x = np.float32([-0.0, np.nan, np.inf, 1.5])

    def step(x):
        context = rx.get_replica_context()
        return context.broadcast(x), context.all_reduce("max", x), context.all_gather(x, 0)

    for found in strategy.run(step, args=(x,)):
        np.testing.assert_array_equal(found, x)
        assert np.signbit(found[0])


def test_donation_spares_what_the_user_holds(strategy):
    initial = jnp.arange(1000.0)
    with strategy.scope():
        weights = rx.Variable(initial)
    earlier = weights.value

    def step(batch):
        weights.assign_add(rx.get_replica_context().all_reduce("sum", batch.sum()) * jnp.ones(1000))

    strategy.run_steps(step, iter(strategy.distribute_dataset([jnp.ones(1)] * 5)), 5)
    for held in initial, earlier, weights.numpy() - 5:
        np.testing.assert_array_equal(held, np.arange(1000))


@pytest.mark.parametrize("home", ["device", "host"])
def test_sparse_updates_equal_dense_ones(strategy, home):
    if home == "host":
        strategy = rx.CentralStorageStrategy(jax.devices()[:1], jax.devices("cpu")[0])
    values, ids = np.arange(40, dtype="f").reshape(10, 4), np.array([3, 7, 3])
    with strategy.scope():
        table = rx.Variable(values)
        optimizer = rx.Optimizer(optax.sgd(0.5), table)
    strategy.run(
        lambda ids: optimizer.apply_gradients(
            rx.IndexedSlices(rx.embedding_lookup(table, ids), ids)
        ),
        args=(ids,),
    )
    counts = np.bincount(ids, minlength=10)[:, None]
    np.testing.assert_array_equal(table.numpy(), values - 0.5 * counts * values)


def test_the_compiler_takes_the_option_for_steps_that_differ_between_hosts():
    options = {"xla_gpu_shard_autotuning": False}
    square = jax.jit(lambda x: x @ x, compiler_options=options)
    np.testing.assert_array_equal(square(2 * np.eye(8, dtype="f")), 4 * np.eye(8))


@pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs the ps extra")
def test_a_worker_on_the_accelerator_and_a_server_on_the_cpu():
    with rx.local_cluster(workers=1, ps=1) as cluster:
        strategy = rx.ParameterServerStrategy(cluster, timeout=120)
        with strategy.scope():
            total = rx.Variable(0.0)

        def call():
            strategy.run(lambda: total.assign_add(jnp.ones(4).sum()))
            return jax.default_backend()

        assert rx.ClusterCoordinator(strategy).schedule(call).fetch() == jax.default_backend()
        assert float(total) == 4

"""`strategy.jit` and `strategy.place` on two processes."""

import jax
import numpy as np
import pytest
from global_steps import make_nnx_state, nnx_step, token_batches, train_on_one_device
from tools import assert_close

import replicax as rx

pytestmark = pytest.mark.slow


def test_a_sharded_nnx_step_equals_one_device(two_hosts):
    batches = token_batches(3, 3, 3)

    def train(_):
        strategy = rx.MultiWorkerMirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())
        with jax.numpy_rank_promotion("allow"):
            state, step = strategy.place(make_nnx_state), strategy.jit(nnx_step)
            losses = [float(step(*state, batch)) for batch in strategy.distribute_dataset(batches)]
        return losses, state[0].table[...].addressable_shards[0].data.shape

    with jax.numpy_rank_promotion("allow"):
        want, _ = train_on_one_device(batches)
    for losses, shard_shape in two_hosts(train):
        assert_close(losses, want, rtol=1e-4)
        assert shard_shape == (16, 2)


def test_hosts_start_from_the_chiefs_values_and_each_gets_whole_results(two_hosts):
    def work(strategy):
        own = jax.process_index() + 1.0
        state = (
            strategy.place({"a": np.full(2, own)}),
            strategy.place(lambda: jax.numpy.full(2, own)),
        )
        (x,) = strategy.distribute_dataset([np.arange(5.0)])
        step = strategy.jit(
            lambda state, x, count: (x * (state[0]["a"] + state[1]).sum(), count + 1)
        )
        y, count = step(state, x, 0)
        with jax.disable_jit():
            eager = strategy.run(lambda x: rx.get_replica_context().all_gather(x, 0), (x,))
        return np.asarray(y).tolist(), int(step(state, x, count)[1]), eager.values[0].tolist()

    assert two_hosts(work) == [([0, 4, 8, 12, 16], 2, [0, 1, 2, 3, 4])] * 2

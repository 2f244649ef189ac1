import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tools import assert_close, local, mirrored, replica_id, variable

import replicax as rx

TABLE = np.arange(26.0, dtype="f4").reshape(13, 2)


def held_shapes(v):
    return [{shard.data.shape for shard in x.addressable_shards} for x in v._storage.arrays]


@pytest.mark.parametrize(("devices", "rows_held"), [(1, 13), (3, 5), (6, 3), (8, 2)])
def test_a_length_that_does_not_divide(devices, rows_held):
    strategy = mirrored(devices, variable_partitioner=rx.FixedShardsPartitioner(5))
    v = variable(strategy, TABLE)
    assert [len(shard) for shard in v.shards] == [3, 3, 3, 2, 2]
    assert_close((np.concatenate(v.shards), v.value), (TABLE, TABLE))
    assert held_shapes(v) == [{(rows_held, 2)}]
    v.assign(np.ones((13, 2)))
    assert local(strategy, strategy.run(lambda: jnp.mean(v))) == [1] * devices


def test_the_smallest_divisor_of_the_devices_holds_the_shards():
    strategy = mirrored(8)
    v = variable(strategy, np.arange(32.0).reshape(8, 4), partitioner=rx.FixedShardsPartitioner(3))
    assert [shard.data.shape for shard in v.value.addressable_shards] == [(2, 4)] * 8
    assert [x[0][0] for x in local(strategy, v)] == [0, 8, 16, 24] * 2


@pytest.mark.parametrize(
    "partitioner", [rx.FixedShardsPartitioner(2), rx.fixed_size_partitioner(4, 1)]
)
def test_writes_in_every_context(partitioner):
    strategy = mirrored(4)
    v = variable(strategy, TABLE, partitioner=partitioner, aggregation="sum")
    v.assign_add(TABLE)
    strategy.run(lambda: v.assign_add(TABLE * replica_id()))
    rx.function(lambda: v.assign_sub(v.value / 2))()
    assert_close(v.numpy(), 4 * TABLE)
    unaggregated = variable(strategy, TABLE, partitioner=partitioner)
    with pytest.raises(ValueError, match="differ between replicas"):
        strategy.run(lambda: unaggregated.assign(TABLE * replica_id()))


def test_each_leaf_on_its_own_and_a_prefix_of_partitioners():
    tree = {"a": np.ones((8, 3)), "b": {"c": np.ones((3, 8)), "scalar": 1.0}}
    v = variable(mirrored(4, variable_partitioner=rx.FullyShardedPartitioner()), tree)
    assert held_shapes(v) == [{(2, 3)}, {(3, 2)}, {()}]
    prefix = {"a": None, "b": lambda shape, dtype, axis=0: [1, 2]}
    assert held_shapes(variable(mirrored(4), tree, partitioner=prefix)) == [
        {(8, 3)},
        {(3, 4)},
        {()},
    ]


def test_stacked_layers_keep_their_first_axis_whatever_the_padding():
    layers = {"b": np.ones((8, 5)), "gate": np.ones(8), "w": np.ones((8, 5, 5))}
    strategy = mirrored(4, variable_partitioner=rx.FullyShardedPartitioner())
    v = variable(strategy, {"head": np.ones((8, 5)), "layers": layers, "table": np.ones((4, 1))})
    assert held_shapes(v) == [{(2, 5)}, {(8, 2)}, {(8,)}, {(8, 5, 2)}, {(1, 1)}]


def test_an_initializer_runs_sharded_and_gives_the_same_values_on_any_devices():
    def make(n):
        seen = []

        def initializer(key, shape, dtype):
            value = jax.random.normal(key, shape, dtype)
            jax.debug.inspect_array_sharding(value, callback=seen.append)
            return value

        options = {"shape": (16, 3), "partitioner": rx.FixedShardsPartitioner(4)}
        return variable(mirrored(n), initializer, **options).numpy(), seen[0].shard_shape((16, 3))

    (whole, _), (sharded, made_shape) = make(1), make(4)
    assert made_shape == (4, 3) and whole.std() > 0.5
    assert_close(sharded, whole)


def test_get_variable_and_reuse():
    with mirrored(4).scope():
        with rx.variable_scope("model", partitioner=rx.fixed_size_partitioner(2, axis=1)):
            first = rx.get_variable("w", (3, 4))
            with pytest.raises(ValueError, match="reuse=True"):
                rx.get_variable("w", (3, 4))
        with rx.variable_scope("model", reuse=True):
            assert rx.get_variable("w") is first
            with pytest.raises(ValueError, match="does not exist"):
                rx.get_variable("other", (1,))
    assert [shard.shape for shard in first.shards] == [(3, 2)] * 2


def test_sharding_for_is_exact():
    four = rx.FixedShardsPartitioner(4)
    x = jax.device_put(np.ones((8, 2)), rx.sharding_for(four, (8, 2), jnp.float32))
    assert [shard.data.shape for shard in x.addressable_shards] == [(2, 2)] * 8
    with pytest.raises(ValueError, match="length 9"):
        rx.sharding_for(four, (9, 2), jnp.float32)
    with pytest.raises(ValueError, match="6 devices"):
        rx.sharding_for(four, (8, 2), jnp.float32, jax.devices()[:6])


def test_bad_partitioners_and_misused_shards():
    with pytest.raises(ValueError, match="at least 1"):
        rx.FixedShardsPartitioner(0)
    strategy = mirrored(2)
    with pytest.raises(ValueError, match="out of range"):
        variable(strategy, TABLE, partitioner=rx.fixed_size_partitioner(2, axis=2))
    with pytest.raises(ValueError, match="one shard count"):
        variable(strategy, TABLE, partitioner=lambda shape, dtype: [2])
    v = variable(strategy, TABLE, partitioner=rx.FixedShardsPartitioner(2))
    shorter = variable(strategy, TABLE[:-1], partitioner=rx.FixedShardsPartitioner(2))
    with pytest.raises(ValueError, match="is a shard of an array of shape"):
        strategy.run(lambda: shorter.assign(v.local))
    with pytest.raises(TypeError, match="rx.unshard"):
        strategy.run(lambda: rx.get_replica_context().all_reduce("sum", v.local))

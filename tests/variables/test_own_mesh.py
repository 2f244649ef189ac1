import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tools import (
    assert_close,
    lowered,
    mlp_batches,
    mlp_params,
    replica_id,
    row_losses,
    train,
    train_plain,
    variable,
)

import replicax as rx

SIZES = (6, 8, 3)
SPECS = [{"w": P(None, "model"), "b": P("model")}, {"w": P("model", None), "b": P()}]
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))


def grid(explicit=False):
    if explicit:
        return jax.make_mesh((2, 4), ("data", "model"))
    return Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))


def placed(params, mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), params, SPECS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["automatic", "explicit", "explicit and set"])
@pytest.mark.parametrize("placement", ["mirrored", "sharded state", "fully sharded"])
def test_data_and_tensor_parallelism(kind, placement):
    mesh, params, batches = grid(kind != "automatic"), mlp_params(SIZES), mlp_batches([8, 5], SIZES)
    partitioner = rx.FullyShardedPartitioner() if placement == "fully sharded" else None
    with jax.set_mesh(mesh) if kind == "explicit and set" else contextlib.nullcontext():
        strategy = rx.MirroredStrategy(
            mesh=mesh, axis_name="data", variable_partitioner=partitioner
        )
        shard_state = placement == "sharded state"
        w, _ = train(strategy, CLIPPED, placed(params, mesh), batches, shard_state=shard_state)
        got = w.numpy()
    assert strategy.num_replicas_in_sync == 2
    assert w.value[0]["w"].addressable_shards[0].data.shape == (3 if partitioner else 6, 2)
    assert_close(got, train_plain(CLIPPED, params, batches))


def test_in_bfloat16():
    mesh, batches = grid(), mlp_batches([8, 8], SIZES)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), mlp_params(SIZES))
    batches = jax.tree.map(lambda x: x.astype(jnp.bfloat16), batches)
    strategy = rx.MirroredStrategy(mesh=mesh, axis_name="data")
    w, _ = train(strategy, optax.sgd(0.1), placed(params, mesh), batches, row_losses)
    want = train_plain(optax.sgd(0.1), mlp_params(SIZES), mlp_batches([8, 8], SIZES))
    assert_close(jax.tree.map(np.float32, w.numpy()), want, atol=0.02)
    with pytest.raises(ValueError, match="cast to float32"):
        strategy.run(lambda: jax.lax.psum(replica_id().astype(jnp.bfloat16), "data"))


def test_a_tuple_of_axes_counts_replicas_in_its_own_order():
    strategy = rx.MirroredStrategy(mesh=grid(), axis_name=("model", "data"))
    ids = strategy.local_results(strategy.run(replica_id))
    assert [(int(x), x.device.id) for x in ids] == list(enumerate([0, 4, 1, 5, 2, 6, 3, 7]))
    params, batches = mlp_params(SIZES), mlp_batches([8, 5], SIZES)
    w, _ = train(strategy, CLIPPED, params, batches, shard_state=True)
    assert_close(w.numpy(), train_plain(CLIPPED, params, batches))


ONES = np.ones((8, 8), "f4")
INITIAL_VALUES = {
    "array": lambda to: jax.device_put(ONES, to),
    "device_put": lambda to: lambda: jax.device_put(jnp.ones((8, 8)), to),
    "constraint": lambda to: lambda: jax.lax.with_sharding_constraint(jnp.ones((8, 8)), to),
    "inner jit": lambda to: lambda: jax.jit(lambda: jnp.ones((8, 8)), out_shardings=to)(),
    "then computed on": lambda to: lambda: jnp.exp(jax.device_put(jnp.zeros((8, 8)), to)),
    "in a loop": lambda to: (
        lambda: jax.lax.fori_loop(0, 1, lambda _, x: jax.device_put(x + 1, to), jnp.zeros((8, 8)))
    ),
    "closed over": lambda to: lambda x=jax.device_put(ONES, to): x * 1,  # noqa: B008
}


@pytest.mark.parametrize("spec", [P(None, "model"), P("data", "model")], ids=["model", "both"])
@pytest.mark.parametrize("kind", INITIAL_VALUES)
def test_an_initial_value_keeps_its_sharding(kind, spec):
    sharding = NamedSharding(grid(), spec)
    strategy = rx.MirroredStrategy(mesh=grid(), axis_name="data")
    w = variable(strategy, INITIAL_VALUES[kind](sharding))
    assert w.value.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(w.numpy(), ONES)


def test_a_constraint_that_does_not_divide_is_padded():
    sharding = NamedSharding(grid(), P(None, "model"))
    strategy = rx.MirroredStrategy(mesh=grid(), axis_name="data")
    w = variable(strategy, lambda: jax.lax.with_sharding_constraint(jnp.ones((8, 7)), sharding))
    assert w.sharding == sharding
    np.testing.assert_array_equal(w.numpy(), ONES[:, :7])


@pytest.mark.parametrize("explicit", [False, True], ids=["automatic", "explicit"])
def test_an_nnx_annotation_is_kept(explicit):
    from flax import nnx

    def init():
        annotated = nnx.with_partitioning(nnx.initializers.ones, ("data", "model"))
        return nnx.state(nnx.Linear(8, 8, kernel_init=annotated, rngs=nnx.Rngs(0)))

    with jax.set_mesh(mesh := grid(explicit)):
        w = variable(rx.MirroredStrategy(mesh=mesh, axis_name="data"), init)
    assert [x.addressable_shards[0].data.shape for x in jax.tree.leaves(w.value)] == [(8,), (4, 2)]


@pytest.mark.parametrize(
    ("partitioner", "shard_shape"),
    [(rx.FullyShardedPartitioner(), (8, 1)), (rx.FixedShardsPartitioner(1), (8, 2))],
)
def test_only_a_partitioner_with_its_own_counts_overrides_the_value(partitioner, shard_shape):
    value = jax.device_put(ONES, NamedSharding(grid(), P(None, ("data", "model"))))
    w = variable(rx.MirroredStrategy(mesh=grid(), axis_name="data"), value, partitioner=partitioner)
    assert w.sharding.shard_shape((8, 8)) == shard_shape


@pytest.mark.slow
def test_arrays_that_the_model_axis_leaves_whole_share_a_pack_and_a_bucket():
    sizes = (6, 8, 4, 5, 4, 5, 3)
    params, batches = mlp_params(sizes), mlp_batches([8, 5], sizes)
    first = jax.device_put(params[0]["w"], NamedSharding(grid(), P(None, "model")))
    strategy = rx.MirroredStrategy(mesh=grid(), axis_name="data")
    w, optimizer = train(strategy, CLIPPED, [{**params[0], "w": first}, *params[1:]], batches)
    assert len(w._storage.buffers) == len(optimizer.state._storage.buffers) == 2
    text = lowered(strategy, lambda: optimizer.apply_gradients(w.value))
    assert len(re.findall("stablehlo.all_reduce", text)) == 2
    assert w.value[0]["w"].addressable_shards[0].data.shape == (6, 2)
    assert_close(w.numpy(), train_plain(CLIPPED, params, batches))


def test_the_advice_for_a_collective_on_the_model_axis_works():
    strategy = rx.MirroredStrategy(mesh=grid(), axis_name="data")
    with pytest.raises(RuntimeError, match=r"jax\.shard_map\(fn, axis_names="):
        strategy.run(lambda: rx.replica_context("model").__enter__())

    def step(x):
        def total(shard):
            return jax.lax.psum(shard.sum(axis=1), "model")

        return jax.shard_map(total, axis_names={"model"}, in_specs=P(None, "model"), out_specs=P())(
            x
        )

    rows = np.arange(40.0).reshape(5, 8)
    (batch,) = strategy.distribute_dataset([rows])
    assert_close(strategy.gather(strategy.run(step, args=(batch,)), 0), rows.sum(axis=1))


def test_bad_meshes():
    with pytest.raises(ValueError, match="the mesh has the axes"):
        rx.MirroredStrategy(mesh=grid())
    with pytest.raises(ValueError, match="not both"):
        rx.MirroredStrategy(["CPU:0"], mesh=grid(), axis_name="data")

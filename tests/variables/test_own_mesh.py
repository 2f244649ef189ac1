import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tools import assert_close, mlp_batches, mlp_params, replica_id, row_losses, train, train_plain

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


def test_bad_meshes():
    with pytest.raises(ValueError, match="the mesh has the axes"):
        rx.MirroredStrategy(mesh=grid())
    with pytest.raises(ValueError, match="not both"):
        rx.MirroredStrategy(["CPU:0"], mesh=grid(), axis_name="data")

"""Layouts on meshes of any rank: several dimensions at once, sub-axes, and padding anywhere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tools import assert_close, mirrored, train, train_plain, variable

import replicax as rx
from replicax.variables.partitioners import PathPartitioner
from replicax.variables.placement import choose_layout

TABLE = np.random.default_rng(0).normal(size=(7, 5)).astype("f4")


@dataclasses.dataclass
class Always(PathPartitioner):
    spec: P

    def choose(self, path, shape, dtype):
        return self.spec


def on_mesh(axis_name, partitioner=None, **sizes):
    mesh = Mesh(np.reshape(jax.devices(), tuple(sizes.values())), tuple(sizes))
    return rx.MirroredStrategy(mesh=mesh, axis_name=axis_name, variable_partitioner=partitioner)


def by_counts(*counts):
    return lambda shape, dtype: list(counts)


def by_spec(*entries):
    return on_mesh("data", Always(P(*entries)), data=2, model=4)


# A strategy, and the shape of each device's shard of TABLE.
CASES = {
    "two dimensions": (lambda: mirrored(8, variable_partitioner=by_counts(2, 4)), (4, 2)),
    "two dimensions and copies": (
        lambda: mirrored(8, variable_partitioner=by_counts(2, 2)),
        (4, 3),
    ),
    "data and model": (lambda: by_spec("data", "model"), (4, 2)),
    "both on one dimension": (lambda: by_spec(("data", "model")), (1, 5)),
    "model alone": (lambda: by_spec("model"), (2, 5)),
    "hybrid, after the model axis": (
        lambda: on_mesh("data", by_counts(2, 1), model=2, data=4),
        (4, 5),
    ),
    "replica axes out of order": (
        lambda: on_mesh(("a", "b"), Always(P(("b", "a"), "model")), a=2, b=2, model=2),
        (2, 3),
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    make, shard_shape = CASES[request.param]
    return make(), shard_shape


def test_reads_and_writes(case):
    strategy, shard_shape = case
    v = variable(strategy, lambda: jnp.asarray(TABLE))
    assert {x.data.shape for x in v._storage.arrays[0].addressable_shards} == {shard_shape}
    v.assign_add(TABLE)
    strategy.run(lambda: v.assign(v.value + TABLE))
    assert_close(rx.function(lambda: v.assign(v.value + TABLE).value)(), 4 * TABLE)
    assert_close(v.numpy(), 4 * TABLE)
    assert_close(rx.embedding_lookup(v, [6, 0, 3]), 4 * TABLE[[6, 0, 3]])
    assert sum(x.size for x in v.shards) == TABLE.size
    assert_close(v.shards[-1][-1, -1], 4 * TABLE[-1, -1])
    first = strategy.local_results(v)[0]
    assert_close(first, 4 * TABLE[: first.shape[0], : first.shape[1]])
    assert "sharded" in v._repr_html_()


def test_each_device_holds_what_the_sharding_says(case):
    strategy, _ = case
    v = variable(strategy, np.zeros_like(TABLE))
    strategy.run(lambda: v.assign(TABLE))
    (layout,), (stored,) = v._storage.layouts, v._storage.arrays
    padded = np.pad(TABLE, [(0, a - b) for a, b in zip(layout.padded_shape, TABLE.shape)])
    indices = v.sharding.devices_indices_map(padded.shape)
    for shard in stored.addressable_shards:
        np.testing.assert_array_equal(shard.data, padded[indices[shard.device]])


def squares(w, x):
    return jnp.sum(jnp.tanh(x @ w) ** 2, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "by_shard"),
    [
        *((name, False) for name in CASES),
        ("two dimensions and copies", True),
        ("data and model", True),
    ],
    indirect=["case"],
)
def test_training_matches_one_device(case, by_shard):
    """Adafactor reduces along each dimension alone, and the clip along both."""
    strategy, _ = case
    factored = optax.adafactor(0.1, min_dim_size_to_factor=2)
    transformation = optax.chain(optax.clip_by_global_norm(0.1), factored)
    batches = list(np.random.default_rng(1).normal(size=(2, 8, 7)).astype("f4"))
    w, _ = train(strategy, transformation, TABLE, batches, squares, by_shard, shard_state=True)
    assert_close(w.numpy(), train_plain(transformation, TABLE, batches, squares), atol=1e-5)


@pytest.mark.slow
def test_rows_are_looked_up_and_updated(case):
    strategy, _ = case
    ids = np.array([6, 0, 3, 3, 6, 1, 0, 6])
    with strategy.scope():
        table = rx.Variable(TABLE)
        optimizer = rx.Optimizer(optax.sgd(0.5, momentum=0.9), table)

    def step(ids):
        rows = rx.embedding_lookup(table, ids)
        optimizer.apply_gradients(rx.IndexedSlices(rows, ids))
        return rows

    (batch,) = strategy.distribute_dataset([ids])
    assert_close(strategy.gather(strategy.run(step, args=(batch,)), 0), TABLE[ids])
    assert_close(table.numpy(), TABLE * (1 - 0.5 * np.bincount(ids)[:, None]))


@pytest.mark.slow
def test_a_checkpoint_restores_under_the_next_layout(tmp_path):
    tables = [variable(make(), TABLE * i) for i, (make, _) in enumerate(CASES.values(), 1)]
    with rx.CheckpointManager(tmp_path, {f"t{i}": v for i, v in enumerate(tables)}) as manager:
        manager.save(1)
    shifted = tables[1:] + tables[:1]
    rx.CheckpointManager(tmp_path, {f"t{i}": v for i, v in enumerate(shifted)}).restore()
    for i, v in enumerate(shifted, 1):
        np.testing.assert_array_equal(v.numpy(), TABLE * i)


def test_an_update_on_two_sharded_dimensions_gathers_nothing():
    strategy = mirrored(8, variable_partitioner=by_counts(2, 4))
    with strategy.scope():
        w = rx.Variable(TABLE)
        optimizer = rx.Optimizer(optax.lamb(0.1), w)
    report = rx.explain(strategy, lambda: optimizer.apply_gradients(w.local))
    assert {c.kind for c in report.collectives} == {"all-reduce"}


@pytest.mark.parametrize(("replicas", "shard_shape"), [(1, (8, 8)), (4, (4, 4)), (6, (4, 3))])
def test_counts_on_two_dimensions_fit_any_replica_count(replicas, shard_shape):
    v = variable(mirrored(replicas), np.arange(64).reshape(8, 8), partitioner=by_counts(2, 4))
    assert v._storage.layouts[0].shard_shape == shard_shape
    assert [int(x[0, 0]) for x in v.shards] == [0, 2, 4, 6, 32, 34, 36, 38]


def test_a_plain_array_gets_a_sharding_without_padding():
    replicas = on_mesh("data", data=4, model=2)._replicas

    def sharding(shape, partitioner):
        layout = choose_layout((), shape, np.dtype("f4"), partitioner, replicas)
        return layout.without_padding().sharding(replicas)

    rule = Always(P("data", "model"))
    assert sharding((8, 6), rule) == NamedSharding(replicas.mesh, P("data", "model"))
    assert sharding((6, 5), rule).shard_shape((6, 5)) == (3, 5)
    assert sharding((3, 8), rx.FullyShardedPartitioner()).shard_shape((3, 8)) == (3, 2)


@pytest.mark.parametrize(
    ("spec", "message"), [(P("stage"), "at most once"), (P(None, None, "model"), "3 entries")]
)
def test_a_bad_spec_names_the_array(spec, message):
    with pytest.raises(ValueError, match=message) as error:
        variable(by_spec(*spec), {"layers": [TABLE]})
    assert "layers/0" in str(error.value)

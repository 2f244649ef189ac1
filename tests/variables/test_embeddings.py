import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, mirrored, per_replica, train_plain, variable

import replicax as rx

TABLE = np.random.default_rng(0).normal(size=(13, 3)).astype("f4")
IDS = [np.array(ids) for ids in ([0, 8, 8, 12, 3, 8, 1, 0], [5, 12, 12, 9, 5], [2, 2, 8])]
PARTITIONERS = {
    "mirrored": None,
    "rows": rx.FixedShardsPartitioner(5),
    "two shards": rx.FixedShardsPartitioner(2),
    "columns": rx.fixed_size_partitioner(3, axis=1),
}


def row_losses(rows):
    return jnp.sum((rows - 1) ** 2, axis=-1)


def sparse_trainer(partitioner, transformation, table=TABLE, **options):
    strategy = mirrored(4, variable_partitioner=partitioner)
    with strategy.scope():
        v = rx.Variable(table)
        optimizer = rx.Optimizer(transformation, v, **options)

    def step(ids):
        rows = rx.embedding_lookup(v, ids)
        grad = jax.grad(lambda rows: rx.compute_average_loss(row_losses(rows)))(rows)
        optimizer.apply_gradients(rx.IndexedSlices(grad, ids))

    return strategy, v, step


def train_sparse(partitioner, transformation, batches=IDS, **options):
    strategy, table, step = sparse_trainer(partitioner, transformation, **options)
    for ids in strategy.distribute_dataset(batches):
        strategy.run(step, (ids,))
    return table.numpy()


def train_dense(transformation, batches=IDS):
    return train_plain(transformation, TABLE, batches, lambda table, ids: row_losses(table[ids]))


@pytest.mark.parametrize("name", PARTITIONERS)
def test_lookup_matches_the_dense_table(name):
    strategy = mirrored(4)
    table = variable(strategy, TABLE, partitioner=PARTITIONERS[name])
    np.testing.assert_array_equal(rx.embedding_lookup(table, [0, 8, 9, 12]), TABLE[[0, 8, 9, 12]])
    ids = [[[0, 12]], [[9, 9]], [[13, 3]], [[-1, 8]]]
    found = strategy.run(rx.embedding_lookup, (table, per_replica(strategy, ids)))
    with_missing = np.concatenate([TABLE, np.full((1, 3), np.nan)])
    np.testing.assert_array_equal(found.array, with_missing[np.array(ids)])
    with pytest.raises(ValueError, match="13, which is out of range"):
        rx.embedding_lookup(table, [13])


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTITIONERS)
def test_clipped_sgd_on_repeated_ids_matches_dense(name):
    clipped = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.3))
    assert_close(train_sparse(PARTITIONERS[name], clipped), train_dense(clipped))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shard_state"), [("rows", False), ("mirrored", True)])
def test_adam_is_lazy(name, shard_state):
    table, mu, nu = TABLE.astype(float), np.zeros((13, 3)), np.zeros((13, 3))
    for t, ids in enumerate(IDS, 1):
        for row, count in zip(*np.unique(ids, return_counts=True)):
            g = count * 2 * (table[row] - 1) / len(ids)
            mu[row], nu[row] = 0.9 * mu[row] + 0.1 * g, 0.999 * nu[row] + 0.001 * g * g
            table[row] -= 0.1 * mu[row] / (1 - 0.9**t) / (np.sqrt(nu[row] / (1 - 0.999**t)) + 1e-8)
    got = train_sparse(PARTITIONERS[name], optax.adam(0.1), shard_state=shard_state)
    assert_close(got, table, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "transformation",
    [
        optax.MultiSteps(optax.sgd(0.3), 2),
        optax.lamb(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(0.3)),
    ],
    ids=["multi-steps", "lamb", "adafactor", "block rms"],
)
def test_transformations_that_need_the_whole_table_get_a_dense_gradient(transformation):
    batches = [IDS[0], IDS[0] // 2 + 4]
    got = train_sparse(PARTITIONERS["rows"], transformation, batches)
    assert_close(got, train_dense(transformation, batches))


@pytest.mark.parametrize("options", [{}, {"loss_scale": 1.0}])
def test_only_rows_move_and_no_table_sized_gradient_is_made(options):
    table = np.zeros((40_000, 8), "f4")
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    strategy, _, step = sparse_trainer(rx.FixedShardsPartitioner(4), adam, table, **options)
    (ids,) = strategy.distribute_dataset(IDS[:1])
    report = rx.explain(strategy, step, ids)
    assert max(collective.bytes for collective in report.collectives) < 1000
    assert report.temporary_bytes < table.nbytes / 40


def test_the_gradient_through_a_lookup_in_local_shards():
    strategy = mirrored(4, variable_partitioner=rx.FixedShardsPartitioner(2))
    with strategy.scope():
        table = rx.Variable({"table": TABLE})
        optimizer = rx.Optimizer(optax.sgd(0.3), table)

    def step(ids):
        def loss(p):
            return rx.compute_average_loss(row_losses(rx.embedding_lookup(p["table"], ids)))

        optimizer.apply_gradients(jax.grad(loss)(table.local))

    for ids in strategy.distribute_dataset(IDS):
        strategy.run(step, (ids,))
    assert_close(table.numpy()["table"], train_dense(optax.sgd(0.3)))


def test_reducing_indexed_slices_joins_their_rows():
    strategy = mirrored(2)
    slices = rx.IndexedSlices(
        per_replica(strategy, [[2.0], [4.0]]), per_replica(strategy, [[1], [3]])
    )
    inside = strategy.run(lambda s: rx.get_replica_context().all_reduce("mean", s), (slices,))
    for total in (strategy.reduce("mean", slices, None), *strategy.local_results(inside)):
        assert (total.values.tolist(), total.indices.tolist()) == ([1, 2], [1, 3])

"""Ordinary JAX code on a replica that has no rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from tools import assert_close, lowered, mirrored, variable

import replicax as rx
from replicax import jaxprs
from replicax.core.context import new_trace_key
from replicax.tracing.uneven.empty_replicas import EmptyReplicaAids

TABLE = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")

# Each is a function of rows `x`, a table `w` and ids, whose gradient must reach what it uses.
FUNCTIONS = {
    "take": lambda x, w, ids: jnp.take(w, ids, axis=0),
    "take method": lambda x, w, ids: w.take(ids, axis=0),
    "index": lambda x, w, ids: w[ids],
    "get": lambda x, w, ids: w.at[ids].get(),
    "take_along_axis": lambda x, w, ids: jnp.take_along_axis(x, ids[:, None], 1),
    "median": lambda x, w, ids: jnp.median(x, 1),
    "quantile": lambda x, w, ids: jnp.nanquantile(x, 0.3, 1),
    "where": lambda x, w, ids: jnp.where(x > 0, x, w[:1]),
    "segment_sum": lambda x, w, ids: jax.ops.segment_sum(x, ids, 8),
    "segment_max": lambda x, w, ids: jax.ops.segment_max(x, ids, 8),
    "set": lambda x, w, ids: w.at[ids].set(x),
    "multiply": lambda x, w, ids: x.at[:, 0].multiply(w[0, 0], unique_indices=True),
    "put_along_axis": lambda x, w, ids: jnp.put_along_axis(
        x, ids[:, None], w[0, 0], 1, inplace=False
    ),
    "bincount": lambda x, w, ids: jnp.bincount(ids, x[:, 0], length=8),
    "repeat": lambda x, w, ids: jnp.repeat(w[:1], len(x), 0) * x.repeat(1, 0),
    "tile": lambda x, w, ids: jnp.tile(w[:1], (len(x), 1)),
    "resize": lambda x, w, ids: jnp.resize(w, x.shape),
    "delete": lambda x, w, ids: jnp.delete(x, 1, 1),
    "insert": lambda x, w, ids: jnp.insert(x, 1, w[0, 0], 1),
    "concatenate": lambda x, w, ids: jnp.concatenate([x, w]),
    "pad": lambda x, w, ids: jnp.pad(x, ((0, 0), (1, 1)), "reflect"),
    "roll": lambda x, w, ids: jnp.roll(x, 1, 0),
    "sort": lambda x, w, ids: jnp.sort(x, 1),
    "top_k": lambda x, w, ids: lax.top_k(x, 2)[0],
    "cumprod": lambda x, w, ids: jnp.cumprod(x, 1),
    "prod": lambda x, w, ids: x.prod(1),
    "diff": lambda x, w, ids: jnp.diff(x),
    "diagonal": lambda x, w, ids: jnp.diagonal(x[:, None] * x[..., None], 0, 1, 2),
    "norm": lambda x, w, ids: jnp.linalg.norm(x, axis=1),
    "solve": lambda x, w, ids: jnp.linalg.solve(w[:4], x.T),
    "interp": lambda x, w, ids: jnp.interp(x, jnp.arange(8.0), w[:, 0]),
    "logsumexp": lambda x, w, ids: jax.nn.logsumexp(x, 1),
    "ufunc": lambda x, w, ids: jnp.add.accumulate(x, 1),
    "fft": lambda x, w, ids: jnp.fft.fft(x).real,
    "conv": lambda x, w, ids: lax.conv(x[:, None], w[:2, None], (1,), "SAME"),
    "vmap": lambda x, w, ids: jax.vmap(lambda row, i: row[i] + w[i])(x, ids),
    "vmap of conv": lambda x, w, ids: jax.vmap(jnp.convolve, (0, None))(x, w[0]),
    "vmap of gather": lambda x, w, ids: jax.vmap(lambda row: row[np.int32([2, 0])])(x),
    "rounded": lambda x, w, ids: jnp.round(x) * jnp.sign(w[:1]) + jnp.zeros_like(x),
}


@pytest.mark.slow
def test_gradients_reach_the_same_operands_with_and_without_rows():
    """Otherwise the empty replica alone would skip the collectives behind an operand."""

    def reached(fn, rows):
        def gradient(x, w):
            def loss(x, w):
                return fn(lax.psum(x, "x"), lax.psum(w, "w"), jnp.zeros(rows, int)).sum()

            return jax.grad(loss, (0, 1))(x, w)

        jaxpr = jax.make_jaxpr(gradient, axis_env=[("x", 2), ("w", 2)])(TABLE[:rows], TABLE)
        return sorted(axis for e in jaxprs.all_equations(jaxpr) for axis in jaxprs.named_axes(e))

    with_rows = {name: reached(fn, 2) for name, fn in FUNCTIONS.items()}
    with new_trace_key(), EmptyReplicaAids().applied():
        assert {name: reached(fn, 0) for name, fn in FUNCTIONS.items()} == with_rows


@pytest.mark.slow
def test_gradients_of_a_sharded_table_beside_an_empty_replica():
    strategy, ids = mirrored(4), np.int32([1, 3, 2])
    table = variable(strategy, TABLE, partitioner=rx.FullyShardedPartitioner())

    def losses(whole, ids):
        rows = jnp.take(whole(), ids, axis=0)
        sums = jax.ops.segment_sum(jnp.sin(whole()[ids]), ids, 8)
        return (rows.sum() + jnp.median(whole()[ids], 1).sum() + sums.sum()) / 3

    def step(ids):
        return rx.unshard(jax.grad(lambda w: losses(lambda: rx.unshard(w), ids))(table.local))

    got = strategy.local_results(strategy.run(step, tuple(strategy.distribute_dataset([ids]))))
    assert_close(got[-1], jax.jit(jax.grad(lambda w: losses(lambda: w, ids)))(TABLE))


def pallas(fn, x, shape):
    def kernel(x, out):
        out[...] = fn(x[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, x.dtype), interpret=True)(x)


def test_a_pallas_kernel_runs_on_the_replicas_that_have_rows():
    def by_row(x):
        def kernel(x, out):
            out[...] = x[...] + 1

        row = pl.BlockSpec((1, 4), lambda i: (i, 0))
        options = {"grid": (len(x),), "in_specs": [row], "out_specs": row, "interpret": True}
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)

    strategy = mirrored(4)
    batch = tuple(strategy.distribute_dataset([TABLE[:3]]))
    got = strategy.run(lambda x: by_row(pallas(jnp.sin, x, x.shape)), batch)
    assert_close(strategy.gather(got, 0), np.sin(TABLE[:3]) + 1)
    with pytest.raises(ValueError, match="is empty, since this batch(.|\n)*drop_remainder"):
        strategy.run(lambda x: pallas(lambda x: x.sum(0), x, (4,)), batch)


def test_no_product_of_empty_arrays_reaches_the_compiler():
    strategy = mirrored(2)
    step = jax.grad(lambda w, x: jax.jit(jnp.matmul)(x, w.T).sum())
    (batch,) = strategy.distribute_dataset([TABLE[:0]])
    assert "dot_general" not in lowered(strategy, step, TABLE, batch)
    assert_close(strategy.reduce("sum", strategy.run(step, (TABLE, batch))), 0 * TABLE)


def test_a_weak_type_stays_weak_on_an_empty_replica():
    strategy, rows = mirrored(2), TABLE[:1].astype("f2")
    (batch,) = strategy.distribute_dataset([rows])
    got = strategy.run(lambda x, slope: x * jnp.where(x > 0, 1.0, slope), (batch, 0.5))
    assert_close(strategy.gather(got, 0), np.where(rows > 0, rows, rows / 2))

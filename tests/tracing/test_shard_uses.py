"""The leaves of `.local` and of their gradients give the whole array's answer, or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from tools import assert_close, lowered, mirrored, replica_id, variable

import replicax as rx

LAYERS = np.random.default_rng(0).normal(size=(3, 8, 4)).astype("f4")
ROWS = np.random.default_rng(1).normal(size=(7, 8)).astype("f4")


def total(x):
    return rx.get_replica_context().all_reduce("sum", x)


def sharded(value=LAYERS, shards=4):
    strategy = mirrored(4, variable_partitioner=rx.fixed_size_partitioner(shards, axis=1))
    return strategy, variable(strategy, value)


def gradient(w):
    return jax.grad(lambda s: rx.unshard(s).sum())(w.local)


def squares(tree):
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(tree))


def each(fn):
    return lambda tree: rx.unshard(jax.tree.map(fn, tree))


MISUSES = {
    "norm": optax.tree.norm,
    "sum of squares": squares,
    "penalty": jax.grad(lambda s: rx.scale_regularization_loss(squares(s))),
    "jitted and recomputed": jax.grad(jax.checkpoint(jax.jit(lambda s: 0.5 * squares(s)))),
    "clip": lambda s: optax.clip_by_global_norm(1.0).update(s, ())[0],
    "mean": lambda s: total(jnp.mean(s.array)),
    "sum of norms": lambda s: total(optax.tree.norm(s)),
    "share of a penalty": lambda s: total(rx.scale_regularization_loss(squares(s))),
    "largest sum": lambda s: rx.get_replica_context().all_reduce("max", squares(s)),
    "sum with a whole array's": lambda s: total(jnp.stack([squares(s), 1.0]).sum()),
    "product of rows": lambda s: s.array[0] @ s.array[0].T,
    "product on the split axis": lambda s: total(jnp.arange(2.0) @ s.array),
    "first entry": lambda s: s.array.ravel()[0],
    "sorted": each(lambda x: jnp.sort(x, 1)),
    "gathered on another axis": lambda s: rx.get_replica_context().all_gather(s.array, 0),
    "unit length": each(lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True)),
    "first row": each(lambda x: x.at[:, 0].set(0)),
    "position": each(lambda x: x * jnp.arange(2.0)[None, :, None]),
    "noise": each(lambda x: jax.random.normal(jax.random.key(0), x.shape)),
    "reversed": each(lambda x: x[:, ::-1]),
    "own matrix": each(lambda x: x @ jnp.full((4, 4), replica_id())),
    "own weight": lambda s: total(squares(s) * replica_id()),
    "loop over the shards": lambda s: lax.map(jnp.sin, s.array[0]),
    "summed again": lambda s: total(s.array),
    "own factor": each(lambda x: x * replica_id()),
    "own layer": lambda s: rx.unshard(s[replica_id() % 3]),
    "own branch": each(lambda x: lax.cond(replica_id() > 0, jnp.sin, jnp.cos, x)),
    "own loop": each(lambda x: lax.fori_loop(0, replica_id(), lambda _, y: 2 * y, x)),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_shard_or_its_gradient_is_not_taken_for_the_whole(name):
    strategy, w = sharded()
    message = "may differ between" if "own" in name else "treats a shard as a whole.*rx.unshard"
    for source in (lambda: w.local, lambda: gradient(w)):
        with pytest.raises(ValueError, match=message):
            strategy.run(lambda source=source: MISUSES[name](source()))


def test_shards_from_an_earlier_step_and_factors_from_an_uneven_batch():
    strategy, w = sharded()
    grads = strategy.run(lambda: gradient(w))
    with pytest.raises(ValueError, match="treats a shard as a whole"):
        strategy.run(lambda _, g: optax.tree.norm(g), ("static", grads))
    assert_close(strategy.run(rx.unshard, (grads,)).array[0], np.full(LAYERS.shape, 4))
    with pytest.raises(ValueError, match="may differ between"):
        strategy.run(lambda x: gradient(w) / len(x), tuple(strategy.distribute_dataset([ROWS])))


MATRIX = np.random.default_rng(2).normal(size=(4, 4)).astype("f4")
# Each takes an array and `all_reduce`. Several would go wrong if the padding entered them.
ON_ANY_SHARDS = {
    "largest": lambda g, combine: combine("max", jnp.abs(g).max()),
    "smallest of each column": lambda g, combine: combine("min", jnp.abs(g).min(1)),
    "largest, left to replicax": lambda g, _: (-jnp.abs(g)).ravel().max(),
    "finite": lambda g, combine: combine("min", jnp.isfinite(1 / g).all() & True),
    "counted flags": lambda g, combine: combine("sum", (g > 2).any().astype(int)) > 0,
}
SUMS = {
    "squares": lambda g, combine: combine("sum", (g * g).sum()),
    "scaled": lambda g, combine: combine("sum", [0.5 * jnp.exp(g).sum() / 7, 0.0])[0],
    "squared norm": lambda g, combine: combine("sum", jnp.linalg.norm(g) ** 2),
    "inner product": lambda g, combine: combine("sum", jnp.vdot(1 / g, g)),
    "Gram matrix": lambda g, combine: combine("sum", (1 + g[0]).T @ jnp.cos(g[1])),
}
MEANS = {"mean": lambda g, combine: combine("mean", jnp.mean(g**2))}
GIVING_SHARDS = {
    "product": lambda g: jnp.einsum("ab,lrb->lra", MATRIX, g @ MATRIX),
    "scaled by the largest": lambda g: (g.ravel() / jnp.abs(g).max()).reshape(g.shape),
    "order in a row": lambda g: jnp.argsort(g, 2) + jnp.argmax(g, 2, keepdims=True),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shards", "rows", "right", "wrong"),
    [(4, 8, SUMS | MEANS, {}), (2, 8, MEANS, SUMS), (4, 5, SUMS, MEANS)],
    ids=["even", "copies", "padding"],
)
def test_reductions_and_products_give_the_whole_arrays_answer(shards, rows, right, wrong):
    strategy, w = sharded(LAYERS[:, :rows], shards)
    largest = variable(strategy, 0.0)

    def answers(tree, combine):
        (g,) = jax.tree.leaves(tree)
        found = {name: f(g, combine) for name, f in (ON_ANY_SHARDS | right).items()}
        return found | {name: each(f)(tree) for name, f in GIVING_SHARDS.items()}

    def step(x):
        grads = jax.grad(lambda s: jnp.sum(rx.unshard(s) ** 2) * x.sum() / 6)(w.local)
        largest.assign(grads.array.max())
        return answers(grads, rx.get_replica_context().all_reduce)

    want = jax.jit(lambda g: answers(g, lambda _, x: x))(LAYERS[:, :rows])
    for got in strategy.local_results(
        strategy.run(step, tuple(strategy.distribute_dataset([np.ones(3)])))
    ):
        assert_close(got, want, atol=1e-5)
    assert_close(largest.numpy(), LAYERS[:, :rows].max())
    for f in wrong.values():
        with pytest.raises(ValueError, match="treats a shard as a whole"):
            strategy.run(lambda f=f: f(w.local.array, rx.get_replica_context().all_reduce))


def test_shards_gathered_by_hand_and_the_gradient_of_a_matrix_that_multiplies_them():
    strategy, w = sharded()
    gathered = strategy.run(lambda: rx.get_replica_context().all_gather(w.local.array, 1))
    assert_close(strategy.local_results(gathered)[1], LAYERS)
    strategy, w = sharded(LAYERS[:, :5])
    with strategy.scope():
        matrix = rx.Variable(MATRIX, partitioner=rx.FixedShardsPartitioner(1))
        optimizer = rx.Optimizer(optax.sgd(1.0), matrix)

    def loss(m, layers):
        return rx.scale_regularization_loss(jnp.sin(each(lambda x: (1 + x) @ m)(layers)).sum())

    strategy.run(lambda: optimizer.apply_gradients(jax.grad(loss)(matrix.value, w.local)))
    assert_close(matrix.numpy(), MATRIX - jax.grad(loss)(MATRIX, LAYERS[:, :5]), atol=1e-4)


IDIOMS = {
    "cast": lambda s: rx.unshard(jax.tree.map(lambda x: x.astype("f2").astype("f4"), s))[1],
    "indexed": lambda s: rx.unshard(s[0]) + rx.unshard(s[1:][-1]),
    "gathered": lambda s: rx.unshard(s[jnp.array([2, 0, 2])]).sum(0),
    "looped": lambda s: lax.fori_loop(0, 3, lambda i, y: y + rx.unshard(s[i]), jnp.zeros((8, 4))),
    "scanned": lambda s: lax.map(jax.checkpoint(lambda x: rx.unshard(x) ** 2), s)[2],
    "mapped": lambda s: jax.vmap(rx.unshard)(s)[1],
    "restacked": lambda s: each(lambda x: jnp.stack([*x][::-1]).reshape(3, 1, -1, 4))(s)[0, 0],
    "elementwise": lambda s: each(lambda x: jnp.where(x > 0, jnp.clip(x, -1, 1), x / 2))(s)[0],
    "other axes": lambda s: each(lambda x: x / jnp.abs(x).sum(2, keepdims=True))(s)[0],
    "chosen": lambda s: lax.cond(
        total(1) > 0, lambda: rx.unshard(s[0] * 2), lambda: -rx.unshard(s[1])
    ),
}


@pytest.mark.slow
def test_the_idioms_give_one_devices_gradients():
    strategy, w = sharded()

    def gradients(params, x):
        def loss(idiom, p):
            return rx.compute_average_loss(jnp.sum(jnp.tanh(x @ idiom(p)), 1))

        return {name: jax.grad(lambda p, f=f: loss(f, p))(params) for name, f in IDIOMS.items()}

    def step(x):
        grads = gradients(w.local, x)
        mean = lax.scan(
            lambda sums, _: (jax.tree.map(jnp.add, sums, grads), None),
            jax.tree.map(jnp.zeros_like, grads),
            length=2,
        )[0]
        halved = jax.tree.map(lambda g: g / (total(len(x)) - 5), mean)
        return rx.unshard(halved), total(squares(grads))

    got, norm = strategy.local_results(
        strategy.run(step, tuple(strategy.distribute_dataset([ROWS])))
    )[3]
    want = rx.get_strategy().run(gradients, (LAYERS, ROWS))
    assert_close(got.pop("cast"), want["cast"], atol=2e-3)
    assert_close(got, {name: want[name] for name in got}, atol=1e-5)
    assert_close(norm, squares(want), rtol=1e-3)


def test_a_moving_average_gathers_nothing_and_leaves_the_padding_zero():
    strategy, w = sharded({"layers": LAYERS[:, :7], "gain": 2.0})
    average = variable(strategy, jax.tree.map(np.zeros_like, w.numpy()))
    alone = variable(strategy, np.zeros((3, 7, 4)))

    def step():
        average.assign(optax.incremental_update(w.local, average.local, 0.25))
        alone.assign_add(1 + 0.5 * (w.local["layers"] - alone.local))

    strategy.run(step), strategy.run(step)
    assert "all_gather" not in lowered(strategy, step)
    assert_close(average.numpy(), jax.tree.map(lambda x: x * (1 - 0.75**2), w.numpy()))
    assert_close(alone.numpy(), 1.5 + 0.75 * LAYERS[:, :7])
    assert not np.asarray(alone._storage.arrays[0])[:, 7].any()


def test_a_shard_is_written_to_another_layout_but_not_on_only_some_replicas():
    strategy, w = sharded()
    others = [
        variable(strategy, 0 * LAYERS, partitioner=rx.FixedShardsPartitioner(n)) for n in (1, 2)
    ]
    strategy.run(lambda: [other.assign(w.local).name for other in others])
    assert_close([other.numpy() for other in others], [LAYERS] * 2)
    with pytest.raises(ValueError, match="differ between replicas"):
        strategy.run(lambda: lax.cond(replica_id(), lambda: w.assign(-w.local).ndim, lambda: 0))

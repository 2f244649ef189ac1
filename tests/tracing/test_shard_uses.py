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
    "finite": lambda s: jnp.isfinite(s.array).all(),
    "unit length": each(lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True)),
    "first row": each(lambda x: x.at[:, 0].set(0)),
    "position": each(lambda x: x * jnp.arange(2.0)[None, :, None]),
    "noise": each(lambda x: jax.random.normal(jax.random.key(0), x.shape)),
    "reversed": each(lambda x: x[:, ::-1]),
    "product": lambda s: s.array @ jnp.ones(4),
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


@pytest.mark.parametrize(("shards", "rows"), [(2, 8), (4, 7)], ids=["copies", "padding"])
def test_sums_of_shards_are_all_reduced_only_if_each_element_is_held_once(shards, rows):
    strategy, w = sharded(LAYERS[:, :rows], shards)
    with pytest.raises(ValueError, match="treats a shard as a whole"):
        strategy.run(lambda: total(squares(w.local)))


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

"""Gradients that are summed from gathered rows, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, mirrored, train_plain

import replicax as rx

pytestmark = pytest.mark.slow

RULE = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, momentum=0.9))
IN, OUT = 259, 301  # No number of replicas divides them.


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f4")


def batches_of(rows, steps=2):
    ids = np.random.default_rng(1).integers(-3, 4, (steps, rows, 2))  # Many are repeated.
    return [{"x": normal(rows, 2, IN, seed=i) / 16, "ids": ids[i]} for i in range(steps)]


def rounded(x):
    return x.astype(jnp.bfloat16)


# A weight's shape, and the layer.
LAYERS = {
    "dense": ((IN, OUT), lambda w, b: b["x"][:, 0] @ w),
    "transposed": ((OUT, IN), lambda w, b: b["x"][:, 0] @ w.T),
    "sequences": ((IN, OUT), lambda w, b: b["x"] @ w),
    "heads": ((3, IN, OUT), lambda w, b: jnp.einsum("bsi,hio->bsho", b["x"], w)),
    "in a jit": ((IN, OUT), jax.jit(lambda w, b: jax.jit(jnp.dot)(b["x"], w))),
    "bfloat16": ((IN, OUT), lambda w, b: (rounded(b["x"]) @ rounded(w)).astype("f4")),
    "index": ((IN, OUT), lambda w, b: w[b["ids"]]),
    "take": ((IN, OUT), lambda w, b: jnp.take(w, b["ids"] * 100, axis=0, fill_value=0)),
    "columns": ((IN, OUT), lambda w, b: w.T[b["ids"]]),
}
TIED = (IN, OUT), lambda w, b: w[b["ids"]] @ w.T


def trained(strategy, layer, batches, **options):
    """Checks the weights, and gives the size of the step's largest collective of each kind."""
    shape, apply = layer
    params = {"w": normal(*shape), "scale": np.float32(0.5)}

    def losses(p, batch):
        return jnp.sin(p["scale"] * apply(p["w"], batch)).reshape(len(batch["x"]), -1).sum(axis=1)

    with strategy.scope():
        weights = rx.Variable(params)
        optimizer = rx.Optimizer(RULE, weights, **options)

    def step(batch):
        loss = lambda p: rx.compute_average_loss(losses(p, batch))  # noqa: E731
        optimizer.apply_gradients(jax.grad(loss)(weights.value))

    for batch in strategy.distribute_dataset(batches):
        strategy.run(step, (batch,))
    is_rounded = layer is LAYERS["bfloat16"] or "wire_dtype" in options
    assert_close(
        weights.value, train_plain(RULE, params, batches, losses), atol=1e-3 if is_rounded else 1e-5
    )
    found = sorted(rx.explain(strategy, step, batch).collectives, key=lambda x: x.bytes)
    return {each.kind: each.bytes for each in found}


def sends_the_gradient(sizes):
    return max(sizes.get("reduce-scatter", 0), sizes["all-reduce"]) >= 2 * IN * OUT


@pytest.mark.parametrize("name", LAYERS)
def test_rows_travel_in_the_place_of_the_gradient(name):
    assert not sends_the_gradient(trained(mirrored(3), LAYERS[name], batches_of(6)))


@pytest.mark.parametrize(
    ("partitioner", "is_factored"),
    [(rx.fixed_size_partitioner(4, axis=-1), True), (rx.fixed_size_partitioner(2), False)],
)
def test_a_product_is_factored_only_if_no_replica_repeats_it(partitioner, is_factored):
    def matrices_only(shape, dtype):
        return partitioner(shape, dtype) if shape else []

    strategy = mirrored(4, variable_partitioner=matrices_only)
    sizes = trained(strategy, LAYERS["sequences"], batches_of(4))
    assert sends_the_gradient(sizes) != is_factored


@pytest.mark.parametrize(
    ("name", "is_slow", "is_alike", "is_factored"),
    [
        ("dense", True, True, True),
        ("dense", True, False, False),
        ("dense", False, True, False),
        ("index", False, False, True),
    ],
)
def test_an_update_that_is_not_shared_out(name, is_slow, is_alike, is_factored):
    strategy = mirrored(2)
    strategy._replicas.has_slow_link, strategy._replicas.has_like_processors = is_slow, is_alike
    sizes = trained(strategy, LAYERS[name], batches_of(4), shard_state=False)
    assert sends_the_gradient(sizes) != is_factored


@pytest.mark.parametrize(
    ("layer", "rows", "options"),
    [
        (LAYERS["dense"], 80, {}),
        (TIED, 4, {}),
        (LAYERS["dense"], 4, {"wire_dtype": jnp.bfloat16}),
    ],
)
def test_other_gradients_travel_as_they_are(layer, rows, options):
    assert sends_the_gradient(trained(mirrored(2), layer, batches_of(rows), **options))


@pytest.mark.parametrize("name", ["sequences", "take"])
def test_a_short_batch(name):
    trained(mirrored(3), LAYERS[name], batches_of(6, 1) + batches_of(4, 1))

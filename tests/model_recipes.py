"""One small convolutional network in each library, with the batch norms of docs/models.md.

Each function gives `(params, state, apply)`, where `apply(params, state, x, key)` returns the
logits and the new state. With `own_norm`, the network has the library's own batch norm instead.
"""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from pages import ROOT, python_blocks

import replicax as rx

documented = {"jax": jax, "optax": optax, "rx": rx, "__name__": "documented"}
documented |= {"nnx": nnx, "nn": nn, "eqx": eqx}
for block in python_blocks(ROOT / "docs" / "models.md"):
    if "BatchNorm):" in block:
        exec(block, documented)


def flax_nnx(dropout=0.0, own_norm=False):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm if own_norm else documented["NNXBatchNorm"]
    model = nnx.Sequential(
        nnx.Conv(2, 4, 3, rngs=rngs),
        norm(4, momentum=0.5, rngs=rngs),
        nnx.tanh,
        nnx.Dropout(dropout, rngs=rngs),  # So the state holds a typed key.
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(20, 3, rngs=rngs),
    )
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def apply(params, rest, x, key):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x, rngs=nnx.Rngs(dropout=key)), nnx.state(model, nnx.Not(nnx.Param))

    return params, rest, apply


def flax_linen(dropout=0.0, own_norm=False):
    norm = nn.BatchNorm if own_norm else documented["LinenBatchNorm"]

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = norm(use_running_average=False, momentum=0.5, name="norm")(nn.Conv(4, 3)(x))
            x = nn.Dropout(dropout, deterministic=False)(nn.tanh(x))
            return nn.Dense(3)(x.reshape(len(x), -1))

    def apply(params, stats, x, key):
        return Network().apply({"params": params, **stats}, x, rngs=key, mutable="batch_stats")

    stats = Network().init(jax.random.key(0), np.ones((1, 5, 2), np.float32))
    return stats.pop("params"), stats, apply


def equinox(dropout=0.0, own_norm=False):
    norm = eqx.nn.BatchNorm if own_norm else documented["EquinoxBatchNorm"]

    def make():
        layers = [
            eqx.nn.Conv1d(2, 4, 3, key=jax.random.key(0)),
            norm(4, axis_name="rows", momentum=0.5, mode="batch"),
            eqx.nn.Lambda(jax.nn.tanh),
            eqx.nn.Dropout(dropout),
            eqx.nn.Lambda(jax.numpy.ravel),
            eqx.nn.Linear(12, 3, key=jax.random.key(1)),
        ]
        return eqx.nn.Sequential(layers)

    def apply(model, state, x, key):
        each_row = jax.vmap(lambda x, key: model(x.T, state, key=key), 0, (0, None), "rows")
        return each_row(x, jax.random.split(key, len(x)))

    return *eqx.nn.make_with_state(make)(), apply


LIBRARIES = [flax_nnx, flax_linen, equinox]
TRANSFORMATION = optax.sgd(0.3, momentum=0.5)

_random = np.random.default_rng(0)
# Three rows are even on three replicas and uneven on two, and leave one of four with none.
BATCHES = [
    (_random.normal(1, 2, (rows, 5, 2)).astype(np.float32), _random.integers(3, size=rows))
    for rows in (3, 3, 3)
]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def numbers(tree):
    """The arrays of a pytree, on the host."""
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_array))

    return [np.asarray(jax.random.key_data(x) if "key" in x.dtype.name else x) for x in arrays]


@functools.cache
def train_on_one_device(library):
    """Plain JAX and the library's own batch norm."""
    params, state, apply = library(own_norm=True)

    @eqx.filter_jit
    def step(params, state, optimizer_state, x, y):
        def loss_fn(p):
            logits, new = apply(p, state, x, jax.random.key(0))
            return cross_entropy(logits, y).mean(), new

        grads, state = eqx.filter_grad(loss_fn, has_aux=True)(params)
        updates, optimizer_state = TRANSFORMATION.update(grads, optimizer_state)
        return eqx.apply_updates(params, updates), state, optimizer_state

    carried = params, state, TRANSFORMATION.init(eqx.filter(params, eqx.is_array))
    for x, y in BATCHES:
        carried = step(*carried, x, y)
    assert not np.allclose(numbers(carried[0])[-1], numbers(params)[-1], atol=1e-3)
    return numbers(carried[:2])


def prepare(strategy, library):
    """The step, and a function that reads what it trains."""
    params, state, apply = library()
    with strategy.scope():
        params, state, keys = rx.Variable(params), rx.Variable(state), rx.KeyStream(0)
        optimizer = rx.Optimizer(TRANSFORMATION, params)

    def step(x, y):
        def loss_fn(p):
            logits, new = apply(p, state.value, x, keys.next())
            state.assign(new)
            return rx.compute_average_loss(cross_entropy(logits, y))

        optimizer.apply_gradients(eqx.filter_grad(loss_fn)(params.value))

    return step, lambda: numbers((params.value, state.value))


def train(strategy, library):
    step, read = prepare(strategy, library)
    for batch in strategy.distribute_dataset(BATCHES):
        strategy.run(step, args=batch)
    return read()

"""Small models, plain-JAX references and shorthands that many tests share."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import replicax as rx


def mirrored(n, **options):
    return rx.MirroredStrategy(jax.devices()[:n], **options)


def per_replica(strategy, values, dtype=None):
    return strategy.distribute_values_from_function(
        lambda context: np.asarray(values[context.replica_id_in_sync_group], dtype)
    )


def local(strategy, value):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), list(strategy.local_results(value)))


def on_each(values, step, dtype=None):
    """The result of `step(ctx, values[i])` on each of `len(values)` replicas."""
    strategy = mirrored(len(values))
    x = per_replica(strategy, values, dtype)
    return strategy.local_results(strategy.run(lambda x: step(rx.get_replica_context(), x), (x,)))


def variable(strategy, value, **options):
    with strategy.scope():
        return rx.Variable(value, **options)


def replica_id():
    return rx.get_replica_context().replica_id_in_sync_group


def lowered(strategy, fn, *args):
    """The step's StableHLO."""
    from replicax.tracing.arguments import Arguments

    return strategy._program(fn, Arguments(args, None)).lower().as_text()


def assert_close(got, want, rtol=1e-5, atol=1e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=atol), got, want)


def mlp_params(sizes=(5, 7, 3), seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"w": rng.normal(size=(m, n)).astype("f4") / m**0.5, "b": rng.normal(size=n).astype("f4")}
        for m, n in itertools.pairwise(sizes)
    ]


def mlp(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"][None])
    return x


def row_losses(params, batch):
    return jnp.sum((mlp(params, batch["x"]) - batch["y"]) ** 2, axis=1)


def mlp_batches(row_counts, sizes=(5, 7, 3), seed=1):
    rng = np.random.default_rng(seed)
    return [
        {
            "x": rng.normal(size=(n, sizes[0])).astype("f4"),
            "y": rng.normal(size=(n, sizes[-1])).astype("f4"),
        }
        for n in row_counts
    ]


def train_plain(transformation, params, batches, losses=row_losses):
    """The weights that plain JAX reaches on one device."""

    @jax.jit
    def step(params, state, batch):
        grads = jax.grad(lambda p: jnp.mean(losses(p, batch)))(params)
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    trained, state = params, transformation.init(params)
    for batch in batches:
        trained, state = step(trained, state, batch)
    moved = jax.tree.map(lambda a, b: not np.allclose(a, b, rtol=1e-4), trained, params)
    assert any(jax.tree.leaves(moved))
    return trained


def train(strategy, transformation, params, batches, losses=row_losses, by_shard=False, **options):
    """The trained Variable and its Optimizer."""
    with strategy.scope():
        weights = rx.Variable(params)
        optimizer = rx.Optimizer(transformation, weights, **options)

    def step(batch):
        def loss(p):
            return rx.compute_average_loss(losses(rx.unshard(p), batch))

        optimizer.apply_gradients(jax.grad(loss)(weights.local if by_shard else weights.value))

    for batch in strategy.distribute_dataset(batches):
        strategy.run(step, args=(batch,))
    return weights, optimizer


@contextlib.contextmanager
def recording_compiles():
    """Gives a list of the names of the programs that are lowered meanwhile, cached or not."""
    names = []

    def note(event, _, fun_name="", **__):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)

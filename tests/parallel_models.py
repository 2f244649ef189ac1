"""A transformer with a fused QKV projection and a mixture of experts, and its layouts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import replicax as rx

WORDS, LENGTH, LAYERS, WIDTH, HEADS, EXPERTS = 12, 8, 4, 8, 2, 4
SHAPES = {
    "qkv": (LAYERS, WIDTH, 3 * WIDTH),
    "out": (LAYERS, WIDTH, WIDTH),
    "router": (LAYERS, WIDTH, EXPERTS),
    "experts": (LAYERS, EXPERTS, WIDTH, WIDTH),
}
UPDATE = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.3, momentum=0.9))

# The mesh, the partitioner's rules or count of shards, and the shards of `qkv` and of `experts`.
LAYOUTS = {
    "tensor, expert and full": (
        {"data": -1, "expert": 2, "model": 2},
        {
            "qkv": P(None, "data", "model"),
            "out": P(None, "model", "data"),
            "experts": P(None, "expert", "data", "model"),
            "^table": P("model"),
        },
        [(4, 4, 12), (4, 2, 4, 4)],
    ),
    "sequence and hybrid": ({"data": -1, "sequence": 2}, 2, [(4, 8, 12), (4, 4, 4, 8)]),
    "data, tensor and pipeline": (
        {"data": -1, "stage": 2, "model": 2},
        {
            "qkv": P("stage", None, "model"),
            "out|experts": P("stage", "model"),
            "layers": P("stage"),
        },
        [(2, 8, 12), (2, 2, 8, 8)],
    ),
}


def strategy_for(cls, mesh, rules):
    by_count = isinstance(rules, int)
    partitioner = rx.FullyShardedPartitioner(rules) if by_count else rx.RulePartitioner(rules)
    return cls(mesh=mesh, variable_partitioner=partitioner)


def initial_params():
    rng = np.random.default_rng(0)
    layers = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in SHAPES.items()}
    return {"table": rng.normal(size=(WORDS, WIDTH)).astype("f4"), "layers": layers}


def batches(*row_counts):
    rng = np.random.default_rng(1)
    return [rng.integers(WORDS, size=(n, LENGTH + 1), dtype=np.int32) for n in row_counts]


def layer(x, p):
    qkv = (jnp.tanh(x) @ p["qkv"]).reshape(*x.shape[:2], 3 * HEADS, WIDTH // HEADS)
    attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
    x += attended.reshape(x.shape) @ p["out"]
    scores = jax.nn.softmax(x @ p["router"])
    gates = scores * jax.nn.one_hot(scores.argmax(-1), EXPERTS)
    return x + jnp.einsum(
        "bte,bteh->bth", gates, jnp.tanh(jnp.einsum("btd,edh->bteh", x, p["experts"]))
    )


def row_losses(params, tokens, *, in_stages=False):
    x, layers = params["table"][tokens[:, :-1]], params["layers"]
    if in_stages:
        x = rx.pipeline(
            lambda x, p: layer(x, rx.unshard(p)), layers, x, axis="stage", microbatches=2
        )
    else:
        x, _ = jax.lax.scan(lambda x, p: (layer(x, rx.unshard(p)), None), x, layers)
    logits = x @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(axis=1)


def step(params, state, tokens, *, in_stages=False):
    grads = jax.grad(lambda p: row_losses(p, tokens, in_stages=in_stages).mean())(params)
    updates, state = UPDATE.update(grads, state)
    return optax.apply_updates(params, updates), state


@functools.cache
def on_one_device(*row_counts):
    params = initial_params()
    state = UPDATE.init(params)
    for tokens in batches(*row_counts):
        params, state = jax.jit(step)(params, state, tokens)
    assert not np.allclose(params["layers"]["router"], initial_params()["layers"]["router"], 1e-3)
    return params


def in_global_view(strategy, *row_counts):
    """The trained parameters and the optimizer's state."""
    axes = strategy.mesh.axis_names
    spec = P("data", "sequence") if "sequence" in axes else None
    compiled = strategy.jit(functools.partial(step, in_stages="stage" in axes), batch_spec=spec)
    state = strategy.place((initial_params(), UPDATE.init(initial_params())))
    for tokens in strategy.distribute_dataset(batches(*row_counts)):
        state = compiled(*state, tokens)
    return state


def in_replica_view(strategy, *row_counts):
    """The trained Variable and its Optimizer."""
    with strategy.scope():
        params = rx.Variable(initial_params())
        optimizer = rx.Optimizer(UPDATE, params)
    losses = functools.partial(row_losses, in_stages="stage" in strategy.mesh.axis_names)

    def replica_step(tokens):
        grads = jax.grad(lambda p: rx.compute_average_loss(losses(p, tokens)))(params.local)
        optimizer.apply_gradients(grads)

    for tokens in strategy.distribute_dataset(batches(*row_counts)):
        strategy.run(replica_step, (tokens,))
    return params, optimizer


def shard_shapes(params):
    return [params["layers"][name].addressable_shards[0].data.shape for name in ("qkv", "experts")]

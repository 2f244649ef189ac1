"""Will a 7-billion-parameter transformer train on a TPU pod? Asks the compiler, with no TPU.

Needs `pip install 'replicax[tpu]'`. Nothing is allocated and nothing runs.
"""

import argparse
import math

import jax
import jax.numpy as jnp
import optax

import replicax as rx

LAYERS, WIDTH, HIDDEN, HEADS, VOCABULARY, LENGTH = 32, 4096, 11776, 32, 32000, 2048
SHAPES = {
    "embedding": (VOCABULARY, WIDTH),
    "layers": {
        "attention_scale": (LAYERS, WIDTH),
        "qkv": (LAYERS, WIDTH, 3 * WIDTH),
        "out": (LAYERS, WIDTH, WIDTH),
        "mlp_scale": (LAYERS, WIDTH),
        "up": (LAYERS, WIDTH, 2 * HIDDEN),
        "down": (LAYERS, HIDDEN, WIDTH),
    },
    "head": (WIDTH, VOCABULARY),
}


def normalised(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def whole_in_bfloat16(shards):
    return rx.unshard(jax.tree.map(lambda x: x.astype(jnp.bfloat16), shards))


@jax.checkpoint
def layer(x, shards):
    p = whole_in_bfloat16(shards)  # Only this layer is ever whole.
    qkv = (normalised(x) * p["attention_scale"]) @ p["qkv"]
    q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, WIDTH // HEADS), 3, axis=2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
    gate, up = jnp.split((normalised(x) * p["mlp_scale"]) @ p["up"], 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ p["down"], None


def loss_fn(shards, tokens):
    x = whole_in_bfloat16(shards["embedding"])[tokens[:, :-1]]
    x, _ = jax.lax.scan(layer, x, shards["layers"])
    logits = (normalised(x) @ whole_in_bfloat16(shards["head"])).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return rx.compute_average_loss(losses.mean(axis=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", default="v5e:16x16")
    topology = parser.parse_args().topology

    types = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        SHAPES,
        is_leaf=lambda node: isinstance(node, tuple),
    )
    strategy = rx.MirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())
    with strategy.scope():
        params = rx.Variable(types)
        optimizer = rx.Optimizer(optax.adam(3e-4), params)

    def step(tokens):
        loss, grads = jax.value_and_grad(loss_fn)(params.local, tokens)
        optimizer.apply_gradients(grads)
        return loss

    count = sum(math.prod(x.shape) for x in jax.tree.leaves(types))
    print(f"{count / 1e9:.1f} billion parameters")
    one_replicas_tokens = jax.ShapeDtypeStruct((1, LENGTH + 1), jnp.int32)
    print(rx.explain(strategy, step, one_replicas_tokens, topology=topology))


if __name__ == "__main__":
    main()

"""Memory under `strategy.jit`, by the TPU compiler: `python -m benchmarks.global_view_memory`.

It needs libtpu and no TPU. Each model is fully sharded, and trained with Adam in bfloat16.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import replicax as rx
from examples.explain_7b import HEADS, LENGTH, SHAPES, WIDTH, normalised
from replicax.explanation.pods import pod_devices

ADAM = optax.adam(3e-4)
UNROLLED_LAYERS, CHANNELS = 3, 1024


def block(on_rows, x, p):
    qkv = on_rows((normalised(x) * p["attention_scale"]) @ p["qkv"])
    q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, WIDTH // HEADS), 3, axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x = on_rows(x + attended @ p["out"])
    gate, up = jnp.split(on_rows((normalised(x) * p["mlp_scale"]) @ p["up"]), 2, axis=-1)
    return on_rows(x + (jax.nn.silu(gate) * up) @ p["down"])


def in_bfloat16(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


def transformer_loss(on_rows, params, tokens):
    """The model of examples/explain_7b.py. `on_rows` is an expert's annotation, or nothing."""
    layer = jax.checkpoint(lambda x, p: (block(on_rows, x, in_bfloat16(p)), None))
    x = on_rows(in_bfloat16(params["embedding"])[tokens[:, :-1]])
    if isinstance(params["layers"], list):
        x = functools.reduce(lambda x, p: layer(x, p)[0], params["layers"], x)
    else:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    logits = on_rows(normalised(x) @ in_bfloat16(params["head"])).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def convolutional_loss(on_rows, kernels, images):
    x = images
    for kernel in in_bfloat16(kernels):
        y = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(on_rows(y))
    return (x.astype(jnp.float32) ** 2).mean()


ONE_LAYER = {name: shape[1:] for name, shape in SHAPES["layers"].items()}
TOKENS = jax.ShapeDtypeStruct((1, LENGTH + 1), jnp.int32)
# The loss, the parameters' shapes and one chip's rows.
MODELS = {
    "scanned": (transformer_loss, SHAPES, TOKENS),
    "unrolled": (transformer_loss, SHAPES | {"layers": [ONE_LAYER] * UNROLLED_LAYERS}, TOKENS),
    "convolutional": (
        convolutional_loss,
        [(3, 3, 3, CHANNELS), *[(3, 3, CHANNELS, CHANNELS)] * 5],
        jax.ShapeDtypeStruct((4, 64, 64, 3), jnp.bfloat16),
    ),
}


def training_step(loss_fn):
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = ADAM.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


def by_hand(strategy, loss_fn, state, rows, *, annotated):
    """The bytes that plain `jax.jit` needs, or None if the compiler finds that it does not fit."""
    on_rows = NamedSharding(strategy.mesh, P(strategy.axis_name))
    whole, count = NamedSharding(strategy.mesh, P()), strategy.num_replicas_in_sync
    batch = rows.update(shape=(count * len(rows), *rows.shape[1:]), sharding=on_rows)

    def annotate(x):
        return jax.lax.with_sharding_constraint(x, on_rows) if annotated else x

    step = jax.jit(
        training_step(functools.partial(loss_fn, annotate)),
        donate_argnums=(0, 1),
        out_shardings=(*jax.tree.map(lambda x: x.sharding, state), whole),
    )
    try:
        memory = step.lower(*state, batch).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None
    outputs = max(memory.output_size_in_bytes - memory.alias_size_in_bytes, 0)
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--topology", default="v5e:16x16")
    parser.add_argument("--plain", action="store_true", help="also plain jit, which takes long")
    options = parser.parse_args()
    sharded = rx.FullyShardedPartitioner()
    strategy = rx.MirroredStrategy(variable_partitioner=sharded)
    pod = rx.TPUStrategy(devices=pod_devices(options.topology), variable_partitioner=sharded)
    print(
        "| GB a chip | strategy.jit | annotated by hand | Ratio | plain jit |\n" + "|---" * 5 + "|"
    )
    for name in options.models:
        loss_fn, shapes, rows = MODELS[name]
        params = jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
            shapes,
            is_leaf=lambda node: isinstance(node, tuple),
        )
        state = params, jax.eval_shape(ADAM.init, params)
        unannotated = training_step(functools.partial(loss_fn, lambda x: x))
        step = strategy.jit(unannotated, donate_argnums=(0, 1))
        ours = rx.explain(
            strategy, step, *strategy.place(state), rows, topology=options.topology
        ).total_bytes
        state = pod.place(state)
        expert, plain = by_hand(pod, loss_fn, state, rows, annotated=True), ""
        if options.plain:
            size = by_hand(pod, loss_fn, state, rows, annotated=False)
            plain = "does not fit" if size is None else f"{size / 1e9:.2f}"
        cells = name, f"{ours / 1e9:.2f}", f"{expert / 1e9:.2f}", f"{ours / expert:.2f}", plain
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

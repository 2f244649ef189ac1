"""The workloads in JAX, for replicax and for hand-written JAX alike."""

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, MLP, NORM_EPSILON

ADAM = optax.adam(LEARNING_RATE, eps=ADAM_EPSILON)


def one_device_step(workload, combine=lambda x: x):
    """A step of Adam. `combine` gets the loss and the gradients, to sum them over replicas."""

    def step(state, batch):
        def loss_fn(p):
            return example_losses(workload, p, batch).sum() / workload.batch_size

        params, optimizer_state = state
        loss, grads = combine(jax.value_and_grad(loss_fn)(params))
        updates, optimizer_state = ADAM.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    return step


def example_losses(workload, params, batch):
    if isinstance(workload, MLP):
        x = batch
        for layer in params:
            x = jnp.tanh(_dense(layer, "dense", x))
        return jnp.sum((x - batch) ** 2, axis=1)
    logits = token_logits(workload, params, batch)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean(axis=1)


def token_logits(workload, params, batch):
    embeddings, *blocks, output = params
    x = embeddings["tokens"][batch[:, :-1]] + embeddings["positions"][None]
    for block in blocks:
        qkv = _dense(block, "qkv", _norm(block, "norm1", x))
        x = x + _dense(block, "mix", _attend(qkv, workload.heads))
        x = x + _dense(block, "down", jax.nn.gelu(_dense(block, "up", _norm(block, "norm2", x))))
    return _dense(output, "logits", _norm(output, "norm", x))


def _dense(layer, name, x):
    return x @ layer[f"{name}_w"] + layer[f"{name}_b"]


def _norm(layer, name, x):
    return jax.nn.standardize(x, epsilon=NORM_EPSILON) * layer[f"{name}_w"] + layer[f"{name}_b"]


def _attend(qkv, heads):
    rows, length, _ = qkv.shape
    q, k, v = jnp.unstack(qkv.reshape(rows, length, 3, heads, -1), axis=2)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(rows, length, -1)

"""`tf.distribute.MirroredStrategy`, as in TensorFlow's custom training loop."""

import functools

import keras
import numpy as np
import tensorflow as tf

from benchmarks.contenders import Trainer
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, MLP, NORM_EPSILON


def example_losses(workload, params, batch):
    if isinstance(workload, MLP):
        x = batch
        for layer in params:
            x = tf.tanh(_dense(layer, "dense", x))
        return tf.reduce_sum(tf.square(x - batch), axis=1)
    embeddings, *blocks, output = params
    x = tf.gather(embeddings["tokens"], batch[:, :-1]) + embeddings["positions"]
    x = tf.reshape(x, (-1, workload.width))
    for block in blocks:
        qkv = _dense(block, "qkv", _norm(block, "norm1", x))
        x = x + _dense(block, "mix", _attend(qkv, workload))
        hidden = tf.nn.gelu(_dense(block, "up", _norm(block, "norm2", x)), approximate=True)
        x = x + _dense(block, "down", hidden)
    logits = _dense(output, "logits", _norm(output, "norm", x))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(batch[:, 1:], [-1]), logits)
    return tf.reduce_mean(tf.reshape(losses, (-1, workload.length)), axis=1)


def _dense(layer, name, x):
    return tf.nn.bias_add(tf.matmul(x, layer[f"{name}_w"]), layer[f"{name}_b"])


def _norm(layer, name, x):
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    scale, offset = layer[f"{name}_w"], layer[f"{name}_b"]
    return (x - mean) * tf.math.rsqrt(variance + NORM_EPSILON) * scale + offset


def _attend(qkv, workload):
    length, size = workload.length, workload.width // workload.heads
    by_head = tf.reshape(qkv, (-1, length, 3, workload.heads, size))
    q, k, v = tf.unstack(tf.transpose(by_head, (2, 0, 3, 1, 4)))
    mask = np.triu(np.full((length, length), -1e30, np.float32), 1)
    weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * size**-0.5 + mask)
    return tf.reshape(tf.transpose(tf.matmul(weights, v), (0, 2, 1, 3)), (-1, workload.width))


@functools.cache  # The collectives of two strategies in one process would be mixed up.
def strategy_for(platform, replicas):
    if platform == "cpu":
        (cpu,) = tf.config.list_physical_devices("CPU")
        parts = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(cpu, parts)
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices(platform.upper()))


def tensorflow(workload, job, jit_compile=False):
    strategy = strategy_for(job.platform, job.replicas)
    with strategy.scope():
        params = tf.nest.map_structure(tf.Variable, workload.weights())
        variables = tf.nest.flatten(params)
        optimizer = keras.optimizers.Adam(LEARNING_RATE, epsilon=ADAM_EPSILON)
        optimizer.build(variables)

    def loss_and_gradients(batch):
        with tf.GradientTape() as tape:
            losses = example_losses(workload, params, batch)
            loss = tf.nn.compute_average_loss(losses, global_batch_size=workload.batch_size)
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, variables)]

    if jit_compile:
        loss_and_gradients = tf.function(loss_and_gradients, jit_compile=True)

    def step(batch):
        loss, grads = loss_and_gradients(batch)
        optimizer.apply_gradients(zip(grads, variables))
        return loss

    @tf.function
    def distributed_step(batch):
        return strategy.reduce("sum", strategy.run(step, args=(batch,)), axis=None)

    def finish(loss):
        tf.test.experimental.sync_devices()
        return float(loss)

    dataset = tf.data.Dataset.from_tensor_slices(workload.batch())
    dataset = dataset.batch(workload.batch_size, drop_remainder=True)
    (batch,) = strategy.experimental_distribute_dataset(dataset)
    return Trainer(lambda: distributed_step(batch), finish, f"TensorFlow {tf.__version__}")


def with_xla(workload, job):
    """With XLA on the forward and backward pass, as its guide advises under this strategy."""
    return tensorflow(workload, job, jit_compile=True)

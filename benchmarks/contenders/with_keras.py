"""One epoch of Keras's `fit`. The process's KERAS_BACKEND must suit the contender."""

import keras
import numpy as np

from benchmarks.contenders import Trainer
from benchmarks.workloads import ADAM_EPSILON, LEARNING_RATE, WORKLOADS

# Shorter steps get a longer epoch, so that setting up a call of `fit` is not most of the time.
_EPOCH_STEPS = {WORKLOADS["tiny"]: 300, WORKLOADS["deep"]: 60, WORKLOADS["wide"]: 10}


def _trainer(workload, scope, make_dataset=None):
    with scope:
        layers = [keras.layers.Dense(workload.width, "tanh") for _ in range(workload.layers)]
        model = keras.Sequential([keras.Input((workload.width,)), *layers])
        model.set_weights([x for layer in workload.weights() for x in layer.values()])
        model.compile(keras.optimizers.Adam(LEARNING_RATE, epsilon=ADAM_EPSILON), "mse")
    steps = _EPOCH_STEPS[workload]
    x = np.tile(workload.batch(), (steps, 1))
    inputs = (make_dataset(x),) if make_dataset else (x, x, workload.batch_size)

    def epoch():
        return model.fit(*inputs, shuffle=False, verbose=0)

    version = f"Keras {keras.__version__}"
    return Trainer(epoch, lambda run: run.history["loss"][-1], version, steps)


def _jax_devices(job):
    import jax

    if job.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", job.replicas)
    return jax.devices()


def replicax(workload, job):
    import replicax as rx

    return _trainer(workload, rx.MirroredStrategy(_jax_devices(job)).scope())


def data_parallel(workload, job):
    distribution = keras.distribution.DataParallel(devices=_jax_devices(job))
    keras.distribution.set_distribution(distribution)  # Keras reads it again in `fit`.
    return _trainer(workload, distribution.scope())


def tensorflow(workload, job):
    """It reads a cached `tf.data.Dataset`, which is faster for it than NumPy arrays."""
    import tensorflow as tf

    from benchmarks.contenders.with_tensorflow import strategy_for

    def make_dataset(x):
        rows = tf.data.Dataset.from_tensor_slices((x, x))
        return rows.batch(workload.batch_size, drop_remainder=True).cache()

    return _trainer(workload, strategy_for(job.platform, job.replicas).scope(), make_dataset)

"""One epoch of Keras's `fit`. The process's KERAS_BACKEND must suit the contender."""

import keras
import numpy as np

from benchmarks.contenders import Trainer
from benchmarks.workloads import ADAM_EPSILON, FIT_STEPS, LEARNING_RATE


def _trainer(workload, scope):
    with scope:
        layers = [keras.layers.Dense(workload.width, "tanh") for _ in range(workload.layers)]
        model = keras.Sequential([keras.Input((workload.width,)), *layers])
        model.set_weights([x for layer in workload.weights() for x in layer.values()])
        model.compile(keras.optimizers.Adam(LEARNING_RATE, epsilon=ADAM_EPSILON), "mse")
    x = np.tile(workload.batch(), (FIT_STEPS, 1))

    def epoch():
        return model.fit(x, x, workload.batch_size, shuffle=False, verbose=0)

    version = f"Keras {keras.__version__}"
    return Trainer(epoch, lambda run: run.history["loss"][-1], version, FIT_STEPS)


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
    from benchmarks.contenders.with_tensorflow import strategy_for

    return _trainer(workload, strategy_for(job.platform, job.replicas).scope())

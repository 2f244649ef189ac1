"""A small Keras classifier and its data, for the tests on one host and on several."""

import keras
import numpy as np

ROWS, BATCH = 27, 8  # The last batch has 3 rows, so one of 4 replicas has none.


def data(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 4)).astype("f4"), rng.integers(3, size=rows).astype("i4")


def batches(*arrays, size=BATCH):
    return [tuple(x[i : i + size] for x in arrays) for i in range(0, len(arrays[0]), size)]


def layers():
    return [
        keras.layers.Dense(8, use_bias=False, name="hidden"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dropout(0.25),
        keras.layers.Dense(3, name="logits"),
    ]


def compiled(model, **options):
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
        **options,
    )
    return model


def classifier(seed=0, **options):
    keras.utils.set_random_seed(seed)
    return compiled(keras.Sequential([keras.Input((4,)), *layers()]), **options)


def state_of(model):
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def devices_of(model):
    variables = (*model.variables, *model.optimizer.variables, *model.metrics_variables)
    return {len(variable.value.sharding.device_set) for variable in variables}

"""What a `CheckpointManager` saves of a Keras model, layer, optimizer, metric or variable."""

from typing import Any

import keras

from replicax.integrations.keras import keras_compat, ownership, weights


def is_keras_object(value: object) -> bool:
    return isinstance(value, keras.Layer | keras.Optimizer | keras.Metric | keras.Variable)


def variables_of(value: Any) -> dict[str, Any]:
    """Variables go by their place, since Keras's names count all layers that a process has made."""
    if isinstance(value, keras.Variable):
        return {"value": value}
    if not isinstance(value, keras.Model):
        return {"variables": list(value.variables)}
    keras_compat.sync_variables(value)
    if strategy := ownership.strategy_of(value):
        weights.place_variables(value, strategy)
    optimizer = getattr(value, "optimizer", None)
    if value.built and isinstance(optimizer, keras.Optimizer) and not optimizer.built:
        # Keras makes the slots at the first step, but a restore comes before that.
        with ownership.during(ownership.ModelCall(strategy, is_on_batch=False)):
            optimizer.build(value.trainable_variables)
        weights.place_variables(value, strategy)
    # A model with its own `train_step` may have further optimizers, as a GAN has.
    optimizers = {
        name: list(each.variables)
        for name, each in vars(value).items()
        if isinstance(each, keras.Optimizer)
    }
    return {"variables": list(value.variables), **optimizers}

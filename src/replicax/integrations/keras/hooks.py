"""The table of all places where replicax steps into Keras."""

from collections.abc import Callable
from typing import Any

import keras

from replicax.core import state_adapters
from replicax.integrations.keras import (
    batches,
    checkpoint_items,
    datasets,
    files,
    gathering,
    keras_compat,
    ownership,
    steps,
    weights,
)
from replicax.integrations.keras.keras_compat import Hook

_MODEL_CALLS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_LOG_EVENTS = ("on_train_begin", "on_epoch_end", "on_train_end")
_TENSORBOARD_EVENTS = [
    name
    for name in vars(keras.callbacks.TensorBoard)
    if name.startswith("on_") and name != "on_epoch_end"
]

HOOKS: tuple[tuple[Hook, Callable[..., Any]], ...] = (
    (Hook(keras.Model, "__init__"), ownership.make_model),
    # Variables.
    (Hook(keras.Variable, "__init__"), weights.make_variable),
    (keras_compat.START_FROM_INITIALIZER, weights.start_from_initializer),
    (keras_compat.START_FROM_VALUE, weights.start_from_value),
    (keras_compat.STORE_VALUE, weights.store_value),
    (keras_compat.GLOBAL_SEED_GENERATOR, weights.global_seed_generator),
    (Hook(keras.Variable, "value"), gathering.read_value),
    (Hook(keras.Variable, "__array__"), gathering.as_array),
    # Steps and their data.
    *((Hook(keras.Model, name), steps.call_model) for name in _MODEL_CALLS),
    (keras_compat.READ_STATE, steps.read_state),
    (keras_compat.MAKE_FUNCTION, steps.make_function),
    (keras_compat.MAKE_NAME_SCOPE, steps.make_name_scope),
    (keras_compat.ADAPT_DATA, datasets.adapt_data),
    (keras_compat.PLACE_BATCH, batches.place_batch),
    # Files.
    *((hook, files.save) for hook in keras_compat.SAVERS),
    (Hook(keras.Model, "export"), files.export),
    (keras_compat.SAVE_CHECKPOINT, files.save_checkpoint),
    (keras_compat.SAVE_BACKUP, files.change_backup),
    (Hook(keras.callbacks.BackupAndRestore, "on_train_end"), files.change_backup),
    (Hook(keras.callbacks.BackupAndRestore, "on_train_begin"), files.restore_backup),
    *((hook, files.change_file) for hook in keras_compat.CHANGE_FILES),
    *((Hook(keras.callbacks.CSVLogger, name), files.write_log) for name in _LOG_EVENTS),
    (Hook(keras.callbacks.RemoteMonitor, "on_epoch_end"), files.write_log),
    (Hook(keras.callbacks.TensorBoard, "set_model"), files.start_tensorboard),
    (Hook(keras.callbacks.TensorBoard, "on_epoch_end"), files.write_log),
    *((Hook(keras.callbacks.TensorBoard, x), files.write_events) for x in _TENSORBOARD_EVENTS),
)


def install() -> None:
    for hook, wrapper in HOOKS:
        hook.wrap(wrapper)
    state_adapters.register(checkpoint_items.is_keras_object, checkpoint_items.variables_of)

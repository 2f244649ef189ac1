"""All that we use of Keras's private API. tests/integrations/test_keras_compat.py pins it.

Keras's own hook, a global `Distribution`, is not enough. It belongs to a thread and not to a model,
takes each host's data as a separate part of the batch, and cannot pad a batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
from keras.src.backend.common import global_state, stateless_scope
from keras.src.backend.jax import trainer
from keras.src.backend.jax.ops.core import name_scope
from keras.src.legacy.saving import legacy_h5_format
from keras.src.random import seed_generator
from keras.src.saving import saving_lib
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import data_adapter, data_adapter_utils
from keras.src.utils import file_utils

# The values of a model's variables: trainable, non-trainable, the optimizer's and the metrics'.
ModelState: TypeAlias = tuple[list[Any], ...]
# What `train_function` and its kin are: from the state and the data to results and a new state.
StepFunction: TypeAlias = Callable[[ModelState, Iterator[Any]], tuple[Any, ModelState]]


class Hook:
    """A function, method or property of Keras around which we run code of our own."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name, self.original = owner, name, getattr(owner, name)

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """From now on, each call becomes `wrapper(original, *args, **kwargs)`."""
        is_property = isinstance(self.original, property)
        original = self.original.fget if is_property else self.original

        # Keras reads the signature of a model's `__init__`, and expects `self` in it.
        def method(self: object, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, self, *args, **kwargs)

        def function(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        call = functools.wraps(original)(method if isinstance(self.owner, type) else function)
        setattr(self.owner, self.name, self.original.getter(call) if is_property else call)


START_FROM_VALUE = Hook(keras.Variable, "_initialize")
START_FROM_INITIALIZER = Hook(keras.Variable, "_initialize_with_initializer")
STORE_VALUE = Hook(keras.Variable, "_direct_assign")
GLOBAL_SEED_GENERATOR = Hook(seed_generator, "global_seed_generator")

READ_STATE = Hook(keras.Model, "_get_jax_state")
MAKE_FUNCTION = Hook(keras.Model, "_make_function")
ADAPT_DATA = Hook(data_adapters, "get_data_adapter")
MAKE_NAME_SCOPE = Hook(name_scope, "__init__")
PLACE_BATCH = Hook(trainer, "_data_to_jax_arrays_on_devices")

# Each takes a model and a path. `model.save` and the functions in `keras.saving` end in these.
SAVERS = (
    Hook(saving_lib, "save_model"),
    Hook(saving_lib, "save_weights_only"),
    Hook(legacy_h5_format, "save_model_to_hdf5"),
)
SAVE_CHECKPOINT = Hook(keras.callbacks.ModelCheckpoint, "_save_model")
SAVE_BACKUP = Hook(keras.callbacks.BackupAndRestore, "_save_model")
CHANGE_FILES = (Hook(file_utils, "copy"), Hook(file_utils, "remove"))

DataAdapter: Any = data_adapter.DataAdapter
# Batches that `steps_per_execution` runs one by one, since they are too few or cannot be stacked.
BatchList: Any = data_adapter_utils.PartialBatchList
stack_batches = data_adapter_utils.super_batch_iterator
weights_of_classes = data_adapter_utils.class_weight_to_sample_weights
keep_64_bit_dtypes = trainer._keep_64bit_dtypes


def layout_of(variable: keras.Variable) -> object:
    return variable._layout


def set_layout(variable: keras.Variable, layout: object) -> None:
    """Keras places each later value so, and gives the layout to the variable's optimizer slots."""
    variable._layout = layout


def set_shape(variable: keras.Variable, shape: tuple[int, ...]) -> None:
    """A variable that starts from an array has no shape until then."""
    variable._shape = tuple(shape)


def stored_dtype(variable: keras.Variable) -> str:
    """Under mixed precision, `variable.dtype` may be the dtype of the computation."""
    return variable._dtype


def has_value(variable: keras.Variable) -> bool:
    """False until it is initialised, and while an epoch holds its array."""
    return variable._value is not None


def own_value(variable: keras.Variable) -> Any:
    """The array that `variable.value` casts. None if it has none, or a `StatelessScope` has one."""
    scope = stateless_scope.get_stateless_scope()
    if scope is not None and scope.get_current_value(variable) is not None:
        return None
    return variable._value


def autocast(variable: keras.Variable, value: Any) -> Any:
    """`value`, in the dtype that `variable.value` has here."""
    return variable._maybe_autocast(value)


def is_in_stateful_layer() -> bool:
    """Whether a layer is running on its variables' own values, as in `model(x)`."""
    is_in_layer = any(isinstance(creator, keras.Layer) for creator in creators())
    return is_in_layer and not stateless_scope.in_stateless_scope()


def creators() -> list[object]:
    """The layers, optimizers, metrics and seed generators now running, outermost first."""
    return [scope.caller for scope in global_state.get_global_attribute("name_scope_stack") or ()]


@contextlib.contextmanager
def without_creators() -> Iterator[None]:
    found = global_state.get_global_attribute("name_scope_stack")
    global_state.set_global_attribute("name_scope_stack", [])
    try:
        yield
    finally:
        global_state.set_global_attribute("name_scope_stack", found)


def hide_from_jax(scope: Any) -> None:
    """The scope still names variables, but no longer the operations of a program."""
    scope._jax_name_scope = contextlib.nullcontext()


def sync_variables(model: keras.Model) -> None:
    """During an epoch the arrays are held apart from the variables. This hands them back."""
    model.state_sync()


def read_state_and_keep_it(model: keras.Model, parts: dict[str, bool]) -> ModelState:
    """Keras would empty the variables, and so lose the weights if the first step raised.

    Keeping them costs no memory in a compiled step, to which the arrays are donated.
    """
    model._jax_state = None  # That of an earlier call must never be synced again.
    return READ_STATE.original(model, **{**parts, "purge_model_variables": False})


def note_checkpoint(
    callback: keras.callbacks.ModelCheckpoint, epoch: int, batch: int | None, logs: Any
) -> None:
    """Updates the callback's `best` as a save does, and writes nothing."""
    callback._should_save_model(epoch, batch, logs, callback._get_file_path(epoch, batch, logs))


def has_backup(callback: keras.callbacks.BackupAndRestore) -> bool:
    return bool(file_utils.exists(callback._weights_path))

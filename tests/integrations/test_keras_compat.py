"""What `keras_compat` relies on. Run this before pinning another version of Keras."""

import inspect

import jax
import keras
import numpy as np
import pytest

from replicax.integrations.keras import keras_compat as compat
from replicax.integrations.keras.hooks import HOOKS

PARAMETERS = [
    (compat.START_FROM_VALUE, "self value"),
    (compat.START_FROM_INITIALIZER, "self initializer"),
    (compat.STORE_VALUE, "self value"),
    (compat.GLOBAL_SEED_GENERATOR, ""),
    (compat.MAKE_FUNCTION, "self step_function out_shardings concatenate_outputs"),
    (compat.ADAPT_DATA, "x y sample_weight batch_size steps_per_epoch shuffle class_weight"),
    (compat.PLACE_BATCH, "data layouts is_super_batch"),
    (compat.SAVE_CHECKPOINT, "self epoch batch logs"),
    (compat.SAVE_BACKUP, "self"),
]


def test_the_hooks_take_what_the_wrappers_pass():
    for hook, names in PARAMETERS:
        assert list(inspect.signature(hook.original).parameters) == names.split(), hook.name
    for hook in compat.SAVERS:
        assert list(inspect.signature(hook.original).parameters)[:2] == ["model", "filepath"]
    for hook, _ in HOOKS:
        ours, theirs = (
            getattr(x, "fget", x) for x in (getattr(hook.owner, hook.name), hook.original)
        )
        assert ours.__wrapped__ is theirs


def test_a_variable_shows_its_creator_and_hands_its_layout_to_its_slots():
    seen = []

    def initializer(shape, dtype):
        seen.append(compat.creators())
        return np.zeros(shape, dtype)

    layer, optimizer = keras.layers.Layer(), keras.optimizers.SGD()
    weight = layer.add_weight((2,), initializer)
    assert seen == [[layer]] and compat.has_value(weight) and compat.layout_of(weight) is None
    assert compat.stored_dtype(weight) == "float32"
    compat.set_layout(weight, layout := weight.value.sharding)
    with keras.StatelessScope(initialize_variables=False):
        slot = optimizer.add_variable_from_reference(weight)
    assert compat.layout_of(slot) is layout and not compat.has_value(slot)
    keras.src.backend.common.global_state.set_global_attribute("uninitialized_variables", [])


def test_a_variables_own_value_and_its_cast():
    seen = []

    class Spy(keras.layers.Layer):
        def call(self, x):
            own = compat.own_value(weight)
            cast = own is not None and compat.autocast(weight, own).dtype.name
            seen.append((compat.is_in_stateful_layer(), cast))
            return x

    layer = Spy(dtype="mixed_float16")
    weight = layer.add_weight((2,), "zeros")
    layer(x := np.zeros(2, "f2"))
    layer.stateless_call([np.ones(2, "f4")], [], x)
    assert seen == [(True, "float16"), (False, False)] and not compat.is_in_stateful_layer()


def test_a_hidden_name_scope_names_no_operation():
    def lowered(hide):
        def double(x):
            scope = compat.MAKE_NAME_SCOPE.owner("some_layer")
            if hide:
                compat.hide_from_jax(scope)
            with scope:
                return 2 * x

        return jax.jit(double).lower(1.0).as_text(debug_info=True)

    assert "some_layer" in lowered(False) and "some_layer" not in lowered(True)


@pytest.mark.slow
def test_keras_goes_through_the_hooks(tmp_path, monkeypatch):
    reached = set()
    for hook, _ in HOOKS:

        def note(*args, _hook=hook, _inner=getattr(hook.owner, hook.name), **kwargs):  # noqa: B008
            reached.add(_hook)
            return _inner(*args, **kwargs)

        if hook.name not in ("__init__", "value"):
            monkeypatch.setattr(hook.owner, hook.name, note)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), double_checkpoint=True),
    ]
    model.fit(np.ones((2, 1)), np.ones(2), epochs=2, verbose=0, callbacks=callbacks)
    keras.saving.save_model(model, tmp_path / "model.h5")
    keras.random.normal(())
    private = {hook for hook, _ in PARAMETERS} | {compat.READ_STATE, *compat.SAVERS}
    assert {hook.name for hook in {*private, compat.CHANGE_FILES[0]} - reached} == set()

"""Keras cannot keep its weights on servers, and says so."""

import keras
import pytest


def test_a_model_in_the_scope_warns_and_stays_on_this_device(strategy):
    with strategy.scope(), pytest.warns(UserWarning, match="rx.MultiWorkerMirroredStrategy"):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    assert [len(weight.value.devices()) for weight in model.weights] == [1, 1]
    assert not strategy._live_storages()

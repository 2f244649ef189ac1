"""Keras on two hosts, with weights that are sharded over both. One job serves all tests."""

import contextlib
import os
import pathlib
import warnings

import jax
import numpy as np
import pytest
from tools import assert_close

import replicax as rx

pytestmark = pytest.mark.slow

TESTS = str(pathlib.Path(__file__).parent.parent)


def _train(model, *callbacks):
    from keras_models import BATCH, data

    return model.fit(*data(), BATCH, 2, verbose=0, callbacks=list(callbacks)).history


def _use_parts(scope, path):
    """Uses weights outside the steps of their own model: in a call, another's loss and a save."""
    import keras
    from keras_models import data

    x = data(4)[0]
    keras.utils.set_random_seed(0)
    base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    base.predict_on_batch(x)
    with scope():
        whole = keras.Sequential([keras.Input((4,)), base])
        teacher = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    whole.compile(loss=lambda y, predicted: (teacher(y) - predicted) ** 2)
    results = [whole.test_on_batch(x, x), base.predict_on_batch(x), np.asarray(teacher(x))]
    teacher.layers[0].enable_lora(4, b_initializer="ones")
    teacher.save(path)  # The chief adds LoRA's product to the kernel.
    return [*results, keras.saving.load_model(path).get_weights()[0]]


def _job(folder):
    import sys

    sys.path.append(TESTS)
    jax.config.update("jax_numpy_rank_promotion", "allow")
    strategy = rx.MultiWorkerMirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())
    host, found = strategy.cluster_resolver.task_id, {}
    with strategy.scope():
        import keras
        from keras_models import BATCH, classifier, data, state_of

        if host == 0:
            keras.Sequential()  # From here on, the hosts' models have different names.
        model = classifier(seed=host)  # Only the chief's draws may count.

    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    backup = keras.callbacks.BackupAndRestore(f"{folder}/backup", double_checkpoint=True)
    best = keras.callbacks.ModelCheckpoint(f"{folder}/{host}/best.keras", "loss", 0, True)
    log = keras.callbacks.CSVLogger(f"{folder}/log.csv", append=True)
    stop = keras.callbacks.EarlyStopping("loss", patience=5, restore_best_weights=True)
    board = keras.callbacks.TensorBoard(
        f"{folder}/board", 1, write_images=True, write_steps_per_second=True, update_freq=1
    )
    found["history"] = _train(model, best, log, stop, board)
    found["state"], found["best"] = state_of(model), float(best.best)
    found["shard"] = model.weights[0].value.addressable_shards[0].data.shape
    x, y = data()
    found["predictions"] = model.predict(x, BATCH, verbose=0)

    model.save(f"{folder}/model.keras")
    with strategy.scope():
        found["loaded"] = state_of(keras.saving.load_model(f"{folder}/model.keras"))
    try:
        model.save(f"{folder}/no such folder/model.keras")
    except OSError as error:
        found["error"] = str(error)

    try:
        model.export(f"{folder}/exported", format="no such format")
    except ValueError as error:
        found["export"] = str(error)
    found["parts"] = _use_parts(strategy.scope, f"{folder}/0/lora.keras")

    with rx.CheckpointManager(f"{folder}/0/managed", {"model": model}) as manager:
        manager.save(1)
        model.train_on_batch(x[:8], y[:8])
        manager.restore()
    found["restored"] = state_of(model)

    with contextlib.suppress(InterruptedError):
        _train(model, backup, Crash())
    saved = model.get_weights()
    model.set_weights([0 * weight for weight in saved])
    restored = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: found.update(backup=(model.get_weights(), saved))
    )
    found["resumed"] = len(_train(model, backup, restored)["loss"])

    with warnings.catch_warnings(record=True) as caught:
        model.predict(x + host, BATCH, verbose=0)
    found["warnings"] = [str(warning.message) for warning in caught]
    try:
        model.predict_on_batch(x[: 8 - 5 * host])
    except RuntimeError as error:
        found["mismatch"] = str(error)

    with rx.MultiWorkerMirroredStrategy().scope():
        mirrored = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    if host == 0:
        mirrored.save_weights(f"{folder}/chief.weights.h5")
    found["mirrored"] = mirrored.get_weights()
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("keras")


@pytest.fixture(scope="module")
def outcomes(folder):
    return rx.launch(lambda: _job(str(folder)), workers=2, devices_per_worker=2)


def test_all_hosts_get_one_devices_answer(outcomes):
    from keras_models import BATCH, classifier, data, state_of

    model = classifier()
    history = _train(model)
    assert history["loss"][1] < history["loss"][0], "EarlyStopping keeps the last weights."
    want = history, state_of(model), model.predict(data()[0], BATCH, verbose=0)
    for found in outcomes:
        assert_close((found["history"], found["state"], found["predictions"]), want)
        assert found["shard"] == (4, 2) and found["best"] == pytest.approx(history["loss"][1])
    assert_close(outcomes[0]["mirrored"], outcomes[1]["mirrored"], 0, 0)


def test_sharded_weights_serve_outside_their_models_steps(outcomes, tmp_path):
    want = _use_parts(contextlib.nullcontext, tmp_path / "lora.keras")
    for found in outcomes:
        assert_close(found["parts"], want)


def test_the_chief_alone_writes_and_all_can_read_at_once(outcomes, folder):
    assert set(os.listdir(folder)) == {"0", "board", "chief.weights.h5", "log.csv", "model.keras"}
    (events,) = (folder / "board" / "train").iterdir()
    assert b"hidden/kernel/image" in events.read_bytes() and b"batch_loss" in events.read_bytes()
    assert outcomes[1]["export"].startswith("The chief failed to export")
    assert len((folder / "log.csv").read_text().splitlines()) == 3
    for found in outcomes:
        # Keras does not save the seed of a dropout layer.
        pairs = [
            pair for pair in zip(found["loaded"], found["state"]) if pair[0].dtype != np.uint32
        ]
        assert_close(*zip(*pairs), 0, 0)
        assert_close(*found["backup"], 0, 0)
        assert_close(found["restored"], found["state"], 0, 0)
        assert found["resumed"] == 1 and "no such folder" in found["error"]


def test_hosts_with_different_data_are_told(outcomes):
    for found in outcomes:
        assert any("gave Keras different batches" in text for text in found["warnings"])
        assert "predict a Keras model" in found["mismatch"] and "3 rows of" in found["mismatch"]

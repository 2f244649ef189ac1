"""A checkpoint that does not fit raises with the item's name, and changes nothing."""

import json
import pickle

import jax
import numpy as np
import optax
import pytest

import replicax as rx


@pytest.fixture
def strategy():
    return rx.MirroredStrategy(jax.devices()[:2], variable_partitioner=rx.FixedShardsPartitioner(2))


@pytest.fixture
def items(strategy, tmp_path):
    """Saved as step 1, and changed since. The test must leave them as they are now."""
    with strategy.scope():
        first, second = rx.Variable(np.zeros(4, "f")), rx.Variable({"w": np.zeros(6, "f")})
    data = iter(strategy.distribute_dataset(np.arange(8).reshape(4, 2)))
    items = {"data": data, "first": first, "second": second}
    with rx.CheckpointManager(tmp_path, items) as manager:
        manager.save(1)
    first.assign(np.ones(4))
    second.assign({"w": np.ones(6)})
    next(data)
    yield items
    assert first.numpy().all() and second.numpy()["w"].all()
    assert next(data).array.tolist() == [[2], [3]]


def test_any_file_cut_short_changed_or_lost(items, tmp_path):
    manager = rx.CheckpointManager(tmp_path, items)
    files = [p for p in tmp_path.rglob("*") if p.is_file()]
    assert len(files) == 10
    for path in files:
        name = "'first'" if "/default/first/" in str(path) else "'second'"
        whole = path.read_bytes()
        flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in (0, len(whole) // 2)]
        for damaged in (whole[: len(whole) // 2], b"", *flipped, None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"{name}.*damaged") as caught:
                manager.restore()
            assert len(str(caught.value)) < 900
        path.write_bytes(whole)


@pytest.mark.parametrize(
    "value, words",
    [
        ({"w": np.zeros(5, "f")}, r"second.w is float32\[6\] in the checkpoint and float32\[5\]"),
        ({"w": np.zeros(6, "i")}, r"second.w is float32\[6\] in the checkpoint and int32\[6\]"),
        ({"v": np.zeros(6, "f")}, r"and missing here; second.v is missing in the checkpoint"),
    ],
)
def test_a_changed_shape_dtype_or_structure(items, tmp_path, value, words):
    with pytest.raises(ValueError, match=f"'second'.*{words}"):
        rx.CheckpointManager(tmp_path, items | {"second": rx.Variable(value)}).restore()


def test_a_missing_or_extra_item(items, tmp_path):
    with pytest.raises(ValueError, match=r"restore 'third'.*holds only.*items=\['data'"):
        rx.CheckpointManager(tmp_path, items | {"third": rx.Variable(0)}).restore()
    fewer = rx.CheckpointManager(tmp_path, {"first": items["first"]})
    with pytest.raises(ValueError, match=r"restore 'data', 'second'.*items=\['first'\]"):
        fewer.restore()
    with pytest.raises(ValueError, match="names 'second'"):
        fewer.restore(items=["second"])
    with pytest.raises(ValueError, match=r"no checkpoint for step 2.*\[1\]"):
        fewer.restore(2)


def test_an_item_of_another_kind(items, tmp_path):
    with pytest.raises(ValueError, match="'data'.*saved as an iterator"):
        rx.CheckpointManager(tmp_path, items | {"data": rx.Variable(0)}).restore()
    with pytest.raises(ValueError, match="'first'.*saved as a Variable"):
        rx.CheckpointManager(tmp_path, items | {"first": items["data"]}).restore()


def test_whole_files_in_each_others_place(items, tmp_path):
    rx.CheckpointManager(tmp_path / "other", items).save(1)
    rx.CheckpointManager(tmp_path / "other", items).wait()
    (tmp_path / "other/1/default/first/c/0").replace(tmp_path / "1/default/first/c/0")
    with pytest.raises(ValueError, match="'first'.*other values"):
        rx.CheckpointManager(tmp_path, items).restore()


def test_a_newer_format(items, tmp_path):
    (tmp_path / "1" / "replicax.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(ValueError, match="'first'.*version 3.*Upgrade"):
        rx.CheckpointManager(tmp_path, items).restore()


def test_an_iterator_that_cannot_move_puts_the_others_back(items, strategy, tmp_path):
    other = iter(strategy.distribute_dataset([np.ones(2)] * 3))
    list(other)
    manager = rx.CheckpointManager(tmp_path, items | {"other": other})
    state = items["data"].get_state()
    list(items["data"])
    manager.save(2)
    items["data"].set_state(state)
    manager.items["other"] = iter(strategy.distribute_dataset([np.ones(2)]))
    with pytest.raises(ValueError, match="'other'.*only 1 batches"):
        manager.restore()


def test_a_step_is_never_overwritten(items, tmp_path):
    with pytest.raises(ValueError, match="already has a checkpoint for step 1"):
        rx.CheckpointManager(tmp_path, items).save(1)


class Reader:
    def __init__(self, state):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_states_are_saved_without_pickle(tmp_path, monkeypatch):
    state = {"raw": b"\x80\x04", 3: (1, [None, 2**70]), "at": np.int64(5)}
    reader, v = Reader(state), rx.Variable(1.0)
    manager = rx.CheckpointManager(tmp_path, {"reader": reader, "v": v})
    manager.save(1)
    reader.state = {"file": object()}
    with pytest.raises(TypeError, match="'reader' cannot be saved without pickling"):
        manager.save(2)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert (manager.restore(), reader.state) == (1, state)


def test_a_directory_that_cannot_be_written(tmp_path):
    (tmp_path / "file").write_text("mine")
    manager = rx.CheckpointManager(tmp_path / "file" / "run", {"v": rx.Variable(0)})
    with pytest.raises(OSError, match="Step 1 could not be saved.*writable"), manager:
        manager.save(1)


def test_bad_arguments(strategy, tmp_path):
    v = rx.Variable(0.0)
    with strategy.scope():
        unequal = rx.Variable(0, synchronization="on_read")
    for bad, error, words in [
        ([v], TypeError, "must be a dict"),
        ({}, ValueError, "empty"),
        ({1: v}, TypeError, "non-empty string"),
        ({"step": 3}, TypeError, "'step' is a int.*rx.Variable"),
        ({"tx": {"inner": optax.sgd(1.0)}}, TypeError, r"'tx'\['inner'\]"),
        ({"data": strategy.distribute_dataset([])}, TypeError, r"iter\(dataset\)"),
        ({"data": [iter(strategy.distribute_dataset([]))]}, TypeError, "an item of its own"),
        ({"unequal": unequal}, ValueError, "'unequal'.*aggregation"),
        ({"a.b": v, "a": {"b": v}}, ValueError, "both be stored"),
        ({"../v": v}, ValueError, "Rename"),
    ]:
        with pytest.raises(error, match=words):
            rx.CheckpointManager(tmp_path, bad)
    with pytest.raises(ValueError, match="max_to_keep"):
        rx.CheckpointManager(tmp_path, {"v": v}, max_to_keep=0)
    with pytest.raises(TypeError, match="must be a path"):
        rx.CheckpointManager(None, {"v": v})
    manager = rx.CheckpointManager(tmp_path, {"v": v})
    for step, error in [(-1, ValueError), (1.5, TypeError), ("1", TypeError), (True, TypeError)]:
        for method in (manager.save, manager.restore, manager.save_if_preempted):
            with pytest.raises(error, match="`step`"):
                method(step)
    with pytest.raises(RuntimeError, match="between steps"):
        strategy.run(lambda: manager.save(1))
    manager.items["empty"] = rx.Variable(jax.ShapeDtypeStruct((2,), "float32"))
    with pytest.raises(RuntimeError, match="no value yet"):
        manager.save(1)
    assert not list(tmp_path.iterdir())

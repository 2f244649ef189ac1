"""`load_safetensors` and `save_safetensors`, against the `safetensors` package."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file
from tools import variable

import replicax as rx
from replicax.checkpoints.safetensors_files import FileArray

TABLE = np.arange(30, dtype=np.float32).reshape(5, 6)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


def strategy_with(rules):
    partitioner = rx.RulePartitioner(rules)
    return rx.MirroredStrategy(mesh={"data": 4, "model": 2}, variable_partitioner=partitioner)


def assert_same(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, want)


def test_padded_shards_are_read_one_by_one_cast_and_written_back(file, monkeypatch):
    stored = {"a.0.w": TABLE.astype(jnp.bfloat16), "n": np.array(7), "none": np.zeros((0, 2), "f2")}
    save_file(stored, file)
    want = {"a.0.w": TABLE, "n": np.array(7, "i4"), "none": np.zeros((0, 2), "f4")}
    types = {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in want.items()}
    tree = {"a": [{"w": types.pop("a.0.w")}], **types}
    weights, sizes, view = (
        variable(strategy_with({"w": P("data", "model")}), tree),
        [],
        FileArray.view,
    )
    monkeypatch.setattr(FileArray, "view", lambda *a: sizes.append(view(*a).size) or view(*a))
    assert rx.load_safetensors(file, weights) is weights
    assert (max(sizes), sum(sizes)) == (2 * 3, TABLE.size + 1)
    assert_same(weights.numpy()["a"][0]["w"], TABLE)
    rx.save_safetensors(file, weights)
    assert_same(load_file(file), want)
    assert [path.name for path in file.parent.iterdir()] == [file.name]


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Param(np.zeros((5, 6), np.float32))
        self.head = self.embed
        self.layers = nnx.Dict({"w": nnx.Param(np.zeros((4, 6), np.float32))})
        self.rngs = nnx.Rngs(0)


def test_an_abstract_nnx_model_takes_an_index_of_separate_layers_and_gives_them_back(tmp_path):
    parts = {
        "a.safetensors": {"m.embed": TABLE, "m.layers.0.w": TABLE[0], "rotary": TABLE},
        "b.safetensors": {f"m.layers.{i}.w": TABLE[i] for i in (1, 2, 3)},
    }
    for name, arrays in parts.items():
        save_file(arrays, tmp_path / name)
    index = {"weight_map": {key: name for name, arrays in parts.items() for key in arrays}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8-sig")
    model = strategy_with({"layers": P("data", "model")}).place(nnx.eval_shape(Tied))
    rx.load_safetensors(tmp_path, model, rename=lambda key: key[2:] if key != "rotary" else None)
    assert model.head is model.embed
    assert model.layers["w"][...].addressable_shards[0].data.shape == (1, 3)
    rx.save_safetensors(tmp_path / "out", model, unstack="layers")
    want = {"embed": TABLE} | {f"layers.{i}.w": TABLE[i] for i in range(4)}
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), want)


def test_a_large_shard_is_mapped_a_few_rows_at_a_time(file, monkeypatch):
    monkeypatch.setattr("replicax.checkpoints.safetensors_files._MAPPED_BYTES", 2 * TABLE[0].nbytes)
    table = np.vstack([TABLE, -TABLE])
    save_file({"table": table}, file)
    placed = strategy_with({"table": P("model")}).place({"table": np.zeros_like(table)})
    rows, view = [], FileArray.view
    monkeypatch.setattr(FileArray, "view", lambda x, at: rows.append(at[0].start) or view(x, at))
    assert_same(rx.load_safetensors(file, placed), {"table": table})
    assert sorted(rows) == [0, 2, 4, 5, 7, 9]


def test_plain_trees_keep_their_kinds_of_arrays(file):
    def tree(n):
        small = np.full(3, n, jnp.float8_e4m3fn)
        return {"key": jax.random.key(n), "x": [small, jnp.array(n > 0)], "activation": abs}

    rx.save_safetensors(file, tree(2))
    target = tree(0)
    assert rx.load_safetensors(file, target) is target
    assert target["key"] == jax.random.key(2) and isinstance(target["x"][0], np.ndarray)
    assert_same(target["x"], tree(2)["x"])


def test_keys_that_do_not_fit_raise_by_name_or_are_skipped(file):
    save_file({"good": TABLE, "turned": TABLE.T.copy(), "extra": TABLE, "count": TABLE}, file)
    old = dict.fromkeys(("good", "turned", "absent"), -TABLE) | {"count": TABLE.astype("i4")}
    weights = variable(strategy_with({".": P("data")}), old)
    with pytest.raises(ValueError, match="partial=True") as error:
        rx.load_safetensors(file, weights)
    assert_same(weights.numpy(), old)
    skipped = rx.load_safetensors(file, weights, partial=True)
    assert skipped == {
        "absent": "is missing from the file",
        "count": "has the dtype float32 in the file, which int32 cannot hold",
        "extra": "is only in the file",
        "turned": "has the shape (6, 5) in the file and (5, 6) here",
    }
    assert all(f"{key!r} {reason}" in str(error.value) for key, reason in skipped.items())
    assert_same(weights.numpy(), old | {"good": TABLE})
    loaded = rx.load_safetensors(file, (-TABLE, -TABLE), rename={"good": "1"}, partial=True).tree
    assert_same(loaded, (-TABLE, TABLE))
    shapes = variable(strategy_with({}), jax.eval_shape(lambda: {"good": TABLE, "head": TABLE}))
    with pytest.raises(ValueError, match=r"\['head'\] would have no value"):
        rx.load_safetensors(file, shapes, partial=True)


@pytest.mark.parametrize("name", ["model", "SmolLM2-1.7B", "llama-3.1-8b", "run.best/"])
def test_a_new_folder_may_have_a_dot_in_its_name(tmp_path, name):
    rx.save_safetensors(f"{tmp_path}/{name}", {"table": TABLE})
    assert_same(load_file(tmp_path / name / "model.safetensors"), {"table": TABLE})


def test_bad_files_and_arguments_change_nothing(file):
    target = {"a": np.zeros(1, "i4"), "b": np.zeros(1, "i4")}
    save_file({"a": np.array([1]), "b": np.array([2**40])}, file)
    whole = file.read_bytes()
    with pytest.raises(ValueError, match="'b' holds 1099511627776"):
        rx.load_safetensors(file, target)
    with pytest.raises(ValueError, match="maps both 'a' and 'b' to 'a'"):
        rx.load_safetensors(file, target, rename={"b": "a"})
    with pytest.raises(TypeError, match="'z' has the dtype complex128"):
        rx.save_safetensors(file, {"z": np.ones(1, complex)})
    with pytest.raises(ValueError, match="'a.b' cannot name one array"):
        rx.save_safetensors(file, {"a.b": TABLE, "a": {"b": TABLE}})
    with pytest.raises(ValueError, match=r"\['h'\], which starts no key"):
        rx.save_safetensors(file, target, unstack="h")
    assert file.read_bytes() == whole
    for length in (0, 20, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"weights.safetensors is truncated.* {length} bytes"):
            rx.load_safetensors(file.parent, target)
    (index := file.with_name("model.safetensors.index.json")).write_text(
        '{"weight_map": {"a": "x"}}'
    )
    with pytest.raises(FileNotFoundError, match="no file .*x"):
        rx.load_safetensors(index, target)
    assert target == {"a": 0, "b": 0}

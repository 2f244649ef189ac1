"""Changed models, and each replica's own values."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import local, mirrored, per_replica, variable

import replicax as rx

BODY = np.arange(10, dtype="f4").reshape(5, 2) / 3


@pytest.mark.parametrize("make", [rx.Variable, dict, None], ids=["loose", "plain", "sharded"])
def test_a_new_head_an_adapter_and_another_float_dtype(tmp_path, caplog, make):
    old = {"model": rx.Variable({"body": BODY, "head": BODY * 1e6}), "count": rx.Variable(3)}
    rx.CheckpointManager(tmp_path, old).save(1)
    new = {"body": jnp.zeros((5, 2), jnp.bfloat16), "head": jnp.ones(4), "adapter": jnp.ones(2)}
    halves = rx.FixedShardsPartitioner(2)
    model = make(new) if make else variable(mirrored(2), new, partitioner=halves)
    manager = rx.CheckpointManager(tmp_path, {"model": model})
    with pytest.raises(ValueError, match="partial=True"):
        manager.restore(items=["model"])
    assert manager.restore(partial=True) == 1
    got = model if make is dict else model.numpy()
    np.testing.assert_array_equal(got["body"], BODY.astype(jnp.bfloat16), strict=True)
    assert (got["head"].tolist(), got["adapter"].tolist()) == ([1] * 4, [1] * 2)
    assert set(manager.skipped) == {"count", "model.head", "model.adapter"}
    assert "model.head: float32[5,2] in the checkpoint and float32[4] here" in caplog.text
    for tree, words in [({"head": BODY.astype("f2")}, "cannot hold"), ({"x": BODY}, "nothing")]:
        with pytest.raises(ValueError, match=words):
            rx.CheckpointManager(tmp_path, {"model": tree}).restore(partial=True)


def test_each_replica_gets_its_own_value_back(tmp_path):
    strategy = mirrored(3)
    mean = variable(strategy, 0.0, synchronization="on_read", aggregation="mean")
    strategy.run(lambda x: mean.assign(x), (per_replica(strategy, [1, 2, 6], "f4"),))
    manager = rx.CheckpointManager(tmp_path, {"mean": mean})
    manager.save(1)
    mean.assign(0.0)
    manager.restore()
    assert local(strategy, mean) == [1, 2, 6]
    fewer = mirrored(2)
    manager.items["mean"] = variable(fewer, 0.0, synchronization="on_read", aggregation="mean")
    manager.restore()
    assert local(fewer, manager.items["mean"]) == [3, 3]


def test_format_1_opens_into_an_optimizers_widened_state(tmp_path):
    narrow = (jnp.int32(3), jnp.asarray(BODY, jnp.bfloat16))
    old = {"optimizer": {"state": rx.Variable(narrow)}, "other": rx.Variable(narrow)}
    with rx.CheckpointManager(tmp_path, old) as manager:
        manager.save(1)
    widening = optax.GradientTransformation(
        lambda w: (0, jnp.zeros_like(w, jnp.bfloat16)),
        lambda g, state, _: (g, (state[0] + g.sum(), state[1] + g)),
    )
    optimizer = rx.Optimizer(widening, rx.Variable(BODY))
    other = rx.Variable((np.float32(0), BODY))
    manager = rx.CheckpointManager(tmp_path, {"optimizer": optimizer, "other": other})
    with pytest.raises(ValueError, match=r"int32\[\] in the checkpoint"):
        manager.restore(items=["optimizer"])

    manifest = tmp_path / "1/replicax.json"
    items = json.loads(manifest.read_text())["items"]
    manifest.write_text(json.dumps({"format_version": 1, "items": items}))
    (tmp_path / "1/commit_success.txt").write_text("Complete.\n")
    manager.restore(items=["optimizer"])
    for got, want in zip(optimizer.state.numpy(), narrow, strict=True):
        np.testing.assert_array_equal(got, np.asarray(want, np.float32), strict=True)
    with pytest.raises(ValueError, match=r"int32\[\] in the checkpoint"):
        manager.restore(items=["other"])


def test_format_1_opens_into_tied_weights(tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    def items(is_tied, value):
        model = nnx.Dict(embed=nnx.Param(jnp.full(3, value)))
        model.head = model.embed if is_tied else nnx.Param(jnp.full(3, value))
        params = rx.Variable(model)
        return {"params": params, "optimizer": rx.Optimizer(optax.adam(0.1), params)}

    with rx.CheckpointManager(tmp_path, items(False, 2.0)) as manager:
        manager.save(1)
    manager = rx.CheckpointManager(tmp_path, items(True, 0.0))
    with pytest.raises(ValueError, match="missing here"):
        manager.restore()

    manifest = tmp_path / "1/replicax.json"
    entries = json.loads(manifest.read_text())["items"]
    manifest.write_text(json.dumps({"format_version": 1, "items": entries}))
    (tmp_path / "1/commit_success.txt").write_text("Complete.\n")
    manager.restore()
    model = manager.items["params"].value
    assert model.head is model.embed
    np.testing.assert_array_equal(model.head[...], [2, 2, 2])
    assert len(manager.skipped) == 3

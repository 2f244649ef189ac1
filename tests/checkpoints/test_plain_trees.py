"""Models that keep their own arrays: NNX objects, functional trees and adapted objects."""

import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from tools import mirrored

import replicax as rx
from replicax.core import state_adapters

W = np.arange(48, dtype="f4").reshape(8, 6)


def sharded(count):
    return mirrored(count, variable_partitioner=rx.FullyShardedPartitioner())


class Tied(nnx.Module):
    def __init__(self, seed):
        self.rngs = nnx.Rngs(seed)
        self.first = self.second = nnx.Param(W * seed)


def test_nnx_objects_are_restored_in_place_and_tied_weights_once(tmp_path):
    saved, model = sharded(4).place(Tied(2)), sharded(2).place(Tied(0))
    sharding = model.first[...].sharding
    with rx.CheckpointManager(tmp_path, {"model": saved}) as manager:
        manager.save(1)
    manager = rx.CheckpointManager(tmp_path, {"model": model})
    manager.restore()
    assert manager.items["model"] is model and model.first is model.second
    np.testing.assert_array_equal(model.second[...], 2 * W)
    assert model.first[...].sharding == sharding
    assert np.array_equal(*(jax.random.key_data(x.rngs()) for x in (model, saved)))
    assert not (tmp_path / "1/default/model.second").exists()


def test_functional_trees_are_replaced_and_containers_refilled(tmp_path):
    def make(strategy, seed):
        state = TrainState.create(apply_fn=len, params={"w": W * seed}, tx=optax.adam(0.1))
        mlp = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(seed))
        plain = {"inner": [jnp.asarray(W * seed)], "scale": jnp.asarray(float(seed))}
        return {
            "state": strategy.place(state.replace(step=seed)),
            "mlp": strategy.place(mlp),
            "plain": plain | {"epoch": seed, "host": np.full(2, seed / 3)},
        }

    saved, items = make(sharded(4), 3), make(mirrored(3), 0)
    with rx.CheckpointManager(tmp_path, saved) as manager:
        manager.save(1)
    inner, manager = items["plain"]["inner"], rx.CheckpointManager(tmp_path, items)
    manager.restore()
    for got, want in zip(jax.tree.leaves(dict(manager.items)), jax.tree.leaves(saved), strict=True):
        assert got is want or np.array_equal(got, want)
    assert manager.items["state"].params["w"].sharding == items["state"].params["w"].sharding
    assert inner[0][0, 1] == 3 and not inner[0].committed and items["plain"]["scale"].weak_type
    assert type(items["plain"]["epoch"]) is int


def test_donation_spoils_no_save_and_a_left_behind_tree_warns(tmp_path, caplog):
    state = sharded(2).place(optax.trace(0.5).init(W))
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    manager = rx.CheckpointManager(tmp_path, {"state": state})
    manager.save(0)
    assert "stale" not in caplog.text
    manager.save(1)  # There may have been no step in between, so it is not refused.
    assert manager.all_steps() == [0, 1]
    assert "stale at step 1. Set `manager.items['state']`" in caplog.text
    manager.items["state"] = state = step(state)
    manager.save(2)
    manager.items["state"] = state
    step(state)
    with pytest.raises(ValueError, match=r"donated.*manager.items\['state'\]"):
        manager.save(3)
    assert manager.restore() == 2
    np.testing.assert_array_equal(manager.items["state"].trace, np.ones_like(W))


def test_an_adapter_makes_another_librarys_model_an_item(tmp_path, monkeypatch):
    class Weight:
        def __init__(self, value):
            self.value = value

        def assign(self, value):
            self.value = value

    class Model:
        def __init__(self, value):
            self.weight = Weight(jnp.asarray(value))

    monkeypatch.setattr(state_adapters, "_adapters", [])
    state_adapters.register(lambda x: isinstance(x, Model), lambda x: {"w": [x.weight] * 2})
    model = Model(W)
    manager = rx.CheckpointManager(tmp_path, {"model": model})
    manager.save(1)
    model.weight.assign(jnp.zeros_like(W))
    manager.restore()
    np.testing.assert_array_equal(model.weight.value, W)


def test_exit_if_preempted_saves_and_then_exits(tmp_path):
    manager = rx.CheckpointManager(tmp_path, {"w": {"w": W}})
    manager.exit_if_preempted(1)
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit) as caught:
        manager.exit_if_preempted(2)
    assert (caught.value.code, manager.all_steps()) == (143, [2])

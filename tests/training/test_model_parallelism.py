"""Tensor, expert, sequence and pipeline parallelism give one device's answer."""

import itertools

import jax
import numpy as np
import parallel_models as models
import pytest
from tools import assert_close

import replicax as rx

pytestmark = pytest.mark.slow
FULL_SHORT_AND_ONE = 8, 5, 1


@pytest.mark.parametrize("name", models.LAYOUTS)
def test_the_global_view_equals_one_device(name):
    mesh, rules, shards = models.LAYOUTS[name]
    strategy = models.strategy_for(rx.MirroredStrategy, mesh, rules)
    params, (_, (momentum, _)) = models.in_global_view(strategy, *FULL_SHORT_AND_ONE)
    assert_close(params, models.on_one_device(*FULL_SHORT_AND_ONE), rtol=1e-4, atol=1e-5)
    assert models.shard_shapes(params) == models.shard_shapes(momentum.trace) == shards


def test_the_replica_view_equals_one_device_with_all_axes_at_once():
    mesh, rules, _ = models.LAYOUTS["data, tensor and pipeline"]
    rules = rules | {"qkv": jax.P("stage", "data", "model")}
    strategy = models.strategy_for(rx.MirroredStrategy, mesh, rules)
    params, optimizer = models.in_replica_view(strategy, 8, 5)
    assert_close(params.numpy(), models.on_one_device(8, 5), rtol=1e-4, atol=1e-5)
    assert models.shard_shapes(params.value) == [(2, 4, 12), (2, 2, 8, 8)]
    assert models.shard_shapes(optimizer.state.value[1][0].trace) == [(2, 4, 12), (2, 2, 8, 8)]


def test_a_checkpoint_of_each_layout_restores_under_each_other(tmp_path):
    want, variables = models.initial_params(), {}
    for name, (mesh, rules, _) in models.LAYOUTS.items():
        with models.strategy_for(rx.MirroredStrategy, mesh, rules).scope():
            variables[name] = rx.Variable(want)
        with rx.CheckpointManager(tmp_path / name, {"params": variables[name]}) as manager:
            manager.save(1)
    for saved, name in itertools.permutations(variables, 2):
        variables[name].assign(jax.tree.map(np.zeros_like, want))
        with rx.CheckpointManager(tmp_path / saved, {"params": variables[name]}) as manager:
            manager.restore()
        assert_close(variables[name].numpy(), want, rtol=0, atol=0)
        assert models.shard_shapes(variables[name].value) == models.LAYOUTS[name][2]

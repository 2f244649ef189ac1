"""Meshes by name, rules, pipelines and safetensors files on two hosts."""

import pathlib
import sys

import numpy as np
import parallel_models as models
import pytest
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file
from tools import assert_close

import replicax as rx

pytestmark = pytest.mark.slow
TESTS = str(pathlib.Path(models.__file__).parent)


def test_a_replica_whose_stages_span_the_hosts_equals_one_device(two_hosts, tmp_path):
    def work(_):
        sys.path.append(TESTS)
        import parallel_models as models

        mesh, rules, _ = models.LAYOUTS["data, tensor and pipeline"]
        strategy = models.strategy_for(rx.MultiWorkerMirroredStrategy, mesh, rules)
        params, _ = models.in_global_view(strategy, 8, 5)
        rx.save_safetensors(tmp_path, params)
        hosts = [[device.process_index for device in stage] for stage in strategy.mesh.devices[0]]
        return hosts, models.shard_shapes(params)

    assert two_hosts(work) == [([[0, 0], [1, 1]], [(2, 8, 12), (2, 2, 8, 8)])] * 2
    got = rx.load_safetensors(tmp_path, models.initial_params())
    assert_close(got, models.on_one_device(8, 5), rtol=1e-4, atol=1e-5)


def test_each_host_loads_its_padded_shards_and_a_failure_reaches_all(two_hosts, tmp_path):
    table = np.arange(15, dtype=np.float32).reshape(5, 3)
    save_file({"w": table}, tmp_path / "0.safetensors")

    def work(_):
        rules = rx.RulePartitioner({"w": P("data", "model")})
        mesh = {"data": -1, "model": 2}
        strategy = rx.MultiWorkerMirroredStrategy(mesh=mesh, variable_partitioner=rules)
        with strategy.scope():
            w = rx.Variable({"w": np.zeros_like(table)})
        with pytest.raises(OSError, match="no file .*1.safetensors"):
            rx.load_safetensors(tmp_path / f"{strategy.cluster_resolver.task_id}.safetensors", w)
        unchanged = not w.numpy()["w"].any()
        rx.load_safetensors(tmp_path / "0.safetensors", w)
        with pytest.raises(OSError):
            rx.save_safetensors(tmp_path / "0.safetensors" / "below a file", w)
        rx.save_safetensors(tmp_path / "again.safetensors", w)
        return unchanged, load_file(tmp_path / "again.safetensors")["w"].tolist()

    assert two_hosts(work) == [(True, table.tolist())] * 2


def test_every_host_can_explain_another_mesh(two_hosts):
    def work(_):
        strategy = rx.MultiWorkerMirroredStrategy()
        return rx.explain(strategy, lambda: 0.0, mesh={"data": 2, "model": -1}).num_replicas

    assert two_hosts(work) == [2, 2]

"""`replicax doctor`: its advice, and that its self-test can fail. Whole runs are in `multihost`."""

import os

import jax
import pytest

import replicax as rx
from replicax.cli import self_test
from replicax.cli.main import main
from replicax.cluster import hardware


@pytest.mark.parametrize(("driver", "extra"), [("550.54.15", "cuda12"), ("580.65.06", "cuda13")])
def test_the_advised_extra_fits_the_driver(monkeypatch, tmp_path, capsys, driver, extra):
    (file := tmp_path / "version").write_text(f"NVRM version: NVIDIA x86_64 Module  {driver}  Tue")
    monkeypatch.setattr(hardware, "_NVIDIA_VERSION_FILE", file)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0")
    assert main(["doctor"]) == 0
    assert f"replicax[{extra}]" in capsys.readouterr().out


@pytest.mark.slow
def test_the_self_test_notices_a_wrong_sum(monkeypatch):
    strategy = rx.MirroredStrategy(jax.devices()[:2])
    monkeypatch.setattr(rx.ReplicaContext, "all_reduce", lambda self, op, x: x)
    with pytest.raises(RuntimeError, match="all_reduce gave replica 0"):
        self_test._check_collective(strategy, "all_reduce")
    monkeypatch.setattr(rx, "compute_average_loss", lambda losses: losses.mean(), raising=False)
    with pytest.raises(RuntimeError, match="differ from one device's"):
        self_test._check_training(strategy, "run", is_sharded=False)

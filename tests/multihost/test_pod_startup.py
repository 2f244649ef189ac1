"""The start-up code on TPU hosts that are only pretended. No TPU runtime is loaded."""

import os

import jax
import pytest
from host_jobs import no_cluster_in_the_environment  # noqa: F401

import replicax as rx
from replicax.cluster import hardware
from replicax.core import jax_compat
from replicax.multihost import startup


class Joined(Exception):
    """Stops the start-up where it would connect."""


@pytest.fixture
def tpu_host(monkeypatch):
    def stop(*arguments, **options):
        raise Joined(arguments[0])

    monkeypatch.setattr(hardware, "uses_tpu", lambda: True)
    monkeypatch.setattr(jax_compat, "backend_started", lambda: False)
    monkeypatch.setattr(startup, "_join", stop)
    monkeypatch.setattr(startup, "_initialize_jax", lambda _: stop("JAX detects the pod"))


def test_the_multi_worker_strategy_joins_the_pod(tpu_host):
    os.environ.update(TPU_WORKER_HOSTNAMES="a,b", TPU_WORKER_ID="1", JOB_COMPLETION_INDEX="1")
    with pytest.raises(Joined, match=r"worker 1 \(b:8482\) of 2 processes"):
        rx.MultiWorkerMirroredStrategy()
    os.environ["MEGASCALE_NUM_SLICES"] = "2"
    with pytest.raises(Joined, match="JAX detects the pod"):
        rx.MultiWorkerMirroredStrategy()


def test_jax_detects_nothing_off_a_tpu_host(tpu_host, monkeypatch):
    monkeypatch.setattr(hardware, "uses_tpu", lambda: False)
    os.environ.update(TPU_WORKER_HOSTNAMES="a,b", TPU_WORKER_ID="1", MEGASCALE_NUM_SLICES="2")
    assert rx.MultiWorkerMirroredStrategy(rx.TPUClusterResolver()).num_replicas_in_sync == 8


def test_a_host_that_sees_others_chips_never_acts_alone(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(RuntimeError, match="devices of 4 processes.*each would act as the chief"):
        rx.MultiWorkerMirroredStrategy()

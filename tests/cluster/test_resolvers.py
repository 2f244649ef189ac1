"""Simple, Union, TF_CONFIG and TPU resolvers, and the roles that follow from them."""

import json
import os
import subprocess
import sys

import pytest

import replicax as rx
from replicax.cluster.roles import training_hosts
from replicax.multihost.timeouts import Timeouts

CLEAN = '{"cluster": {"worker": ["a:1", "b:2"]}, "task": {"type": "worker", "index": 1}}'


def simple(jobs, **options):
    return rx.SimpleClusterResolver(rx.ClusterSpec(jobs), **options)


def members(jobs, task_type, index):
    task = {"type": task_type, "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": task, "environment": "cloud"})
    return training_hosts(rx.TFConfigClusterResolver())


def test_union_merges_sparse_jobs_by_index():
    union = rx.UnionResolver(simple({"worker": ["a:1"]}), simple({"worker": {4: "e:1"}}))
    assert union.cluster_spec().as_dict() == {"worker": {0: "a:1", 4: "e:1"}}
    clash = rx.UnionResolver(simple({"worker": ["a:1", "b:1"]}), simple({"worker": {1: "c:1"}}))
    with pytest.raises(ValueError, match="worker 1"):
        clash.cluster_spec()
    with pytest.raises(ValueError, match="at least one"):
        rx.UnionResolver()


def test_union_can_be_set_to_task_zero():
    union = rx.UnionResolver(simple({"worker": ["a:1", "b:1"]}, task_type="worker", task_id=1))
    assert union.task_id == 1
    union.task_id = 0
    assert union.task_id == 0


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        json.dumps(json.loads(CLEAN), indent=2).replace("\n", "\r\n") + "\r\n",
        CLEAN.replace('"index": 1', '"index": " 1 "'),
        CLEAN.replace('"index": 1', '"index": 1.0'),
        CLEAN.replace('"b:2"', '" b:2\n"').replace('"type": "worker"', '"type": "worker "'),
        CLEAN.replace('["a:1", "b:2"]', '{"1": "b:2", "0": "a:1"}'),
    ],
)
def test_tf_config_as_people_type_it(text):
    os.environ["TF_CONFIG"] = text
    resolver = rx.TFConfigClusterResolver()
    assert resolver.cluster_spec().as_dict() == {"worker": ["a:1", "b:2"]}
    assert (resolver.task_type, resolver.task_id, resolver.master()) == ("worker", 1, "b:2")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (CLEAN.replace('"', "'"), "not JSON.*'cluster'"),
        (CLEAN[:-1], "not JSON"),
        ("[1]", r"JSON object.*\[1\]"),
        (CLEAN.replace('"index": 1', '"index": 2'), "worker 2 is outside"),
        (CLEAN.replace('"index": 1', '"index": -1'), "-1"),
        (CLEAN.replace('"index": 1', '"index": "one"'), "one"),
        (CLEAN.replace('"type": "worker"', '"type": "ps"'), "ps 1 is outside"),
        (CLEAN.replace("b:2", "a:1"), "'a:1' is repeated"),
        (CLEAN.replace("b:2", "b:99999"), "99999"),
        (CLEAN.replace("b:2", "b"), "'b' has no port"),
        (CLEAN.replace('"cluster"', '"Clusters"'), "'Clusters' but no 'cluster'"),
        (CLEAN.replace('"b:2"]', '"b:2"], "worker": ["c:3"]'), "'worker' twice"),
    ],
)
def test_bad_tf_config_shows_the_value_at_fault(text, shown):
    os.environ["TF_CONFIG"] = text
    with pytest.raises(ValueError, match=f"(?s){shown}") as error:
        rx.TFConfigClusterResolver()
    assert "TF_CONFIG" in str(error.value)


def test_tf_config_is_read_on_every_use():
    resolver = rx.TFConfigClusterResolver()
    assert not resolver.cluster_spec()
    os.environ["TF_CONFIG"] = CLEAN
    assert (resolver.task_id, resolver.cluster_spec().num_tasks("worker")) == (1, 2)


def test_roles():
    workers = {"worker": ["a:1", "b:1"]}
    with_master = members(workers | {"master": ["m:1"]}, "worker", 1)
    assert (with_master.names, with_master.index) == (("master 0", "worker 0", "worker 1"), 2)
    assert members(workers, "worker", 0).index == 0
    assert members(workers | {"evaluator": ["e:1"]}, "worker", 0).names == (
        "worker 0",
        "worker 1",
    )
    assert members(workers | {"evaluator": ["e:1"]}, "evaluator", 0) is None
    assert members(workers, "evaluator", 0) is None
    assert members({"worker": {"10": "k:1", "2": "c:1"}}, "worker", "10").index == 1
    with pytest.raises(ValueError, match="chief 0 and master 0"):
        members(workers | {"master": ["m:1"], "chief": ["c:1"]}, "worker", 0)
    with pytest.raises(ValueError, match="ParameterServerStrategy"):
        members(workers | {"ps": ["p:1"]}, "worker", 0)
    with pytest.raises(ValueError, match="which one this process is"):
        members(workers, "worker", None)
    with pytest.raises(ValueError, match="would train alone"):
        members({}, "worker", 1)


def test_tpu_hosts_from_kubernetes():
    assert not rx.TPUClusterResolver().cluster_spec()
    os.environ["TPU_WORKER_HOSTNAMES"] = "t-0.svc, t-1.svc"
    with pytest.raises(ValueError, match="TPU_WORKER_ID"):
        rx.TPUClusterResolver()
    os.environ["TPU_WORKER_ID"] = "1"
    resolver = rx.TPUClusterResolver()
    assert resolver.cluster_spec().as_dict() == {"worker": ["t-0.svc:8482", "t-1.svc:8482"]}
    assert resolver.master() == "t-1.svc:8482"
    with pytest.raises(ValueError, match="remote TPU"):
        rx.TPUClusterResolver("grpc://t.invalid:8470")


def test_a_tpu_host_with_two_processes(tmp_path):
    os.environ.update(TPU_WORKER_HOSTNAMES="a,b", TPU_WORKER_ID="3")
    os.environ["TPU_PROCESS_ADDRESSES"] = "a:8471,a:8472,b:8471,b:8472"
    assert rx.TPUClusterResolver().master() == "b:8483"
    (tmp_path / "list").write_text("c:1,c:2,c:3,d:1\n")
    os.environ["TPU_PROCESS_ADDRESSES_PATH"] = str(tmp_path / "list")
    assert rx.TPUClusterResolver().master() == "d:8482"


def test_errors_and_names_that_scripts_for_tensorflow_count_on():
    with pytest.raises(ValueError, match="no TPU"):
        rx.TPUClusterResolver.connect()
    twins = [rx.SimpleClusterResolver(rx.ClusterSpec({"w": {1: f"{host}:1"}})) for host in "ab"]
    for kind in KeyError, ValueError:
        with pytest.raises(kind, match="^Two resolvers both list w 1"):
            rx.UnionResolver(*twins).cluster_spec()
    os.environ["TF_CONFIG"] = '{"cluster": {"123": ["a:1"]}, "task": {"type": 123, "index": 0}}'
    assert rx.TFConfigClusterResolver().task_type == "123"


def test_timeouts_come_from_arguments_then_the_environment():
    os.environ.update(REPLICAX_STUCK_TIMEOUT="inf", REPLICAX_STARTUP_TIMEOUT="7")
    assert Timeouts.choose(startup=3) == Timeouts(startup=3, stuck=float("inf"))
    os.environ["REPLICAX_HEARTBEAT_TIMEOUT"] = "soon"
    with pytest.raises(ValueError, match="REPLICAX_HEARTBEAT_TIMEOUT.*'soon'"):
        Timeouts.choose()
    with pytest.raises(ValueError, match="startup_timeout.*0"):
        Timeouts.choose(startup=0)


@pytest.mark.slow
def test_building_resolvers_starts_no_backend():
    program = """
import replicax as rx
resolvers = rx.TFConfigClusterResolver(), rx.SlurmClusterResolver(), rx.TPUClusterResolver()
rx.UnionResolver(*resolvers).cluster_spec()
rx.set_cpu_device_count(3)  # Raises once JAX has started.
"""
    env = os.environ | {"TF_CONFIG": CLEAN, "SLURM_JOB_ID": "1"}
    assert subprocess.run([sys.executable, "-c", program], env=env).returncode == 0

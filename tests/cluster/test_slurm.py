"""Slurm's lists and the resolver."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import replicax as rx
from replicax.cluster import hardware
from replicax.cluster.slurm_lists import expand_node_list, expand_task_counts
from replicax.multihost.startup import default_resolver


@pytest.fixture(autouse=True)
def no_share_of_gpus_yet(monkeypatch):
    monkeypatch.setattr(hardware, "_narrowed_from", {})


def step(rank, nodes, per_node, **others):
    os.environ.update(
        SLURM_JOB_ID="7",
        SLURM_PROCID=str(rank),
        SLURM_STEP_NUM_TASKS=str(sum(expand_task_counts(per_node))),
        SLURM_STEP_NODELIST=nodes,
        SLURM_STEP_TASKS_PER_NODE=per_node,
        **others,
    )


def test_lists():
    hosts = ["gpu-a-008", "gpu-a-009", "gpu-a-010", "gpu-a-12", "b7"]
    assert expand_node_list("gpu-a-[008-010,12],b7") == hosts
    assert expand_node_list("r[1-2]n[9-10].x") == ["r1n9.x", "r1n10.x", "r2n9.x", "r2n10.x"]
    assert expand_task_counts("2(x3),1") == [2, 2, 2, 1]


@given(st.integers(0, 1200), st.integers(0, 20), st.integers(1, 5))
def test_ranges_keep_their_width(start, extra, width):
    hosts = expand_node_list(f"n[{start:0{width}}-{start + extra:0{width}}]")
    assert hosts == [f"n{i:0{width}}" for i in range(start, start + extra + 1)]


@pytest.mark.parametrize("text", ["", "n[1-2", "n1]", "n[]", "n[3-1]", "n[a]", "a,,b", "n[[1]]"])
def test_malformed_node_lists(text):
    with pytest.raises(ValueError, match="malformed"):
        expand_node_list(text)


@pytest.mark.parametrize(
    "text", ["n[0-1000000]", "n[1-99999999999999]", "a[1-9999]b[1-9999]", "a[1-600000],b[1-600000]"]
)
def test_huge_node_lists_are_refused_unexpanded(text):
    with pytest.raises(ValueError, match="1,000,000"):
        expand_node_list(text)


def test_hosts_keep_slurms_order_and_need_no_gpu():
    step(2, "n[9-10]", "2,1")
    resolver = default_resolver()
    assert (resolver.task_type, resolver.task_id) == ("worker", 2)
    assert resolver.cluster_spec().as_dict() == {"worker": ["n9:61447", "n9:61448", "n10:61447"]}


def test_each_job_and_step_has_a_port_of_its_own():
    step(0, "n1", "2")
    chiefs = set()
    for job, number in ("70", "0"), ("70", "1"), ("71", "0"):
        os.environ.update(SLURM_JOB_ID=job, SLURM_STEP_ID=number)
        chiefs.add(default_resolver().master())
    assert len(chiefs) == 3
    os.environ["JAX_COORDINATOR_PORT"] = "2222"
    assert default_resolver().master() == "grpc://n1:2222"


@pytest.mark.parametrize(
    ("others", "hosts"),
    [
        ({"SLURM_DISTRIBUTION": "cyclic:block"}, "ababa"),
        ({"SLURM_DISTRIBUTION": "plane", "SLURM_DIST_PLANESIZE": "2"}, "aabba"),
        ({"SLURM_DISTRIBUTION": "block:cyclic"}, "aaabb"),
    ],
)
def test_ranks_follow_the_distribution(others, hosts):
    step(0, "a,b", "3,2", **others)
    tasks = rx.SlurmClusterResolver().cluster_spec().job_tasks("worker")
    assert "".join(address[0] for address in tasks) == hosts


def test_the_shell_of_srun_pty_is_one_process():
    step(0, "a", "4", SLURM_PTY_PORT="40000")
    assert not default_resolver().cluster_spec()


def test_a_shell_of_a_job_is_one_process():
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="8", SLURM_PROCID="0")
    assert not default_resolver().cluster_spec()
    assert rx.SlurmClusterResolver().cluster_spec().num_tasks("worker") == 1


@pytest.mark.parametrize(
    ("rank", "per_node", "others", "share"),
    [
        (1, "1(x2)", {}, "4,5,6,7"),
        (3, "2(x2)", {}, "6,7"),
        (2, "2,1", {}, "4,5,6,7"),
        (1, "2(x2)", {"SLURM_LOCALID": "0"}, "4,5"),
        (1, "2(x2)", {"SLURM_GPUS_PER_TASK": "4"}, "4,5,6,7"),
        (1, "2(x2)", {"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, "6,7"),
        (1, "2(x2)", {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=4"}, "4,5,6,7"),
        (1, "2(x2)", {"SLURM_TRES_PER_TASK": "cpu=8"}, "6,7"),
        (1, "2(x2)", {"SLURM_TRES_BIND": "gres/gpu:per_task:4"}, "4,5,6,7"),
        (
            1,
            "2,2",
            {"SLURM_TRES_PER_TASK": "gres/gpu:2", "SLURM_TRES_BIND": "gres/gpu:none"},
            "6,7",
        ),
    ],
)
def test_tasks_share_the_gpus_that_slurm_gave(rank, per_node, others, share):
    step(rank, "a,b", per_node, CUDA_VISIBLE_DEVICES="4,5,6,7", **others)
    rx.SlurmClusterResolver().cluster_spec()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    for _ in range(2):  # A second resolver must not split the share again.
        hardware.keep_gpus(default_resolver()._gpu_share())
        assert os.environ["CUDA_VISIBLE_DEVICES"] == share


def test_bad_steps():
    with pytest.raises(RuntimeError, match="srun"):
        rx.SlurmClusterResolver()
    step(0, "a,b", "2")
    with pytest.raises(RuntimeError, match="disagree"):
        rx.SlurmClusterResolver()
    step(2, "a", "2")
    with pytest.raises(ValueError, match="SLURM_PROCID is 2"):
        rx.SlurmClusterResolver()
    step(0, "a", "2")
    with pytest.raises(ValueError, match="65535"):
        rx.SlurmClusterResolver(port_base=65535)

"""Slurm's lists and the resolver."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import replicax as rx
from replicax.cluster.slurm_lists import expand_node_list, expand_task_counts
from replicax.multihost.startup import default_resolver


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
    assert resolver.cluster_spec().as_dict() == {"worker": ["n9:8888", "n9:8889", "n10:8888"]}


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
    ],
)
def test_tasks_share_the_gpus_that_slurm_gave(rank, per_node, others, share):
    step(rank, "a,b", per_node, CUDA_VISIBLE_DEVICES="4,5,6,7", **others)
    for _ in range(2):  # A second resolver must not split the share again.
        rx.SlurmClusterResolver().cluster_spec()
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

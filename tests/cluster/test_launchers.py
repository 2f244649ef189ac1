"""What each launcher's variables say of the job."""

import os
import subprocess
import sys

import pytest

from replicax.cluster import hardware, launchers
from replicax.cluster.roles import training_hosts
from replicax.multihost.startup import default_resolver

OMPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1"
TORCHRUN = "WORLD_SIZE=4 RANK=3 MASTER_ADDR=a MASTER_PORT=29500 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"
SRUN = "SLURM_JOB_ID=7 SLURM_STEP_NODELIST=s,t SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
SRUN += " SLURM_STEP_TASKS_PER_NODE=1,1"
SHARED_NODE = f"{SRUN} SLURM_STEP_NODELIST=s SLURM_STEP_TASKS_PER_NODE=2"
SLURM_FOR_JAX = "SLURM_JOB_ID=7 SLURM_STEP_NODELIST=s,t SLURM_NTASKS=4"
PYTORCH_POD = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=p PET_MASTER_PORT=5"
GIVEN = "JAX_COORDINATOR_ADDRESS=a:1"


def resolve(variables):
    os.environ.update(each.split("=", 1) for each in variables.split())
    return default_resolver()


@pytest.mark.parametrize(
    ("variables", "chief", "count", "rank", "gpus"),
    [
        (f"{OMPI} {GIVEN}", "a:1", 4, 3, "1"),
        (f"{OMPI} {GIVEN} OMPI_COMM_WORLD_LOCAL_SIZE=2 {SRUN}", "a:1", 4, 3, "23"),
        (
            f"{OMPI} OMPI_MCA_orte_hnp_uri=8192.0;tcp://10.0.0.1,10.1.0.1:9",
            "10.0.0.1:61442",
            4,
            3,
            "1",
        ),
        (
            f"{OMPI} OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=x JAX_COORDINATOR_PORT=5",
            *("127.0.0.1:5", 4, 3, "1"),
        ),
        (f"PMI_SIZE=3 PMI_RANK=2 {GIVEN}", "a:1", 3, 2, ""),
        (f"PMI_SIZE=2 PMI_RANK=1 {SRUN}", "s:61447", 2, 1, "0123"),
        (f"{SRUN} {GIVEN}", "a:1", 2, 1, "0123"),
        (f"{SRUN} WORLD_SIZE=2 MASTER_ADDR=s", "s:61447", 2, 1, "0123"),
        # A batch script's exports: the same rank for every task, or a local rank but no count.
        (f"{SRUN} WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 MASTER_ADDR=s", "s:61447", 2, 1, "0123"),
        (f"{SHARED_NODE} {GIVEN} JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1", "a:1", 2, 1, "23"),
        (f"{SLURM_FOR_JAX} SLURM_PROCID=3 SLURM_LOCALID=1", "s:61447", 4, 3, "23"),
        (f"PMI_SIZE=4 PMI_RANK=3 PMI_LOCAL_SIZE=2 PMI_LOCAL_RANK=1 {GIVEN}", "a:1", 4, 3, "23"),
        (f"{PYTORCH_POD} WORLD_SIZE=16 RANK=1", "p:61445", 2, 1, ""),
        (f"{PYTORCH_POD} {TORCHRUN}", "a:62268", 4, 3, "23"),
        ("NNODES=2 NODE_RANK=1 MASTER_ADDR=a", "a:61440", 2, 1, ""),
        (f"{TORCHRUN} {SRUN}", "a:62268", 4, 3, "23"),
        (f"{GIVEN} JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1", "a:1", 2, 1, ""),
        (f"{GIVEN} JAX_NUM_PROCESSES=3 JOB_COMPLETION_INDEX=2", "a:1", 3, 2, ""),
        ("COORDINATOR_ADDRESS=a COORDINATOR_PORT=6 NUM_PROCESSES=2 PROCESS_ID=0", "a:6", 2, 0, ""),
        ("JAX_COORDINATOR_IP=a JAX_COORDINATOR_PORT=6 NNODES=2 NODE_RANK=1", "a:6", 2, 1, ""),
        ('SM_HOSTS=["algo-2","algo-1"] SM_CURRENT_HOST=algo-2', "algo-1:61440", 2, 1, ""),
    ],
)
def test_a_launcher_forms_one_job(monkeypatch, variables, chief, count, rank, gpus):
    monkeypatch.setattr(hardware, "_narrowed_from", {})
    resolver = resolve(f"{variables} CUDA_VISIBLE_DEVICES=0,1,2,3")
    members = training_hosts(resolver)
    assert (str(members.addresses[0]), len(members.names), members.index) == (chief, count, rank)
    assert resolver._gpu_share() == list(gpus)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"


def test_sagemaker_in_a_container_of_ones_own(monkeypatch, tmp_path):
    (file := tmp_path / "config").write_text('{"hosts": ["a", "b"], "current_host": "b"}')
    monkeypatch.setattr(launchers, "_SAGEMAKER_FILE", file)
    assert training_hosts(default_resolver()).index == 1


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        (OMPI, "Set JAX_COORDINATOR_ADDRESS"),
        ("PMI_SIZE=2 PMI_RANK=0", "Set JAX_COORDINATOR_ADDRESS"),
        ("PMIX_RANK=1", "Set JAX_NUM_PROCESSES"),
        ("PMIX_RANK=1 SLURM_STEP_NUM_TASKS=1", "Set JAX_NUM_PROCESSES"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", "Set JAX_NUM_PROCESSES"),
        ("NNODES=2 NODE_RANK=0", "Set JAX_COORDINATOR_ADDRESS"),
        ("NUM_PROCESSES=2 PROCESS_ID=0", "Set JAX_COORDINATOR_ADDRESS"),
        ("WORLD_SIZE=2 RANK=0", "Set JAX_COORDINATOR_ADDRESS"),
        ("WORLD_SIZE=2 MASTER_ADDR=a", "Set RANK"),
        (GIVEN, "Set JAX_NUM_PROCESSES"),
        (f"{GIVEN} JAX_NUM_PROCESSES=2", "Set JAX_PROCESS_ID"),
        ("JOB_COMPLETION_INDEX=1", "JAX_COORDINATOR_ADDRESS"),
        (f"{GIVEN} JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=2", "Count from 0"),
        (f"{GIVEN} JAX_NUM_PROCESSES=two", "JAX_NUM_PROCESSES must be a whole number"),
        (f"{OMPI} JAX_COORDINATOR_ADDRESS=a:b", "JAX_COORDINATOR_ADDRESS is not valid"),
        ('SM_HOSTS=["a","b"] SM_CURRENT_HOST=c', "SM_CURRENT_HOST"),
    ],
)
def test_one_of_several_never_trains_alone(variables, shown):
    with pytest.raises((RuntimeError, ValueError), match=shown):
        resolve(variables)


@pytest.mark.parametrize(
    "variables",
    [
        "OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0",
        "WORLD_SIZE=1 RANK=0 MASTER_ADDR=a",
        "NUM_PROCESSES=8 WORLD_SIZE=big",
        "RANK=16",
        "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0",
        "NNODES=2 NODE_RANK=1 WORLD_SIZE=1 RANK=0",
        'SM_HOSTS=["algo-1"] SM_CURRENT_HOST=algo-1',
        f"{OMPI} JAX_NUM_PROCESSES=1",
    ],
)
def test_a_process_that_is_alone(variables):
    assert training_hosts(resolve(variables)) is None


@pytest.mark.slow
def test_one_host_needs_no_signal_that_windows_lacks():
    program = """
import signal
del signal.SIGURG, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
import replicax as rx
rx.auto_strategy(), rx.CheckpointManager, rx.collective_ops, rx.launch
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

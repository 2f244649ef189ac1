"""Real `mpirun` and real Slurm on one node, in a namespace that has only a loopback interface."""

import os
import pathlib
import re
import shutil
import socket
import sys

import pytest
from cluster_tools import wait_until
from pages import ROOT

TRAIN = pathlib.Path(__file__).with_name("train.py")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)} on the PATH")


def assert_one_job(output, resumed=False):
    for is_chief in True, False:
        assert output.count(f"trained on 2, chief {is_chief}, resumed {resumed}") == 1, output


@needs("mpirun.openmpi")
def test_open_mpi(network):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    options += ["--mca", "oob_tcp_if_include", "lo"]
    run = network.host().start("mpirun.openmpi", *options, sys.executable, TRAIN, "once")
    status, output = run.result()
    assert status == 0, output
    assert_one_job(output)


@needs("mpirun.mpich")
def test_mpich_asks_for_the_chiefs_address(network):
    host, command = network.host(), ("mpirun.mpich", "-n", "2", sys.executable, TRAIN, "once")
    status, output = host.start(*command).result()
    assert status != 0
    assert "Set JAX_COORDINATOR_ADDRESS" in output
    status, output = host.start(*command, JAX_COORDINATOR_ADDRESS="127.0.0.1:2222").result()
    assert status == 0, output
    assert_one_job(output)


SLURM_CONF = """
ClusterName=test
SlurmctldHost={hostname}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
AuthInfo=cred_expire=5
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
"""


@pytest.fixture
def slurm(network, tmp_path_factory):
    """A host on which Slurm's daemons run."""
    folder, host = tmp_path_factory.mktemp("slurm"), network.host()
    hostname = socket.gethostname().partition(".")[0]
    host.names = {hostname: "127.0.0.1"}
    (folder / "slurm.conf").write_text(SLURM_CONF.format(hostname=hostname, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Version 2 needs systemd.
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    daemons = host.start("slurmctld", "-D"), host.start("slurmd", "-D", "-N", "localhost")

    def is_idle():
        assert all(each.popen.poll() is None for each in daemons), [x.output for x in daemons]
        return host.start("sinfo", "--noheader", "--format=%T").result()[1].strip() == "idle"

    wait_until(is_idle)
    return host


@needs("slurmctld", "slurmd", "srun", "script")
def test_srun_from_the_shell_of_srun_pty(slurm, tmp_path):
    """The shell is one process, and a step that it starts is a job."""
    (tmp_path / "shell.sh").write_text(f"""
        {sys.executable} {TRAIN} once
        srun --overlap -n 2 --distribution=cyclic {sys.executable} {TRAIN} once
    """)
    first_task = "test $SLURM_PROCID != 0 || bash shell.sh; exit"
    # `script` gives srun the terminal that it needs.
    run = slurm.start("script", "-qec", f"srun -n 2 --pty bash -c '{first_task}'", "/dev/null")
    status, output = run.result()
    assert status == 0, output
    assert "trained on 1, chief True" in output
    assert_one_job(output)


@needs("slurmctld", "slurmd", "sbatch")
def test_the_manuals_batch_script_resumes_after_a_preemption(slurm, tmp_path):
    manual = (ROOT / "docs/many-hosts.md").read_text()
    recipe = re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.DOTALL)[1]
    recipe = re.sub(r"--nodes.*", "--ntasks=2 --output=job.log", recipe)
    recipe = recipe.replace("python train.py", f"{sys.executable} {TRAIN} preempted")
    (tmp_path / "job.sh").write_text(recipe)
    status, job = slurm.start("sbatch", "--parsable", "job.sh").result()
    assert status == 0, job

    def has_ended():
        nonlocal state
        state = slurm.start("sh", "-c", f"sleep 1; scontrol show job {job}").result()[1]
        if "Reason=BeginTime" in state:  # Slurm holds a requeued job back for a while.
            slurm.start("scontrol", "update", f"job={job.strip()}", "StartTime=now").result()
        return re.search("JobState=(COMPLETED|FAILED)", state)

    state = ""
    wait_until(has_ended, 200)
    output = (tmp_path / "job.log").read_text()
    assert "JobState=COMPLETED" in state, output
    assert "Restarts=1" in state
    assert_one_job(output, resumed=True)

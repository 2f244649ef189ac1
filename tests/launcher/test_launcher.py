"""`replicax launch` and `rx.launch`, mostly with scripts that need no JAX."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from cluster_tools import wait_until

import replicax as rx
from replicax.cli.main import main
from replicax.cluster import hardware
from replicax.launcher import supervisor
from replicax.launcher.local_job import local_tasks

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
here = pathlib.Path(__file__).parent
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
def leave_pid(name, pid):
    (here / f"{name}.tmp").write_text(str(pid))
    (here / f"{name}.tmp").rename(here / f"{name}.pid")
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "my script.py").write_text(PRELUDE + body)
        return str(tmp_path / "my script.py")

    return write


@pytest.fixture
def short_waits(monkeypatch):
    """For tasks that never end by themselves, which the supervisor would give 5 s in all."""
    monkeypatch.setattr(supervisor, "_SECONDS_TO_EXPLAIN", 0.1)
    monkeypatch.setattr(supervisor, "_SECONDS_TO_TERMINATE", 0.1)


def all_ended(folder):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(ended(int(file.read_text())) for file in folder.glob("*.pid"))


@pytest.mark.slow
def test_arguments_environment_and_output(script, capsys):
    typed = ["--", "a b", "$HOME", "; echo x", "*", "", "--workers", "-m", "-h", "é'\""]
    path = script("""
print(json.dumps([sys.argv[1:], config, os.environ["JAX_NUM_CPU_DEVICES"]]))
sys.stderr.buffer.write(b"bad byte \\xff, no newline")
""")
    assert main(["launch", "--workers", "2", "--devices-per-worker", "3", path, *typed]) == 0
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 2
    for index, line in enumerate(sorted(out.splitlines())):
        args, config, devices = json.loads(line.removeprefix(f"[worker {index}] "))
        assert (args, config["task"], devices) == (typed, {"type": "worker", "index": index}, "3")
        assert len(set(config["cluster"]["worker"])) == 2
        assert f"[worker {index}] bad byte \\xff, no newline\n" in err


@pytest.mark.usefixtures("short_waits")
@pytest.mark.slow
def test_the_first_failure_is_the_status_and_nothing_is_left(script, tmp_path, capsys):
    path = script("""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
leave_pid(f"child{index}", subprocess.Popen(["sleep", "600"]).pid)
leave_pid(index, os.getpid())
while index == 0 or not (here / "0.pid").exists():
    time.sleep(0.05)
sys.exit(7)
""")
    assert main(["launch", "--workers", "2", path]) == 7
    assert "worker 1 exited with code 7" in capsys.readouterr().err
    assert len(list(tmp_path.glob("*.pid"))) == 4
    wait_until(lambda: all_ended(tmp_path))


@pytest.mark.parametrize(("restarts", "status"), [(1, 128 + signal.SIGKILL), (2, 0)])
@pytest.mark.slow
def test_restarts_are_counted(script, capsys, restarts, status):
    path = script(
        'if index and os.environ["REPLICAX_RESTART_COUNT"] < "2": os.kill(os.getpid(), 9)'
    )
    assert main(["launch", "--workers", "2", "--max-restarts", str(restarts), path]) == status
    assert capsys.readouterr().err.count("worker 1 was killed by SIGKILL; restarting") == restarts


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_to_the_launcher_ends_the_job_for_good(script, tmp_path, number):
    if number == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("Only Linux ends children with their parent.")
    path = script("""
def save(*_):
    time.sleep(0.3 * index)
    print("saved")
    sys.exit(5)
signal.signal(signal.SIGTERM, save)
leave_pid(index, os.getpid())
time.sleep(600)
""")
    command = [sys.executable, "-m", "replicax", "launch", "--workers=2", "--max-restarts=3", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        launcher.send_signal(number)
        output = launcher.communicate(timeout=60)[0]
    wait_until(lambda: all_ended(tmp_path))
    if number == signal.SIGTERM:
        assert (launcher.returncode, output.count("saved")) == (5, 2)


@pytest.mark.slow
def test_progress_bars_and_split_characters_are_relayed_line_by_line(script, capsys):
    path = script("""
for data in (b"10%\\r20%\\r", b"\\ncaf\\xc3", b"\\xa9\\n\\n"):
    os.write(1, data)
    time.sleep(0.05)
""")
    assert main(["launch", "--workers", "1", path]) == 0
    lines = ["10%\r", "20%\r\n", "café\n", "\n"]
    assert capsys.readouterr().out == "".join(f"[worker 0] {line}" for line in lines)


def test_workers_share_the_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "usable_gpus", lambda: ["2", "3", "5", "7"])
    shares = [task.env["CUDA_VISIBLE_DEVICES"] for task in local_tasks(["x"], 2)]
    assert shares == ["2,3", "5,7"]
    sharing = [task.env for task in local_tasks([], 5, ps=1) if task.job == "worker"]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in sharing] == ["2", "3", "5", "7", "2"]
    with pytest.raises(ValueError, match="need 6 GPUs, but 4"):
        local_tasks(["x"], 2, 3)


@pytest.mark.parametrize(
    ("args", "shown"),
    [
        (["--workers", "0", __file__], "`--workers` must be at least 1"),
        (["--workers", "1", "--max-restarts", "-1", __file__], "-1"),
        (["--workers", "1", "missing.py"], "'missing.py' does not exist"),
        (["--workers", "1"], "Name the script"),
    ],
)
def test_bad_command_lines(args, shown, capsys):
    assert main(["launch", *args]) == 1
    assert shown in capsys.readouterr().err


@pytest.mark.slow
def test_launch_returns_each_workers_result():
    offset = jnp.arange(2)

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:  # As a notebook would define it.
        x: jax.Array

    def work():
        assert jax.config.jax_numpy_rank_promotion == "raise"  # Set in code, by conftest.py.
        task = rx.TFConfigClusterResolver().task_id
        return jax.tree.map(lambda x: x + task, State(offset)), jax.local_device_count()

    (first, devices), (second, _) = rx.launch(work, workers=2, devices_per_worker=3)
    assert type(first) is State
    first, second = first.x, second.x
    assert type(first) is np.ndarray
    assert (first.tolist(), second.tolist(), devices) == ([0, 1], [1, 2], 3)


@pytest.mark.usefixtures("short_waits")
@pytest.mark.slow
def test_launch_raises_the_first_failure():
    def work():
        if rx.TFConfigClusterResolver().task_id == 1:
            raise KeyError("no such column")
        time.sleep(600)

    with pytest.raises(RuntimeError, match=r"(?s)worker 1.*in work.*no such column") as error:
        rx.launch(work, workers=2)
    assert isinstance(error.value.__cause__, KeyError)


def test_launch_refuses_bad_arguments():
    with pytest.raises(TypeError, match="not `train\\(\\)`"):
        rx.launch(None, workers=1)
    with pytest.raises(TypeError, match="whole number"):
        rx.launch(os.getpid, workers=1.5)
    with open(__file__, "rb") as file, pytest.raises(TypeError, match="inside the function"):
        rx.launch(lambda: file, workers=1)


@pytest.mark.parametrize(("restarts", "goes_on", "status"), [(0, 0, 143), (1, 0, 0), (0, 1, 0)])
@pytest.mark.slow
def test_a_preempted_job_is_restarted_or_unfinished(script, capsys, restarts, goes_on, status):
    path = script(f"""
from replicax.core.hosts import Hosts
Hosts().any_asked("SIGTERM", os.environ["REPLICAX_RESTART_COUNT"] == "0")
if {goes_on}:
    Hosts().any_asked("SIGTERM", False)
""")
    assert main(["launch", "--workers", "1", "--max-restarts", str(restarts), path]) == status
    assert ("the job was preempted" in capsys.readouterr().err) != goes_on

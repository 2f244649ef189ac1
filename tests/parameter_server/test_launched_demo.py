import subprocess
import sys

import pytest


@pytest.mark.slow
def test_two_launched_workers_train_the_demo():
    replicax = [sys.executable, "-m", "replicax"]
    demo = ["-m", "replicax", "demo", "--strategy", "parameter-server"]
    command = [*replicax, "launch", "--workers", "2", "--ps", "1", *demo]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "ParameterServerStrategy(workers=2, ps=1)" in done.stdout
    label, accuracy = done.stdout.splitlines()[-1].rsplit(" ", 1)
    assert label == "[chief 0] test accuracy:"
    assert float(accuracy) >= 0.95

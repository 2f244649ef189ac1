import re
import subprocess
import sys

import pytest

from replicax.cli.main import main


def demo(*args):
    command = [sys.executable, "-m", "replicax", "demo", *args]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("args", "replicas"), [((), 4), (("--devices", "7"), 7)])
@pytest.mark.slow
def test_the_demo_learns_from_every_row(args, replicas):
    result = demo(*args)
    assert result.returncode == 0, result.stderr
    first, rows, last = result.stdout.splitlines()
    assert f"{replicas} replicas" in first
    assert sum(map(int, re.findall(r"\d+", rows))) == 1797
    assert float(re.fullmatch(r"test accuracy: (0\.\d{4})", last)[1]) >= 0.96


@pytest.mark.slow
def test_a_bad_device_count(capsys):
    assert main(["demo", "--devices", "0"]) == 1
    assert "at least 1" in capsys.readouterr().err

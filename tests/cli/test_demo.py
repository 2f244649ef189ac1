import re
import subprocess
import sys

import pytest


def demo(*args):
    command = [sys.executable, "-m", "replicax", "demo", *args]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("args", "replicas"), [((), 4), (("--devices", "7"), 7)])
def test_the_demo_learns_from_every_row(args, replicas):
    result = demo(*args)
    assert result.returncode == 0, result.stderr
    first, rows, last = result.stdout.splitlines()
    assert f"{replicas} replicas" in first
    assert sum(map(int, re.findall(r"\d+", rows))) == 1797
    assert float(re.fullmatch(r"test accuracy: (0\.\d{4})", last)[1]) >= 0.96


def test_a_bad_device_count():
    result = demo("--devices", "0")
    assert result.returncode == 1 and "at least 1" in result.stderr

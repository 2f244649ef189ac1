"""All that one GPU can show, in under 9 minutes and with no network: tests, and then step times.

    python -m benchmarks.gpu_check [--allow-cpu]

Each part is a process of its own with a time limit, so one that hangs costs only its share.
"""

import argparse
import contextlib
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import time
import tomllib

from benchmarks import report
from benchmarks.network import Loopback
from benchmarks.processes import ROOT, Hardware
from benchmarks.steps import measure_steps, teams_for
from benchmarks.workloads import MODELS, WORKLOADS

FETCH = "`make gpu-wheels` fetches the packages ahead."
PYTEST = "pytest -q -rs --noconftest -c /dev/null -p no:cacheprovider -W ignore tests/accelerator"
# In seconds. With three workloads they add up to 8.5 minutes.
SELF_TEST_LIMIT, TESTS_LIMIT, WORKLOAD_LIMIT = 90, 120, 100


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--allow-cpu", action="store_true", help="go on without a GPU, to try this command out")
    add("--workloads", nargs="+", choices=WORKLOADS, default=MODELS)
    add("--rounds", type=int, default=7)
    add("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    add("--measure", choices=WORKLOADS, help=argparse.SUPPRESS)
    return parser.parse_args()


def check_packages():
    """Nothing here was installed by this project, so the machine's versions may be any."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {re.match(r"[\w-]+", text)[0]: text for text in [*project["dependencies"], "pytest"]}
    found = {}
    for name in wanted:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if missing := [name for name in wanted if name not in found]:
        sys.exit(f"{', '.join(missing)} must be installed. {FETCH}")
    from packaging.requirements import Requirement  # It comes with pytest.

    print("With", ", ".join(f"{name} {version}" for name, version in found.items()))
    for name, text in wanted.items():
        if not Requirement(text).specifier.contains(found[name], prereleases=True):
            print(f"Warning: replicax needs {text}, so a part may fail for that alone. {FETCH}")


def measure(options, hardware):
    """Prints one workload's step times on the first device."""
    names = ["replicax", "shard_map"]
    has_torch = f"import torch; assert {hardware.platform == 'cpu'} or torch.cuda.is_available()"
    if subprocess.run([options.torch_python, "-c", has_torch], capture_output=True).returncode:
        print("Skipped PyTorch: it is not installed for this device.")
    else:
        names.append("one_device")
    one = Hardware(hardware.platform, 1, hardware.kind)
    with teams_for(names, one, Loopback(1), options.torch_python) as teams:
        figures = measure_steps(options.measure, teams, options.rounds)
    machine = vars(one) | {"cores": os.cpu_count()}
    print(report.text({"machine": machine, "one_process": {options.measure: figures}}))


def run_part(name, limit, *arguments):
    print(f"\n== {name}", flush=True)
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, process_group=0)
    try:
        outcome = "FAILED" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "FAILED: out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return f"{name}: {outcome}, in {time.monotonic() - started:.0f} s"


def main():
    options = parse()
    if not options.measure:
        check_packages()
    # Several processes use the one GPU, and the benchmark compares steps on one device.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    hardware = Hardware.found(cpu_replicas=1)
    if hardware.platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]
    if options.measure:
        return measure(options, hardware)
    if hardware.platform != "gpu" and not options.allow_cpu:
        sys.exit(f"JAX finds no GPU, only {hardware.kind}. `replicax doctor` says why.")
    outcomes = [
        run_part("self-test", SELF_TEST_LIMIT, "replicax", "doctor", "--full"),
        run_part("tests", TESTS_LIMIT, *PYTEST.split()),
    ]
    for name in options.workloads:
        arguments = "benchmarks.gpu_check", *sys.argv[1:], "--measure", name
        outcomes.append(run_part(f"step times, {name}", WORKLOAD_LIMIT, *arguments))
    print(f"\n== On {hardware.kind}", *outcomes, sep="\n")
    return any("FAILED" in outcome for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())

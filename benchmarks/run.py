"""Measures replicax beside its peers, and writes a table, JSON and a plot."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from benchmarks import report, startup
from benchmarks.contenders import CONTENDERS
from benchmarks.network import UnavailableError
from benchmarks.processes import ROOT, Hardware, output_of
from benchmarks.step_parts import MODELS, STEP_PARTS
from benchmarks.timing import ROUNDS
from benchmarks.workloads import WORKLOADS

CALLS = ["empty_run", "run_steps", "all_reduce"]
PARTS = [*STEP_PARTS, *CALLS, "import", "first_step", "short_batch"]
STARTUP_ROUNDS = 3


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--rounds", type=int, default=ROUNDS, help="turns that each contender gets")
    add("--cpu-replicas", type=int, default=2, help="used where there is no accelerator")
    add(
        "--peers",
        default=os.environ.get("REPLICAX_BENCH_PEERS"),
        help="a virtual environment that has TensorFlow and PyTorch; by default "
        "$REPLICAX_BENCH_PEERS, or else they are installed into .venv/peers",
    )
    add("--output", type=Path, default=ROOT / "build" / "benchmarks")
    add("--update", action="store_true", help="keep the output's figures for what is not run")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.cpu_replicas < 2:
        parser.error("--rounds must be at least 1, and --cpu-replicas at least 2.")
    return options


def measure(part, options, hardware):
    """Yields the name and the figures of each case of this part."""
    if part in STEP_PARTS:
        try:
            yield from STEP_PARTS[part].measure(options, hardware)
        except UnavailableError as reason:
            print(f"Skipped {part}: {reason}.")
    elif part in CALLS:
        where = hardware.platform, str(hardware.replicas)
        yield from json.loads(output_of("-m", "benchmarks.calls", part, *where)).items()
    elif part == "import":
        yield from startup.measure_import(options.rounds).items()
    else:
        fn = startup.measure_first_step if part == "first_step" else startup.measure_short_batch
        for workload in options.workloads or MODELS:
            yield workload, fn(workload, hardware, min(options.rounds, STARTUP_ROUNDS))


def main(arguments=None):
    options = parse(arguments)
    hardware = Hardware.found(options.cpu_replicas)
    options.output.mkdir(parents=True, exist_ok=True)
    saved = options.output / "results.json"
    results = json.loads(saved.read_text()) if options.update and saved.exists() else {}
    results["machine"] = vars(hardware) | {"cores": os.cpu_count()}
    for part in options.parts:
        for case, figures in measure(part, options, hardware):
            print(f"Measured {part}: {case}", flush=True)
            results.setdefault(part, {})[case] = figures
            saved.write_text(json.dumps(results, indent=1) + "\n")
    tables = report.tables(results)
    (options.output / "results.md").write_text(tables)
    report.plot(results, options.output / "benchmark.png")
    print(f"\n{tables}\nThe tables, the JSON and the plot are in {options.output}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that no namespace is left.
    main()

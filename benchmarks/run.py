"""Measures replicax beside its peers, and writes a table, JSON and a plot."""

import argparse
import json
import os
from pathlib import Path

from benchmarks import report, startup
from benchmarks.contenders import CONTENDERS
from benchmarks.peers import python_with_peers
from benchmarks.processes import ROOT, Hardware, output_of
from benchmarks.steps import measure_steps
from benchmarks.timing import ROUNDS
from benchmarks.workloads import WORKLOADS

CALLS = ["empty_run", "run_steps", "all_reduce"]
PARTS = ["one_process", "two_processes", *CALLS, "import", "first_step", "short_batch"]
STARTUP_ROUNDS = 3


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=["deep", "wide", "transformer"])
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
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


def _steps(processes, options, hardware):
    if processes > 1:
        if hardware.platform == "tpu" or hardware.replicas < processes:
            return  # A TPU host, or one GPU, serves one process.
        hardware = Hardware(hardware.platform, processes, hardware.kind)
    names = [
        name
        for name in options.contenders
        if CONTENDERS[name].runs_on(hardware.platform, processes)
    ]
    needs_peers = not all(CONTENDERS[name].uses_jax for name in names)
    python = python_with_peers(options.peers, hardware.platform) if needs_peers else None
    for workload in options.workloads if names else ():
        yield workload, measure_steps(workload, processes, hardware, names, python, options.rounds)


def measure(part, options, hardware):
    """Yields the name and the figures of each case of this part."""
    if part in ("one_process", "two_processes"):
        yield from _steps(1 if part == "one_process" else 2, options, hardware)
    elif part in CALLS:
        where = hardware.platform, str(hardware.replicas)
        yield from json.loads(output_of("-m", "benchmarks.calls", part, *where)).items()
    elif part == "import":
        yield from startup.measure_import(options.rounds).items()
    else:
        fn = startup.measure_first_step if part == "first_step" else startup.measure_short_batch
        for workload in options.workloads:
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
    main()

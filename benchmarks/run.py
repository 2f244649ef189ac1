"""Measures replicax beside its peers, and writes tables, JSON and a plot."""

import argparse
import json
import os
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import report
from benchmarks.comparisons import COMPARISONS
from benchmarks.contenders import CONTENDERS
from benchmarks.network import UnavailableError
from benchmarks.plot import plot
from benchmarks.processes import ROOT, Hardware
from benchmarks.step_parts import STEP_PARTS
from benchmarks.workloads import WORKLOADS

PARTS = STEP_PARTS | COMPARISONS


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--contenders", nargs="+", choices=CONTENDERS)
    add("--rounds", type=int, help="turns that each contender gets; each part has its default")
    add("--cpu-replicas", type=int, default=2, help="used where there is no accelerator")
    add(
        "--peers",
        default=os.environ.get("REPLICAX_BENCH_PEERS"),
        help="a virtual environment that has TensorFlow and PyTorch; by default "
        "$REPLICAX_BENCH_PEERS, or else they are installed into .venv/peers",
    )
    add("--earlier", type=os.path.abspath, help="a checkout to compare the inputs' speed with")
    add("--output", type=Path, default=ROOT / "build" / "benchmarks")
    add("--update", action="store_true", help="keep the output's figures for what is not run")
    add("--docs", action="store_true", help="write the tables and the plot into the manual")
    options = parser.parse_args(arguments)
    if (options.rounds is not None and options.rounds < 1) or options.cpu_replicas < 2:
        parser.error("--rounds must be at least 1, and --cpu-replicas at least 2.")
    if options.earlier and not Path(options.earlier, "src", "replicax").is_dir():
        parser.error(f"{options.earlier} has no src/replicax. Give --earlier a checkout's root.")
    return options


def measure(options, results, saved):
    """Saves the results after each case. A part that fails costs only itself: see the result."""
    hardware, failed = Hardware.found(options.cpu_replicas), []
    results["machine"] = vars(hardware) | {"cores": os.cpu_count()}
    start = time.monotonic()
    for name in options.parts:
        try:
            for case, figures in PARTS[name].measure(options, hardware):
                print(f"{time.monotonic() - start:5.0f} s  Measured {name}: {case}", flush=True)
                results.setdefault(name, {})[case] = figures
                saved.write_text(json.dumps(results, indent=1) + "\n")
        except UnavailableError as reason:
            print(f"Skipped {name}: {reason}.", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return failed


def main(arguments=None):
    options = parse(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    saved, image = options.output / "results.json", options.output / "benchmark.png"
    results = json.loads(saved.read_text()) if options.update and saved.exists() else {}
    failed = measure(options, results, saved) if options.parts or not results else []
    text = report.text(results)
    (options.output / "results.md").write_text(text)
    has_plot = plot(results, image)
    print(f"\n{text}\nThe tables, the JSON and the plot are in {options.output}.")
    if options.docs:
        page = ROOT / "docs" / "performance.md"
        page.write_text(report.with_tables(page.read_text(), results))
        if has_plot:
            shutil.copy(image, page.parent / "images")
    return f"These parts failed: {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that no namespace is left.
    sys.exit(main())

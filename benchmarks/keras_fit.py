"""Keras's `fit` under replicax, Keras's own DataParallel and TensorFlow's MirroredStrategy."""

import argparse
import contextlib
import math
import os
import sys

from benchmarks.peers import python_with_peers
from benchmarks.processes import Hardware, Team
from benchmarks.steps import LOSS_TOLERANCE
from benchmarks.timing import ROUNDS, in_turns, ratio
from benchmarks.workloads import FIT_STEPS

OURS, TENSORFLOW = "with_keras.replicax", "with_keras.tensorflow"
LABELS = {
    OURS: "replicax",
    "with_keras.data_parallel": "Keras DataParallel",
    TENSORFLOW: "TensorFlow MirroredStrategy",
}


def measure(workload, hardware, pythons, rounds):
    """Each contender's seconds per epoch, once all have shown the same loss in their first."""
    with contextlib.ExitStack() as stack:
        teams = {}
        for name, python in pythons.items():
            backend = {"KERAS_BACKEND": "tensorflow" if name == TENSORFLOW else "jax"}
            teams[name] = stack.enter_context(Team(python, workload, hardware, 1, backend))
            teams[name].request(name, 1)
        losses = {name: team.answer()["loss"] for name, team in teams.items()}
        if not all(math.isclose(x, losses[OURS], rel_tol=LOSS_TOLERANCE) for x in losses.values()):
            raise RuntimeError(f"The losses of the first epoch differ: {losses}")
        timers = {
            name: lambda epochs, name=name: teams[name].train(name, epochs)["seconds"]
            for name in teams
        }
        return in_turns(timers, rounds)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keras_fit", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=["tiny", "deep", "wide"], default=["tiny", "deep"])
    add("--rounds", type=int, default=ROUNDS, help="turns that each contender gets")
    add("--cpu-replicas", type=int, default=2, help="used where there is no accelerator")
    add("--peers", default=os.environ.get("REPLICAX_BENCH_PEERS"), help="as for benchmarks.run")
    add("--no-tensorflow", action="store_true")
    options = parser.parse_args()
    hardware = Hardware.found(options.cpu_replicas)
    if hardware.platform == "tpu":
        parser.error("Each contender needs a process of its own, and a TPU serves only one.")
    pythons = {name: sys.executable for name in LABELS if name != TENSORFLOW}
    if not options.no_tensorflow:
        pythons[TENSORFLOW] = python_with_peers(options.peers, hardware.platform)
    print("| Workload | Contender | ms per step | replicax's time over it |\n|---|---|---|---|")
    for workload in options.workloads:
        times = measure(workload, hardware, pythons, options.rounds)
        for name, each in times.items():
            median, low, high = (1e3 * each[key] / FIT_STEPS for key in ("median", "min", "max"))
            print(
                f"| {workload} | {LABELS[name]} | {median:.3g} ({low:.3g} to "
                f"{high:.3g}) | {ratio(times[OURS], each):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""The parts that compare two times, case by case. Each runs in a new process, which is this one."""

import dataclasses
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import Job
from benchmarks.network import UnavailableError
from benchmarks.processes import ROOT


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the command line tells a part's function."""

    platform: str
    replicas: int
    chosen_rounds: int | None = None
    chosen_workloads: list[str] | None = None
    earlier: str | None = None  # A checkout of an earlier replicax.

    @property
    def job(self):
        return Job(self.platform, self.replicas, [""])

    def rounds(self, default):
        return self.chosen_rounds or default

    def workloads(self, default):
        return self.chosen_workloads or default


@dataclasses.dataclass(frozen=True)
class Comparison:
    function: str  # It takes `Settings`, and gives a `timing.comparison` for each case.
    title: str
    ours: str = "replicax"
    theirs: str = "Baseline"
    needs_earlier: bool = False

    def measure(self, options, hardware):
        """Yields the name and the figures of each case."""
        if self.needs_earlier and not options.earlier:
            raise UnavailableError("it needs --earlier, a checkout of an earlier version")
        settings = Settings(
            hardware.platform, hardware.replicas, options.rounds, options.workloads, options.earlier
        )
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "figures.json")
            arguments = self.function, json.dumps(vars(settings)), output
            subprocess.run([sys.executable, "-m", __name__, *arguments], cwd=ROOT, check=True)
            yield from json.loads(output.read_text()).items()


COMPARISONS = {
    "global_view": Comparison("global_view:steps", "Global view", "`strategy.jit`", "Peer"),
    "empty_run": Comparison("calls:empty_run", "Empty `run` and `reduce`", theirs="Plain JAX"),
    "many_variables": Comparison(
        "calls:many_variables", "A training step", "A Variable for each array", "One Variable"
    ),
    "all_reduce": Comparison("calls:all_reduce", "All-reduce, per replica", theirs="`lax.psum`"),
    "run_steps": Comparison("calls:run_steps", "100 steps", "`run_steps`", "Python loop"),
    "import": Comparison("startup:imports", "Import", "replicax, after jax", "jax"),
    "first_step": Comparison("startup:first_step", "Time to the first step", theirs="Hand-written"),
    "short_batch": Comparison("startup:short_batch", "First call", "Short batch", "Even batch"),
    "metrics": Comparison("training_loop:metrics", "Three metrics", "With", "Without"),
    "inputs": Comparison("inputs:epochs", "A step in an epoch"),
    "earlier_inputs": Comparison(
        "inputs:against_earlier", "A batch of arrays", theirs="Earlier", needs_earlier=True
    ),
    "hosts": Comparison("hosts:costs", "Two hosts", "First", "Second"),
    "coordination": Comparison("coordination:beside_jax", "Between two hosts", theirs="JAX alone"),
    "side_channel": Comparison(
        "side_channel:busiest_host", "Side channel", "Processor time", "Budget"
    ),
    "lookups": Comparison(
        "coordinator:lookups", "A call on parameter servers", "10,000,000 rows", "10,000 rows"
    ),
}


if __name__ == "__main__":
    function, settings, output = sys.argv[1:]
    figures = pkgutil.resolve_name(f"{__package__}.{function}")(Settings(**json.loads(settings)))
    Path(output).write_text(json.dumps(figures))

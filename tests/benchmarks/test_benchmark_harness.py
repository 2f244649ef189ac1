"""The benchmark runs, and notices a contender that does other work. No time is judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.slow
def test_it_writes_tables_json_and_a_plot(tmp_path):
    options = "--parts one_process two_processes --workloads tiny --rounds 1"
    options += " --contenders replicax shard_map_allocator"
    command = [sys.executable, "-m", "benchmarks.run", "--output", tmp_path, *options.split()]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    losses = [
        figures["loss"]
        for part in ("one_process", "two_processes")
        for figures in results[part]["tiny"].values()
    ]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)
    assert (tmp_path / "results.md").read_text().count("hand-written JAX") == 2
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("loss", "message"), [(5.1, "differ"), (9.0, "does not learn"), (float("nan"), "not learn")]
)
def test_another_loss_is_refused(loss, message):
    from benchmarks.steps import require_same_loss

    first = {name: {"loss": 9.0} for name in ("replicax", "pmap")}
    with pytest.raises(RuntimeError, match=message):
        require_same_loss(first, {"replicax": {"loss": 5.0}, "pmap": {"loss": loss}})

"""The benchmark runs, and notices a contender that does other work. No time is judged here."""

import json
import re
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
    options += " --contenders replicax expert_sharded"
    command = [sys.executable, "-m", "benchmarks.run", "--output", tmp_path, *options.split()]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    losses = [
        figures["loss"]
        for part in ("one_process", "two_processes")
        for figures in results[part]["tiny"].values()
    ]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)
    assert (tmp_path / "results.md").read_text().count("expert JAX, sharded update") == 2
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("loss", "message"), [(5.1, "differ"), (9.0, "does not learn"), (float("nan"), "not learn")]
)
def test_another_loss_is_refused(loss, message):
    from benchmarks.steps import require_same_loss

    first = {name: {"loss": 9.0} for name in ("replicax", "pmap")}
    with pytest.raises(RuntimeError, match=message):
        require_same_loss(first, {"replicax": {"loss": 5.0}, "pmap": {"loss": loss}})


def results_on_the_link(**rounds):
    from benchmarks.timing import summary

    figures = {name: {"seconds": summary(x), "workload": "wide"} for name, x in rounds.items()}
    return {"link_1": {"wide": figures}}


def test_a_target_is_judged_by_the_rounds_ratios_to_the_faster_peer():
    from benchmarks.report import tables

    # The ratios to `ddp_compiled` are 2, 1.25 and 0.5, though the medians are equal.
    times = {"replicax": [2, 5, 4], "ddp": [9, 9, 9], "ddp_compiled": [1, 4, 8]}
    found = tables(results_on_the_link(**times, compute_alone=[1, 1, 1], all_reduce=[2, 2, 2]))
    assert "| wide | **1.25** (0.88 to 1.62) | 1.00, **missed** |" in found["targets"]
    assert "the longer of those two | **2.00** (1.50 to 2.25) |" in found["link_1"]
    close = results_on_the_link(replicax=[1.003], ddp=[1], ddp_compiled=[2])
    assert "**missed** at 1.003" in tables(close)["targets"]
    assert "met" in tables(results_on_the_link(replicax=[1], ddp=[1], ddp_compiled=[2]))["targets"]
    assert "targets" not in tables(results_on_the_link(replicax=[1], ddp=[2]))


def test_only_the_measured_tables_of_a_page_are_replaced():
    from benchmarks.report import tables, with_tables

    results = results_on_the_link(replicax=[1], ddp=[2])
    page = (
        "<!-- table: link_1 -->\n\n{}\n| A table by hand |\n\n<!-- table: keras -->\n\n| Old |\n\n"
    )
    new = with_tables(page.format("| Old |\n| --- |\n"), results)
    assert new == page.format(tables(results)["link_1"])
    assert with_tables(new, results) == new


def test_without_root_the_link_is_skipped_with_the_reason(monkeypatch, tmp_path, capsys):
    from benchmarks import run

    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(run.Hardware, "found", lambda count: run.Hardware("cpu", count, "cpu"))
    options = ["--parts", "link_1", "--contenders", "replicax", "--output", str(tmp_path)]
    assert run.main(options) == 0
    assert "Skipped link_1: it needs root" in capsys.readouterr().out


def test_the_manual_has_a_table_for_each_part():
    from benchmarks.run import PARTS

    page = (ROOT / "docs" / "performance.md").read_text()
    assert sorted(re.findall(r"<!-- table: (\w+) -->\n\n\|", page)) == sorted(["targets", *PARTS])

"""`replicax doctor --full` on two hosts whose devices alternate in the mesh."""

import re

import jax
import pytest

from replicax.cli import self_test

pytestmark = pytest.mark.slow


def test_all_checks_pass_and_leave_nothing_behind(interleaved_hosts, tmp_path):
    def work(strategy):
        lines = []
        return self_test.run_checks(strategy, str(tmp_path), lambda *x: lines.append(x)), lines

    for passed, lines in interleaved_hosts(work):
        assert passed, lines
        assert sum(text.startswith("ok") for _, text in lines) == 11
        assert "GB/s" in dict(lines)["bandwidth"]
    assert not list(tmp_path.iterdir())


def test_every_host_learns_what_failed_on_which(two_hosts):
    def work(strategy):
        lines, checks = [], self_test._checks
        self_test._checks = lambda *_: [("disk", lambda: str(1 / (1 - jax.process_index())))]
        try:
            return self_test.run_checks(strategy, None, lambda *x: lines.append(x)), dict(lines)
        finally:
            self_test._checks = checks

    for passed, lines in two_hosts(work):
        assert not passed
        assert lines["disk"].startswith("FAILED on host 1 (")
        assert "ZeroDivisionError" in lines["disk"]


def test_a_host_that_fails_ahead_of_a_collective_shows_its_own_error(start_tasks):
    script = """
    from replicax.cli import self_test
    from replicax.multihost import watchdog
    watchdog._DEADLOCK_SECONDS = 0
    strategy = rx.MultiWorkerMirroredStrategy()
    self_test._checks = lambda *_: [("step", lambda: strategy.run(abs, args=(1 / (1 - index),)))]
    self_test.run_checks(strategy, None, print)
    """
    status, output = start_tasks(script, {"worker": 2}).result(1)
    assert status != 0
    assert re.search(r"step FAILED on host 1 .*ZeroDivisionError", output), output

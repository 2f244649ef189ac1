"""Real processes that are killed, preempted or out of disk lose no checkpoint."""

import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import replicax as rx

PRELUDE = """
import os, random, resource, signal, sys, time
import numpy as np, replicax as rx
directory = sys.argv[1]
"""


def run(script, directory):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), str(directory)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def restored(directory, size):
    v = rx.Variable(np.zeros(size, np.float32))
    return rx.CheckpointManager(directory, {"v": v}).restore(), set(v.numpy().tolist())


@pytest.mark.slow
def test_sigkill_at_20_random_moments(tmp_path):
    done = run(
        """
        import replicax.checkpoints.restoring, replicax.checkpoints.saving  # Once, for all forks.

        def save_for_ever(report):
            rx.set_cpu_device_count(2)
            with rx.MirroredStrategy(variable_partitioner=rx.FixedShardsPartitioner(2)).scope():
                items = {name: rx.Variable(np.zeros(50_000, "f")) for name in "abc"}
            manager = rx.CheckpointManager(directory, items, max_to_keep=1)
            step = manager.restore() or 0
            assert all((v.numpy() == step).all() for v in items.values())
            while True:
                os.write(report, b"%d\\n" % step)
                step += 1
                for v in items.values():
                    v.assign(np.full(50_000, step, "f"))
                manager.save(step)
                manager.wait()

        rng, complete, cut_short = random.Random(0), 0, 0
        for _ in range(21):
            reading, writing = os.pipe()
            if not (child := os.fork()):
                save_for_ever(writing)
            os.close(writing)
            with open(reading) as reports:
                assert complete <= int(reports.readline()) <= complete + 1
                complete, began = int(reports.readline()), time.monotonic()
                complete = int(reports.readline())
                time.sleep(rng.uniform(0, 1.5) * (time.monotonic() - began))
                os.kill(child, signal.SIGKILL)
                complete = max([complete, *map(int, reports)])
            os.waitpid(child, 0)
            cut_short += any("tmp" in name for name in os.listdir(directory))
        print(cut_short, len(os.listdir(directory)))
        """,
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    cut_short, entries = map(int, done.stdout.split())
    assert cut_short >= 5 and entries <= 4  # With a draft, the token and a probe of renaming.


@pytest.mark.slow
def test_a_full_disk_raises_and_an_exit_waits_for_the_last_save(tmp_path):
    done = run(
        """
        v = rx.Variable(np.ones(100_000, "f"))
        manager = rx.CheckpointManager(directory, {"v": v}, max_to_keep=1)
        manager.save(1)
        manager.wait()
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        for room in (0, 10_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
            try:
                manager.save(2)
                manager.wait()
            except OSError as error:
                print(os.listdir(directory), error)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        assert manager.restore() == 1
        v.assign_add(v.value)
        manager.save(2)
        """,
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    failures = done.stdout.splitlines()
    assert len(failures) == 2
    for line in failures:
        assert line.startswith("['1'] Step 2 could not be saved") and "too large" in line
    assert restored(tmp_path, 100_000) == (2, {2.0})


@pytest.mark.slow
def test_sigterm_saves_the_step_and_ends_the_loop(tmp_path):
    done = run(
        """
        v = rx.Variable(np.zeros(2, "f"))
        manager = rx.CheckpointManager(directory, {"v": v})
        for step in range(1, 10):
            v.assign(np.full(2, step))
            if step in (1, 4):
                os.kill(os.getpid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGTERM)
            if step == 4:
                manager.save(step)
            if manager.save_if_preempted(step):
                print(sorted(os.listdir(directory)))
        del manager
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGTERM)
        print("not ended")
        """,
        tmp_path,
    )
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "['1']\n['1', '4']\n"), done.stderr
    assert restored(tmp_path, 2) == (4, {4.0})


@pytest.mark.slow
@pytest.mark.parametrize("polls", [False, True])
def test_a_script_that_does_not_answer_can_still_be_ended(tmp_path, polls):
    done = run(
        f"""
        from replicax.checkpoints import preemption
        preemption._GRACE_SECONDS = 0.2
        manager = rx.CheckpointManager(directory, {{"v": rx.Variable(0)}})
        if {polls}:
            manager.save_if_preempted(0)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)
        print("alive", flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)
        """,
        tmp_path,
    )
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "alive\n"), done.stderr


def test_a_handler_that_was_there_is_still_called(tmp_path):
    calls = []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append("mine"))
    try:
        manager = rx.CheckpointManager(tmp_path, {"v": rx.Variable(0)})
        assert not manager.save_if_preempted(1)
        signal.raise_signal(signal.SIGTERM)
        assert (manager.save_if_preempted(2), manager.all_steps(), calls) == (True, [2], ["mine"])
    finally:
        signal.signal(signal.SIGTERM, before)

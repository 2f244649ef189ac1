"""A job that loses a worker and is restarted ends with the bits of an undisturbed one."""

import functools
import os
import random
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import replicax as rx
from replicax.cli.main import main

pytestmark = pytest.mark.slow

STEPS = 24


def train(strategy, directory, kill_at=None):
    """The bits of all state, after steps that draw keys and whose batches do not divide."""
    rows = np.random.default_rng(0).normal(size=(STEPS, 7, 6)).astype("float32")
    with strategy.scope():
        w = rx.Variable(np.eye(6, dtype="float32"), partitioner=rx.FullyShardedPartitioner())
        optimizer, keys = rx.Optimizer(optax.adam(0.01), w), rx.KeyStream(1)
    batches = iter(strategy.distribute_dataset(rows))
    items = {"w": w, "optimizer": optimizer, "keys": keys, "data": batches}

    def step(x):
        noisy = x + jax.random.normal(keys.next(), (1, 6))
        loss = jax.grad(lambda w: rx.compute_average_loss(jnp.sum((noisy @ w - x) ** 2, axis=1)))
        optimizer.apply_gradients(loss(w.value))

    with rx.CheckpointManager(directory, items, max_to_keep=2) as manager:
        start = manager.restore() or 0
        for number, batch in enumerate(batches, start + 1):
            strategy.run(step, args=(batch,))
            if number == kill_at and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if number % 5 == 0:
                manager.save(number)
    return start, [x.tobytes().hex() for x in jax.tree.leaves((w.numpy(), optimizer.state.numpy()))]


def test_a_killed_worker_changes_no_bit(two_hosts, tmp_path, capsys):
    (_, expected), _ = two_hosts(functools.partial(train, directory=tmp_path / "undisturbed"))
    # From 11 on, the save of step 5 is complete, and a later one may be under way.
    kill_at = random.Random(0).randrange(11, STEPS)
    (script := tmp_path / "train.py").write_text(f"""
import os, runpy, replicax as rx
strategy = rx.MultiWorkerMirroredStrategy()
kill_at = {kill_at} if os.environ["REPLICAX_RESTART_COUNT"] == "0" else None
start, bits = runpy.run_path({__file__!r})["train"](strategy, {str(tmp_path / "run")!r}, kill_at)
print("resumed", start > 0, bits)
""")
    options = ["--workers", "2", "--devices-per-worker", "2", "--max-restarts", "3"]
    status = main(["launch", *options, str(script)])
    out, err = capsys.readouterr()
    assert status == 0, err
    assert "worker 1 was killed by SIGKILL; restarting the job (1 of 3)" in err
    assert out.count(f"resumed True {expected}") == 2

"""The speed of distributed datasets. `python -m benchmarks.inputs` measures their memory."""

import contextlib
import gc
import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import replicax as rx
from benchmarks.contenders.with_replicax import strategy_for, training_step
from benchmarks.network import Loopback
from benchmarks.processes import Team
from benchmarks.timing import MANY_ROUNDS, ROUNDS, compare, timer_of
from benchmarks.workloads import MLP, WORKLOADS


def epoch_timer(strategy, step, batches_for, read_loss=False):
    """A timer of the steps in one epoch, on `batches_for(steps)`."""

    def timer(steps):
        start = time.perf_counter()
        for batch in batches_for(steps):
            loss = strategy.run(step, args=(batch,))
            if read_loss:
                loss.block_until_ready()
        loss.block_until_ready()
        return (time.perf_counter() - start) / steps

    timer(3)
    return timer


def _even_batches(strategy, rounds):
    step, batch = training_step(strategy, WORKLOADS["deep"]), WORKLOADS["deep"].batch()
    sharding = jax.NamedSharding(strategy.mesh, jax.P(strategy.axis_name))

    def by_hand(x):
        rows = x.reshape(strategy.num_replicas_in_sync, -1, x.shape[1])
        return rx.PerReplica.from_array(jax.device_put(rows, sharding), strategy)

    return compare(
        epoch_timer(strategy, step, lambda n: strategy.distribute_dataset([batch] * n)),
        epoch_timer(strategy, step, lambda n: map(by_hand, [batch] * n)),
        rounds=rounds,
        calls=100,
    )


def _slow_source(strategy, rounds):
    workload = MLP(layers=4, width=512, batch_size=128)
    step, batch = training_step(strategy, workload), workload.batch()
    placed = list(strategy.distribute_dataset([batch]))
    on_placed = epoch_timer(strategy, step, lambda n: placed * n, read_loss=True)
    step_seconds = on_placed(20)

    def alone(steps):
        nonlocal step_seconds  # It follows the machine's speed.
        step_seconds = on_placed(steps)
        return step_seconds

    def sleepy(steps):
        for _ in range(steps):
            time.sleep(step_seconds)
            yield batch

    fed = epoch_timer(
        strategy, step, lambda n: strategy.distribute_dataset(sleepy(n)), read_loss=True
    )
    return compare(fed, alone, 1.15, rounds=rounds, calls=60)


def epochs(settings):
    strategy, rounds = strategy_for(settings.job), settings.rounds(ROUNDS)
    return {
        "deep, over `jax.device_put` by hand": _even_batches(strategy, rounds),
        "a source as slow as the step, over the steps alone": _slow_source(strategy, rounds),
    }


def against_earlier(settings):
    """Reading batches with no step, here and in an earlier checkout."""
    trainer, figures = "with_replicax.batches_alone", {}
    with contextlib.ExitStack() as stack:
        teams = [
            stack.enter_context(Team(sys.executable, settings, Loopback(1), environment))
            for environment in ({}, {"PYTHONPATH": f"{settings.earlier}/src"})
        ]
        for name in settings.workloads(["deep", "wide"]):
            ours, theirs = (team.train(trainer, name, 50) for team in teams)
            if ours["loss"] != theirs["loss"] or ours["version"] == theirs["version"]:
                raise RuntimeError(f"Two checkouts must give the same batches: {ours}, {theirs}")
            timers = (team.timer(trainer, name) for team in teams)
            rounds = settings.rounds(MANY_ROUNDS)
            figures[name] = compare(*timers, 1.0, rounds=rounds, calls=200)
    return figures


def memory():
    """Resident memory from batch 10,000 to batch 110,000."""
    strategy = rx.MirroredStrategy()
    source = (np.full((64, 64), i, np.float32) for i in itertools.count())
    batches = iter(strategy.distribute_dataset(source))
    read = timer_of(lambda: strategy.run(jnp.sum, (next(batches),)), jax.block_until_ready)

    def resident_after(count):
        read(count)
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    before, after = resident_after(10_000), resident_after(100_000)
    print(f"memory over 100,000 batches of 16 kB: {before:.1f} MB to {after:.1f} MB")


if __name__ == "__main__":
    rx.set_cpu_device_count(2)
    memory()

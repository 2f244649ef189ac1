"""Speed and memory of distributed datasets and `run_steps`, on 2 replicas.

    python benchmarks/inputs.py [even] [compile] [overlap] [memory] [steps]

Each figure is a ratio within one run. Contenders are timed in turns, and medians are reported.
"""

import gc
import itertools
import statistics
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import replicax as rx

ROUNDS = 7


def training(strategy, layers, width):
    """A step of an MLP under Adam, and a function that waits for its writes."""
    rng = np.random.default_rng(0)
    shapes = [(width, width), (1, width)]
    start = [[rng.normal(size=s).astype("f") / width**0.5 for s in shapes] for _ in range(layers)]
    with strategy.scope():
        params = rx.Variable(start)
        optimizer = rx.Optimizer(optax.adam(1e-3), params)

    def step(x):
        def loss_of(layers):
            y = x
            for w, b in layers:
                y = jnp.tanh(y @ w + b)
            return rx.compute_average_loss(jnp.sum((y - x) ** 2, axis=1))

        loss, gradients = jax.value_and_grad(loss_of)(params.value)
        optimizer.apply_gradients(gradients)
        return loss

    return step


def batch_of(rows, width):
    return np.random.default_rng(1).normal(size=(rows, width)).astype("f")


def seconds(fn):
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def in_turns(**contenders):
    """Each contender's times, after a round to warm up."""
    rounds = [[seconds(fn) for fn in contenders.values()] for _ in range(ROUNDS + 1)]
    return dict(zip(contenders, zip(*rounds[1:])))


def report(what, numerators, denominators, target):
    ratios = [a / b for a, b in zip(numerators, denominators)]
    print(
        f"{what}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"target {target}; {1e3 * statistics.median(numerators):.1f} ms against "
        f"{1e3 * statistics.median(denominators):.1f} ms"
    )


def epoch(strategy, step, batches, read_loss=False):
    for batch in batches:
        loss = strategy.run(step, args=(batch,))
        if read_loss:
            loss.block_until_ready()
    loss.block_until_ready()


def even(strategy):
    """An epoch of even batches, against splitting each by hand with `jax.device_put`."""
    step, source = training(strategy, 48, 64), [batch_of(64, 64)] * 100
    sharding = jax.NamedSharding(strategy.mesh, jax.P(strategy.axis_name))

    def by_hand(x):
        return rx.PerReplica.from_array(jax.device_put(x.reshape(2, -1, 64), sharding), strategy)

    dataset = strategy.distribute_dataset(source)
    times = in_turns(
        ours=lambda: epoch(strategy, step, dataset),
        by_hand=lambda: epoch(strategy, step, map(by_hand, source)),
    )
    report("even batches / split by hand", times["ours"], times["by_hand"], "about 1")


def compile_time(strategy):
    """The first step on a short batch, against the first on an even one."""
    warnings.filterwarnings("ignore", "`step` has been traced")  # Here that is the point.
    for name, rows in (("uneven", 37), ("empty replica", 1)):
        short_times, even_times = [], []
        for _ in range(3):
            jax.clear_caches()
            for times, size in ((even_times, 64), (short_times, rows)):
                step = training(strategy, 12, 64)
                batches = list(strategy.distribute_dataset([batch_of(size, 64)]))
                times.append(seconds(lambda s=step, b=batches: epoch(strategy, s, b)))
        report(f"compiling, {name} / even", short_times, even_times, "at most 3")


def overlap(strategy):
    """An epoch from a source that sleeps as long as a step takes, against the steps alone."""
    step, x, count = training(strategy, 4, 512), batch_of(128, 512), 60
    placed = list(strategy.distribute_dataset([x])) * count
    step_time = [0.0]

    def alone():
        step_time[0] = seconds(lambda: epoch(strategy, step, placed, read_loss=True)) / count

    def sleepy():
        for _ in range(count):
            time.sleep(step_time[0])
            yield x

    alone()
    times = in_turns(
        alone=alone,
        fed=lambda: epoch(strategy, step, strategy.distribute_dataset(sleepy()), read_loss=True),
    )
    report("slow source / steps alone", times["fed"], times["alone"], "at most 1.15")


def memory(strategy):
    """Resident memory from batch 10,000 to batch 110,000."""
    source = (np.full((64, 64), i, np.float32) for i in itertools.count())
    batches = iter(strategy.distribute_dataset(source))

    def resident_after(count):
        epoch(strategy, jnp.sum, itertools.islice(batches, count))
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    before, after = resident_after(10_000), resident_after(100_000)
    print(f"memory over 100,000 batches of 16 kB: {before:.1f} MB to {after:.1f} MB")


def steps(strategy):
    """Steps per second on one layer of width 8, with 250 steps a call against one."""
    for each in (rx.MirroredStrategy(strategy.extended.worker_devices[:1]), strategy):
        compare_loops(each, count=2000)


def compare_loops(strategy, count):
    step = training(strategy, 1, 8)
    dataset = strategy.distribute_dataset([batch_of(8, 8)] * count)

    def summed(losses):
        for loss in losses:
            total = strategy.reduce("sum", loss, axis=None)
        total.block_until_ready()

    def together():
        batches = iter(dataset)
        summed(strategy.run_steps(step, batches, 250) for _ in range(count // 250))

    @jax.jit
    @jax.shard_map(mesh=strategy.mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def only_all_reduces(x):
        return jax.lax.fori_loop(0, count, lambda _, x: jax.lax.pmean(x, strategy.axis_name), x)

    times = in_turns(
        together=together,
        loop=lambda: summed(strategy.run(step, args=(batch,)) for batch in dataset),
        bare=lambda: epoch(strategy, step, dataset),
        floor=lambda: only_all_reduces(np.ones(8, "f")).block_until_ready(),
    )
    print(f"{count} steps on {strategy.num_replicas_in_sync} replicas:")
    report("  Python loop / run_steps", times["loop"], times["together"], "at least 5")
    report("  loop without reduce / run_steps", times["bare"], times["together"], "at least 5")
    if strategy.num_replicas_in_sync > 1:
        report("  run_steps / its all-reduces alone", times["together"], times["floor"], "near 1")


BENCHMARKS = {
    "even": even,
    "compile": compile_time,
    "overlap": overlap,
    "memory": memory,
    "steps": steps,
}

if __name__ == "__main__":
    rx.set_cpu_device_count(2)
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    print(f"JAX {jax.__version__} on 2 x {devices[0].device_kind}")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name](rx.MirroredStrategy(devices[:2]))

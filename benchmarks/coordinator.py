"""The cost of lookups, which `make bench` measures, and some figures with commands of their own.

    python -m benchmarks.coordinator calls     # beside TensorFlow, in this environment
    python -m benchmarks.coordinator memory
    python -m benchmarks.coordinator table

Each cluster has 2 workers and 1 server (2 for `table`), as processes that talk over 127.0.0.1.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import replicax as rx
from benchmarks.timing import ROUNDS, compare, ratio, timer_of
from replicax.cluster.address import free_addresses

LARGE = 1 << 20  # float32 elements in 4 MB.

TENSORFLOW_SERVER = """
import json, sys, tensorflow as tf
tf.distribute.Server(json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]), "grpc").join()
"""


def replicax_cases(resolver):
    strategy = rx.ParameterServerStrategy(resolver)
    with strategy.scope():
        scalar, large = rx.Variable(0.0), rx.Variable(jnp.ones(LARGE))

    def add_one():
        scalar.assign_add(1.0)

    def read_and_update():
        large.assign_sub(large.value * 1e-4)

    cases = {
        "empty": lambda: None,
        "scalar update": lambda: strategy.run(add_one),
        "4 MB update": lambda: strategy.run(read_and_update),
    }
    return rx.ClusterCoordinator(strategy), cases


@contextlib.contextmanager
def tensorflow_cases():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    *workers, ps = free_addresses(3)
    jobs = {"worker": workers, "ps": [ps]}
    servers = [
        subprocess.Popen([sys.executable, "-c", TENSORFLOW_SERVER, json.dumps(jobs), job, str(i)])
        for job, addresses in jobs.items()
        for i in range(len(addresses))
    ]
    try:
        import tensorflow as tf

        spec = tf.train.ClusterSpec(jobs)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        with strategy.scope():
            scalar, large = tf.Variable(0.0), tf.Variable(tf.ones(LARGE))

        def add_one():
            scalar.assign_add(1.0, read_value=False)

        def read_and_update():
            large.assign_sub(large * 1e-4, read_value=False)

        cases = {
            "empty": tf.function(lambda: None),
            "scalar update": tf.function(lambda: strategy.run(add_one)),
            "4 MB update": tf.function(lambda: strategy.run(read_and_update)),
        }
        yield tf.distribute.coordinator.ClusterCoordinator(strategy), cases
    finally:
        for server in servers:
            server.kill()


def call_timer(coordinator, fn):
    return timer_of(lambda: coordinator.schedule(fn), lambda _: coordinator.join(), warm_up=50)


def measure_calls(resolver):
    ours, our_cases = replicax_cases(resolver)
    with tensorflow_cases() as (theirs, their_cases):
        print_row("Calls per second", "replicax", "TensorFlow", "Ratio")
        for name, calls in [("empty", 300), ("scalar update", 200), ("4 MB update", 50)]:
            timers = call_timer(ours, our_cases[name]), call_timer(theirs, their_cases[name])
            found = compare(*timers, calls=calls)
            rates = (f"{1 / found[side]['median']:,.0f}" for side in ("ours", "theirs"))
            print_row(name, *rates, f"{ratio(found['theirs'], found['ours'])['median']:.2f}")


def lookups(settings):
    with rx.local_cluster(workers=2, ps=1) as resolver:
        return _lookups(resolver, settings.rounds(ROUNDS))


def _lookups(resolver, rounds):
    strategy = rx.ParameterServerStrategy(resolver, rx.FixedShardsPartitioner(2))
    coordinator = rx.ClusterCoordinator(strategy)
    generators = coordinator.create_per_worker_values(lambda index: np.random.default_rng(index))

    def cases(rows):
        with strategy.scope():
            table = rx.Variable(jax.nn.initializers.uniform(), shape=(rows, 16))
            optimizer = rx.Optimizer(optax.adagrad(0.1), table)

        def look_up(ids):
            return rx.embedding_lookup(table, ids).sum()

        def train(ids):
            optimizer.apply_gradients(rx.IndexedSlices(rx.embedding_lookup(table, ids), ids))

        def call(step):
            return call_timer(
                coordinator, lambda: strategy.run(step, (generators.integers(rows, size=1000),))
            )

        return {"look up 1,000 rows": call(look_up), "and train them": call(train)}

    small, large = cases(10_000), cases(10_000_000)
    return {name: compare(large[name], small[name], rounds=rounds, calls=200) for name in small}


def processes(resolver):
    jobs = resolver.cluster_spec().as_dict()
    pids = {f"{job} {i}": resolver.pid(job, i) for job in jobs for i in range(len(jobs[job]))}
    return {"coordinator": psutil.Process()} | {n: psutil.Process(p) for n, p in pids.items()}


def megabytes(watched):
    return np.array([process.memory_info().rss / 1e6 for process in watched.values()])


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_memory(resolver):
    coordinator, cases = replicax_cases(resolver)
    watched, call = processes(resolver), call_timer(coordinator, cases["scalar update"])
    print_row("MB after", *watched)
    for done in range(10_000, 50_001, 10_000):
        call(10_000)
        print_row(f"{done:,} calls", *(f"{size:.1f}" for size in megabytes(watched)))


def measure_table(resolver):
    """The most that each process grows while a 1,024 MB table is made, saved and restored."""
    strategy = rx.ParameterServerStrategy(resolver, rx.FixedShardsPartitioner(2))
    watched = processes(resolver)

    def stages(rows):
        with strategy.scope():
            table = rx.Variable(jax.nn.initializers.uniform(), shape=(rows, 16))
        yield "initialise"
        with tempfile.TemporaryDirectory() as folder:
            manager = rx.CheckpointManager(folder, {"table": table})
            manager.save(1)
            manager.wait()
            yield "save"
            manager.restore()
            yield "restore"

    list(stages(100))  # Imports and compiles.
    print_row("Peak growth in MB", *watched)
    before, remaining = megabytes(watched), stages(16_000_000)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        while True:
            stage, peak = pool.submit(next, remaining, None), megabytes(watched)
            while not concurrent.futures.wait([stage], timeout=0.01).done:
                peak = np.maximum(peak, megabytes(watched))
            if stage.result() is None:
                return
            print_row(stage.result(), *(f"{size:.0f}" for size in peak - before))


if __name__ == "__main__":
    measures = {
        "calls": measure_calls,
        "memory": measure_memory,
        "table": measure_table,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=measures)
    name = parser.parse_args().measure
    with rx.local_cluster(workers=2, ps=2 if name == "table" else 1) as resolver:
        measures[name](resolver)

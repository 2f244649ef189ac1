"""What many hosts cost: 2 processes with one CPU device each, over gloo on 127.0.0.1.

    python -m benchmarks.hosts [step] [inputs] [tracing]

Each figure is a ratio within one run. Contenders are timed in turns, in the same two processes.
"""

import functools
import gc
import statistics
import sys
import threading
import time
import timeit

import jax

import replicax as rx
from benchmarks.contenders import Job, with_jax
from benchmarks.contenders.jax_model import ADAM, example_losses
from benchmarks.contenders.with_replicax import training_step
from benchmarks.timing import timer_of
from benchmarks.workloads import WORKLOADS
from replicax.tracing.arguments import Arguments

ROUNDS = 41
STEPS = {"deep": 15, "wide": 3}  # In a round. Both processes must take the same number.


def samples_in_turns(timers, calls, rounds=ROUNDS):
    samples, order = {name: [] for name in timers}, list(timers)
    for _ in range(rounds):
        for name in order:
            samples[name].append(timers[name](calls))
        order.reverse()
    return samples


def report(what, numerators, denominators, target="none"):
    ratios = [a / b for a, b in zip(numerators, denominators)]
    low, middle, high = statistics.quantiles(ratios)
    times = [f"{1e3 * statistics.median(each):.3g} ms" for each in (numerators, denominators)]
    print(
        f"{what}: {middle:.3g} (quartiles {low:.3g} and {high:.3g}), "
        f"target {target}; {' against '.join(times)}"
    )


def time_steps():
    strategy = rx.MultiWorkerMirroredStrategy()
    hosts = strategy._replicas.hosts
    job = Job("cpu", 2, ["", ""], hosts.index)
    return {name: _time_step(strategy, hosts, job, name) for name in STEPS}


def _time_step(strategy, hosts, job, name):
    workload = WORKLOADS[name]
    step, by_hand = training_step(strategy, workload), with_jax.shard_map(workload, job)
    (batch,) = strategy.distribute_dataset([workload.batch()])
    ours = timer_of(lambda: strategy.reduce("sum", strategy.run(step, (batch,))), float)

    def unchecked(calls):
        hosts.announce = lambda *_: None
        try:
            return ours(calls)
        finally:
            del hosts.announce

    def checks(_):
        """The two checks of a step on their own, since they are below the noise of the whole."""
        return (
            timeit.timeit(lambda: (hosts.announce("run"), hosts.announce("reduce")), number=999)
            / 999
        )

    timers = {"ours": ours, "unchecked": unchecked, "checks": checks}
    timers["by hand"] = timer_of(by_hand.step, by_hand.finish)
    started, used = time.perf_counter(), watchdog_seconds()
    samples = samples_in_turns(timers, STEPS[name])
    return samples | {"watchdog": (watchdog_seconds() - used) / (time.perf_counter() - started)}


def watchdog_seconds():
    """The processor time of the threads that report to the chief and watch the hosts."""
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("replicax-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def step():
    """The training loop, against hand-written JAX and against itself without the checks."""
    for name, times in rx.launch(time_steps, workers=2)[0].items():
        report(f"{name}, replicax / hand-written", times["ours"], times["by hand"], "at most 1.10")
        report(f"{name}, checks on / off", times["ours"], times["unchecked"], "at most 1.02")
        report(f"{name}, checks alone / step", times["checks"], times["ours"], "at most 0.02")
        print(f"{name}, the chief's watchdog threads use {times['watchdog']:.2%} of a core")


def time_inputs():
    strategy, workload = rx.MultiWorkerMirroredStrategy(), WORKLOADS["deep"]
    step, rows = training_step(strategy, workload), workload.batch()[:32]

    def timer(options, calls):
        dataset = strategy.distribute_datasets_from_function(lambda _: [rows] * calls, options)
        start = time.perf_counter()
        for batch in dataset:
            loss = strategy.reduce("sum", strategy.run(step, (batch,)))
        loss.block_until_ready()
        return (time.perf_counter() - start) / calls

    timer(None, 3)
    even = rx.InputOptions(even_batches=True)
    timers = {"agreed": functools.partial(timer, None), "declared": functools.partial(timer, even)}
    return samples_in_turns(timers, 40)


def inputs():
    """An epoch in which hosts agree on each step's shapes, against one declared to be even."""
    times = rx.launch(time_inputs, workers=2)[0]
    report("deep, shapes agreed / declared even", times["agreed"], times["declared"], "about 1")


def time_tracing():
    workload = WORKLOADS["deep"]

    def timer(replicas, _):
        strategy = rx.MirroredStrategy(jax.devices()[:replicas])
        with strategy.scope():
            params = rx.Variable(jax.eval_shape(workload.weights))
            optimizer = rx.Optimizer(ADAM, params)

        def step(batch):
            loss = jax.grad(lambda p: rx.compute_average_loss(example_losses(workload, p, batch)))
            optimizer.apply_gradients(loss(params.value))

        (batch,) = strategy.distribute_dataset([workload.batch()[:4].repeat(replicas, axis=0)])
        jax.clear_caches()
        gc.collect()  # Or one contender pays for the other's garbage.
        start = time.perf_counter()
        strategy._program(step, Arguments((batch,), None)).lower()
        return time.perf_counter() - start

    return samples_in_turns({count: functools.partial(timer, count) for count in (8, 256)}, 1, 9)


def tracing():
    """From the step's Python code to the program that the compiler gets."""
    (times,) = rx.launch(time_tracing, workers=1, devices_per_worker=256)
    report("deep, tracing for 256 / 8 replicas", times[256], times[8], "about 1")


BENCHMARKS = {"step": step, "inputs": inputs, "tracing": tracing}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()

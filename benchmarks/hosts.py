"""What many hosts cost: 2 processes with one CPU device each, over gloo on 127.0.0.1."""

import functools
import gc
import threading
import time
import timeit

import jax

import replicax as rx
from benchmarks.contenders.jax_model import ADAM, example_losses
from benchmarks.contenders.with_replicax import training_step
from benchmarks.inputs import epoch_timer
from benchmarks.timing import MANY_ROUNDS, ROUNDS, compare, timer_of
from benchmarks.workloads import WORKLOADS
from replicax.tracing.arguments import Arguments

DEEP = WORKLOADS["deep"]  # Its step is the shortest, so it shows these costs best.


def costs(settings):
    on_hosts = functools.partial(_on_two_hosts, settings.rounds(MANY_ROUNDS))
    tracing = functools.partial(_tracing, settings.rounds(ROUNDS))
    return (
        rx.launch(on_hosts, workers=2)[0] | rx.launch(tracing, workers=1, devices_per_worker=256)[0]
    )


def _on_two_hosts(rounds):
    strategy = rx.MultiWorkerMirroredStrategy()
    step = training_step(strategy, DEEP)
    return _checks(strategy, step, rounds) | _shapes(strategy, step, rounds)


def _checks(strategy, step, rounds):
    hosts = strategy._replicas.hosts
    (batch,) = strategy.distribute_dataset([DEEP.batch()])
    checked = timer_of(lambda: strategy.reduce("sum", strategy.run(step, (batch,))), float)

    def unchecked(calls):
        hosts.announce = lambda *_: None
        try:
            return checked(calls)
        finally:
            del hosts.announce

    def checks_alone(_):
        """The two checks of a step on their own, since they are below the noise of the whole."""
        both = timeit.timeit(lambda: (hosts.announce("run"), hosts.announce("reduce")), number=999)
        return both / 999

    def watchdog(calls):
        before = _watchdog_seconds()
        checked(10 * calls)  # It wakes only a few times a second.
        return (_watchdog_seconds() - before) / (10 * calls)

    few = min(rounds, ROUNDS)
    return {
        "a step, checks on / off": compare(checked, unchecked, rounds=rounds, calls=15),
        "the checks alone / a step": compare(checks_alone, checked, 0.02, rounds=few, calls=15),
        "the chief's watchdog / a step": compare(watchdog, checked, rounds=few, calls=15),
    }


def _watchdog_seconds():
    """The processor time of the threads that report to the chief and watch the hosts."""
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("replicax-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def _shapes(strategy, step, rounds):
    rows = DEEP.batch()[: DEEP.batch_size // 2]

    def timer(options):
        def batches(count):
            return strategy.distribute_datasets_from_function(lambda _: [rows] * count, options)

        return epoch_timer(strategy, step, batches)

    timers = timer(None), timer(rx.InputOptions(even_batches=True))
    return {"shapes agreed / `even_batches=True`": compare(*timers, rounds=rounds, calls=40)}


def _tracing(rounds):
    """From the step's Python code to the program that the compiler gets."""

    def timer(replicas, _):
        strategy = rx.MirroredStrategy(jax.devices()[:replicas])
        with strategy.scope():
            params = rx.Variable(jax.eval_shape(DEEP.weights))
            optimizer = rx.Optimizer(ADAM, params)

        def step(batch):
            loss = jax.grad(lambda p: rx.compute_average_loss(example_losses(DEEP, p, batch)))
            optimizer.apply_gradients(loss(params.value))

        (batch,) = strategy.distribute_dataset([DEEP.batch()[:4].repeat(replicas, axis=0)])
        jax.clear_caches()
        gc.collect()  # Or one contender pays for the other's garbage.
        start = time.perf_counter()
        strategy._program(step, Arguments((batch,), None)).lower()
        return time.perf_counter() - start

    timers = (functools.partial(timer, count) for count in (256, 8))
    return {"tracing for 256 / 8 replicas": compare(*timers, rounds=rounds, calls=1)}

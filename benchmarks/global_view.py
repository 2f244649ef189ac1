"""`strategy.jit` beside hand-annotated `jit` and `nnx.jit`, in one process."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.contenders.jax_model import ADAM, one_device_step
from benchmarks.contenders.with_replicax import strategy_for
from benchmarks.timing import MANY_ROUNDS, compare, timer_of
from benchmarks.workloads import MODELS, WORKLOADS


def functional_steps(strategy, workload):
    """The same step twice. By hand, its arguments and results carry their shardings."""
    step = one_device_step(workload)

    def running(compiled, batch):
        state = strategy.place((workload.weights(), ADAM.init(workload.weights())))

        def run():
            nonlocal state
            state, loss = compiled(state, batch)
            return loss

        return run

    whole, on_rows = (NamedSharding(strategy.mesh, s) for s in (P(), P(strategy.axis_name)))
    by_hand = jax.jit(step, in_shardings=(whole, on_rows), out_shardings=whole, donate_argnums=0)
    return (
        running(
            strategy.jit(step, donate_argnums=0), *strategy.distribute_dataset([workload.batch()])
        ),
        running(by_hand, jax.device_put(workload.batch(), on_rows)),
    )


def nnx_steps(strategy, workload):
    def make():
        rngs, width = nnx.Rngs(0), workload.width
        pairs = ((nnx.Linear(width, width, rngs=rngs), jnp.tanh) for _ in range(workload.layers))
        model = nnx.Sequential(*(layer for pair in pairs for layer in pair))
        return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)

    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: ((m(x) - x) ** 2).sum(1).mean())(model)
        optimizer.update(model, grads)
        return loss

    (ours,) = strategy.distribute_dataset([workload.batch()])
    theirs = jax.device_put(workload.batch(), NamedSharding(strategy.mesh, P(strategy.axis_name)))
    return (
        functools.partial(strategy.jit(step), *strategy.place(make()), ours),
        functools.partial(nnx.jit(step), *strategy.place(make()), theirs),
    )


def steps(settings):
    strategy, names = strategy_for(settings.job), settings.workloads(MODELS)

    def compared(make_runs, workload, bound):
        runs = make_runs(strategy, WORKLOADS[workload])
        np.testing.assert_allclose(*([run() for _ in range(3)][-1] for run in runs), rtol=1e-3)
        timers = (timer_of(run, jax.block_until_ready) for run in runs)
        return compare(*timers, bound, rounds=settings.rounds(MANY_ROUNDS), round_seconds=0.1)

    figures = {
        f"{name}, beside `jax.jit`": compared(functional_steps, name, 1.03) for name in names
    }
    if "deep" in names:
        figures["deep, beside `nnx.jit`"] = compared(nnx_steps, "deep", 1.0)
    return figures

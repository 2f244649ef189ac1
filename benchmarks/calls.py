"""What a call costs beside plain JAX."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import replicax as rx
from benchmarks.contenders.jax_model import ADAM, example_losses
from benchmarks.contenders.with_jax import paced
from benchmarks.contenders.with_replicax import strategy_for, training_step
from benchmarks.timing import MANY_ROUNDS, compare, timer_of
from benchmarks.workloads import WORKLOADS

STEPS_IN_ONE_CALL = 100


def _compared(settings, ours, theirs, bound=None):
    warnings.filterwarnings("ignore", ".*new function object")  # Each case has a step of its own.
    timers = (timer_of(fn, jax.block_until_ready) for fn in (ours, paced(theirs)))
    return compare(*timers, bound, rounds=settings.rounds(MANY_ROUNDS), round_seconds=0.02)


def _plain(strategy, fn, in_specs, out_specs, **options):
    mapped = jax.shard_map(
        fn, mesh=strategy.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(mapped, **options)


def _empty_call(settings, strategy, leaves, variable_count, writes):
    """A step that adds 1 to each leaf, or only reads them, and then a sum of its one result."""
    axis = strategy.axis_name
    values = [np.zeros(4, np.float32)] * leaves
    with strategy.scope():
        variables = [rx.Variable(values[i::variable_count]) for i in range(variable_count)]

    def step():
        if writes:
            for variable in variables:
                variable.assign([x + 1 for x in variable.value])
            return 1.0
        return jnp.concatenate([x for variable in variables for x in variable.value]).sum()

    def plain_step(state):
        if writes:
            return [x + 1 for x in state], jnp.ones(1)
        return None, jnp.concatenate(state).sum(keepdims=True)

    run = _plain(strategy, plain_step, P(), (P(), P(axis)), donate_argnums=(0,) * writes)
    reduce = _plain(strategy, lambda x: jax.lax.psum(x[0], axis), P(axis), P())
    state = [jax.device_put(x.copy(), jax.NamedSharding(strategy.mesh, P())) for x in values]

    def plain():
        nonlocal state
        new, result = run(state)
        state = new or state
        return reduce(result)

    return _compared(
        settings, lambda: strategy.reduce("sum", strategy.run(step), axis=None), plain, 1.2
    )


def empty_run(settings):
    strategy = strategy_for(settings.job)
    cases = {
        "1 leaf": (1, 1),
        "1,000 leaves in one Variable": (1000, 1),
        "1,000 Variables": (1000, 1000),
    }
    return {
        f"{name}, {'written' if writes else 'read'}": _empty_call(settings, strategy, *case, writes)
        for name, case in cases.items()
        for writes in (True, False)
    }


def many_variables(settings):
    """A training step with a Variable for each array, beside one with all in one Variable."""
    strategy, workload = strategy_for(settings.job), WORKLOADS["deep"]
    (batch,) = strategy.distribute_dataset([workload.batch()])
    with strategy.scope():
        params = jax.tree.map(rx.Variable, workload.weights())
        optimizer = rx.Optimizer(ADAM, params)

    def step(batch):
        def loss_fn(p):
            return rx.compute_average_loss(example_losses(workload, p, batch))

        loss, grads = jax.value_and_grad(loss_fn)(jax.tree.map(lambda x: x, params))
        optimizer.apply_gradients(grads)
        return loss

    timers = (
        timer_of(functools.partial(strategy.run, fn, (batch,)), jax.block_until_ready)
        for fn in (step, training_step(strategy, workload))
    )
    return {"deep": compare(*timers, rounds=settings.rounds(MANY_ROUNDS), round_seconds=0.05)}


def all_reduce(settings):
    strategy = strategy_for(settings.job)
    axis, count = strategy.axis_name, strategy.num_replicas_in_sync

    def step(x):
        return rx.get_replica_context().all_reduce("sum", x)

    def compared(size):
        x = rx.PerReplica.from_array(np.ones((count, size // 4), np.float32), strategy)
        plain = _plain(strategy, lambda x: jax.lax.psum(x, axis), P(axis), P(axis))
        return _compared(settings, lambda: strategy.run(step, (x,)), lambda: plain(x.array))

    sizes = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "8 MiB": 1 << 23, "64 MiB": 1 << 26}
    return {name: compared(size) for name, size in sizes.items()}


def run_steps(settings):
    """Both read the same distributed dataset. The times are for `STEPS_IN_ONE_CALL` steps."""
    strategy, workload = strategy_for(settings.job), WORKLOADS["tiny"]
    step = training_step(strategy, workload)
    first, second = (
        iter(strategy.distribute_dataset(itertools.repeat(workload.batch()))) for _ in range(2)
    )

    def loop():
        return [strategy.run(step, (next(second),)) for _ in range(STEPS_IN_ONE_CALL)][-1]

    return {
        "tiny": _compared(
            settings, lambda: strategy.run_steps(step, first, STEPS_IN_ONE_CALL), loop
        )
    }

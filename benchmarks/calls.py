"""What a call costs beside plain JAX. `python -m benchmarks.calls NAME PLATFORM REPLICAS`"""

import itertools
import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import replicax as rx
from benchmarks.contenders import Job
from benchmarks.contenders.with_jax import paced
from benchmarks.contenders.with_replicax import strategy_for, training_step
from benchmarks.timing import in_turns, timer_of
from benchmarks.workloads import WORKLOADS

STEPS_IN_ONE_CALL = 100


def _compared(ours, theirs):
    fns = {"replicax": ours, "baseline": paced(theirs)}
    timers = {name: timer_of(fn, jax.block_until_ready) for name, fn in fns.items()}
    return in_turns(timers, rounds=41, round_seconds=0.02)


def _plain(strategy, fn, in_specs, out_specs, **options):
    mapped = jax.shard_map(
        fn, mesh=strategy.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return jax.jit(mapped, **options)


def _empty_call(strategy, leaves, variable_count, writes):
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

    return _compared(lambda: strategy.reduce("sum", strategy.run(step), axis=None), plain)


def empty_run(strategy):
    cases = {
        "1 leaf": (1, 1),
        "1,000 leaves in one Variable": (1000, 1),
        "1,000 Variables": (1000, 1000),
    }
    return {
        f"{name}, {'written' if writes else 'read'}": _empty_call(strategy, *case, writes)
        for name, case in cases.items()
        for writes in (True, False)
    }


def all_reduce(strategy):
    axis, count = strategy.axis_name, strategy.num_replicas_in_sync

    def step(x):
        return rx.get_replica_context().all_reduce("sum", x)

    def compared(size):
        x = rx.PerReplica.from_array(np.ones((count, size // 4), np.float32), strategy)
        plain = _plain(strategy, lambda x: jax.lax.psum(x, axis), P(axis), P(axis))
        return _compared(lambda: strategy.run(step, (x,)), lambda: plain(x.array))

    return {str(size): compared(size) for size in (1 << 10, 1 << 15, 1 << 20, 1 << 23, 1 << 26)}


def run_steps(strategy):
    """Both read the same distributed dataset. The times are for `STEPS_IN_ONE_CALL` steps."""
    workload = WORKLOADS["tiny"]
    step = training_step(strategy, workload)
    first, second = (
        iter(strategy.distribute_dataset(itertools.repeat(workload.batch()))) for _ in range(2)
    )

    def loop():
        return [strategy.run(step, (next(second),)) for _ in range(STEPS_IN_ONE_CALL)][-1]

    return {"tiny": _compared(lambda: strategy.run_steps(step, first, STEPS_IN_ONE_CALL), loop)}


if __name__ == "__main__":
    name, platform, replicas = sys.argv[1:]
    warnings.filterwarnings("ignore", ".*new function object")  # Each case has a step of its own.
    measure = {fn.__name__: fn for fn in (empty_run, all_reduce, run_steps)}[name]
    print(json.dumps(measure(strategy_for(Job(platform, int(replicas), [""])))))

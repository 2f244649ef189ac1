"""`strategy.jit` beside hand-annotated `jit` and `nnx.jit`: `python -m benchmarks.global_view`."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import replicax as rx
from benchmarks.contenders.jax_model import ADAM, example_losses
from benchmarks.timing import ROUNDS, in_turns, ratio, timer_of
from benchmarks.workloads import WORKLOADS


def functional_steps(strategy, workload):
    """The same step twice. By hand, its arguments and results carry their shardings."""

    def step(state, batch):
        params, optimizer_state = state
        loss, grads = jax.value_and_grad(lambda p: example_losses(workload, p, batch).mean())(
            params
        )
        updates, optimizer_state = ADAM.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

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


CASES = {
    **{name: (functional_steps, name, "jit") for name in ("deep", "wide", "transformer")},
    "nnx": (nnx_steps, "deep", "nnx.jit"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    rx.set_cpu_device_count(2)
    strategy = rx.MirroredStrategy()
    print(
        "| Case | Peer | strategy.jit, ms | Peer, ms | Ratio (quartiles) |\n|---|---|---|---|---|"
    )
    for case in options.cases:
        steps, workload, peer = CASES[case]
        runs = steps(strategy, WORKLOADS[workload])
        np.testing.assert_allclose(*([run() for _ in range(3)][-1] for run in runs), rtol=1e-3)
        timers = {i: timer_of(run, jax.block_until_ready) for i, run in enumerate(runs)}
        ours, theirs = in_turns(timers, options.rounds).values()
        low, high = np.percentile(np.divide(ours["rounds"], theirs["rounds"]), [25, 75])
        times = " | ".join(f"{1e3 * each['median']:.3g}" for each in (ours, theirs))
        spread = f"{ratio(ours, theirs):.2f} ({low:.2f} to {high:.2f})"
        print(f"| {case} | {peer} | {times} | {spread} |", flush=True)


if __name__ == "__main__":
    main()

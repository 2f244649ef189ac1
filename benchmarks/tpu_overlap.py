"""How many bytes travel beside arithmetic, by the TPU compiler: `python -m benchmarks.tpu_overlap`.

It needs libtpu and no TPU. It counts what the compiled program may overlap, and times nothing.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import replicax as rx
from benchmarks.global_view_memory import ADAM, in_bfloat16, training_step
from replicax.explanation.arguments import program_on
from replicax.explanation.hlo import HloModule
from replicax.explanation.pods import replicas_for
from replicax.explanation.traffic import compiled_collectives

WIDTH, HIDDEN, ROWS = 1024, 2048, 1024  # Rows on each chip.
LAYERS = 4
ONE_LAYER = {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
# Whether the parameters are sharded, and their shapes.
MODELS = {
    "mirrored": (False, [ONE_LAYER] * LAYERS),
    "unrolled": (True, [ONE_LAYER] * LAYERS),
    "scanned": (True, {name: (LAYERS, *shape) for name, shape in ONE_LAYER.items()}),
}
ONE_CHIPS_ROWS = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.bfloat16)


def row_losses(params, x, on_rows=lambda x: x):
    """Residual MLP blocks in bfloat16. `on_rows` is an expert's annotation."""

    @jax.checkpoint
    def layer(x, shards):
        p = rx.unshard(in_bfloat16(shards))
        return on_rows(x + on_rows(jax.nn.gelu(x @ p["up"])) @ p["down"]), None

    if isinstance(params, list):
        x = functools.reduce(lambda x, p: layer(x, p)[0], params, x)
    else:
        x, _ = jax.lax.scan(layer, x, params)
    return (x.astype(jnp.float32) ** 2).mean(axis=1)


def with_run(strategy, types, pod):
    with strategy.scope():
        params = rx.Variable(types)
        optimizer = rx.Optimizer(ADAM, params)

    def step(x):
        loss = lambda shards: rx.compute_average_loss(row_losses(shards, x))  # noqa: E731
        optimizer.apply_gradients(jax.grad(loss)(params.local))

    return program_on(pod, strategy, step, [ONE_CHIPS_ROWS]).lower()


def with_jit(strategy, types, pod):
    step = strategy.jit(training_step(lambda p, x: row_losses(p, x).mean()), donate_argnums=(0, 1))
    state = strategy.place((types, jax.eval_shape(ADAM.init, types)))
    return program_on(pod, strategy, step, [*state, ONE_CHIPS_ROWS]).lower()


def by_hand(strategy, types, pod):
    """Plain `jax.jit`, with the same placement of the state and each activation annotated."""
    placing = rx.TPUStrategy(mesh=pod.mesh, variable_partitioner=strategy._variable_partitioner)
    state = placing.place((types, jax.eval_shape(ADAM.init, types)))
    rows, whole = NamedSharding(pod.mesh, P(pod.axis_name)), NamedSharding(pod.mesh, P())
    on_rows = functools.partial(jax.lax.with_sharding_constraint, shardings=rows)
    step = jax.jit(
        training_step(lambda p, x: row_losses(p, x, on_rows).mean()),
        donate_argnums=(0, 1),
        out_shardings=(*jax.tree.map(lambda x: x.sharding, state), whole),
    )
    return step.lower(*state, ONE_CHIPS_ROWS.update(shape=(pod.size * ROWS, WIDTH), sharding=rows))


CONTENDERS = {"run": with_run, "jit": with_jit, "annotated by hand": by_hand}


class AsynchronousPart(HloModule):
    """Only the collectives that have a start and an end, or are spread over a chain of fusions."""

    def executions(self):
        for execution in super().executions():
            each = execution.instruction
            if each.opcode.endswith("-start") or each.find(r'chain_id="(\d+)"'):
                yield execution


def megabytes(module, pod):
    return sum(x.bytes * x.count for x in compiled_collectives(module, pod)) / 1e6


def lowered(model, contender, topology):
    """The step, and the replicas that it is for."""
    is_sharded, shapes = MODELS[model]
    partitioner = rx.FullyShardedPartitioner() if is_sharded else None
    strategy = rx.MirroredStrategy(variable_partitioner=partitioner)
    types = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )
    pod = replicas_for(topology, None, strategy._replicas)
    return CONTENDERS[contender](strategy, types, pod), pod


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--topology", default="v5e:2x2")
    parser.add_argument("--option", action="append", default=[], help="XLA's NAME=VALUE, to try")
    arguments = parser.parse_args()
    options = dict(option.split("=", 1) for option in arguments.option)
    print("MB that travel asynchronously, of all that travel")
    print(f"| Parameters | {' | '.join(CONTENDERS)} |\n" + "|---" * (1 + len(CONTENDERS)) + "|")
    for model in arguments.models:
        cells = [model]
        for contender in CONTENDERS:
            step, pod = lowered(model, contender, arguments.topology)
            text = step.compile(options or None).as_text()
            beside, total = megabytes(AsynchronousPart(text), pod), megabytes(HloModule(text), pod)
            cells.append(f"{beside:.0f} of {total:.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Trains a random model on a random mesh, and compares all results with plain JAX's."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from fuzz import random_models
from fuzz.random_models import VOCABULARY, WIDTH, Inputs, State

import replicax as rx

CONSTANT = np.linspace(0.5, 1.2, WIDTH, dtype="f4")
# Every axis but "model" counts replicas.
MESHES = [
    *({"data": count} for count in (1, 2, 3, 4, 8)),
    {"data": 2, "more": 2},
    {"data": 2, "model": 2},
    {"data": 3, "model": 2},
    {"model": 4, "data": 2},
    {"data": 2, "more": 2, "model": 2},
]
PARTITIONERS = {
    "none": lambda: None,
    "2 shards": lambda: rx.FixedShardsPartitioner(2),
    "3 shards": lambda: rx.FixedShardsPartitioner(3),
    "fully sharded": rx.FullyShardedPartitioner,
}
# A large `eps` keeps the rounding of a gradient near zero from deciding an update.
OPTAX_LINKS = {
    "momentum": lambda: optax.trace(0.8, nesterov=True),
    "adam": lambda: optax.scale_by_adam(eps=0.1),
    "rms": lambda: optax.scale_by_rms(eps=0.1),
    "clip": lambda: optax.clip_by_global_norm(0.3),
    "block rms": lambda: optax.clip_by_block_rms(0.1),
    "decay": lambda: optax.add_decayed_weights(0.1, {"w": True, "b": False, "table": True}),
    "trust ratio": lambda: optax.scale_by_trust_ratio(eps=0.1),
    "factored": lambda: optax.scale_by_factored_rms(min_dim_size_to_factor=2, epsilon=0.01),
    "centralize": optax.centralize,
    "ema": lambda: optax.ema(0.5),
    "schedule": lambda: optax.scale_by_schedule(lambda count: 1 / (1 + count)),
    "every second": lambda: optax.MultiSteps(optax.identity(), 2).gradient_transformation(),
}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    view: str
    mesh: dict
    partitioner: str
    by_shard: bool  # Differentiates with respect to `.local`.
    shard_state: bool
    optax_links: tuple
    row_counts: tuple
    layers: tuple

    @classmethod
    def of(cls, seed):
        rng = np.random.default_rng(seed)

        def one_of(options):
            return list(options)[rng.integers(len(options))]

        view, mesh = one_of(["run", "run", "run", "jit"]), one_of(MESHES)
        replicas = math.prod(mesh.values()) // mesh.get("model", 1)
        rows = int(rng.integers(1, one_of([replicas, 3 * replicas]) + 1))
        by_shard = bool(rng.integers(2))
        return cls(
            seed,
            view,
            mesh,
            one_of(PARTITIONERS),
            by_shard,
            bool(rng.integers(2)),
            tuple(one_of(OPTAX_LINKS) for _ in range(rng.integers(3))),
            (one_of([rows, rows, rows, replicas]), rows),
            random_models.random_layers(rng, rng.integers(2, 5), 2, by_shard),
        )

    def transformation(self):
        return optax.chain(*(OPTAX_LINKS[name]() for name in self.optax_links), optax.sgd(0.2))

    def data(self):
        """The first weights, the first shared vector and the batches."""
        rng = np.random.default_rng([self.seed, 1])
        batches = [
            (rng.normal(size=(n, WIDTH)).astype("f4"), rng.integers(VOCABULARY, size=n, dtype="i4"))
            for n in self.row_counts
        ]
        return random_models.initial_params(rng), rng.normal(size=WIDTH).astype("f4"), batches

    def gradients(self, world, params, shared, batch):
        """The gradients, and then the loss and the last state."""

        def loss(params):
            first = State(batch[0], shared, jnp.zeros((), "f4"))
            state = random_models.apply(self.layers, world, Inputs(params, batch[1]), first)
            logits = state.rows @ world.whole(params["table"]).T
            total = world.average(jnp.sin(logits).sum(1)) + world.penalty(jnp.sin(state.shared))
            return total, (total, state)

        return jax.grad(loss, has_aux=True)(params)


class OneDevice:
    """The world of plain JAX."""

    whole = total = largest = gathered = staticmethod(lambda x: x)
    row_count = staticmethod(len)
    average = staticmethod(jnp.mean)
    penalty = staticmethod(jnp.sum)
    product_by_columns = staticmethod(jnp.matmul)

    def constant(self):
        return CONSTANT

    def count(self, tally, amount):
        return tally + amount

    def moments(self, x):
        return x.mean(0), x.var(0)


class Replicas:
    """The world of a replicax step, in either view."""

    whole = staticmethod(rx.unshard)
    average = staticmethod(rx.compute_average_loss)
    penalty = staticmethod(rx.scale_regularization_loss)

    def __init__(self, case):
        self._case, self._kept = case, rx.Variable(CONSTANT)
        self.tally = rx.Variable(0.0, aggregation="sum")

    def constant(self):
        return self._kept.value

    def count(self, tally, amount):
        self.tally.assign_add(amount)
        return tally

    def total(self, x):
        return rx.get_replica_context().all_reduce("sum", x)

    def row_count(self, x):
        return self.total(len(x))

    def largest(self, x):
        return rx.get_replica_context().all_reduce("max", x)

    def gathered(self, x):
        return rx.get_replica_context().all_gather(x, 0)

    def moments(self, x):
        return rx.get_replica_context().moments(x, 0)

    def product_by_columns(self, x, w):
        if "model" not in self._case.mesh:
            return x @ w
        columns = jax.P(None, "model")
        options = {"in_specs": (jax.P(), columns), "out_specs": columns, "axis_names": {"model"}}
        return jax.shard_map(jnp.matmul, **options)(x, w)


def on_one_device(case):
    transformation, (params, shared, batches) = case.transformation(), case.data()

    @jax.jit
    def step(params, optimizer_state, shared, batch):
        grads, (loss, state) = case.gradients(OneDevice(), params, shared, batch)
        updates, optimizer_state = transformation.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state, loss, state

    optimizer_state, steps, tally = jax.jit(transformation.init)(params), [], 0.0
    for batch in batches:
        params, optimizer_state, loss, state = step(params, optimizer_state, shared, batch)
        shared, tally = state.shared, tally + float(state.tally)
        steps.append({"loss": loss, "rows": state.rows})
    return {"steps": steps, "params": params, "shared": shared, "tally": tally}


def on_replicas(case):
    first, first_shared, batches = case.data()
    sizes = list(case.mesh.values())
    devices = np.array(jax.devices()[: math.prod(sizes)]).reshape(sizes)
    mesh = jax.sharding.Mesh(devices, tuple(case.mesh))
    axes = tuple(axis for axis in case.mesh if axis != "model")
    strategy = rx.MirroredStrategy(mesh=mesh, axis_name=axes if len(axes) > 1 else axes[0])
    if "model" in case.mesh:
        first["w"] = jax.device_put(first["w"], jax.NamedSharding(mesh, jax.P(None, "model")))
    with strategy.scope():
        params = rx.Variable(first, partitioner=PARTITIONERS[case.partitioner]())
        optimizer = rx.Optimizer(case.transformation(), params, shard_state=case.shard_state)
        shared, world = rx.Variable(first_shared), Replicas(case)

    def step(batch):
        weights = params.local if case.by_shard else params.value
        grads, (loss, state) = case.gradients(world, weights, shared.value, batch)
        optimizer.apply_gradients(grads)
        shared.assign(state.shared)
        return loss, state.rows

    def run(batch):
        loss, rows = strategy.run(step, (batch,))
        losses, parts = strategy.local_results(loss), strategy.local_results(rows)
        return sum(map(float, losses)), np.concatenate(parts)

    call = run if case.view == "run" else strategy.jit(step)
    steps = [dict(zip(("loss", "rows"), call(x))) for x in strategy.distribute_dataset(batches)]
    final = {"params": params, "shared": shared, "tally": world.tally}
    return {"steps": steps} | {name: variable.numpy() for name, variable in final.items()}


def check(case):
    """Raises unless replicax gives one device's losses, rows and Variables."""
    reference = on_one_device(case)
    if any(np.isnan(x).any() for x in jax.tree.leaves(reference)):
        # XLA may round a value in two ways. The gradient of `max` then finds no largest: 0 / 0.
        with jax.disable_jit():
            reference = on_one_device(case)
    wanted, tree = jax.tree.flatten_with_path(reference)
    for (path, want), got in zip(wanted, tree.flatten_up_to(on_replicas(case))):
        where = f"{jax.tree_util.keystr(path)} of {case}"
        tolerance = 1e-3 * max(1, np.abs(want).max())
        np.testing.assert_allclose(got, want, 0, tolerance, equal_nan=False, err_msg=where)

"""Data parallelism in plain JAX, as an expert would tune it for these devices.

Small arrays live in one flat vector, so they cost one buffer, one collective and one pass of Adam.
Large arrays keep their own buffers, since packing them would copy them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from benchmarks.contenders.jax_model import ADAM, example_losses
from benchmarks.contenders.with_jax import AXIS, mesh_for, put, trainer_of
from replicax.core.cpu_tuning import sched_batch_threads

LARGE_BYTES = 1 << 18
# XLA would merge all the collectives into one, which could start only after the backward pass.
_NO_COMBINER = {"xla_disable_hlo_passes": "cpu-all-reduce-combiner,all-reduce-combiner"}


class Packing:
    """Turns a tree into a vector of its small arrays and a list of its large ones, and back."""

    def __init__(self, tree, large_bytes):
        leaves, self._structure = jax.tree.flatten(tree)
        self._shapes = [x.shape for x in leaves]
        self._small = [i for i, x in enumerate(leaves) if x.nbytes < large_bytes]
        self._large = [i for i, x in enumerate(leaves) if x.nbytes >= large_bytes]
        self._sizes = [leaves[i].size for i in self._small]

    def pack(self, tree, xp=jnp):
        leaves = jax.tree.leaves(tree)
        small = xp.concatenate([leaves[i].ravel() for i in self._small])
        return small, [leaves[i] for i in self._large]

    def unpack(self, small, large):
        leaves = dict(zip(self._small + self._large, [*lax.split(small, self._sizes), *large]))
        shaped = [leaves[i].reshape(shape) for i, shape in enumerate(self._shapes)]
        return self._structure.unflatten(shaped)


def _expert(workload, job, shard):
    mesh = mesh_for(job, around_gloo=sched_batch_threads)
    packing = Packing(workload.weights(), LARGE_BYTES)

    def gathered(x):
        return lax.all_gather(x, AXIS, tiled=True)

    def scattered(x):
        if job.platform == "cpu" and job.processes > 1:  # Gloo's reduce-scatter is slower.
            parts = lax.all_to_all(x.reshape(mesh.size, -1, *x.shape[1:]), AXIS, 0, 0)
            return sum(parts[1:], parts[0])
        return lax.psum_scatter(x, AXIS, tiled=True)

    def step(state, batch):
        (small, large), optimizer_state = state
        whole = list(map(gathered, large)) if shard else large
        loss, grads = jax.value_and_grad(
            lambda p: example_losses(workload, p, batch).sum() / workload.batch_size
        )(packing.unpack(small, whole))
        small_grads, large_grads = packing.pack(grads)
        summed = lax.psum(jnp.append(small_grads, loss), AXIS)  # The loss travels with them.
        large_grads = [scattered(g) if shard else lax.psum(g, AXIS) for g in large_grads]
        updates, optimizer_state = ADAM.update((summed[:-1], large_grads), optimizer_state)
        small, large = optax.apply_updates((small, large), updates)
        return ((small, large), optimizer_state), summed[-1]

    params = packing.pack(workload.weights(), np)
    state = params, jax.tree.map(np.asarray, ADAM.init(params))
    specs = jax.tree.map(lambda x: P(AXIS) if shard and x.ndim > 1 else P(), state)
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=(specs, P(AXIS)), out_specs=(specs, P()), check_vma=False
    )
    options = _NO_COMBINER if job.platform == "cpu" else None
    return trainer_of(
        jax.jit(mapped, donate_argnums=0, compiler_options=options),
        jax.tree.map(lambda x, spec: put(mesh, spec, x), state, specs),
        put(mesh, P(AXIS), workload.batch()),
    )


def sharded_update(workload, job):
    """Each replica holds and updates its shard of the large arrays."""
    return _expert(workload, job, shard=True)


def whole_update(workload, job):
    """Each gradient is all-reduced as soon as it is ready, and every replica updates it all."""
    return _expert(workload, job, shard=False)

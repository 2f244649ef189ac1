"""Data parallelism in plain JAX, in the three ways that its documentation teaches."""

import itertools

import jax
import numpy as np
import optax
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.contenders import Trainer
from benchmarks.contenders.jax_model import ADAM, example_losses

AXIS = "replica"


def mesh_for(job):
    if job.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", job.replicas // job.processes)
    if job.processes > 1 and not jax.distributed.is_initialized():
        jax.distributed.initialize(
            job.addresses[0],
            job.processes,
            job.index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=job.addresses[0],
        )
        xla_bridge.register_backend_factory("cpu", _cpu_on_loopback, fail_quietly=False)
    return Mesh(np.array(jax.devices()), (AXIS,))


def _cpu_on_loopback():
    """JAX's own CPU client, except that gloo does not look up the host's name."""
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    return xla_bridge.make_cpu_client(gloo)


def _step(workload, combine):
    def step(state, batch):
        def loss_fn(p):
            return example_losses(workload, p, batch).sum() / workload.batch_size

        params, optimizer_state = state
        loss, grads = combine(jax.value_and_grad(loss_fn)(params))
        updates, optimizer_state = ADAM.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    return step


def _summed(tree):
    return jax.lax.psum(tree, AXIS)


def _mapped(step, mesh):
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=P(), check_vma=False)
    return jax.jit(mapped, donate_argnums=0)


def _put(mesh, spec, tree):
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def _inputs(workload, job, mesh):
    params = _put(mesh, P(), workload.weights())
    state = params, jax.jit(ADAM.init, out_shardings=NamedSharding(mesh, P()))(params)
    return state, _put(mesh, P(AXIS), job.own_rows(workload.batch()))


def paced(launch):
    """Before JAX 0.12, a long queue on CPU devices deadlocks. So this waits as replicax does."""
    if jax.__version_info__ >= (0, 12) or jax.default_backend() != "cpu":
        return launch
    if jax.local_device_count() == 1:
        return launch
    calls = itertools.count(1)
    return lambda: launch() if next(calls) % 8 else jax.block_until_ready(launch())


def _trainer(compiled, state, batch):
    def run():
        nonlocal state
        state, loss = compiled(state, batch)
        return loss

    def finish(loss):
        return float(np.ravel(loss.block_until_ready())[0])

    return Trainer(paced(run), finish, f"JAX {jax.__version__}")


def shard_map(workload, job):
    mesh = mesh_for(job)
    return _trainer(_mapped(_step(workload, _summed), mesh), *_inputs(workload, job, mesh))


def no_communication(workload, job):
    """`shard_map` less its `psum`: each replica trains its own copy on its own rows."""
    mesh = mesh_for(job)
    return _trainer(_mapped(_step(workload, lambda x: x), mesh), *_inputs(workload, job, mesh))


def auto_sharding(workload, job):
    mesh = mesh_for(job)
    step = _step(workload, lambda x: x)
    compiled = jax.jit(step, donate_argnums=0, out_shardings=NamedSharding(mesh, P()))
    return _trainer(compiled, *_inputs(workload, job, mesh))


def pmap(workload, job):
    count = mesh_for(job).size
    copies = jax.tree.map(lambda x: np.stack([x] * count), workload.weights())
    state = jax.pmap(lambda params: (params, ADAM.init(params)), AXIS)(copies)
    batch = jax.pmap(lambda x: x, AXIS)(np.stack(np.split(workload.batch(), count)))
    return _trainer(jax.pmap(_step(workload, _summed), AXIS, donate_argnums=0), state, batch)

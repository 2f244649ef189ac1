"""Data parallelism in plain JAX, in the three ways that its documentation teaches."""

import contextlib
import itertools

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.contenders import Trainer
from benchmarks.contenders.jax_model import ADAM, one_device_step

AXIS = "replica"


def mesh_for(job, around_gloo=contextlib.nullcontext):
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
        ip = job.addresses[job.index].rpartition(":")[0]
        xla_bridge.register_backend_factory(
            "cpu", lambda: _cpu_client_at(ip, around_gloo), fail_quietly=False
        )
    return Mesh(np.array(jax.devices()), (AXIS,))


def _cpu_client_at(ip, around_gloo):
    """JAX's own CPU client, except that gloo does not look up the host's name."""
    with around_gloo():
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=ip)
    return xla_bridge.make_cpu_client(gloo)


def _summed(tree):
    return jax.lax.psum(tree, AXIS)


def _mapped(step, mesh):
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=P(), check_vma=False)
    return jax.jit(mapped, donate_argnums=0)


def put(mesh, spec, tree):
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def _inputs(workload, mesh):
    params = put(mesh, P(), workload.weights())
    state = params, jax.jit(ADAM.init, out_shardings=NamedSharding(mesh, P()))(params)
    return state, put(mesh, P(AXIS), workload.batch())


def paced(launch):
    """Before JAX 0.12, a long queue on CPU devices deadlocks. So this waits as replicax does."""
    if jax.__version_info__ >= (0, 12) or jax.default_backend() != "cpu":
        return launch
    if jax.local_device_count() == 1:
        return launch
    calls = itertools.count(1)
    return lambda: launch() if next(calls) % 8 else jax.block_until_ready(launch())


def trainer_of(compiled, state, batch):
    def run():
        nonlocal state
        state, loss = compiled(state, batch)
        return loss

    def finish(loss):
        return float(np.ravel(loss.block_until_ready())[0])

    return Trainer(paced(run), finish, f"JAX {jax.__version__}")


def shard_map(workload, job):
    mesh = mesh_for(job)
    return trainer_of(_mapped(one_device_step(workload, _summed), mesh), *_inputs(workload, mesh))


def compute_alone(workload, job):
    """`shard_map` less its `psum`: each replica trains its own copy on its own rows."""
    mesh = mesh_for(job)
    return trainer_of(_mapped(one_device_step(workload), mesh), *_inputs(workload, mesh))


def bare_all_reduce(workload, job):
    """One `psum` of as many numbers as the gradients have, and nothing else."""
    mesh = mesh_for(job)
    size = sum(x.size for x in jax.tree.leaves(workload.weights()))

    def step(gradients, _):
        total = _summed(gradients)
        return total, total[0]

    return trainer_of(_mapped(step, mesh), put(mesh, P(), np.zeros(size, np.float32)), None)


def auto_sharding(workload, job):
    mesh = mesh_for(job)
    step = one_device_step(workload)
    compiled = jax.jit(step, donate_argnums=0, out_shardings=NamedSharding(mesh, P()))
    return trainer_of(compiled, *_inputs(workload, mesh))


def pmap(workload, job):
    count = mesh_for(job).size
    copies = jax.tree.map(lambda x: np.stack([x] * count), workload.weights())
    state = jax.pmap(lambda params: (params, ADAM.init(params)), AXIS)(copies)
    batch = jax.pmap(lambda x: x, AXIS)(np.stack(np.split(workload.batch(), count)))
    return trainer_of(
        jax.pmap(one_device_step(workload, _summed), AXIS, donate_argnums=0), state, batch
    )

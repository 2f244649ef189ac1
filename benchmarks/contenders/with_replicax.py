"""replicax with its default settings, in the loop that the README shows."""

import itertools
import json
import os

import jax

import replicax as rx
from benchmarks.contenders import Trainer
from benchmarks.contenders.jax_model import ADAM, example_losses, one_device_step


def strategy_for(job, **options):
    if job.platform == "cpu":
        rx.set_cpu_device_count(job.replicas // job.processes)
    if job.processes == 1:
        return rx.MirroredStrategy(**options)
    task = {"type": "worker", "index": job.index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": job.addresses}, "task": task})
    return rx.MultiWorkerMirroredStrategy(**options)


def training_step(strategy, workload, **optimizer_options):
    with strategy.scope():
        params = rx.Variable(workload.weights())
        optimizer = rx.Optimizer(ADAM, params, **optimizer_options)

    def step(batch):
        def loss_fn(p):
            return rx.compute_average_loss(example_losses(workload, p, batch))

        loss, grads = jax.value_and_grad(loss_fn)(params.value)
        optimizer.apply_gradients(grads)
        return loss

    return step


def replicax(workload, job, **strategy_options):
    strategy = strategy_for(job, **strategy_options)
    step = training_step(strategy, workload)
    (batch,) = strategy.distribute_dataset([workload.batch()])

    def run():
        return strategy.reduce("sum", strategy.run(step, args=(batch,)), axis=None)

    return Trainer(run, float, f"JAX {jax.__version__}")


def fully_sharded(workload, job):
    return replicax(workload, job, variable_partitioner=rx.FullyShardedPartitioner())


def global_view(workload, job):
    """The step of one device, with `strategy.jit` in the place of `jax.jit`."""
    strategy = strategy_for(job)
    step = strategy.jit(one_device_step(workload), donate_argnums=0)
    state = strategy.place((workload.weights(), ADAM.init(workload.weights())))
    (batch,) = strategy.distribute_dataset([workload.batch()])

    def run():
        nonlocal state
        state, loss = step(state, batch)
        return loss

    return Trainer(run, float, f"JAX {jax.__version__}")


def batches_alone(workload, job):
    """No step: a call only takes the next batch. The version tells two checkouts apart."""
    strategy, x = strategy_for(job), workload.batch()
    batches = iter(strategy.distribute_dataset(itertools.repeat({"x": x, "y": x[:, 0].copy()})))

    def finish(batch):
        return float(strategy.experimental_local_results(batch["y"])[-1][-1])

    return Trainer(batches.__next__, finish, rx.__file__)

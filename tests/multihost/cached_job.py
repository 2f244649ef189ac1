"""Trains in both views, and prints what JAX's persistent cache had of the programs."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import replicax as rx

NAMES = ("query", "key", "value", "gate", "up", "down", "mix", "head")


def train(strategy):
    rng = np.random.default_rng(0)
    with strategy.scope():
        table = rx.Variable(lambda: jnp.eye(5, 3), partitioner=rx.FullyShardedPartitioner())
        params = {"table": table} | {x: rx.Variable(rng.normal(size=3).astype("f4")) for x in NAMES}
        optimizer = rx.Optimizer(optax.sgd(0.1, momentum=0.9), params)

    def step(x):
        def loss(p):
            return rx.compute_average_loss((x @ p["table"] * sum(p[name] for name in NAMES)) ** 2)

        value, grads = jax.value_and_grad(loss)(jax.tree.map(lambda p: p, params))
        optimizer.apply_gradients(grads)
        return value

    (short,) = strategy.distribute_dataset([rng.normal(size=(3, 5)).astype("f4")])
    losses = [strategy.reduce("sum", strategy.run(step, (short,)), axis=None)]
    losses.append(strategy.jit(step)(short))
    return list(map(float, losses))


if __name__ == "__main__":
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
    rx.set_cpu_device_count(2)
    strategy = rx.MultiWorkerMirroredStrategy()
    losses = train(strategy)
    counts = events["compile_requests_use_cache"], events["cache_hits"]
    print(json.dumps([losses, *counts]))

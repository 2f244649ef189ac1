"""`replicax demo --strategy parameter-server`: the digits model, trained asynchronously."""

import argparse
import contextlib
import functools
from typing import Any

import jax
import numpy as np
import optax
from tqdm import trange

import replicax as rx
from replicax.cli.demo import EPOCHS, batches, init, load_digits, logits, loss_fn


def train_and_test(strategy: rx.ParameterServerStrategy) -> float:
    train_rows, test_rows = load_digits()
    with strategy.scope():  # These live on the servers.
        params = rx.Variable(init(jax.random.key(0)))
        optimizer = rx.Optimizer(optax.adamw(5e-3, weight_decay=0.05), params)

    def train_step(batch: dict[str, Any]) -> jax.Array:  # The same step as for mirrored training.
        loss, grads = jax.value_and_grad(loss_fn)(params.value, batch)
        optimizer.apply_gradients(grads)
        return loss

    def on_worker(batch: dict[str, Any]) -> jax.Array:
        return strategy.run(train_step, args=(batch,))

    def share(epoch: int, context: rx.InputContext) -> list[dict[str, Any]]:
        return batches(train_rows, epoch)[context.input_pipeline_id :: context.num_input_pipelines]

    coordinator = rx.ClusterCoordinator(strategy)
    progress = trange(EPOCHS, desc="training", unit="epoch")
    for epoch in progress:
        dataset = coordinator.create_per_worker_dataset(functools.partial(share, epoch))
        progress.set_postfix(loss=f"{np.mean(coordinator.run_epoch(on_worker, dataset)):.4f}")

    is_right = logits(params.value, test_rows["image"]).argmax(axis=1) == test_rows["label"]
    print(f"trained on {len(train_rows['label'])} rows, tested on {len(is_right)}")
    return float(is_right.mean())


def run(args: argparse.Namespace) -> int:
    """Uses the cluster in `TF_CONFIG`, or else starts one with a worker for each of `--devices`."""
    with contextlib.ExitStack() as stack:
        resolver: Any = rx.TFConfigClusterResolver()
        if not resolver.cluster_spec():
            workers = 2 if args.devices is None else args.devices
            resolver = stack.enter_context(rx.local_cluster(workers=workers, ps=1))
        strategy = stack.enter_context(rx.ParameterServerStrategy(resolver))
        print(strategy, flush=True)
        accuracy = train_and_test(strategy)
    print(f"test accuracy: {accuracy:.4f}")
    return 0

"""`replicax demo`: trains a classifier of handwritten digits on all local devices."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import replicax as rx

try:
    from sklearn import datasets, model_selection
    from tqdm import trange
except ImportError as error:
    raise SystemExit(f"The demo needs {error.name}. Run: pip install 'replicax[demo]'") from None

BATCH_SIZE = 64
EPOCHS = 30


def load_digits() -> tuple[dict[str, Any], dict[str, Any]]:
    """The training rows and the held-out ones."""
    images, labels = datasets.load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = model_selection.train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0
    )
    return {"image": x_train, "label": y_train}, {"image": x_test, "label": y_test}


def batches(rows: dict[str, Any], seed: int = 0) -> list[dict[str, Any]]:
    """Every row once, shuffled. The last batch is short, and needs no mask."""
    order = np.random.default_rng(seed).permutation(len(rows["label"]))
    chunks = np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
    return [{name: column[chunk] for name, column in rows.items()} for chunk in chunks]


def init(key: jax.Array) -> list[dict[str, jax.Array]]:
    sizes, initializer = [(64, 256), (256, 10)], jax.nn.initializers.he_normal()
    return [
        {"w": initializer(layer_key, size), "b": jnp.zeros((1, size[1]))}
        for layer_key, size in zip(jax.random.split(key), sizes)
    ]


def logits(params: Any, images: jax.Array) -> jax.Array:
    hidden, last = params
    return jax.nn.relu(images @ hidden["w"] + hidden["b"]) @ last["w"] + last["b"]


def loss_fn(params: Any, batch: dict[str, Any]) -> jax.Array:
    scores = logits(params, batch["image"])
    return rx.compute_average_loss(
        optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"])
    )


def train_and_test(strategy: rx.Strategy) -> float:
    train_rows, test_rows = load_digits()
    with strategy.scope():
        params = rx.Variable(init(jax.random.key(0)))
        optimizer = rx.Optimizer(optax.adamw(5e-3, weight_decay=0.05), params)

    def train_step(batch: dict[str, Any]) -> jax.Array:  # Sees one replica's rows.
        loss, grads = jax.value_and_grad(loss_fn)(params.value, batch)
        optimizer.apply_gradients(grads)  # Sums over replicas, then updates.
        return loss

    def test_step(batch: dict[str, Any]) -> jax.Array:
        return logits(params.value, batch["image"]).argmax(axis=1) == batch["label"]

    progress = trange(EPOCHS, desc="training", unit="epoch")
    for epoch in progress:
        for batch in strategy.distribute_dataset(batches(train_rows, seed=epoch)):
            loss = strategy.reduce("sum", strategy.run(train_step, args=(batch,)), axis=None)
        progress.set_postfix(loss=f"{float(loss):.4f}")

    (batch,) = strategy.distribute_dataset([test_rows])
    is_right = strategy.gather(strategy.run(test_step, args=(batch,)), axis=0)
    print(f"trained on {len(train_rows['label'])} rows, tested on {len(is_right)}")
    return float(is_right.mean())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=int, metavar="N", help="default: all accelerators, or else 4 CPU devices"
    )
    parser.add_argument("--strategy", choices=["mirrored", "parameter-server"], default="mirrored")


def run(args: argparse.Namespace) -> int:
    if args.strategy == "parameter-server":
        from replicax.cli import demo_parameter_server

        return demo_parameter_server.run(args)
    rx.set_cpu_device_count(4 if args.devices is None else args.devices)
    devices = jax.local_devices()[: args.devices]
    if len(devices) < (args.devices or 0):
        raise ValueError(f"--devices is {args.devices}, but this machine has only {len(devices)}.")
    strategy = rx.MirroredStrategy(devices)  # The one line that says where it runs.
    print(strategy, flush=True)
    print(f"test accuracy: {train_and_test(strategy):.4f}")
    return 0

"""`replicax demo`: trains a classifier of handwritten digits, mirrored or on parameter servers."""

import argparse
import contextlib
import functools
from collections.abc import Callable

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

Rows = dict[str, np.ndarray]
Params = list[dict[str, jax.Array]]


def load_digits() -> tuple[Rows, Rows]:
    """The training rows and the held-out ones."""
    images, labels = datasets.load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = model_selection.train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.25, stratify=labels, random_state=0
    )
    return {"image": x_train, "label": y_train}, {"image": x_test, "label": y_test}


def batches(rows: Rows, seed: int = 0) -> list[Rows]:
    """Every row once, shuffled. The last batch is short, and needs no mask."""
    order = np.random.default_rng(seed).permutation(len(rows["label"]))
    chunks = np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
    return [{name: column[chunk] for name, column in rows.items()} for chunk in chunks]


def init(key: jax.Array) -> Params:
    sizes, initializer = [(64, 256), (256, 10)], jax.nn.initializers.he_normal()
    return [
        {"w": initializer(layer_key, size), "b": jnp.zeros((1, size[1]))}
        for layer_key, size in zip(jax.random.split(key), sizes)
    ]


def logits(params: Params, images: np.ndarray) -> jax.Array:
    hidden, last = params
    return jax.nn.relu(images @ hidden["w"] + hidden["b"]) @ last["w"] + last["b"]


def loss_fn(params: Params, batch: Rows) -> jax.Array:
    scores = logits(params, batch["image"])
    return rx.compute_average_loss(
        optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"])
    )


def make_model(strategy: rx.Strategy) -> tuple[rx.Variable, Callable[[Rows], jax.Array]]:
    """The parameters and the training step, which are the same under every strategy."""
    with strategy.scope():
        params = rx.Variable(init(jax.random.key(0)))
        optimizer = rx.Optimizer(optax.adamw(5e-3, weight_decay=0.05), params)

    def train_step(batch: Rows) -> jax.Array:  # Sees one replica's rows.
        loss, grads = jax.value_and_grad(loss_fn)(params.value, batch)
        optimizer.apply_gradients(grads)  # Sums over replicas, then updates.
        return loss

    return params, train_step


def is_right(params: rx.Variable, rows: Rows) -> jax.Array:
    return logits(params.value, rows["image"]).argmax(axis=1) == rows["label"]


def train_mirrored(count: int | None, train_rows: Rows, test_rows: Rows) -> jax.Array:
    """Trains on `count` devices, and returns which test rows the model gets right."""
    rx.set_cpu_device_count(4 if count is None else count)
    devices = jax.local_devices()[:count]
    if len(devices) < (count or 0):
        raise ValueError(f"--devices is {count}, but this machine has only {len(devices)}.")
    strategy = rx.MirroredStrategy(devices)  # The one line that says where it runs.
    print(strategy, flush=True)
    params, train_step = make_model(strategy)
    for epoch in (progress := trange(EPOCHS, desc="training", unit="epoch")):
        for batch in strategy.distribute_dataset(batches(train_rows, seed=epoch)):
            loss = strategy.reduce("sum", strategy.run(train_step, args=(batch,)), axis=None)
        progress.set_postfix(loss=f"{float(loss):.4f}")
    (batch,) = strategy.distribute_dataset([test_rows])
    return strategy.gather(strategy.run(lambda x: is_right(params, x), args=(batch,)), axis=0)


def train_on_servers(count: int | None, train_rows: Rows, test_rows: Rows) -> jax.Array:
    """Trains asynchronously on the cluster in `TF_CONFIG`, or else on `count` local workers."""

    def share(epoch: int, context: rx.InputContext) -> list[Rows]:
        return batches(train_rows, epoch)[context.input_pipeline_id :: context.num_input_pipelines]

    def on_worker(batch: Rows) -> jax.Array:
        return strategy.run(train_step, args=(batch,))

    with contextlib.ExitStack() as stack:
        resolver: rx.ClusterResolver = rx.TFConfigClusterResolver()
        if not resolver.cluster_spec():
            resolver = stack.enter_context(rx.local_cluster(2 if count is None else count, ps=1))
        strategy = stack.enter_context(rx.ParameterServerStrategy(resolver))
        print(strategy, flush=True)
        params, train_step = make_model(strategy)
        coordinator = rx.ClusterCoordinator(strategy)
        for epoch in (progress := trange(EPOCHS, desc="training", unit="epoch")):
            dataset = coordinator.create_per_worker_dataset(functools.partial(share, epoch))
            progress.set_postfix(loss=f"{np.mean(coordinator.run_epoch(on_worker, dataset)):.4f}")
        return is_right(params, test_rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=int, metavar="N", help="default: all accelerators, or else 4 CPU devices"
    )
    parser.add_argument("--strategy", choices=["mirrored", "parameter-server"], default="mirrored")


def run(args: argparse.Namespace) -> int:
    train = train_mirrored if args.strategy == "mirrored" else train_on_servers
    train_rows, test_rows = load_digits()
    results = train(args.devices, train_rows, test_rows)
    print(f"trained on {len(train_rows['label'])} rows, tested on {len(results)}")
    print(f"test accuracy: {float(results.mean()):.4f}")
    return 0

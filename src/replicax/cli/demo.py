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


def loss_fn(params: Params, batch: Rows) -> tuple[jax.Array, jax.Array]:
    """This replica's share of the mean loss, and each row's loss."""
    scores = logits(params, batch["image"])
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"])
    return rx.compute_average_loss(losses), losses


class Model:
    """The state and the steps, which are the same under every strategy."""

    def __init__(self, strategy: rx.Strategy) -> None:
        print(strategy, flush=True)
        with strategy.scope():
            self.params = rx.Variable(init(jax.random.key(0)))
            self.optimizer = rx.Optimizer(optax.adamw(5e-3, weight_decay=0.05), self.params)
            self.loss = rx.metrics.Mean()
            self.confusion = rx.metrics.ConfusionMatrix(10)

    def train_step(self, batch: Rows) -> None:  # Sees one replica's rows.
        grads, losses = jax.grad(loss_fn, has_aux=True)(self.params.value, batch)
        self.optimizer.apply_gradients(grads)  # Sums over replicas, then updates.
        self.loss.update_state(losses)

    def test_step(self, batch: Rows) -> None:
        self.confusion.update_state(batch["label"], logits(self.params.value, batch["image"]))


def fit(
    strategy: rx.Strategy, model: Model, train_epoch: Callable[[int], object], test_rows: Rows
) -> np.ndarray:
    """Trains with a progress bar, and returns the confusion matrix of the test rows."""
    for epoch in (progress := trange(EPOCHS, desc="training", unit="epoch")):
        model.loss.reset_state()
        train_epoch(epoch)
        progress.set_postfix(loss=f"{model.loss.result():.4f}")
    for batch in strategy.distribute_dataset([test_rows]):
        strategy.run(model.test_step, args=(batch,))
    return model.confusion.result()


def train_mirrored(count: int | None, train_rows: Rows, test_rows: Rows) -> np.ndarray:
    """Trains on `count` devices."""
    rx.set_cpu_device_count(4 if count is None else count)
    devices = jax.local_devices()[:count]
    if len(devices) < (count or 0):
        raise ValueError(f"--devices is {count}, but this machine has only {len(devices)}.")
    strategy = rx.MirroredStrategy(devices)  # The one line that says where it runs.
    model = Model(strategy)

    def train_epoch(epoch: int) -> None:
        for batch in strategy.distribute_dataset(batches(train_rows, seed=epoch)):
            strategy.run(model.train_step, args=(batch,))

    return fit(strategy, model, train_epoch, test_rows)


def train_on_servers(count: int | None, train_rows: Rows, test_rows: Rows) -> np.ndarray:
    """Trains asynchronously on the cluster in `TF_CONFIG`, or else on `count` local workers."""

    def share(epoch: int, context: rx.InputContext) -> list[Rows]:
        return batches(train_rows, epoch)[context.input_pipeline_id :: context.num_input_pipelines]

    def on_worker(batch: Rows) -> None:
        strategy.run(model.train_step, args=(batch,))

    def train_epoch(epoch: int) -> None:
        dataset = coordinator.create_per_worker_dataset(functools.partial(share, epoch))
        coordinator.run_epoch(on_worker, dataset)

    with contextlib.ExitStack() as stack:
        resolver: rx.ClusterResolver = rx.TFConfigClusterResolver()
        if not resolver.cluster_spec():
            resolver = stack.enter_context(rx.local_cluster(2 if count is None else count, ps=1))
        strategy = stack.enter_context(rx.ParameterServerStrategy(resolver))
        model = Model(strategy)
        coordinator = rx.ClusterCoordinator(strategy)
        return fit(strategy, model, train_epoch, test_rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=int, metavar="N", help="default: all accelerators, or else 4 CPU devices"
    )
    parser.add_argument("--strategy", choices=["mirrored", "parameter-server"], default="mirrored")


def run(args: argparse.Namespace) -> int:
    train = train_mirrored if args.strategy == "mirrored" else train_on_servers
    train_rows, test_rows = load_digits()
    confusion = train(args.devices, train_rows, test_rows)
    print(f"trained on {len(train_rows['label'])} rows, tested on {confusion.sum()}")
    print(f"test accuracy: {confusion.trace() / confusion.sum():.4f}")
    return 0

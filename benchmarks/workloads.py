"""The models' sizes, first weights and batch, in NumPy, so that all frameworks get the same."""

import dataclasses

import numpy as np

LEARNING_RATE = 1e-3
ADAM_EPSILON = 1e-8
NORM_EPSILON = 1e-5


def _matrix(rng, rows, columns):
    return (rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


def _dense(rng, name, rows, columns):
    return {f"{name}_w": _matrix(rng, rows, columns), f"{name}_b": np.zeros(columns, np.float32)}


def _norm(name, width):
    return {f"{name}_w": np.ones(width, np.float32), f"{name}_b": np.zeros(width, np.float32)}


@dataclasses.dataclass(frozen=True)
class MLP:
    """Layers of `tanh(x @ w + b)`, trained to give back their input."""

    layers: int
    width: int
    batch_size: int

    def weights(self):
        rng = np.random.default_rng(0)
        return [_dense(rng, "dense", self.width, self.width) for _ in range(self.layers)]

    def batch(self):
        return np.random.default_rng(1).standard_normal((self.batch_size, self.width), np.float32)


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A causal language model with GPT-2's blocks, trained to predict the next token."""

    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int
    batch_size: int

    def weights(self):
        """The embeddings, each block, and the output layer."""
        rng, width = np.random.default_rng(0), self.width
        embeddings = {
            "tokens": _matrix(rng, self.vocabulary, width),
            "positions": _matrix(rng, self.length, width),
        }
        blocks = [
            _norm("norm1", width)
            | _dense(rng, "qkv", width, 3 * width)
            | _dense(rng, "mix", width, width)
            | _norm("norm2", width)
            | _dense(rng, "up", width, 4 * width)
            | _dense(rng, "down", 4 * width, width)
            for _ in range(self.layers)
        ]
        output = _norm("norm", width) | _dense(rng, "logits", width, self.vocabulary)
        return [embeddings, *blocks, output]

    def batch(self):
        shape = (self.batch_size, self.length + 1)
        return np.random.default_rng(1).integers(self.vocabulary, size=shape, dtype=np.int32)


WORKLOADS = {
    "deep": MLP(layers=48, width=64, batch_size=64),
    "wide": MLP(layers=4, width=1024, batch_size=128),
    "transformer": Transformer(
        layers=4, width=256, heads=4, length=64, vocabulary=1024, batch_size=8
    ),
    "balanced": MLP(layers=8, width=768, batch_size=320),  # The link's run chooses its batch.
    "tiny": MLP(layers=1, width=8, batch_size=8),
}
MODELS = ("deep", "wide", "transformer")  # Those that most parts run.


def workload_named(name):
    """One of `WORKLOADS`. With a name such as `wide:256` it has that global batch size."""
    name, _, rows = name.partition(":")
    return dataclasses.replace(WORKLOADS[name], batch_size=int(rows)) if rows else WORKLOADS[name]

"""Models and steps as they are written for one device. Nothing here knows replicax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx


class Net(nnx.Module):
    """Batch statistics, dropout, scanned layers and an embedding that is tied to the output."""

    def __init__(self):
        rngs = nnx.Rngs(params=0, dropout=1)
        self.table = nnx.Param(jax.random.normal(rngs.params(), (16, 8)))
        self.head = self.table
        keys = jax.random.split(rngs.params())
        self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(keys)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layers(x, layer):
            return jnp.tanh(layer(x))

        x = self.dropout(self.norm(layers(self.table[...][tokens], self.layers)))
        return x @ self.head[...].T, x.mean(1)


def make_nnx_state():
    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
    return model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average())


def nnx_step(model, optimizer, metrics, batch):
    def loss_fn(model):
        logits, pooled = model(batch["tokens"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"])
        contrastive = -jnp.diag(jax.nn.log_softmax(pooled @ pooled.T)).mean()
        return (losses * batch["mask"]).sum() / batch["mask"].sum() + contrastive

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return loss


def token_batches(*row_counts):
    rng = np.random.default_rng(0)
    return [
        {
            "tokens": rng.integers(16, size=(n, 4), dtype=np.int32),
            "mask": np.float32(np.arange(4) <= np.arange(n)[:, None] % 4),
        }
        for n in row_counts
    ]


def on_host(*objects):
    """All the arrays of some NNX objects. Each host may call it, if they are not sharded."""
    leaves = jax.tree.leaves(nnx.state(list(objects)))
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in leaves]


def train_on_one_device(batches):
    state, step = make_nnx_state(), nnx.jit(nnx_step)
    return [float(step(*state, batch)) for batch in batches], on_host(*state)

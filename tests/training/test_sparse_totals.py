"""A total over a sparse gradient's rows may scale them, but to add it changes every row."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, mirrored

import replicax as rx

IDS = np.int32([1, 5])


def stepped(transformation):
    strategy = mirrored(2)
    with strategy.scope():
        table = rx.Variable(jnp.ones((8, 2)))
        optimizer = rx.Optimizer(transformation, table)
    strategy.run(lambda: optimizer.apply_gradients(rx.IndexedSlices(jnp.full((2, 2), 0.5), IDS)))
    return table.numpy()


def test_a_total_that_is_added_to_the_rows_gives_the_dense_result():
    gradient = np.zeros((8, 2), "float32")
    gradient[IDS] = 1
    centred = optax.stateless(lambda g, _: g - g.sum(0, keepdims=True) / 8)
    assert_close(stepped(centred), 1 + gradient - gradient.mean(0))


@pytest.mark.slow
def test_a_total_that_scales_the_rows_leaves_the_update_lazy():
    table = stepped(optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=0.5)))
    assert np.flatnonzero(table[:, 0] != 1).tolist() == IDS.tolist()

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from replicax.parameter_server.storage.store import ShardKey, ShardStore
from replicax.parameter_server.variables import initializers, windows

INITIALIZERS = {
    "truncated normal": (jax.nn.initializers.glorot_normal(), True),
    "bfloat16": (lambda key, shape: jax.random.normal(key, shape, jnp.bfloat16), True),
    "orthogonal": (jax.nn.initializers.orthogonal(), False),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", INITIALIZERS)
def test_a_shard_has_the_numbers_of_the_whole_array(name, axis, monkeypatch):
    monkeypatch.setattr(initializers, "_CHUNK_ELEMENTS", 20)
    initialize, in_windows = INITIALIZERS[name]

    def whole():
        return [initialize(jax.random.key(1), (13, 7))]

    want = np.take(np.asarray(jax.jit(whole)()[0]), np.arange(2, 7), axis)
    key, store = ShardKey(0, 0, 0), ShardStore()
    fill = initializers.Initializer(jax.make_jaxpr(whole)()).fill(key, want.shape, axis, 2)
    pickle.loads(pickle.dumps(fill))(store)
    np.testing.assert_allclose(np.float32(store.peek(key)), np.float32(want), atol=1e-6)
    assert (fill.program.out_avals[0].shape != want.shape) == in_windows


def test_positions_past_32_bits_are_exact():
    rows = np.random.default_rng(0).integers(2**32, size=100, dtype=np.uint32)
    for length in (1, 1000, 2**32 - 1):
        high, low = windows._wide_product(jnp.asarray(rows), length)
        got = [(int(h) << 32) + int(lo) for h, lo in zip(np.asarray(high), np.asarray(low))]
        assert got == [int(row) * length for row in rows]

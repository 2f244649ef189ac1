"""`KeyStream`: random keys for steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.core.context import current
from replicax.variables.variable import Variable


class KeyStream:
    """A source of random keys that differ between calls, steps and replicas.

    Args:
        seed: An int or a JAX key. The same seed on the same number of replicas repeats a run.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> with strategy.scope():
    ...     keys = rx.KeyStream(0)
    >>> draws = strategy.run(lambda: jax.random.uniform(keys.next(), (1,)))
    >>> len(set(strategy.gather(draws, axis=0).tolist()))
    4
    """

    def __init__(self, seed: Any) -> None:
        self._key = Variable(_key_from(seed), trainable=False, name="KeyStream.key")
        self._count = Variable(np.uint32(0), trainable=False, name="KeyStream")

    def next(self) -> jax.Array:
        """Returns a new key: in a step, another on each replica; outside, the same on all hosts."""
        count = self._count.value
        self._count.assign_add(np.uint32(1))
        stream = current.strategy._first_key_stream if current.strategy else 0
        if current.replica is not None:
            stream += current.replica.replica_id_in_sync_group
        return jax.random.fold_in(jax.random.fold_in(self._key.value, count), stream)

    def state_variables(self) -> dict[str, Variable]:
        """Names what a checkpoint holds of the stream.

        Returns:
            The first key, and the number of draws so far.
        """
        return {"key": self._key, "count": self._count}

    def __repr__(self) -> str:
        return "KeyStream()"


def _key_from(seed: Any) -> jax.Array:
    dtype, shape = getattr(seed, "dtype", type(seed)), getattr(seed, "shape", ())
    if isinstance(seed, jax.Array) and arrays.is_key(dtype) and not shape:
        return seed
    if dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(seed)
    if not shape and (dtype is int or (hasattr(dtype, "kind") and dtype.kind in "iu")):
        # Without 64-bit types, JAX would drop the upper half of a large seed.
        upper, lower = divmod(int(seed) % 2**64, 2**32)
        key = jax.random.key(np.uint32(lower))
        return jax.random.fold_in(key, np.uint32(upper)) if upper else key
    raise TypeError(f"The seed of a KeyStream must be an int or one JAX key, but is {seed!r:.80}.")

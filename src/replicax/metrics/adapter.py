"""`Adapter`: keeps the state of a metric from another library."""

import functools
import itertools
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.pickling import pickle_code
from replicax.metrics.accumulator import Accumulator, Metric


class Adapter(Metric):
    """Accumulates any metric that is a pytree with `merge` and `compute`, as in Metrax and CLU.

    The state has that metric's own dtypes and precision.

    Args:
        example: The metric of any batch, which shows the state's shapes and dtypes. Its values are
            not counted. A class stands for its `empty()`.

    >>> import metrax
    >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope():
    ...     recall = rx.metrics.Adapter(metrax.Recall)
    >>> (batch,) = strategy.distribute_dataset([(np.array([0.9, 0.2, 0.1]), np.array([1, 1, 0]))])
    >>> strategy.run(recall.update_state, args=batch)
    >>> float(recall.result())
    0.5
    """

    _state_name = "bytes"

    def __init__(self, example: Any) -> None:
        is_metric = all(hasattr(example, method) for method in ("merge", "compute"))
        if is_metric and isinstance(example, type) and hasattr(example, "empty"):
            example = example.empty()
        if not is_metric or isinstance(example, type) or jax.tree_util.all_leaves([example]):
            raise TypeError(
                "An Adapter takes a pytree with the methods `merge` and `compute`, or a class "
                f"whose `empty()` makes one, but got {example!r:.80}."
            )
        self._form = form = _PackedForm(example)
        name = f"Adapter({type(example).__name__})"
        self._accumulator = Accumulator(name, (form.size,), np.uint8, form)

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Merges in one batch. Inside `strategy.run`, each replica merges its own.

        Args:
            *args: The batch's metric, or else the arguments of its class's `from_model_output`.
            **kwargs: More arguments of `from_model_output`.
        """
        form = self._form
        if len(args) == 1 and not kwargs and hasattr(args[0], "merge"):
            self._accumulator.add(lambda: form.pack(args[0]))
            return
        leaves, tree = jax.tree.flatten((args, kwargs), arrays.is_number_list)
        leaves = [jnp.asarray(x) if arrays.is_number_list(x) else x for x in leaves]
        at = [i for i, x in enumerate(leaves) if isinstance(x, arrays.ARRAY_TYPES) and x.ndim]
        if at and not any(len(leaves[i]) for i in at):
            return  # An empty replica adds nothing, and the metric need not work on no rows.

        def state_of(*rows: jax.Array) -> jax.Array:
            given = dict(zip(at, rows))
            args, kwargs = tree.unflatten(given.get(i, x) for i, x in enumerate(leaves))
            return form.pack(form.metric_class.from_model_output(*args, **kwargs))

        self._accumulator.add(state_of, *(leaves[i] for i in at), may_pad=False)

    def result(self) -> Any:
        """Returns `compute()` of all that was merged. On several hosts, all must call it."""
        result = self._form.unpack(jnp.asarray(self._accumulator.read())).compute()
        return result if current.trace_state else jax.device_get(result)


class _PackedForm:
    """Keeps a metric as bytes, so that a parameter server merges all of it in one write.

    A last byte says whether there is a metric at all. Its own `empty()` will not do for that: it
    may lack the settings that a real one carries, such as a number of thresholds.
    """

    def __init__(self, example: Any) -> None:
        leaves, self._tree = jax.tree.flatten(example)
        self._zeros = [np.zeros_like(arrays.as_array(x, "The metric's state")) for x in leaves]
        self._ends = [0, *itertools.accumulate(x.nbytes for x in self._zeros)]
        self.size, self.metric_class = self._ends[-1] + 1, type(example)
        self._compiled_merge = jax.jit(self._merge)

    def pack(self, metric: Any) -> jax.Array:
        leaves, tree = jax.tree.flatten(metric)
        leaves = list(map(jnp.asarray, leaves))
        if tree != self._tree or not all(map(_fits, leaves, self._zeros)):
            have, want = (
                ", ".join(arrays.describe(x.shape, x.dtype) for x in each)
                for each in (leaves, self._zeros)
            )
            raise ValueError(
                f"This {type(metric).__name__} holds ({have}), but the Adapter was made for a "
                f"{self.metric_class.__name__} of ({want}). Make the Adapter from the metric of a "
                "real batch. A metric whose state grows with the rows cannot be adapted."
            )
        parts = [
            lax.bitcast_convert_type(x.astype(_stored_dtype(like.dtype)), jnp.uint8).ravel()
            for x, like in zip(leaves, self._zeros)
        ]
        return jnp.concatenate([*parts, jnp.ones(1, jnp.uint8)])

    def unpack(self, packed: jax.Array) -> Any:
        return self._tree.unflatten(
            packed[start:stop]
            .view(_stored_dtype(like.dtype))
            .reshape(like.shape)
            .astype(like.dtype)
            for like, (start, stop) in zip(self._zeros, itertools.pairwise(self._ends))
        )

    def __call__(self, a: Any, b: Any) -> Any:
        return self._compiled_merge(a, b)

    def _merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        merged = self.pack(self.unpack(a).merge(self.unpack(b)))
        return jnp.where(a[-1] == 0, b, jnp.where(b[-1] == 0, a, merged))

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle_code(self._tree.unflatten(self._zeros))

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels with every write to a server, which then compiles the merge only once."""
        return _load_form, (self._pickled,)


@functools.lru_cache(maxsize=64)
def _load_form(pickled: bytes) -> _PackedForm:
    form = _PackedForm(pickle.loads(pickled))
    form._pickled = pickled
    return form


def _fits(x: jax.Array, like: np.ndarray) -> bool:
    loses_kind = arrays.is_inexact(x.dtype) and not arrays.is_inexact(like.dtype)
    return (
        x.shape == like.shape and not loses_kind and (like.dtype != np.bool_ or x.dtype == np.bool_)
    )


def _stored_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == np.bool_ else dtype

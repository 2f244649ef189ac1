"""Splits Keras's batches over the replicas. Every host has the whole batch, and keeps its rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import sparse
from jax.sharding import NamedSharding, PartitionSpec

from replicax.core import arrays
from replicax.core.context import warn
from replicax.core.mesh import ReplicaMesh, cached_per_mesh, own_copy
from replicax.integrations.keras import keras_compat, ownership
from replicax.integrations.keras.ownership import ModelCall
from replicax.multihost.fingerprints import is_local


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["rows"])
@dataclasses.dataclass(frozen=True)
class PaddedRows:
    """An array whose rows do not divide among the replicas, with zeros after its true `rows`."""

    array: jax.Array
    rows: int

    @property
    def shape(self) -> arrays.Shape:
        """Keras reads the first axis of a super-batch, to count its steps."""
        return self.array.shape

    def unpadded(self, replicas: ReplicaMesh) -> jax.Array:
        """Inside a compiled step. There XLA can shard any length, and pads by itself."""
        return jax.lax.with_sharding_constraint(self.array[: self.rows], replicas.split)


def _is_padded(node: object) -> bool:
    return isinstance(node, PaddedRows)


def _is_sparse(node: object) -> bool:
    return isinstance(node, sparse.JAXSparse)


@cached_per_mesh
def _split_along(replicas: ReplicaMesh, axis: int) -> NamedSharding:
    return NamedSharding(replicas.mesh, PartitionSpec(*[None] * axis, replicas.axis_name))


def _put(x: Any, sharding: NamedSharding, replicas: ReplicaMesh) -> jax.Array:
    if isinstance(x, np.ndarray):
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
    return x if x.sharding == sharding else replicas.place(x, sharding)


def _divides(x: Any, axis: int, replicas: ReplicaMesh) -> bool:
    return x.ndim > axis and x.shape[axis] % replicas.size == 0


def place_batch(
    original: Callable[..., Any], data: Any, layouts: Any = None, is_super_batch: bool = False
) -> Any:
    """Keras calls this a batch ahead. What does not divide is left for `place_rest`.

    A super-batch is the batches of one `steps_per_execution`, stacked on a new first axis.
    """
    call = ownership.calls.innermost
    if call is None or call.strategy is None:
        return original(data, layouts, is_super_batch)
    replicas, axis = call.strategy._replicas, int(is_super_batch)
    leaves, tree = jax.tree.flatten(keras_compat.keep_64_bit_dtypes(data), _is_sparse)
    leaves = [x if isinstance(x, jax.Array) or _is_sparse(x) else np.asarray(x) for x in leaves]
    if replicas.hosts.count > 1 and not call.has_compared_data:
        _compare_with_other_hosts(call, leaves, replicas)
    sharding = _split_along(replicas, axis)
    return tree.unflatten(
        _put(x, sharding, replicas) if not _is_sparse(x) and _divides(x, axis, replicas) else x
        for x in leaves
    )


def _compare_with_other_hosts(call: ModelCall, leaves: list[Any], replicas: ReplicaMesh) -> None:
    call.has_compared_data = True
    if not replicas.hosts.have_same("give Keras a first batch", jax.tree.leaves(leaves)):
        warn(
            "The hosts gave Keras different batches, though each host takes only its own rows of "
            "them. Unless that is random augmentation, some rows will repeat and others go "
            "missing: pass the same data on every host, and seed its shuffle. To read different "
            "data on each host, pass `strategy.distribute_datasets_from_function(...)`.",
            ownership.KERAS_FOLDER,
        )


def place_rest(batch: Any, axis: int, replicas: ReplicaMesh, *, may_pad: bool) -> Any:
    """Pads and splits the arrays that do not divide. Those with no rows go whole to all."""
    split = _split_along(replicas, axis)

    def place(x: Any) -> Any:
        if _is_sparse(x):
            return jax.tree.map(lambda part: _put(part, replicas.replicated, replicas), x)
        if getattr(x, "sharding", None) is split:
            return x
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if _divides(x, axis, replicas):
            return _put(x, split, replicas)
        if x.ndim <= axis or not may_pad:
            return _put(x, replicas.replicated, replicas)
        if not is_local(x):
            x = own_copy(replicas.place(x, replicas.replicated))
        rows = x.shape[axis]
        shape = arrays.with_length(x.shape, axis, rows + -rows % replicas.size)
        return PaddedRows(_put(arrays.pad_to(x, shape), split, replicas), rows)

    return jax.tree.map(place, batch, is_leaf=_is_sparse)


def without_padding(batch: Any, replicas: ReplicaMesh) -> Any:
    return jax.tree.map(
        lambda x: x.unpadded(replicas) if _is_padded(x) else x,
        batch,
        is_leaf=_is_padded,
    )


def describe(batch: Any) -> list[str]:
    """The types of a placed batch's arrays, for the hosts to compare."""
    return [
        f"{x.rows} rows of {describe(x.array)[0]}"
        if _is_padded(x)
        else arrays.describe(x.shape, x.dtype)
        for x in jax.tree.leaves(batch, _is_padded)
    ]

"""Checks a replica's gradients and sums them over replicas, each in the cheapest way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from replicax.collectives import packing
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import Note, mark
from replicax.training.optimizer import sparse
from replicax.training.optimizer.partitioning import LocalShard
from replicax.variables import shard_ops
from replicax.variables.embedding import IndexedSlices, checked_ids, flat_slices
from replicax.variables.layout import DimShardings, Layout
from replicax.variables.shard import Shard


def checked(
    gradient: Any, layout: Layout, label: str
) -> jax.Array | LocalShard | IndexedSlices | None:
    """The gradient in the parameter's dtype: an array, a LocalShard or flat IndexedSlices."""
    what = f"The gradient of {label}"
    if gradient is None:
        return None
    if isinstance(gradient, IndexedSlices):
        if not layout.shape:
            raise ValueError(f"{what} is an IndexedSlices, but a scalar has no rows.")
        ids = checked_ids(gradient.indices, layout.shape[0], f"The indices for {label}")
        values, ids = flat_slices(IndexedSlices(gradient.values, ids))
        return IndexedSlices(_typed(values, (len(ids), *layout.shape[1:]), layout, what), ids)
    if isinstance(gradient, Shard):
        if gradient.dims != layout.sharded_dims:
            raise ValueError(f"{what} is the shard of another array. Use its own `.local`.")
        return LocalShard(
            _typed(gradient.own_array(), layout.shard_shape, layout, what), gradient.dims
        )
    if isinstance(gradient, (dict, tuple, zip)):
        raise ValueError(
            f"{what} is a {type(gradient).__name__}, so it does not have the structure of the "
            "Variable. Pass only the gradients, as `jax.grad` gives them."
        )
    return _typed(arrays.as_array(gradient, what), layout.shape, layout, what)


def _typed(x: jax.Array, shape: arrays.Shape, layout: Layout, what: str) -> jax.Array:
    if x.shape != shape:
        raise ValueError(
            f"{what} has shape {x.shape}, but needs {shape}. Differentiate with respect to the "
            "Variable's value."
        )
    return arrays.strongly_typed(x).astype(layout.dtype)


def summed(
    gradients: Sequence[Any],
    layouts: Sequence[Layout],
    wanted: Sequence[DimShardings],
    replicas: ReplicaMesh,
    wire_dtype: DTypeLike | None,
) -> list[Any]:
    """Each sum as a whole array, as a LocalShard where one is `wanted`, or as distinct Rows."""
    group = Group.of(replicas)
    dense = [i for i, g in enumerate(gradients) if isinstance(g, arrays.ARRAY_TYPES)]
    # With no dense gradient, the note still proves that all replicas get here.
    local = dict(zip(dense, mark([gradients[i] for i in dense] or [0], Note.GRADIENT)))
    if wire_dtype is not None and group.size > 1:
        real = [i for i in dense if jnp.issubdtype(local[i].dtype, jnp.floating)]
        local.update({i: local[i].astype(wire_dtype) for i in real})
    on_cpus = replicas.is_data_parallel_on_cpus

    def finished(i: int, total: jax.Array) -> jax.Array:
        if on_cpus and packing.bytes_of(local[i]) >= packing.LARGE_BYTES:
            total, _ = mark([total, local[i]], Note.SUM_OF, wanted[i])
        return total.astype(gradients[i].dtype)

    results, unsharded = list(gradients), [i for i in dense if not wanted[i]]
    whole = {n for n, i in enumerate(unsharded) if not layouts[i].uses_other_axes}
    totals = functools.cache(lambda: packing.sum_all([local[i] for i in unsharded], group, whole))
    meets_once = on_cpus and bool(unsharded) and not replicas.has_slow_link
    for i in reversed(range(len(gradients))):  # The backward pass ends with the first layer.
        if isinstance(gradients[i], IndexedSlices):
            results[i] = sparse.summed_rows(gradients[i], group)
        elif i in local and wanted[i]:
            term = local[i]
            if meets_once and not layouts[i].sharded_dims:
                # The cores that would overlap this also compute, and would idle at each meeting.
                # So the replicas meet once the small gradients are there, and then scatter all.
                term, _ = jax.lax.optimization_barrier((term, totals()[0]))
            shard = shard_ops.sum_and_take(term, wanted[i], replicas)
            results[i] = LocalShard(finished(i, shard), wanted[i])
    for i, total in zip(unsharded, totals()):
        results[i] = finished(i, total)
    return results

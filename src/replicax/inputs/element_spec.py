"""The types of a distributed dataset's batches, as TensorFlow's `element_spec` gives them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from replicax.core import arrays
from replicax.core.host_columns import HostColumn
from replicax.core.values import PerReplica
from replicax.inputs import leaves
from replicax.inputs.batches import HostBatch


@dataclasses.dataclass(frozen=True)
class LeafSpec:
    """One leaf of a batch on one replica. The length of its rows may vary, and is None."""

    shape: tuple[int | None, ...]
    dtype: Any
    value_type: type  # What the leaf is in a distributed batch.

    def is_compatible_with(self, value: Any) -> bool:
        """Whether `value`, distributed or on one replica, has this dtype and these lengths."""
        if isinstance(value, PerReplica):
            found = [(shape, value.dtype) for shape in value._spec.shapes]
        else:
            parts = value.values if isinstance(value, HostColumn) else [value]
            found = list(map(leaves.type_of, parts))
        return all(self._fits(shape, _numpy_dtype(dtype)) for shape, dtype in found)

    def _fits(self, shape: arrays.Shape, dtype: Any) -> bool:
        lengths_fit = all(want in (None, have) for want, have in zip(self.shape, shape))
        return dtype == self.dtype and len(shape) == len(self.shape) and lengths_fit


def _numpy_dtype(dtype: Any) -> Any:
    if not isinstance(dtype, leaves.HostType):
        return dtype
    return np.dtype(bool if dtype.name in ("True", "False") else object)


def element_spec(batches: Iterable[HostBatch | None], replica_count: int, is_split: bool) -> Any:
    """The first batch's structure, with a `LeafSpec` for each leaf."""
    batch = next(filter(None, batches), None)
    if batch is None:
        raise ValueError(
            "This host has no batch left, so the dataset's `element_spec` is not known. Ask for "
            "it before the data ends, or yield one batch with no rows."
        )

    def spec_of(leaf: Any, shape: arrays.Shape, dtype: Any) -> LeafSpec:
        value_type: type = PerReplica if replica_count > 1 else jax.Array
        if dtype is leaves.HOST_COLUMN:
            value_type = HostColumn
        elif isinstance(dtype, leaves.HostType) or (is_split and not shape):
            value_type = type(leaf)
        return LeafSpec((None, *shape[1:]) if shape else (), _numpy_dtype(dtype), value_type)

    return batch.tree.unflatten(spec_of(x, *each) for x, each in zip(batch.leaves, batch.types))

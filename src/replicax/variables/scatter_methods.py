"""TensorFlow's `scatter_*` methods of a Variable."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.variables.indexing import require_between
from replicax.variables.layout import Layout
from replicax.variables.storage import ScatterOp, VariableStorage
from replicax.variables.structure import checked_array


class ScatterMethods:
    """Writes to some entries of a Variable of one array. The rest stays where it is.

    Inside a step, the replicas' updates are joined by the Variable's `aggregation`. With none, they
    must be equal. An index out of range raises where it is known, and is otherwise skipped.
    """

    @property
    def _storage(self) -> VariableStorage:
        raise NotImplementedError

    def _single_layout(self, what: str) -> Layout:
        raise NotImplementedError

    def scatter_add(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Adds to some rows. Repeated ones add up.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.

        >>> v = rx.Variable(jnp.zeros(3))
        >>> v.scatter_add(rx.IndexedSlices([1.0, 2.0, 4.0], [2, 0, 2])).numpy().tolist()
        [2.0, 0.0, 5.0]
        """
        return self._scatter_rows("add", sparse_delta)

    def scatter_sub(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Subtracts from some rows. Repeated ones add up.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter_rows("sub", sparse_delta)

    def scatter_mul(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Multiplies some rows, once for each time that they are named.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter_rows("mul", sparse_delta)

    def scatter_div(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Divides some rows, once for each time that they are named. Integers round to zero.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter_rows("div", sparse_delta)

    def scatter_min(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Lowers some rows to the given values, where those are less.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter_rows("min", sparse_delta)

    def scatter_max(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Raises some rows to the given values, where those are greater.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter_rows("max", sparse_delta)

    def scatter_update(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Sets some rows. Of the values for a repeated one, the last counts.

        Args:
            sparse_delta: An `IndexedSlices` of the rows' ids and a value for each, or one for all.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter_rows("update", sparse_delta)

    def scatter_nd_add(self, indices: Any, updates: Any, name: object = None) -> Self:
        """Like `scatter_add`, for entries or slices that are indexed along several axes.

        Args:
            indices: Each vector along its last axis indexes the Variable's first axes.
            updates: What goes with each such vector.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter("add", "scatter_nd_add", _checked_indices(indices), updates)

    def scatter_nd_sub(self, indices: Any, updates: Any, name: object = None) -> Self:
        """Like `scatter_sub`, for entries or slices that are indexed along several axes.

        Args:
            indices: Each vector along its last axis indexes the Variable's first axes.
            updates: What goes with each such vector.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter("sub", "scatter_nd_sub", _checked_indices(indices), updates)

    def scatter_nd_min(self, indices: Any, updates: Any, name: object = None) -> Self:
        """Like `scatter_min`, for entries or slices that are indexed along several axes.

        Args:
            indices: Each vector along its last axis indexes the Variable's first axes.
            updates: What goes with each such vector.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter("min", "scatter_nd_min", _checked_indices(indices), updates)

    def scatter_nd_max(self, indices: Any, updates: Any, name: object = None) -> Self:
        """Like `scatter_max`, for entries or slices that are indexed along several axes.

        Args:
            indices: Each vector along its last axis indexes the Variable's first axes.
            updates: What goes with each such vector.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter("max", "scatter_nd_max", _checked_indices(indices), updates)

    def scatter_nd_update(self, indices: Any, updates: Any, name: object = None) -> Self:
        """Like `scatter_update`, for entries or slices that are indexed along several axes.

        Args:
            indices: Each vector along its last axis indexes the Variable's first axes.
            updates: What goes with each such vector.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        return self._scatter("update", "scatter_nd_update", _checked_indices(indices), updates)

    def batch_scatter_update(
        self, sparse_delta: Any, use_locking: bool = False, name: object = None
    ) -> Self:
        """Sets `variable[i, ..., indices[i, ..., j]]` to `values[i, ..., j]`.

        Args:
            sparse_delta: An `IndexedSlices`. All axes of its indices but the last are batch axes.
            use_locking: Changes nothing: every write is atomic.
            name: Changes nothing.

        Returns:
            This Variable.
        """
        caller = "batch_scatter_update"
        ids, values = _parts(sparse_delta, caller)
        batch = np.indices(ids.shape, np.int32)[:-1]
        stack: Any = np.stack if isinstance(ids, np.ndarray) else jnp.stack
        return self._scatter("update", caller, stack([*batch, ids], axis=-1), values)

    def _scatter_rows(self, op: ScatterOp, slices: Any) -> Self:
        ids, values = _parts(slices, f"scatter_{op}")
        return self._scatter(op, f"scatter_{op}", ids[..., None], values)

    def _scatter(self, op: ScatterOp, caller: str, indices: Any, values: Any) -> Self:
        layout, storage = self._single_layout(f"`{caller}`"), self._storage
        if arrays.is_key(layout.dtype) or (layout.dtype == bool and op != "update"):
            raise TypeError(f"`{caller}` cannot change {layout.dtype}. Use `assign`.")
        if op in ("min", "max") and jnp.issubdtype(layout.dtype, jnp.complexfloating):
            raise TypeError(f"`{caller}` needs real numbers, but {storage.name} is complex.")
        *outer, depth = indices.shape or (0,)
        if not 0 < depth <= len(layout.shape):
            raise ValueError(
                f"`{caller}` got indices for {depth} axes, but {storage.name} has shape "
                f"{layout.shape}. Index at least one axis, and no more than it has."
            )
        count, inner = math.prod(outer), layout.shape[depth:]
        indices = indices.reshape(count, depth)
        if isinstance(indices, np.ndarray):
            for axis in range(depth):
                require_between(indices[:, axis], 0, layout.shape[axis], axis, storage.name)
        values = _checked_values(values, (*outer, *inner), layout, caller)
        storage.scatter(op, indices.astype(jnp.result_type(int)), values.reshape(count, *inner))
        return self


def _parts(slices: Any, caller: str) -> tuple[Any, Any]:
    if not (hasattr(slices, "indices") and hasattr(slices, "dense_shape")):
        raise TypeError(
            f"`{caller}` needs an `rx.IndexedSlices(values, indices)`, but got {slices!r:.60}."
        )
    return _checked_indices(slices.indices), slices.values


def _checked_indices(indices: Any) -> Any:
    """A NumPy array if they are known, and otherwise the traced one."""
    indices = arrays.as_array(indices, "The indices")
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"The indices have dtype {indices.dtype}. Convert them to integers.")
    return indices if isinstance(indices, jax.core.Tracer) else np.asarray(indices)


def _checked_values(values: Any, shape: arrays.Shape, layout: Layout, caller: str) -> Any:
    what = f"The update given to `{caller}`"
    values = arrays.as_array(values, what, canonical=False)
    if values.shape not in (shape, ()) and (values.size or math.prod(shape)):
        raise ValueError(
            f"{what} has shape {values.shape}, but these indices need {shape}. Give one value or "
            "slice for each index, or one number for all."
        )
    if not math.prod(shape):  # An empty list has no dtype of its own.
        return np.zeros(shape, layout.dtype)
    values = checked_array(values, Layout(values.shape, layout.dtype), what)
    if isinstance(values, np.ndarray):
        return np.array(np.broadcast_to(values, shape))
    return jnp.broadcast_to(arrays.strongly_typed(values), shape)

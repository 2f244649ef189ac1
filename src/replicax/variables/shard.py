"""What `Variable.local` holds for a sharded array, and `unshard`, which gathers it."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh
from replicax.jaxprs.markers import Note, mark
from replicax.variables import shard_ops
from replicax.variables.layout import DimShardings


def _elementwise(op: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Shard"], ...]:
    """An operator and its reflection, for a shard and a number or a shard that is split alike."""

    def forward(self: "Shard", other: Any) -> "Shard":
        return Shard(op(self.array, self._operand(other)), self.from_end)

    def reflected(self: "Shard", other: Any) -> "Shard":
        return Shard(op(self._operand(other), self.array), self.from_end)

    return forward, reflected


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """One replica's shard of an array. As a gradient, it is already summed over the replicas.

    Its one leaf looks like any array. So a step's trace notes where that leaf comes from and where
    it ends, and `tracing/shard_uses.py` checks all that is done with it in between.
    """

    array: jax.Array
    # Axes count from the end, so that they stay right when a loop takes off the layer axis.
    from_end: DimShardings = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, array: jax.Array, dims: DimShardings) -> "Shard":
        from_end = _shifted(dims, -array.ndim)
        return cls(mark([array], Note.SHARD, from_end)[0], from_end)

    def own_array(self) -> jax.Array:
        """The array, for the library's own code, which knows that it is a shard."""
        return mark([self.array], Note.SHARD_TAKEN, self.from_end)[0]

    @property
    def dims(self) -> DimShardings:
        shape = self.array.shape
        for dim in self.from_end:
            if len(shape) < -dim.axis or shape[dim.axis] != dim.shard_length:
                raise ValueError(
                    f"This shard, now of shape {shape}, has lost the axis of length {dim.length} "
                    "that it is split on. To loop over stacked layers, split them on another "
                    "axis, such as with `rx.fixed_size_partitioner(n, axis=-1)`."
                )
        return _shifted(self.from_end, len(shape))

    @property
    def shape(self) -> arrays.Shape:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def astype(self, dtype: DTypeLike) -> "Shard":
        return Shard(self.array.astype(dtype), self.from_end)

    def __getitem__(self, layer: int | slice | jax.Array) -> "Shard":
        if isinstance(layer, tuple) or self.array.ndim == -self.from_end[0].axis:
            raise ValueError(
                "A shard can only be indexed on a leading axis that it is not split on. Call "
                "`rx.unshard` first, or split it on another axis."
            )
        return Shard(self.array[layer], self.from_end)

    def _operand(self, other: Any) -> Any:
        if isinstance(other, Shard) and other.from_end != self.from_end:
            raise ValueError(
                "These two shards are split in different ways. Give their Variables the same "
                "partitioner, or call `rx.unshard` on both."
            )
        return other.array if isinstance(other, Shard) else other

    __array_priority__ = 100  # NumPy's numbers then defer to the reflected operators.
    __add__, __radd__ = _elementwise(operator.add)
    __sub__, __rsub__ = _elementwise(operator.sub)
    __mul__, __rmul__ = _elementwise(operator.mul)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv)
    __pow__, __rpow__ = _elementwise(operator.pow)

    def __neg__(self) -> "Shard":
        return Shard(-self.array, self.from_end)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype=dtype, copy=copy)


def _shifted(dims: DimShardings, by: int) -> DimShardings:
    return tuple(dataclasses.replace(dim, axis=dim.axis + by) for dim in dims)


def step_replicas(caller: str) -> ReplicaMesh:
    if current.trace_state is None or not current.in_step:
        raise RuntimeError(f"`{caller}` got a shard outside `strategy.run`. Call it in the step.")
    return current.trace_state.replicas


def unshard(tree: Any) -> Any:
    """Gathers the shards in `Variable.local`, or in a subtree of it. Whole arrays pass through.

    Call it for one layer at a time, inside `jax.checkpoint`, and only that layer is ever whole.
    Gradients with respect to the shards arrive summed over replicas; the `Optimizer` knows it.

    Args:
        tree: A pytree of shards and arrays, inside a step.

    Returns:
        The same pytree, with a whole array in place of each shard.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope():
    ...     v = rx.Variable(jnp.arange(4), partitioner=rx.FixedShardsPartitioner(2))
    >>> out = strategy.run(lambda: rx.unshard(v.local))
    >>> strategy.local_results(out)[1].tolist()
    [0, 1, 2, 3]
    """

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, Shard):
            return leaf
        replicas, dims = step_replicas("unshard"), leaf.dims
        return mark([shard_ops.gather(leaf.own_array(), dims, replicas)], Note.UNSHARDED)[0]

    return jax.tree.map(gather, tree, is_leaf=lambda node: isinstance(node, Shard))

"""Updates only the rows of a table that have a gradient."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex

from replicax import jaxprs
from replicax.collectives.group import Group
from replicax.core.mesh import ReplicaMesh
from replicax.strategies.replica_context import gather_rows
from replicax.training.optimizer.partitioning import LocalShard
from replicax.variables import rows, shard_ops
from replicax.variables.embedding import IndexedSlices
from replicax.variables.layout import DimShardings, Layout, shard_shape_of

_NO_ROW = 2**31 - 1
# These apply a gradient some steps after it came, when its rows are no longer at hand.
_ACCUMULATING_STATES = {"MultiStepsState", "ApplyEvery"}


@dataclasses.dataclass(frozen=True)
class Rows:
    """A gradient summed over replicas, with each id once. Spare places have no row and hold 0."""

    ids: jax.Array
    values: jax.Array


def summed_rows(slices: IndexedSlices, group: Group) -> Rows:
    values, ids = (
        gather_rows(x, group, 0, "apply_gradients") for x in (slices.values, slices.indices)
    )
    if not len(ids):
        return Rows(ids, values)
    ids = jnp.where(ids < 0, _NO_ROW, ids)
    distinct, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=_NO_ROW)
    return Rows(distinct, jax.ops.segment_sum(values, places, len(ids)))


def with_rows(shard: jax.Array, dims: DimShardings, replicas: ReplicaMesh, new: Rows) -> jax.Array:
    """This replica's shard of a table, with some rows replaced."""
    own = shard_ops.take(new.values, tuple(dim for dim in dims if dim.axis > 0), replicas)
    return shard.at[rows.local_ids(new.ids, dims, replicas)].set(own, mode="drop")


def as_dense(
    gradient: Rows, layout: Layout, dims: DimShardings, replicas: ReplicaMesh
) -> LocalShard | jax.Array:
    zeros = jnp.zeros(shard_shape_of(layout.shape, dims), layout.dtype)
    dense = with_rows(zeros, dims, replicas, gradient)
    return LocalShard(dense, dims) if dims else dense


def accumulates(treedef: Any) -> bool:
    """Whether an Optax state of this structure collects gradients over several steps."""
    node = treedef.node_data()
    is_here = node is not None and node[0].__name__ in _ACCUMULATING_STATES
    return is_here or any(map(accumulates, treedef.children()))


def works_on_rows(
    update: Callable[..., Any], whole: Sequence[Any], as_rows: Sequence[Any], held: Sequence[bool]
) -> bool:
    """Whether `update` on some rows gives those rows of its result on the whole table.

    That is so if it is the same program for both, and it never mixes the rows of the inputs that
    are `held`: a table and its state. It may mix a gradient's rows, since the others are zero.
    """
    try:
        on_rows = jax.make_jaxpr(update)(*as_rows)
    except (TypeError, ValueError):
        return False
    is_same = _outline(on_rows) == _outline(jax.make_jaxpr(update)(*whole))
    mixing = _RowMixing()
    mixing.run(on_rows, held, False)
    return is_same and not mixing.found


def _outline(jaxpr: jex.ClosedJaxpr) -> list[Any]:
    """The operations and their constants. A mean over rows shows as another constant."""
    return [
        (eqn.primitive, [str(x.val) for x in eqn.invars if isinstance(x, jex.Literal)])
        for eqn in jaxprs.all_equations(jaxpr)
    ]


class _RowMixing(jaxprs.Dataflow[bool]):
    """Follows the values that come from a table, and finds any operation that may mix its rows."""

    found = False

    def join(self, facts: Sequence[bool]) -> bool:
        return any(facts)

    def transfer(self, eqn: jex.JaxprEqn, operands: list[bool], control: bool) -> list[bool]:
        self.found |= any(operands) and eqn.primitive.name not in jaxprs.ELEMENTWISE
        return [any(operands)] * len(eqn.outvars)

    def enter(self, opened: jaxprs.Opened[bool], control: bool) -> list[bool]:
        if opened.is_loop or opened.eqn.primitive.name == "shard_map":  # They cut arrays up.
            return self.transfer(opened.eqn, opened.inputs(0) + opened.inputs(-1), control)
        return super().enter(opened, control)

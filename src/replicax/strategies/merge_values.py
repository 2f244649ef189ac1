"""How the arguments of `merge_call` look to its function, which runs inside the step's trace."""

from typing import Any

import jax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.context import current
from replicax.core.operators import ArrayOperators
from replicax.core.values import Mirrored, PerReplica
from replicax.jaxprs.markers import Note, mark
from replicax.variables.trace_state import active_trace
from replicax.variables.variable import Variable


def is_whole_leaf(node: Any) -> bool:
    """Keeps a pytree walk from opening Variables and Mirrored values."""
    return isinstance(node, (Variable, Mirrored))


def require_same(x: Any, what: str) -> Any:
    """`x`, with a note that makes the step raise if it may differ between replicas."""
    message = (
        f"{what} may differ between replicas, but one value is needed. Pass it to `merge_call` in "
        "`args` and combine it with `strategy.reduce`, or use `ctx.all_reduce`."
    )
    return mark([x], Note.MUST_BE_SAME, message)[0]


class MergeValue(ArrayOperators, PerReplica):  # type: ignore[misc]
    """A PerReplica inside `merge_call`. It acts as an array if it is the same on all replicas."""

    __slots__ = ("_group", "own")

    def __init__(self, own: Any, group: Group) -> None:
        self.own, self._group = own, group

    @property
    def array(self) -> jax.Array:
        return ops.all_gather(self.own[None], self._group)

    @property
    def values(self) -> tuple[jax.Array, ...]:
        lengths = (
            current.trace_state.lengths(self.own) if current.trace_state and self.own.ndim else None
        )
        if lengths is None:
            return tuple(self.array)
        return tuple(jax.lax.split(ops.all_gather(self.own, self._group, 0, lengths), lengths))

    @property
    def dtype(self) -> Any:
        return self.own.dtype

    def __jax_array__(self) -> Any:  # type: ignore[override]
        return require_same(self.own, "A value that `merge_call` uses as one array")

    def __repr__(self) -> str:
        held = arrays.describe(self.own.shape, self.dtype)
        return f"PerReplica({held} on {self._group.size} replicas)"


def to_cross_replica(tree: Any, group: Group) -> Any:
    def wrap(leaf: Any) -> Any:
        is_distributed = group.size > 1 and isinstance(leaf, jax.Array)
        return MergeValue(leaf, group) if is_distributed else leaf

    return jax.tree.map(wrap, tree, is_leaf=is_whole_leaf)


def to_replica(tree: Any) -> Any:
    def unwrap(leaf: Any) -> Any:
        if type(leaf) is PerReplica and current.in_step:
            return leaf.array[Group.of(active_trace().replicas).rank()]
        return leaf.own if isinstance(leaf, MergeValue) else leaf

    return jax.tree.map(unwrap, tree, is_leaf=lambda node: isinstance(node, Variable))

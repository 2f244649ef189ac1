"""`rx.replica_context`: a replica context on an axis of the user's own `pmap` or `shard_map`."""

import contextlib
from collections.abc import Iterator

from jax import lax

from replicax.collectives.group import Group
from replicax.core import jax_compat
from replicax.core.context import current, entered_for_tracing
from replicax.core.mesh import AxisName, ReplicaMesh
from replicax.strategies.base import Strategy
from replicax.strategies.context import require_replica_context
from replicax.strategies.replica_context import ReplicaContext


class NamedAxisStrategy(Strategy):
    """Stands for the replicas along an axis that JAX maps. It has no devices of its own."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._axis_group = group

    @property
    def _group(self) -> Group:
        return self._axis_group

    @property
    def _replicas(self) -> ReplicaMesh:
        raise RuntimeError(
            "Inside `rx.replica_context`, your own `pmap` or `shard_map` places the data, so there "
            "are no devices or Variables. For those, use `rx.MirroredStrategy().run`."
        )

    def __repr__(self) -> str:
        return f"NamedAxisStrategy({self._group.size} replicas on axis {self.axis_name!r})"


@contextlib.contextmanager
def replica_context(axis_name: AxisName) -> Iterator[ReplicaContext]:
    """Gives a function under `jax.pmap` or `jax.shard_map` a `ReplicaContext` on that axis.

    `collective_ops` and the loss helpers then work too. `shard_map` needs `check_vma=False`.

    Args:
        axis_name: The mapped axis, or a tuple of them.

    Returns:
        A context manager that gives the `ReplicaContext`.

    >>> def share_of_total(x):
    ...     with rx.replica_context("i") as ctx:
    ...         return x / ctx.all_reduce("sum", x)
    >>> jax.pmap(share_of_total, "i")(jnp.array([1.0, 3.0])).tolist()
    [0.25, 0.75]
    """
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    if current.replica is not None and current.replica.axis_name == axis_name:
        yield require_replica_context()
        return
    if current.in_step:
        raise RuntimeError(
            f"`rx.replica_context({axis_name!r})` is inside `strategy.run`, which has its own "
            "replicas. Use `rx.get_replica_context()`. For another axis of the mesh, call `lax` "
            "collectives inside `jax.shard_map(fn, axis_names={name}, ...)` in the step."
        )
    try:
        size = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"No axis {axis_name!r} is mapped here. Enter `rx.replica_context` inside a function "
            f"under `jax.pmap(fn, axis_name={axis_name!r})` or `jax.shard_map`."
        ) from None
    if jax_compat.checks_variance(axis_name):
        raise ValueError(
            "This `shard_map` has check_vma=True, under which JAX sums gradients over replicas "
            "unasked, so they would be summed twice. Pass `check_vma=False`."
        )
    fields = NamedAxisStrategy(Group(axis_name, size, size))._step_context()
    with entered_for_tracing(**fields):
        yield require_replica_context()

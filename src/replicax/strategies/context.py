"""Asking for, and setting, the current strategy and context."""

from typing import Any, cast

from replicax.core.context import current, is_cross_replica
from replicax.strategies.base import Strategy
from replicax.strategies.default import default_replica_context, default_strategy
from replicax.strategies.replica_context import ReplicaContext


def get_strategy() -> Strategy:
    """The strategy whose scope or step this thread is in, or else the default strategy."""
    return cast(Strategy, current.strategy) or default_strategy


def has_strategy() -> bool:
    """Whether a strategy other than the default is current."""
    return current.strategy is not None


def set_strategy(strategy: Strategy | None) -> None:
    """Makes `strategy` current in this thread with no `with` block, as suits a notebook.

    None goes back to the default strategy.
    """
    if strategy is not None and not isinstance(strategy, Strategy):
        raise TypeError(f"`set_strategy` needs a strategy or None, but got {strategy!r:.80}.")
    if current.in_scope or current.trace_state is not None:
        raise RuntimeError(
            "`set_strategy` is called inside a scope, a step or an `rx.function`. Call it outside."
        )
    current.strategy = strategy._as_current if strategy else None


def get_replica_context() -> ReplicaContext | None:
    """The context of this step; None in a cross-replica context.

    Outside every scope it is that of the default strategy: replica 0 of 1.
    """
    return None if is_cross_replica() else _innermost_replica_context()


def in_cross_replica_context() -> bool:
    """True in a strategy's scope but outside its steps, and inside `merge_call`."""
    return is_cross_replica()


def require_replica_context(replica_ctx: ReplicaContext | None = None) -> ReplicaContext:
    """The current replica context. Raises if there is none, or if it is not `replica_ctx`."""
    context = replica_ctx or _innermost_replica_context()
    context._require_current()
    return context


def _innermost_replica_context() -> ReplicaContext:
    return cast(ReplicaContext, current.replica) or default_replica_context


def get_update_device() -> Any:
    """The device of the enclosing `extended.update` or `UpdateContext`, or else None."""
    return current.update_device


class UpdateContext:
    """A `with` block in which writes skip aggregation, as inside `extended.update`."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._found: list[Any] = []

    def __enter__(self) -> None:
        self._found.append(current.update_device)
        current.update_device = self._device

    def __exit__(self, *exception: object) -> None:
        current.update_device = self._found.pop()

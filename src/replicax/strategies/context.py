"""Asking for, and setting, the current strategy and context."""

from typing import cast

from replicax.core.context import current, is_cross_replica
from replicax.core.devices import Device
from replicax.strategies.base import Strategy
from replicax.strategies.default import default_replica_context, default_strategy
from replicax.strategies.replica_context import ReplicaContext


def get_strategy() -> Strategy:
    """Returns the strategy whose scope or step this thread is in, or else the default strategy."""
    return cast(Strategy, current.strategy) or default_strategy


def has_strategy() -> bool:
    """Returns whether a strategy other than the default is current."""
    return current.strategy is not None


def set_strategy(strategy: Strategy | None) -> None:
    """Makes a strategy current in this thread with no `with` block, as suits a notebook.

    Args:
        strategy: The strategy, or None to go back to the default one.
    """
    if strategy is not None and not isinstance(strategy, Strategy):
        raise TypeError(f"`set_strategy` needs a strategy or None, but got {strategy!r:.80}.")
    if current.in_scope or current.trace_state is not None:
        raise RuntimeError(
            "`set_strategy` is called inside a scope, a step or an `rx.function`. Call it outside."
        )
    current.strategy = strategy._as_current if strategy else None


def get_replica_context() -> ReplicaContext | None:
    """Returns the context of this step, or None in a cross-replica context.

    Outside every scope it is that of the default strategy: replica 0 of 1.
    """
    return None if is_cross_replica() else _innermost_replica_context()


def in_cross_replica_context() -> bool:
    """Returns True in a strategy's scope but outside its steps, and inside `merge_call`."""
    return is_cross_replica()


def require_replica_context(replica_ctx: ReplicaContext | None = None) -> ReplicaContext:
    """Returns the current replica context, and raises if there is none.

    Args:
        replica_ctx: If given, it also raises unless this is the current one.
    """
    context = replica_ctx or _innermost_replica_context()
    context._require_current()
    return context


def _innermost_replica_context() -> ReplicaContext:
    return cast(ReplicaContext, current.replica) or default_replica_context


def get_update_device() -> Device | None:
    """Returns the device of the enclosing `extended.update` or `UpdateContext`, or else None."""
    return current.update_device


class UpdateContext:
    """A `with` block in which writes skip aggregation, as inside `extended.update`.

    Args:
        device: What `get_update_device` returns inside it.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._found: list[Device | None] = []

    def __enter__(self) -> None:
        self._found.append(current.update_device)
        current.update_device = self._device

    def __exit__(self, *exception: object) -> None:
        current.update_device = self._found.pop()

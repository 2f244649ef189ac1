"""The strategy of code that names none."""

from collections.abc import Callable, Sequence
from typing import Any

from replicax.collectives.group import Group
from replicax.core.context import current
from replicax.core.mesh import DEFAULT_AXIS_NAME, ReplicaMesh, default_replicas
from replicax.strategies.base import Strategy
from replicax.strategies.replica_context import ReplicaContext, require_argument_list


class DefaultStrategy(Strategy):
    """One replica on the first device. Code outside any scope is in its replica context."""

    _has_copy_per_replica = False

    @property
    def _replicas(self) -> ReplicaMesh:
        return default_replicas()  # Late, so that asking for the strategy starts no backend.

    @property
    def _group(self) -> Group:
        return Group(DEFAULT_AXIS_NAME, 1, 1)

    @property
    def _as_current(self) -> None:
        return None

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        options: object = None,
    ) -> Any:
        if current.replica is None or current.strategy is not None:
            return super().run(fn, args, kwargs)
        require_argument_list(args)
        return fn(*args, **(kwargs or {}))

    def __repr__(self) -> str:
        return "DefaultStrategy(1 replica)"


default_strategy = DefaultStrategy()
default_replica_context = ReplicaContext(default_strategy, is_default=True)

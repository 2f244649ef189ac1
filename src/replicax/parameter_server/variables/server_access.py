"""What Variables and Optimizers on parameter servers need of their strategy."""

import dataclasses
from typing import Any

from replicax.parameter_server.roster import TaskRoster
from replicax.parameter_server.shipping import Shipper
from replicax.parameter_server.variables.channel import ServerChannel
from replicax.parameter_server.variables.remote_arrays import ShardPlacer
from replicax.parameter_server.worker_context import current_worker


@dataclasses.dataclass(eq=False)
class ServerAccess:
    """One process's access to the servers. It unpickles as that of the worker that loads it."""

    roster: TaskRoster
    channel: ServerChannel
    shipper: Shipper | None = None  # None on a worker.

    def __post_init__(self) -> None:
        self.placer = ShardPlacer(len(self.roster.servers))

    def require_coordinator(self, what: str) -> Shipper:
        if self.shipper is None:
            raise RuntimeError(
                f"{what} must be made on the coordinator, not in a scheduled function. For state "
                "of a worker's own, use `coordinator.create_per_worker_values(fn)`."
            )
        return self.shipper

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_this_worker, ()


def _of_this_worker() -> ServerAccess:
    strategy: Any = current_worker().strategy  # Its class lies in a layer above this one.
    return strategy._access

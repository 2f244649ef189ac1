"""What Variables and Optimizers on parameter servers need of their strategy."""

import dataclasses
from typing import Any

from replicax.parameter_server.errors import CannotShipError
from replicax.parameter_server.roster import Roster
from replicax.parameter_server.shipping import Shipper
from replicax.parameter_server.variables.channel import Channel
from replicax.parameter_server.variables.remote_arrays import Placer
from replicax.parameter_server.worker_context import current_worker


@dataclasses.dataclass(eq=False)
class ServerAccess:
    """One process's access to the servers. It unpickles as that of the worker that loads it."""

    roster: Roster
    channel: Channel
    shipper: Shipper | None = None  # None on a worker.

    def __post_init__(self) -> None:
        self.placer = Placer(len(self.roster.servers))

    def require_coordinator(self, what: str) -> Shipper:
        if self.shipper is None:
            raise RuntimeError(
                f"{what} must be made on the coordinator, not in a scheduled function. For state "
                "of a worker's own, use `coordinator.create_per_worker_values(fn)`."
            )
        return self.shipper

    def require_own(self, shipper: Shipper, what: str) -> None:
        if self.shipper is not shipper:
            raise CannotShipError(
                f"{what} belongs to another ParameterServerStrategy than this coordinator's. Make "
                "the Variables in the scope of `coordinator.strategy`."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_this_worker, ()


def _of_this_worker() -> ServerAccess:
    return current_worker().runner.strategy._access

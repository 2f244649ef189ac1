"""What a coordinator knows of which tasks are alive."""

import time

from replicax.parameter_server.engine.loop import ChangeEvent
from replicax.parameter_server.errors import TaskLostError
from replicax.parameter_server.protocol import ConnectedTask
from replicax.parameter_server.roster import TaskId, TaskRoster, names

GIL_ADVICE = (
    "A call that holds Python's GIL for long, as one large `json.loads`, sort or regular "
    "expression does, stops its worker's heartbeat. Split that work up, or give the strategy a "
    "`timeout` of twice its length."
)


class Membership:
    """The session keeps it up to date from the scheduler, and the dispatcher reads it."""

    def __init__(self, roster: TaskRoster, patience: float) -> None:
        self.roster, self.patience = roster, patience
        self.members: dict[str, ConnectedTask] = {}
        self.ever_seen: set[str] = set()
        self.workers_silent_for = 0.0
        self.fell_silent: tuple[str, ...] = ()
        self.last_fell_silent = False  # Whether the last worker that was lost may be alive.
        self.needed_since: float | None = None
        self.changed = ChangeEvent()
        """Wakes its waiters on news from the scheduler, twice a second, and on new work."""

    def live_workers(self) -> list[TaskId]:
        return [task for task in self.roster.workers if str(task) in self.members]

    def may_still_start(self) -> bool:
        """Whether tasks still have time to join. The clock runs from the cluster's first use."""
        return self.needed_since is None or time.monotonic() - self.needed_since < self.patience

    def require_a_worker(self, since: float) -> None:
        """Raises if work has waited for `patience` seconds, and no worker was alive meanwhile."""
        waited = min(time.monotonic() - since, self.workers_silent_for)
        if waited > self.patience and not self.live_workers():
            raise TaskLostError(
                f"No worker is alive: nothing has been heard from {names(self.roster.workers)} "
                f"for {self.patience:.0f} s. Start them (`replicax server`) and schedule the "
                "calls again, or give the strategy a longer `timeout`."
                + f" {GIL_ADVICE}"
                * self.last_fell_silent
            )

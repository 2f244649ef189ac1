"""Which task of a parameter-server cluster listens where."""

import dataclasses
from typing import NamedTuple, Self

from replicax.cluster.address import Address, parse_address
from replicax.cluster.spec import ClusterSpec
from replicax.parameter_server.errors import TaskLostError

CHIEF_JOBS = ("chief", "master")


class TaskId(NamedTuple):
    """A task's job and its index in the `ClusterSpec`."""

    job: str
    number: int

    def __str__(self) -> str:
        return f"{self.job} {self.number}"


@dataclasses.dataclass(frozen=True)
class TaskRoster:
    """The tasks of a cluster. Elsewhere a server or worker is known by its place in these lists."""

    spec: ClusterSpec
    addresses: dict[TaskId, Address]
    servers: list[TaskId]
    workers: list[TaskId]
    scheduler: TaskId
    """The task that hosts Dask's scheduler: the chief, or else the first server."""

    @classmethod
    def of(cls, spec: ClusterSpec) -> Self:
        addresses = {
            TaskId(job, index): parse_address(spec.task_address(job, index)).explicit()
            for job in spec.jobs
            if job != "evaluator" or len(spec.jobs) == 1
            for index in spec.task_indices(job)
        }
        if not addresses:
            raise ValueError("The cluster has no tasks. List its 'worker' and 'ps' addresses.")
        chiefs = [task for task in addresses if task.job in CHIEF_JOBS]
        if len(chiefs) > 1:
            raise ValueError(
                f"A cluster has at most one chief, but this one has {names(chiefs)}. Keep one."
            )
        servers = [task for task in addresses if task.job == "ps"]
        workers = [task for task in addresses if task.job == "worker"]
        scheduler = (chiefs or servers or sorted(addresses))[0]
        return cls(spec, addresses, servers, workers, scheduler)

    def require_both_jobs(self) -> None:
        for job, tasks in (("worker", self.workers), ("ps", self.servers)):
            if not tasks:
                raise ValueError(
                    f"Parameter-server training needs at least one {job!r} task, but the cluster "
                    f"has only {names(list(self.addresses))}. Add a {job!r} job to it, or start a "
                    "cluster with `rx.local_cluster(workers=2, ps=1)`."
                )

    def lost(self, task: TaskId, what: str) -> TaskLostError:
        """The error for a parameter server, or the chief's scheduler, that is gone."""
        return TaskLostError(
            f"The task {task} at {self.addresses[task]} {what}. The job cannot go on without it: "
            "start the task (`replicax server`), then run the script again and restore the last "
            "checkpoint."
        )


def names(tasks: list[TaskId]) -> str:
    """The tasks as a list for a message, cut short where there are many."""
    more = f" and {len(tasks) - 8} more" if len(tasks) > 8 else ""
    return ", ".join(map(str, tasks[:8])) + more

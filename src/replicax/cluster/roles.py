"""Which tasks of a cluster train together, and in what order."""

import dataclasses
from collections.abc import Iterable

from replicax.cluster.address import Address, parse_address
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.spec import parse_task_index
from replicax.cluster.tf_config import EVALUATOR

_CHIEF_JOBS = ("chief", "master")


@dataclasses.dataclass(frozen=True)
class HostList:
    """The processes of one synchronous job. The first is the chief; `index` is this one.

    Only the chief's address is used. Another may be unknown, and then has the port 0.
    """

    names: tuple[str, ...]
    addresses: tuple[Address, ...]
    index: int

    def describe(self, indices: Iterable[int]) -> str:
        """Names hosts for a message, as in `worker 1 (b:2222) and worker 2 (c:2222)`."""
        places = {i: f" ({address})" for i, address in enumerate(self.addresses) if address.port}
        return join_names([self.names[i] + places.get(i, "") for i in indices])

    def __str__(self) -> str:
        return f"{self.describe([self.index])} of {len(self.names)} processes"


def join_names(names: list[str], most: int = 6) -> str:
    """Names as an English list, cut short on a large cluster."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def training_hosts(resolver: ClusterResolver) -> HostList | None:
    """The chief and the workers; None if this process works alone, as an evaluator does."""
    cluster, task_type, task_id = resolver.cluster_spec(), resolver.task_type, resolver.task_id
    jobs = [job for job in cluster.jobs if job != EVALUATOR and cluster.num_tasks(job)]
    chiefs = [(job, i) for job in _CHIEF_JOBS if job in jobs for i in cluster.task_indices(job)]
    if len(chiefs) > 1:
        listed = join_names([f"{job} {index}" for job, index in chiefs])
        raise ValueError(
            f"A cluster has one chief, but this one lists {listed}. 'master' is an older "
            "name for 'chief': keep one task of one of them, and make the others workers."
        )
    if task_type == EVALUATOR:
        return None
    if unknown := [job for job in jobs if job not in (*_CHIEF_JOBS, "worker")]:
        fix = "Use ParameterServerStrategy, or remove it" if unknown == ["ps"] else "Rename it"
        raise ValueError(
            f"The cluster has the job {unknown[0]!r}, but synchronous training knows only "
            f"'chief' (or 'master'), 'worker' and 'evaluator'. {fix}."
        )
    workers = cluster.task_indices("worker") if "worker" in jobs else []
    tasks = chiefs + [("worker", index) for index in workers]
    if not tasks:
        if task_id:
            raise ValueError(
                f"This process is {task_type} {task_id}, but the cluster is empty, so it would "
                'train alone. List all tasks under "cluster".'
            )
        return None
    if task_type is None or task_id is None:
        if len(tasks) == 1:
            return None
        raise ValueError(
            f"The cluster has {len(tasks)} tasks, but does not say which one this process is (type "
            f'{task_type!r}, index {task_id!r}). Add "task": {{"type": "worker", "index": 0}} to '
            "TF_CONFIG, or give the resolver task_type and task_id."
        )
    cluster.task_address(task_type, task_id)  # Raises for a task outside the cluster.
    if len(tasks) == 1:
        return None
    addresses = tuple(parse_address(cluster.task_address(*task)).explicit() for task in tasks)
    if addresses[0].port == 0:
        raise ValueError(
            f"The chief's address {addresses[0]} has the bad port 0. The other hosts connect to "
            "it, so give it a fixed port."
        )
    names = tuple(f"{job} {index}" for job, index in tasks)
    return HostList(names, addresses, tasks.index((task_type, parse_task_index(task_id))))

"""`ClusterSpec`: the jobs of a cluster and the address of each task."""

from __future__ import annotations

import itertools
import numbers
import re
from collections.abc import Mapping
from typing import Any

from replicax.cluster.address import Address, parse_address
from replicax.cluster.cluster_def import cluster_def_class, is_cluster_def
from replicax.core import html

_MAX_INDEX = 2**31 - 1

Tasks = list[str] | dict[int, str]


class ClusterSpec:
    """The jobs of a cluster, each a list of addresses or a dict from task index to address.

    Args:
        cluster: A dict from job name to tasks, another `ClusterSpec` or a `ClusterDef` message.
            A bad port, or an address that two tasks share, raises `ValueError`.

    >>> spec = ClusterSpec({"worker": ["a:2222", "b:2222"], "ps": {3: "c:2222"}})
    >>> spec.jobs, spec.num_tasks("worker"), spec.task_address("ps", 3)
    (['worker', 'ps'], 2, 'c:2222')
    """

    def __init__(self, cluster: Mapping[str, Any] | ClusterSpec | Any) -> None:
        if isinstance(cluster, ClusterSpec):
            cluster = cluster._jobs
        elif is_cluster_def(cluster):
            cluster = {job.name: dict(job.tasks) for job in cluster.job}  # type: ignore[union-attr]
        elif not isinstance(cluster, Mapping):
            raise TypeError(
                "A cluster is a dict from job name to addresses, a ClusterSpec or a ClusterDef, "
                f"such as {{'worker': ['a:2222', 'b:2222']}}; got {cluster!r}."
            )
        self._jobs: dict[str, dict[int, str]] = {
            _text(name, "A job name"): _read_tasks(name, tasks) for name, tasks in cluster.items()
        }
        _check_addresses(self._jobs)

    @property
    def jobs(self) -> list[str]:
        """The job names, in the order given."""
        return list(self._jobs)

    def num_tasks(self, job_name: str) -> int:
        """Returns the number of tasks in a job. Gaps in a sparse job do not count.

        Args:
            job_name: One of `jobs`.
        """
        return len(self._tasks(job_name))

    def task_indices(self, job_name: str) -> list[int]:
        """Returns the indices of a job's tasks, in ascending order.

        Args:
            job_name: One of `jobs`.
        """
        return list(self._tasks(job_name))

    def task_address(self, job_name: str, task_index: int) -> str:
        """Returns the address of one task. An unknown job or index raises `ValueError`.

        Args:
            job_name: One of `jobs`.
            task_index: The task's index in that job.
        """
        tasks = self._tasks(job_name)
        index = parse_task_index(task_index)
        if index not in tasks:
            known = list(tasks) if len(tasks) <= 8 else f"{min(tasks)} to {max(tasks)}"
            raise ValueError(
                f"Task index is {index}, but the job {job_name!r} has the tasks {known}. "
                "Use one of those, or add the task to the cluster."
            )
        return tasks[index]

    def job_tasks(self, job_name: str) -> list[str | None]:
        """Returns a job's addresses by task index, with `None` in the gaps of a sparse job.

        Args:
            job_name: One of `jobs`.
        """
        tasks = self._tasks(job_name)
        return [tasks.get(index) for index in range(max(tasks, default=-1) + 1)]

    def as_dict(self) -> dict[str, Tasks]:
        """Returns each job as a list where its tasks are 0 to k, and otherwise as a dict."""
        return {
            name: list(tasks.values()) if tasks and max(tasks) == len(tasks) - 1 else dict(tasks)
            for name, tasks in self._jobs.items()
        }

    def as_cluster_def(self) -> Any:
        """Returns a protobuf message whose bytes TensorFlow parses as `tf.train.ClusterDef`."""
        message = cluster_def_class()()
        for name in sorted(self._jobs):
            message.job.add(name=name, tasks=self._jobs[name])
        return message

    def _tasks(self, job_name: str) -> dict[int, str]:
        if job_name not in self._jobs:
            raise ValueError(f"The cluster has no job {job_name!r}. Its jobs are {self.jobs}.")
        return self._jobs[job_name]

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ClusterSpec):
            return self._jobs == other._jobs
        if isinstance(other, Mapping):
            return other in (self._jobs, self.as_dict())
        return NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        jobs = (
            f"{name!r}: {tasks if len(tasks) <= 8 else f'<{len(tasks)} tasks>'}"
            for name, tasks in sorted(self.as_dict().items())
        )
        return f"ClusterSpec({{{', '.join(jobs)}}})"

    def _repr_html_(self) -> str:
        each = max(html.MOST_ROWS // max(len(self._jobs), 1), 1)
        rows = [
            (job, index, html.code(address))
            for job, tasks in self._jobs.items()
            for index, address in itertools.islice(tasks.items(), each)
        ]
        total = sum(map(len, self._jobs.values()))
        summary = f"{html.counted(total, 'task')} in {html.counted(len(self._jobs), 'job')}"
        return html.card(
            "ClusterSpec", summary, html.table(("job", "task", "address"), rows, total)
        )


def parse_task_index(value: object) -> int:
    """A task index from a whole number or its digits: 2, 2.0 and "2" are all 2."""
    index = value
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,10}\s*", value):
        index = int(value)
    if isinstance(value, float) and value.is_integer():
        index = int(value)
    whole = isinstance(index, numbers.Integral) and not isinstance(index, bool)
    if not whole or not 0 <= int(index) <= _MAX_INDEX:  # type: ignore[call-overload]
        raise ValueError(f"A task index is a whole number from 0 up, but got {value!r}.")
    return int(index)  # type: ignore[call-overload]


def _text(value: object, what: str) -> str:
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, but got {value!r}.")
    return value.strip()


def _read_tasks(job: str, tasks: object) -> dict[int, str]:
    if isinstance(tasks, list | tuple):
        tasks = dict(enumerate(tasks))
    if not isinstance(tasks, Mapping):
        raise TypeError(
            f"The tasks of the job {job!r} must be a list of addresses, or a dict from index to "
            f"address, such as ['a:2222']; got {tasks!r}."
        )
    addresses = {
        parse_task_index(index): _text(address, f"The address of {job} {index}")
        for index, address in tasks.items()
    }
    if len(addresses) < len(tasks):
        raise ValueError(f"The job {job!r} lists a task index twice: {list(tasks)}.")
    return dict(sorted(addresses.items()))


def _check_addresses(jobs: dict[str, dict[int, str]]) -> None:
    owners: dict[Address, str] = {}
    for job, tasks in jobs.items():
        for index, text in tasks.items():
            if ":" not in text:
                continue  # A bare name describes a task; whatever connects to it asks for a port.
            address, task = parse_address(text).explicit(), f"{job} {index}"
            # Port 0 asks the system for a free port, so tasks may share it.
            if address.port and owners.setdefault(address, task) != task:
                raise ValueError(
                    f"The address {text!r} is repeated: {owners[address]} and {task} both have "
                    "it. Give each task its own port."
                )

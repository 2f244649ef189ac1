"""Resolvers say what the cluster is and which of its tasks this process is."""

import abc
import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax

from replicax.cluster.spec import ClusterSpec, Tasks, parse_task_index


class Overridable:
    """An attribute that is `read(instance)` on each use, unless it was set to other than None."""

    def __init__(self, read: Callable[[Any], object]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        assigned = vars(instance).get(self._name)
        return self._read(instance) if assigned is None else assigned

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value


class ClusterResolver(abc.ABC):
    """The base of all resolvers. Building one starts no JAX backend and opens no socket."""

    task_type: str | None = None
    task_id: int | None = None
    rpc_layer: str | None = None
    environment: str | None = ""

    @abc.abstractmethod
    def cluster_spec(self) -> ClusterSpec:
        """Returns the cluster as it is now."""

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        """Returns the address of a task, such as `"grpc://a:2222"`, or `""` if no task is known.

        Args:
            task_type: The task's job. By default this process's.
            task_id: Its index in that job. By default this process's.
            rpc_layer: A scheme to put before the address. By default the resolver's.
        """
        task_type = self.task_type if task_type is None else task_type
        task_id = self.task_id if task_id is None else task_id
        if task_type is None or task_id is None:
            return ""
        return self._url(self.cluster_spec().task_address(task_type, task_id), rpc_layer)

    def num_accelerators(
        self, task_type: str | None = None, task_id: int | None = None, config_proto: object = None
    ) -> dict[str, int]:
        """Returns this host's accelerators by kind, such as `{"GPU": 4}`.

        Where the resolver has to ask JAX, that starts JAX: build the strategy first.

        Args:
            task_type: Ignored, since the count is always this host's.
            task_id: Ignored.
            config_proto: Ignored.
        """
        kinds = (device.platform.upper() for device in jax.local_devices())
        return dict(collections.Counter(kind for kind in kinds if kind != "CPU"))

    def _gpu_share(self) -> list[str]:
        """The GPUs that this process keeps when it joins its job. Empty means all that it sees."""
        return []

    def _url(self, address: str, rpc_layer: str | None) -> str:
        rpc_layer = rpc_layer or self.rpc_layer
        return f"{rpc_layer}://{address}" if rpc_layer else address


class SimpleClusterResolver(ClusterResolver):
    """A resolver that returns what it was given.

    Args:
        cluster_spec: The cluster.
        master: What `master()` returns when it is given no task.
        task_type: This process's job.
        task_id: Its index in that job.
        environment: A label, as in TensorFlow.
        num_accelerators: What `num_accelerators()` returns.
        rpc_layer: The scheme in `master()`.

    >>> spec = ClusterSpec({"worker": ["a:2222", "b:2222"]})
    >>> SimpleClusterResolver(spec, task_type="worker", task_id=1).master("worker", 0)
    'a:2222'
    """

    def __init__(
        self,
        cluster_spec: ClusterSpec,
        master: str = "",
        task_type: str | None = None,
        task_id: int | None = None,
        environment: str = "",
        num_accelerators: Mapping[str, int] | None = None,
        rpc_layer: str | None = None,
    ) -> None:
        if not isinstance(cluster_spec, ClusterSpec):
            raise TypeError(
                f"cluster_spec must be a ClusterSpec, but got a {type(cluster_spec).__name__}. "
                "Wrap it: `rx.ClusterSpec(jobs)`."
            )
        if not isinstance(master, str):
            raise TypeError(f"master must be an address such as 'a:2222', but got {master!r}.")
        self._cluster_spec = cluster_spec
        self._master = master
        self._num_accelerators = dict(num_accelerators or {})
        self.task_type = task_type
        self.task_id = None if task_id is None else parse_task_index(task_id)
        self.environment = environment
        self.rpc_layer = rpc_layer

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster_spec

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        if task_type is None or task_id is None:
            return self._url(self._master, rpc_layer)
        return super().master(task_type, task_id, rpc_layer)

    def num_accelerators(
        self, task_type: str | None = None, task_id: int | None = None, config_proto: object = None
    ) -> dict[str, int]:
        return dict(self._num_accelerators)


class UnionResolver(ClusterResolver):
    """The clusters of several resolvers as one. All else comes from the first resolver.

    Dense jobs of one name are appended. If any of them is sparse they are merged by index,
    and an index that two of them hold raises an error that is a `KeyError` and a `ValueError`.

    Args:
        *resolvers: At least one resolver.
        task_type: This process's job, in place of the first resolver's.
        task_id: Its index in that job, likewise.
        rpc_layer: The scheme in `master()`, likewise.

    >>> a = SimpleClusterResolver(ClusterSpec({"worker": ["a:2222"]}))
    >>> b = SimpleClusterResolver(ClusterSpec({"worker": ["b:2222"]}))
    >>> UnionResolver(a, b).cluster_spec()
    ClusterSpec({'worker': ['a:2222', 'b:2222']})
    """

    def __init__(
        self,
        *resolvers: ClusterResolver,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
    ) -> None:
        if not resolvers:
            raise ValueError("UnionResolver needs at least one resolver.")
        for resolver in resolvers:
            if not isinstance(resolver, ClusterResolver):
                raise TypeError(
                    f"UnionResolver takes resolvers, but got {resolver!r}. Wrap a ClusterSpec in "
                    "`rx.SimpleClusterResolver`."
                )
        self._resolvers = resolvers
        self.task_type = task_type
        self.task_id = None if task_id is None else parse_task_index(task_id)
        self.rpc_layer = rpc_layer

    task_type: Any = Overridable(lambda self: self._resolvers[0].task_type)
    task_id: Any = Overridable(lambda self: self._resolvers[0].task_id)
    rpc_layer: Any = Overridable(lambda self: self._resolvers[0].rpc_layer)
    environment: Any = Overridable(lambda self: self._resolvers[0].environment)

    def cluster_spec(self) -> ClusterSpec:
        parts = collections.defaultdict(list)
        for resolver in self._resolvers:
            for job, tasks in resolver.cluster_spec().as_dict().items():
                parts[job].append(tasks)
        return ClusterSpec({job: _merge_tasks(job, tasks) for job, tasks in parts.items()})

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        if task_type is None or task_id is None:
            return self._resolvers[0].master(rpc_layer=rpc_layer)
        return super().master(task_type, task_id, rpc_layer)

    def num_accelerators(
        self, task_type: str | None = None, task_id: int | None = None, config_proto: object = None
    ) -> dict[str, int]:
        return self._resolvers[0].num_accelerators(task_type, task_id, config_proto)

    def _gpu_share(self) -> list[str]:
        return self._resolvers[0]._gpu_share()


class TaskIndexClashError(KeyError, ValueError):
    """Two resolvers list the same task. TensorFlow raises `KeyError` for that."""

    __str__ = ValueError.__str__  # A KeyError would put the message in quotes.


def _merge_tasks(job: str, parts: list[Tasks]) -> Tasks:
    if all(isinstance(tasks, list) for tasks in parts if tasks):
        return [address for tasks in parts if isinstance(tasks, list) for address in tasks]
    merged: dict[int, str] = {}
    for tasks in parts:
        for index, address in enumerate(tasks) if isinstance(tasks, list) else tasks.items():
            if index in merged:
                raise TaskIndexClashError(
                    f"Two resolvers both list {job} {index}, at {merged[index]!r} and "
                    f"{address!r}. Give the tasks of a sparse job different indices."
                )
            merged[index] = address
    return merged

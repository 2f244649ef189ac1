"""`ParameterServerStrategy`: Variables on `ps` tasks, and steps on whichever worker is free."""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

import jax

from replicax.cluster.resolvers import ClusterResolver, SimpleClusterResolver
from replicax.core.mesh import ReplicaMesh
from replicax.inputs.dataset import DistributedDataset
from replicax.inputs.options import InputContext, InputOptions
from replicax.parameter_server.optimizer import ServerUpdateBackend
from replicax.parameter_server.per_worker import BuiltOnLoad
from replicax.parameter_server.roster import TaskId, TaskRoster
from replicax.parameter_server.servers import Servers
from replicax.parameter_server.shipping import SharedPickle, Shippable, Shipper
from replicax.parameter_server.variables.channel import ServerChannel
from replicax.parameter_server.variables.server_access import ServerAccess
from replicax.parameter_server.variables.server_storage import ServerStorage
from replicax.parameter_server.views import strategy_html
from replicax.parameter_server.worker_context import current_worker
from replicax.strategies.base import Strategy
from replicax.training.optimizer.backend import UpdateBackendFactory, UpdateRequest
from replicax.variables.owner import StorageRequest
from replicax.variables.partitioners import Partitioner, require_partitioner

if TYPE_CHECKING:
    from replicax.parameter_server.engine.security import SecurityOptions
    from replicax.parameter_server.engine.session import Session


class ParameterServerStrategy(Strategy, UpdateBackendFactory, Shippable):
    """Asynchronous training: workers pull Variables from servers, and push their updates.

    Make it on the coordinator, and run steps with a `ClusterCoordinator`. Each worker is one
    replica, on its first device, and waits for no other. The Variables last until `close`, the end
    of a `with` block, or the end of the process.

    Args:
        cluster_resolver: Lists the `worker` and `ps` tasks, and perhaps this process as `chief`.
        variable_partitioner: Splits each array over the servers, unless its Variable has its own.
        timeout: Within this many seconds, a lost server or the lack of any worker raises.
        security: The paths `ca_file`, `cert` and `key` for mutual TLS, as for a `Server`.
        insecure: Allows addresses other than loopback without TLS.

    >>> with rx.local_cluster(workers=1, ps=1) as resolver:
    ...     strategy = rx.ParameterServerStrategy(resolver)
    ...     with strategy.scope():
    ...         count = rx.Variable(0)
    ...     coordinator = rx.ClusterCoordinator(strategy)
    ...     for _ in range(3):
    ...         _ = coordinator.schedule(strategy.run, args=(lambda: count.assign_add(2),))
    ...     coordinator.join()
    ...     print(int(count))
    6
    """

    _has_copy_per_replica = False
    _session: Session | None = None  # None on a worker.
    _access: ServerAccess
    _recipes: weakref.WeakKeyDictionary[DistributedDataset, Callable[[], Any]]
    _shared: SharedPickle

    def __init__(
        self,
        cluster_resolver: ClusterResolver,
        variable_partitioner: Partitioner | None = None,
        *,
        timeout: float = 30.0,
        security: SecurityOptions = None,
        insecure: bool = False,
    ) -> None:
        from replicax.parameter_server.engine.security import resolve_access
        from replicax.parameter_server.engine.session import Session

        roster = _checked_roster(cluster_resolver)
        require_partitioner(variable_partitioner, "variable_partitioner")
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, but is {timeout!r}.")
        access = resolve_access(roster, security, insecure, "client")
        super().__init__(
            ReplicaMesh.over(jax.local_devices()[:1]),
            variable_partitioner=variable_partitioner,
            cluster_resolver=cluster_resolver,
        )
        self._recipes = weakref.WeakKeyDictionary()
        self._session = session = Session(roster, access, float(timeout), _on_worker)
        channel = ServerChannel(session.servers, self._replicas)
        self._access = ServerAccess(roster, channel, session.shipper)
        self._shared = session.shipper.share(BuiltOnLoad(_of_this_worker))
        weakref.finalize(self, session.close, wait=False).atexit = False

    @property
    def _is_chief(self) -> bool:
        return self._session is not None

    def distribute_dataset(
        self,
        dataset: Iterable[Any],
        options: InputOptions | None = None,
        *,
        drop_remainder: bool = False,
    ) -> DistributedDataset:
        """Returns a dataset of whole batches, for `create_per_worker_dataset` or for one worker.

        Args:
            dataset: Any iterable of pytrees of arrays.
            options: As for any strategy.
            drop_remainder: Leaves out batches that are shorter than the first.
        """
        made = super().distribute_dataset(dataset, options, drop_remainder=drop_remainder)
        if self._session is not None:
            self._recipes[made] = functools.partial(
                _distribute_on_worker, dataset, options, drop_remainder
            )
        return made

    def distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[InputContext], Iterable[Any]],
        options: InputOptions | None = None,
    ) -> DistributedDataset:
        """Makes a dataset from a function, for `create_per_worker_dataset` or for one worker.

        Args:
            dataset_fn: Takes an `InputContext`, which on a worker has one pipeline for each.
            options: As for any strategy.

        Returns:
            The distributed dataset of this worker.
        """
        if self._session is not None or not callable(dataset_fn):
            made = super().distribute_datasets_from_function(dataset_fn, options)
            self._recipes[made] = functools.partial(_from_function_on_worker, dataset_fn, options)
            return made
        context = current_worker().input_context
        return super().distribute_datasets_from_function(lambda _: dataset_fn(context), options)

    experimental_distribute_dataset = distribute_dataset
    experimental_distribute_datasets_from_function = distribute_datasets_from_function

    def _recipe_of(self, dataset: DistributedDataset) -> Callable[[], DistributedDataset]:
        """A function with which a worker makes its own version of one of the coordinator's."""
        if dataset not in self._recipes:
            raise TypeError(
                f"{dataset!r} belongs to another strategy. Distribute the data with "
                "`coordinator.strategy`, or pass it as it was before."
            )
        return self._recipes[dataset]

    def close(self) -> None:
        """Cancels what is queued and frees the Variables. The tasks stay, for the next strategy."""
        self._access.require_coordinator("A call of `close`")
        assert self._session is not None
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runs_eagerly(self) -> bool:
        return False  # Only a compiled step reaches the servers in the right order.

    def _create_storage(self, request: StorageRequest) -> ServerStorage:
        return ServerStorage.create(self._access, request)

    def _create_update_backend(self, request: UpdateRequest) -> ServerUpdateBackend:
        return ServerUpdateBackend(self._access, request)

    def _shared_pickle(self, shipper: Shipper) -> SharedPickle:
        return self._shared.require_from(shipper, "The strategy that the function uses")

    def __repr__(self) -> str:
        workers, servers = len(self._access.roster.workers), len(self._access.roster.servers)
        return f"ParameterServerStrategy(workers={workers}, ps={servers})"

    def _repr_html_(self) -> str:
        storages = (s for s in self._live_storages() if isinstance(s, ServerStorage))
        return strategy_html(self._access.roster, (x for s in storages for x in s.remote.leaves))


def _checked_roster(resolver: ClusterResolver) -> TaskRoster:
    if not hasattr(resolver, "cluster_spec"):
        raise TypeError(
            f"ParameterServerStrategy takes a cluster resolver, but got {resolver!r:.80}. Pass "
            "`rx.TFConfigClusterResolver()`, `rx.SimpleClusterResolver(rx.ClusterSpec(jobs))` or "
            "`rx.local_cluster()`."
        )
    roster = TaskRoster.of(resolver.cluster_spec())
    roster.require_both_jobs()
    if (job := getattr(resolver, "task_type", None)) in ("worker", "ps"):
        raise ValueError(
            f"This process is a {job!r} task, but the strategy is made only on the coordinator. "
            "On workers and servers, run `replicax server` or `rx.Server(...).join()` instead."
        )
    return roster


def _on_worker(roster: TaskRoster, task: TaskId, servers: Servers) -> ParameterServerStrategy:
    """What the coordinator's strategy stands for in the calls that a worker runs."""
    resolver = SimpleClusterResolver(roster.spec, task_type=task.job, task_id=task.number)
    strategy = object.__new__(ParameterServerStrategy)
    replicas = ReplicaMesh.over(jax.local_devices()[:1])
    Strategy.__init__(strategy, replicas, cluster_resolver=resolver)
    strategy._access = ServerAccess(roster, ServerChannel(servers, replicas))
    strategy._first_key_stream = roster.workers.index(task)
    return strategy


def _of_this_worker() -> Strategy:
    return current_worker().strategy


def _distribute_on_worker(
    dataset: Iterable[Any], options: InputOptions | None, drop_remainder: bool
) -> DistributedDataset:
    return _of_this_worker().distribute_dataset(dataset, options, drop_remainder=drop_remainder)


def _from_function_on_worker(
    dataset_fn: Callable[[InputContext], Iterable[Any]], options: InputOptions | None
) -> DistributedDataset:
    return _of_this_worker().distribute_datasets_from_function(dataset_fn, options)

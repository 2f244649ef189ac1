"""The part of a strategy that makes Variables' storages."""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, cast

from jax.sharding import PartitionSpec

from replicax.core.context import current
from replicax.core.devices import Device
from replicax.core.enums import VariableAggregation
from replicax.core.mesh import ReplicaMesh
from replicax.variables.device_storage import DeviceStorage, LayoutPlan, storage_on
from replicax.variables.initial import InitialValue
from replicax.variables.layout import Layout
from replicax.variables.partitioners import AnyPartitioner, Choice
from replicax.variables.placement import choose_layout, per_replica_layout
from replicax.variables.storage import VariableStorage


@dataclasses.dataclass(frozen=True)
class StorageRequest:
    """What a new Variable asks of its strategy."""

    name: str
    initial: InitialValue
    partitioners: Sequence[Choice]  # One for each array.
    aggregation: VariableAggregation
    is_on_read: bool


class VariableOwner:
    """The base of `Strategy`. By itself it owns the Variables that are made in no scope."""

    _has_copy_per_replica = False  # Whether a sync-on-read Variable has one.
    _parameter_device: Device | None = None

    def __init__(self, variable_partitioner: AnyPartitioner | None = None) -> None:
        self._variable_partitioner = variable_partitioner
        self._initializer_seeds = itertools.count()
        self._storages: weakref.WeakSet[VariableStorage] = weakref.WeakSet()
        self._named_variables: dict[str, Any] = {}

    @property
    def _variable_replicas(self) -> ReplicaMesh | None:
        return None

    def _create_storage(self, request: StorageRequest) -> VariableStorage:
        """A storage that holds the initial value. Override it to keep Variables elsewhere."""
        owner, initial, chosen = self._variable_replicas, request.initial, request.partitioners
        per_replica = request.is_on_read and self._has_copy_per_replica
        types = [(tuple(leaf.shape), leaf.dtype) for leaf in initial.leaves]
        specs = initial.specs(owner) if owner else [PartitionSpec()] * len(types)
        paths = initial.structure.paths

        def plan(replicas: ReplicaMesh | None) -> list[Layout]:
            if per_replica:
                return [per_replica_layout(*t, replicas, s) for t, s in zip(types, specs)]
            each = zip(paths, types, chosen, specs)
            return [choose_layout(path, *t, p, replicas, s) for path, t, p, s in each]

        storage = self._empty_storage(request.name, plan, request.aggregation)
        if not initial.is_abstract:
            storage.initialize(initial)
        return storage

    def _empty_storage(
        self,
        name: str,
        plan: LayoutPlan,
        aggregation: VariableAggregation = VariableAggregation.NONE,
    ) -> DeviceStorage:
        return storage_on(self._variable_replicas, self._parameter_device, name, plan, aggregation)

    def _live_storages(self) -> list[VariableStorage]:
        return [storage for storage in list(self._storages) if not storage.released]


NO_STRATEGY = VariableOwner()


def current_owner() -> VariableOwner:
    """The strategy to which new Variables belong."""
    return cast(VariableOwner, current.strategy) or NO_STRATEGY

"""Names that scripts from TensorFlow use, as views of replicax's own objects."""

from replicax.compat.cross_device_ops import (
    CrossDeviceOps,
    HierarchicalCopyAllReduce,
    NcclAllReduce,
    ReductionToOneDevice,
)
from replicax.compat.options import CommunicationImplementation, CommunicationOptions, RunOptions
from replicax.compat.partitioners import (
    min_max_variable_partitioner,
    variable_axis_size_partitioner,
)
from replicax.compat.preemption_handler import PreemptionCheckpointHandler, TerminationConfig
from replicax.compat.v1 import StrategyExtendedV1, StrategyV1
from replicax.compat.values import DistributedValues
from replicax.strategies.extended import StrategyExtended as StrategyExtendedV2
from replicax.variables.scopes import AUTO_REUSE, get_variable_scope

# All but the three strategy classes are also directly under `replicax`.
__all__ = [
    "AUTO_REUSE",
    "CommunicationImplementation",
    "CommunicationOptions",
    "CrossDeviceOps",
    "DistributedValues",
    "HierarchicalCopyAllReduce",
    "NcclAllReduce",
    "PreemptionCheckpointHandler",
    "ReductionToOneDevice",
    "RunOptions",
    "StrategyExtendedV1",
    "StrategyExtendedV2",
    "StrategyV1",
    "TerminationConfig",
    "get_variable_scope",
    "min_max_variable_partitioner",
    "variable_axis_size_partitioner",
]

"""The tf.distribute programming model on JAX."""

import typing as _typing

from .core import lazy as _lazy
from .core.devices import set_cpu_device_count as set_cpu_device_count
from .core.enums import ReduceOp as ReduceOp
from .core.enums import VariableAggregation as VariableAggregation
from .core.enums import VariableSynchronization as VariableSynchronization
from .core.values import Mirrored as Mirrored
from .core.values import PerReplica as PerReplica
from .core.values import ValueContext as ValueContext
from .inputs.dataset import DistributedDataset as DistributedDataset
from .inputs.iterator import DistributedIterator as DistributedIterator
from .inputs.options import InputContext as InputContext
from .inputs.options import InputOptions as InputOptions
from .inputs.options import InputReplicationMode as InputReplicationMode
from .integrations import import_hook as _import_hook
from .strategies.base import Strategy as Strategy
from .strategies.central_storage import CentralStorageStrategy as CentralStorageStrategy
from .strategies.context import UpdateContext as UpdateContext
from .strategies.context import get_replica_context as get_replica_context
from .strategies.context import get_strategy as get_strategy
from .strategies.context import get_update_device as get_update_device
from .strategies.context import has_strategy as has_strategy
from .strategies.context import in_cross_replica_context as in_cross_replica_context
from .strategies.context import require_replica_context as require_replica_context
from .strategies.context import set_strategy as set_strategy
from .strategies.extended import StrategyExtended as StrategyExtended
from .strategies.mirrored import MirroredStrategy as MirroredStrategy
from .strategies.named_axis import replica_context as replica_context
from .strategies.one_device import OneDeviceStrategy as OneDeviceStrategy
from .strategies.replica_context import ReplicaContext as ReplicaContext
from .tracing.function import function as function
from .training.accumulation import accumulate_gradients as accumulate_gradients
from .training.keys import KeyStream as KeyStream
from .training.losses import compute_average_loss as compute_average_loss
from .training.losses import scale_regularization_loss as scale_regularization_loss
from .training.losses import weighted_average_loss as weighted_average_loss
from .training.optimizer.optimizer import Optimizer as Optimizer
from .training.pipeline import pipeline as pipeline
from .variables.embedding import IndexedSlices as IndexedSlices
from .variables.embedding import embedding_lookup as embedding_lookup
from .variables.partitioners import FixedShardsPartitioner as FixedShardsPartitioner
from .variables.partitioners import FullyShardedPartitioner as FullyShardedPartitioner
from .variables.partitioners import MaxSizePartitioner as MaxSizePartitioner
from .variables.partitioners import MinSizePartitioner as MinSizePartitioner
from .variables.partitioners import Partitioner as Partitioner
from .variables.partitioners import fixed_size_partitioner as fixed_size_partitioner
from .variables.placement import sharding_for as sharding_for
from .variables.rules import RulePartitioner as RulePartitioner
from .variables.scopes import AUTO_REUSE as AUTO_REUSE
from .variables.scopes import get_variable as get_variable
from .variables.scopes import get_variable_scope as get_variable_scope
from .variables.scopes import variable_scope as variable_scope
from .variables.shard import unshard as unshard
from .variables.variable import Stateful as Stateful
from .variables.variable import Variable as Variable
from .variables.variable import create_mirrored_variable as create_mirrored_variable

if _typing.TYPE_CHECKING:
    from . import collective_ops as collective_ops
    from . import compat as compat
    from . import metrics as metrics
    from .auto import auto_strategy as auto_strategy
    from .checkpoints.manager import CheckpointManager as CheckpointManager
    from .checkpoints.safetensors import load_safetensors as load_safetensors
    from .checkpoints.safetensors import save_safetensors as save_safetensors
    from .cluster.resolvers import ClusterResolver as ClusterResolver
    from .cluster.resolvers import SimpleClusterResolver as SimpleClusterResolver
    from .cluster.resolvers import UnionResolver as UnionResolver
    from .cluster.slurm import SlurmClusterResolver as SlurmClusterResolver
    from .cluster.spec import ClusterSpec as ClusterSpec
    from .cluster.tf_config import TFConfigClusterResolver as TFConfigClusterResolver
    from .cluster.tpu import TPUClusterResolver as TPUClusterResolver
    from .compat.cross_device_ops import CrossDeviceOps as CrossDeviceOps
    from .compat.cross_device_ops import HierarchicalCopyAllReduce as HierarchicalCopyAllReduce
    from .compat.cross_device_ops import NcclAllReduce as NcclAllReduce
    from .compat.cross_device_ops import ReductionToOneDevice as ReductionToOneDevice
    from .compat.options import CommunicationImplementation as CommunicationImplementation
    from .compat.options import CommunicationOptions as CommunicationOptions
    from .compat.options import RunOptions as RunOptions
    from .compat.partitioners import min_max_variable_partitioner as min_max_variable_partitioner
    from .compat.partitioners import (
        variable_axis_size_partitioner as variable_axis_size_partitioner,
    )
    from .compat.preemption_handler import (
        PreemptionCheckpointHandler as PreemptionCheckpointHandler,
    )
    from .compat.preemption_handler import TerminationConfig as TerminationConfig
    from .compat.values import DistributedValues as DistributedValues
    from .explanation.explain import explain as explain
    from .explanation.report import Report as Report
    from .launcher.launch import launch as launch
    from .parameter_server.cluster_coordinator import ClusterCoordinator as ClusterCoordinator
    from .parameter_server.local_cluster import LocalCluster as LocalCluster
    from .parameter_server.local_cluster import local_cluster as local_cluster
    from .parameter_server.per_worker import PerWorkerValue as PerWorkerValue
    from .parameter_server.per_worker import PerWorkerValues as PerWorkerValues
    from .parameter_server.remote_value import RemoteValue as RemoteValue
    from .parameter_server.server import Server as Server
    from .parameter_server.strategy import ParameterServerStrategy as ParameterServerStrategy
    from .parameter_server.worker_context import (
        get_current_worker_index as get_current_worker_index,
    )
    from .strategies.multi_worker import MultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy
    from .strategies.tpu import TPUStrategy as TPUStrategy

    experimental_get_current_worker_index = get_current_worker_index

# Most training on one machine needs none of these, so they are imported on first use.
_ON_FIRST_USE = {
    "collective_ops": ".collective_ops",
    "compat": ".compat",
    "metrics": ".metrics",
    "auto_strategy": ".auto:auto_strategy",
    "launch": ".launcher.launch:launch",
    "ClusterResolver": ".cluster.resolvers:ClusterResolver",
    "SimpleClusterResolver": ".cluster.resolvers:SimpleClusterResolver",
    "UnionResolver": ".cluster.resolvers:UnionResolver",
    "SlurmClusterResolver": ".cluster.slurm:SlurmClusterResolver",
    "ClusterSpec": ".cluster.spec:ClusterSpec",
    "TFConfigClusterResolver": ".cluster.tf_config:TFConfigClusterResolver",
    "TPUClusterResolver": ".cluster.tpu:TPUClusterResolver",
    "ClusterCoordinator": ".parameter_server.cluster_coordinator:ClusterCoordinator",
    "local_cluster": ".parameter_server.local_cluster:local_cluster",
    "LocalCluster": ".parameter_server.local_cluster:LocalCluster",
    "PerWorkerValue": ".parameter_server.per_worker:PerWorkerValue",
    "PerWorkerValues": ".parameter_server.per_worker:PerWorkerValues",
    "RemoteValue": ".parameter_server.remote_value:RemoteValue",
    "Server": ".parameter_server.server:Server",
    "ParameterServerStrategy": ".parameter_server.strategy:ParameterServerStrategy",
    "get_current_worker_index": ".parameter_server.worker_context:get_current_worker_index",
    "explain": ".explanation.explain:explain",
    "Report": ".explanation.report:Report",
    "MultiWorkerMirroredStrategy": ".strategies.multi_worker:MultiWorkerMirroredStrategy",
    "TPUStrategy": ".strategies.tpu:TPUStrategy",
    "load_safetensors": ".checkpoints.safetensors:load_safetensors",
    "save_safetensors": ".checkpoints.safetensors:save_safetensors",
    "CheckpointManager": ".checkpoints.manager:CheckpointManager",
    "CrossDeviceOps": ".compat:CrossDeviceOps",
    "HierarchicalCopyAllReduce": ".compat:HierarchicalCopyAllReduce",
    "NcclAllReduce": ".compat:NcclAllReduce",
    "ReductionToOneDevice": ".compat:ReductionToOneDevice",
    "CommunicationImplementation": ".compat:CommunicationImplementation",
    "CommunicationOptions": ".compat:CommunicationOptions",
    "RunOptions": ".compat:RunOptions",
    "min_max_variable_partitioner": ".compat:min_max_variable_partitioner",
    "variable_axis_size_partitioner": ".compat:variable_axis_size_partitioner",
    "PreemptionCheckpointHandler": ".compat:PreemptionCheckpointHandler",
    "TerminationConfig": ".compat:TerminationConfig",
    "DistributedValues": ".compat:DistributedValues",
    "experimental_get_current_worker_index": (
        ".parameter_server.worker_context:get_current_worker_index"
    ),
}

experimental_set_strategy = set_strategy

__version__ = "0.1.0"

if not _typing.TYPE_CHECKING:
    __all__, __getattr__, __dir__ = _lazy.attach(globals(), _ON_FIRST_USE)

_import_hook.import_with("keras", "replicax.integrations.keras.activate")

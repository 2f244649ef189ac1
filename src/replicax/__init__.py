"""The tf.distribute programming model on JAX."""

from .cluster.launch import launch as launch
from .cluster.resolvers import SimpleClusterResolver as SimpleClusterResolver
from .cluster.resolvers import UnionResolver as UnionResolver
from .cluster.slurm import SlurmClusterResolver as SlurmClusterResolver
from .cluster.spec import ClusterSpec as ClusterSpec
from .cluster.tf_config import TFConfigClusterResolver as TFConfigClusterResolver
from .cluster.tpu import TPUClusterResolver as TPUClusterResolver
from .inputs.options import InputContext as InputContext
from .inputs.options import InputOptions as InputOptions
from .inputs.options import InputReplicationMode as InputReplicationMode

__version__ = "0.1.0"

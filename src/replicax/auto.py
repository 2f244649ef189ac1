"""`auto_strategy`: the strategy that fits the environment."""

import logging
from typing import Any

import jax

from replicax.cluster import hardware
from replicax.cluster.launchers import RankResolver
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.roles import training_hosts
from replicax.cluster.slurm import SlurmClusterResolver
from replicax.cluster.tf_config import EVALUATOR
from replicax.multihost import startup
from replicax.strategies.base import Strategy
from replicax.strategies.mirrored import MirroredStrategy
from replicax.strategies.multi_worker import MultiWorkerMirroredStrategy
from replicax.strategies.one_device import OneDeviceStrategy
from replicax.strategies.tpu import TPUStrategy
from replicax.variables.partitioners import Partitioner

_logger = logging.getLogger("replicax")


def auto_strategy(*, variable_partitioner: Partitioner | None = None) -> Strategy:
    """The strategy for the cluster and the devices that this process finds.

    Call it before any other use of JAX. The `replicax` logger says why, at level INFO.

    Args:
        variable_partitioner: Shards each Variable that has no partitioner of its own.

    Returns:
        A new strategy. On several hosts it has waited for the others.

    >>> type(rx.auto_strategy()).__name__
    'MirroredStrategy'
    """
    cls, options, why = choose_strategy()
    if variable_partitioner is not None:
        # On one device too, where `.shards` must still follow the partitioner.
        cls, options = (MirroredStrategy, {}) if cls is OneDeviceStrategy else (cls, options)
        options["variable_partitioner"] = variable_partitioner
    _logger.info("Using %s, because %s.", cls.__name__, why)
    return cls(**options)


def choose_strategy() -> tuple[type[Strategy], dict[str, Any], str]:
    """A strategy's class, its arguments and the reason. It waits for no other host."""
    resolver = startup.default_resolver()
    cluster, evaluates = resolver.cluster_spec(), resolver.task_type == EVALUATOR
    options = {"cluster_resolver": resolver}
    if not evaluates and "ps" in cluster.jobs and cluster.num_tasks("ps"):
        from replicax.parameter_server.strategy import ParameterServerStrategy

        return ParameterServerStrategy, options, "TF_CONFIG lists parameter servers"
    members = training_hosts(resolver)
    if hardware.uses_tpu():
        listed = {"tpu_cluster_resolver": resolver} if members else {}
        return TPUStrategy, listed, "this machine has TPU chips"
    if members:
        why = f"{_source(resolver)} has {len(members.names)} tasks"
        return MultiWorkerMirroredStrategy, options, why
    if evaluates:
        return MultiWorkerMirroredStrategy, options, "this task is an evaluator, which works alone"
    if jax.distributed.is_initialized():
        return MultiWorkerMirroredStrategy, options, "jax.distributed has been started"
    devices = jax.local_devices()
    why = f"there is no cluster, and this machine has {len(devices)} {devices[0].platform.upper()}"
    if len(devices) > 1:
        return MirroredStrategy, {}, f"{why} devices"
    return OneDeviceStrategy, {"device": devices[0]}, f"{why} device"


def _source(resolver: ClusterResolver) -> str:
    if isinstance(resolver, RankResolver):
        return f"the job of {resolver.launcher}"
    return "the Slurm step" if isinstance(resolver, SlurmClusterResolver) else "TF_CONFIG"

"""The last rewrites of a checked step, which keep XLA from crashing, deadlocking or idling."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from replicax.core.mesh import ReplicaMesh
from replicax.tracing.checks import divergent_control_flow
from replicax.tracing.factored_sums import with_factored_sums
from replicax.tracing.flat_products import with_flat_products
from replicax.tracing.lockstep import Lockstep
from replicax.tracing.overlap.passes import overlapping
from replicax.tracing.result_sums import with_result_sums
from replicax.tracing.trace import Trace
from replicax.tracing.uneven.empty_work import without_empty_work


def safe_to_compile(
    trace: Trace, per_replica: Sequence[bool], has_empty_replica: bool, replicas: ReplicaMesh
) -> Trace:
    """`per_replica` is by argument. Most steps come back unchanged."""
    if has_empty_replica:
        trace = _replayed(trace, without_empty_work)
    has_other_devices = 1 < replicas.size < replicas.mesh.size
    if has_other_devices and (divergent := divergent_control_flow(trace, per_replica, replicas)):
        trace = _replayed(trace, Lockstep(divergent, replicas.axis_name).run)
    if replicas.is_data_parallel_on_cpus:
        faster = with_flat_products(with_factored_sums(trace.jaxpr, replicas))
        trace = with_result_sums(dataclasses.replace(trace, jaxpr=faster), replicas)
    if replay := overlapping(trace, replicas):
        trace = _replayed(trace, replay)
    return trace


def _replayed(trace: Trace, replay: Callable[[Any, Sequence[Any]], list[Any]]) -> Trace:
    jaxpr = jax.make_jaxpr(functools.partial(replay, trace.jaxpr))(list(trace.jaxpr.in_avals))
    return dataclasses.replace(trace, jaxpr=jaxpr)

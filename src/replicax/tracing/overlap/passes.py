"""Chooses the rewrite that lets a step's collectives run beside its arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

from replicax.core.jax_compat import AnyJaxpr
from replicax.core.mesh import ReplicaMesh
from replicax.tracing.overlap import gradient_sums, prefetching
from replicax.tracing.trace import Trace


def is_overlapped(trace: Trace, replicas: ReplicaMesh) -> bool:
    """Whether the step is rewritten, if it has anything to overlap."""
    if replicas.other_axes or trace.is_global:  # The compiler places collectives of its own.
        return False
    # On a fast link, CPU hosts send with the same cores that compute, so nothing is gained.
    return replicas.has_slow_link


def overlapping(
    trace: Trace, replicas: ReplicaMesh
) -> Callable[[AnyJaxpr, Sequence[Any]], list[Any]] | None:
    """What replays the step with overlap, if that pays."""
    if not is_overlapped(trace, replicas):
        return None
    if trace.unshards:  # It has no room to keep all of its gradients whole.
        return prefetching.with_prefetching
    has_sums = gradient_sums.has_large_sums(trace.jaxpr)
    return gradient_sums.with_overlapped_sums if has_sums else None

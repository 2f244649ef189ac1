"""The options that one program gives XLA. No setting of the process is changed."""

from typing import Any

from replicax.core import jax_compat
from replicax.core.mesh import ReplicaMesh
from replicax.tracing.overlap.passes import is_overlapped
from replicax.tracing.trace import Trace


def compiler_options(trace: Trace, replicas: ReplicaMesh) -> dict[str, Any]:
    """Most programs need none."""
    if replicas.platform == "cpu":
        return _cpu_options(trace, replicas)
    if replicas.platform == "gpu" and replicas.hosts.count > 1:
        from replicax.tracing.digest import communicates

        # Hosts share XLA's autotuning by the program's fingerprint, and wait for a day for a host
        # whose program has other constants. Only a step with no collective may have those.
        if not communicates(trace, replicas):
            return {"xla_gpu_shard_autotuning": False}
    return {}


def _cpu_options(trace: Trace, replicas: ReplicaMesh) -> dict[str, Any]:
    options: dict[str, Any] = {}
    # Prefetching bounds the memory by itself, and needs each gather to start as soon as it may.
    if trace.unshards and not is_overlapped(trace, replicas):
        options |= jax_compat.CPU_OPTIONS_FOR_LEAST_MEMORY
    if replicas.has_slow_link:
        # This pass merges all-reduces into one, which then waits for the last gradient.
        passes = options.get("xla_disable_hlo_passes"), "cpu-all-reduce-combiner"
        options["xla_disable_hlo_passes"] = ",".join(filter(None, passes))
    return options

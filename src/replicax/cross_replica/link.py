"""Probes CPU hosts and their network, which decides how gradients are best summed."""

import os
import sys
import time
import zlib

import jax
import numpy as np

from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.core.values import ReplicaSpec
from replicax.cross_replica import combining

# Below this rate a step waits for the network more than for its update and its memory. It lies
# well away from the usual 1 and 10 Gbit/s, so that a job finds the same each time it starts.
SLOW_BITS_PER_SECOND = 3e9
_PROBE_BYTES = 4 << 20  # Far more than a rate limiter lets through in one burst.
_TRIES = 4  # The first compiles, and noise only ever slows one down.


def is_slow(replicas: ReplicaMesh) -> bool:
    """Whether an all-reduce runs below `SLOW_BITS_PER_SECOND`. All hosts get the same answer."""
    probe = np.zeros(_PROBE_BYTES // 4, np.float32)
    stacked = replicas.stack([probe] * len(replicas.local_devices))
    spec = ReplicaSpec.of(replicas, [probe.shape] * replicas.size, probe.dtype)
    all_reduce, seconds = combining.reducer(spec, ReduceOp.SUM, None), []
    for _ in range(_TRIES):
        start = time.perf_counter()
        all_reduce(stacked).block_until_ready()
        seconds.append(time.perf_counter() - start)
    slowest = max(replicas.hosts.share("the time of an all-reduce", min(seconds)))
    bits_on_each_link = 8 * _PROBE_BYTES * 2 * (replicas.size - 1) / replicas.size  # In a ring.
    return bits_on_each_link < SLOW_BITS_PER_SECOND * slowest


@outside_user_mesh
def has_like_processors(replicas: ReplicaMesh) -> bool:
    """Whether all hosts compute a matrix product to the same bits, as far as a sample can tell.

    The kernel depends on the instruction set, and how it divides the work on the number of cores.
    """
    x = np.random.default_rng(0).random((512, 256), np.float32)
    device = next(iter(replicas.local_devices.values()))[0]
    product = jax.jit(lambda x: x.T @ (x - 0.5))(jax.device_put(x, device))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    instructions = np.show_config("dicts").get("SIMD Extensions")
    own = f"{zlib.crc32(np.asarray(product).tobytes())} on {cores} cores with {instructions}"
    return len(set(replicas.hosts.share("how the processor computes", own))) == 1

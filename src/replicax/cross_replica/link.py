"""Times the network between CPU hosts, which decides how gradients are best summed."""

import time

import numpy as np

from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh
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

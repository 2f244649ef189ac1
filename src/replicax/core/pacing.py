"""Keeps the queue of programs short where a long one would deadlock.

Before JAX 0.12, about 32 programs in flight on several CPU devices can take up all of XLA's
threads. A collective then never meets, and after 40 seconds XLA ends the process.
"""

import weakref
from typing import Any

import jax

from replicax.core import jax_compat
from replicax.core.mesh import ReplicaMesh

_MOST_IN_FLIGHT = 8  # Leaves room for the user's own operations between the calls.


class _Queue:
    length = 0
    last: Any = None  # A weak reference to an output of the latest program.


def is_needed(replicas: ReplicaMesh) -> bool:
    return (
        jax_compat.LONG_CPU_QUEUES_DEADLOCK
        and replicas.platform == "cpu"
        and len(replicas.replicated.addressable_devices) > 1
    )


def keep_pace(outputs: Any) -> None:
    """Notes a launch, and waits for its outputs if the devices may be far behind."""
    newest = next(iter(jax.tree.leaves(outputs)), None)
    if newest is None or isinstance(newest, jax.core.Tracer):
        return
    last = _Queue.last and _Queue.last()
    if last is not None and _has_ended(last, wait=False):
        _Queue.length = 0
    _Queue.length, _Queue.last = _Queue.length + 1, weakref.ref(newest)
    if _Queue.length >= _MOST_IN_FLIGHT and _has_ended(newest, wait=True):
        _Queue.length = 0


def _has_ended(output: Any, wait: bool) -> bool:
    """False also if the array was donated meanwhile, or failed: its reader gets that error."""
    try:
        return (
            not output.is_deleted() and (output.block_until_ready() if wait else output).is_ready()
        )
    except RuntimeError:
        return False

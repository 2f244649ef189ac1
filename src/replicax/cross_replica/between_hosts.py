"""`collective_ops` outside any step, where the members of a group are processes.

All processes make the call, and a group is `group_size` consecutive ones. Each takes part with one
of its devices, so the data goes over the devices' own interconnect.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.enums import ReduceOp
from replicax.core.mesh import ReplicaMesh, outside_user_mesh, own_copy
from replicax.multihost import startup, transfers
from replicax.multihost.timeouts import Timeouts

Keys = tuple[int, int]  # The group's and the instance's.


@outside_user_mesh
def all_reduce(op: ReduceOp, x: Any, group_size: int, keys: Keys) -> jax.Array:
    """Combines the group's values."""
    x = _own_array(x)
    _meet(f"all_reduce {op.name} of {arrays.describe(x.shape, x.dtype)}", group_size, keys)
    return _run(_reduction(op, group_size), x)


@outside_user_mesh
def all_gather(x: Any, group_size: int, keys: Keys) -> jax.Array:
    """Concatenates the group's values on axis 0, on which their lengths may differ."""
    x = _own_array(x)
    arrays.checked_axis(0, x.shape, "all_gather")
    what = f"all_gather of rows of {arrays.describe(x.shape[1:], x.dtype)}"
    groups, own = _meet(what, group_size, keys, len(x))
    longest = max(map(max, groups))
    rows = _run(_gathering(group_size), arrays.pad_to(x, (longest, *x.shape[1:])))
    if min(own) == longest:
        return rows
    return rows[np.concatenate([i * longest + np.arange(n) for i, n in enumerate(own)])]


@outside_user_mesh
def broadcast(x: Any | None, shape: Sequence[int], dtype: Any, group_size: int, keys: Keys) -> Any:
    """Every bit of `x` from the group's one sender. The receivers pass None."""
    like = jax.ShapeDtypeStruct(tuple(shape), dtype)
    x = None if x is None else _own_array(x)
    what = f"broadcast of {arrays.describe(like.shape, like.dtype)}"
    groups, _ = _meet(what, group_size, keys, x is not None)
    for number, sends in enumerate(groups):
        if sum(sends) != 1:
            senders = [number * group_size + i for i, does in enumerate(sends) if does]
            found = f"the senders {senders}" if senders else "no sender"
            raise ValueError(
                f"A {what} between processes has {found}. Let one process of the group call "
                "`broadcast_send`, and the others `broadcast_recv`."
            )

    def add(words: np.ndarray) -> np.ndarray:
        return np.asarray(_run(_reduction(ReduceOp.SUM, group_size), words))

    return jax.device_put(transfers.send_bits(x, like, add))


def announce_structure(described: str) -> None:
    """Checks that all processes pass pytrees with the same keys."""
    _processes().hosts.announce(f"collective_ops on {described}")


def _own_array(x: Any) -> Any:
    x = arrays.as_array(x, "The value")
    if not jax_compat.is_eager():
        raise RuntimeError(
            "A collective between processes cannot be traced. Call it outside `jax.jit`, "
            "`jax.grad` and `rx.function`, or inside `strategy.run`, between replicas."
        )
    if not getattr(x := own_copy(x), "is_fully_addressable", True):
        raise ValueError("The value is sharded over several hosts. Pass this process's own array.")
    return x


def _meet(what: str, size: int, keys: Keys, detail: Any = None) -> tuple[list[Any], list[Any]]:
    """Checks that all make the same call. Returns the `detail`s by group, and this group's."""
    processes = _processes()
    hosts, count = processes.hosts, processes.size
    if count % size:
        raise ValueError(
            f"Outside `run` the group is processes, and group_size={size} does not divide this "
            f"job's {count}. Pass {count}, or call it inside `strategy.run` to group replicas."
        )
    hosts.announce(f"collective_ops.{what} with group_size={size}")
    answers = hosts.share("collective keys", [[int(key) for key in keys], detail])
    for host, (theirs, _) in enumerate(answers):
        if theirs != (expected := answers[first := host - host % size][0]):
            raise ValueError(
                f"Process {first} calls {what} with the group and instance keys {expected}, and "
                f"process {host} with {theirs}. Use the same keys, in the same order, in a group."
            )
    groups = [[each for _, each in answers[i : i + size]] for i in range(0, count, size)]
    return groups, groups[hosts.index // size]


def _run(program: Callable[[jax.Array], jax.Array], x: Any) -> jax.Array:
    processes = _processes()
    # Left on no particular device, so that it can be used with any other array.
    (shard,) = processes.local_shards(program(processes.stack([x])))
    if arrays.is_key(shard.dtype):
        return shard[0]
    return jax.device_put(np.asarray(shard)[0])


@functools.cache
def _reduction(op: ReduceOp, size: int) -> Callable[[jax.Array], jax.Array]:
    return _compiled(lambda x, group: ops.all_reduce(op, x, group), size)


@functools.cache
def _gathering(size: int) -> Callable[[jax.Array], jax.Array]:
    return _compiled(ops.all_gather, size)


def _compiled(collective: Callable[..., jax.Array], size: int) -> Callable[[jax.Array], jax.Array]:
    processes = _processes()
    group, spec = Group.of(processes, size), processes.split.spec
    return jax.jit(processes.shard_map(lambda x: collective(x[0], group)[None], spec, spec))


@functools.cache
def _processes() -> ReplicaMesh:
    hosts = startup.start(startup.default_resolver(), Timeouts.choose())
    return ReplicaMesh.over(transfers.one_device_each(), "process", hosts)

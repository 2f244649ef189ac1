"""`collective_ops` outside any step, where the members of a group are processes.

All processes make the call, and a group is `group_size` consecutive ones. Each spreads its value
over its devices, so the data goes over all the links of their interconnect, and a TPU runs the
program on all of its chips.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.enums import ReduceOp
from replicax.core.hosts import Hosts
from replicax.core.key_bits import from_bits, to_bits
from replicax.core.mesh import outside_user_mesh, own_copy, shards_by_device
from replicax.multihost import startup, transfers
from replicax.multihost.timeouts import Timeouts

Keys = tuple[int, int]  # The group's and the instance's.

_PROCESS_AXIS = "process"
_SPREAD = PartitionSpec(_PROCESS_AXIS, "device")


def await_processes(caller: str, timeout: float) -> None:
    """Waits until all processes have come to a call. A `timeout` of 0 means no limit of its own."""
    hosts = _hosts(timeout)
    ticket = hosts.post("collective_ops", None)
    hosts.collect(ticket, f"calls collective_ops.{caller}", timeout or None)


@outside_user_mesh
def all_reduce(op: ReduceOp, x: Any, group_size: int, keys: Keys) -> jax.Array:
    """Combines the group's values."""
    x = _own_array(x)
    _meet(f"all_reduce {op.name} of {arrays.describe(x.shape, x.dtype)}", group_size, keys)
    if arrays.is_key(x.dtype):
        raise TypeError("Random keys cannot be reduced. Gather or broadcast them.")
    return jax.device_put(_run(_reduction(op, group_size), np.asarray(x))[0])


@outside_user_mesh
def all_gather(x: Any, group_size: int, keys: Keys) -> jax.Array:
    """Concatenates the group's values on axis 0, on which their lengths may differ."""
    x = _own_array(x)
    arrays.checked_axis(0, x.shape, "all_gather")
    what = f"all_gather of rows of {arrays.describe(x.shape[1:], x.dtype)}"
    groups, own = _meet(what, group_size, keys, len(x))
    bits = np.asarray(to_bits(x))
    padded = arrays.pad_to(bits, (max(map(max, groups)), *bits.shape[1:]))
    gathered = _run(_gathering(group_size), padded)
    rows = np.concatenate([part[:length] for part, length in zip(gathered, own)])
    return from_bits(jax.device_put(rows), x.dtype)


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
        return _run(_reduction(ReduceOp.SUM, group_size), words)[0]

    return jax.device_put(transfers.send_bits(x, like, add))


def announce_structure(described: str) -> None:
    """Checks that all processes pass pytrees with the same keys."""
    _hosts().announce(f"collective_ops on {described}")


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
    hosts = _hosts()
    count = hosts.count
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


def _run(program: Callable[[jax.Array], jax.Array], x: np.ndarray) -> np.ndarray:
    """Gives each local device a slice of `x`. Returns the program's rows, each in `x`'s shape."""
    mesh = _mesh()
    devices = mesh.devices[jax.process_index()]
    length = max(-(-x.size // len(devices)), 1)
    slices = arrays.pad_to(x.reshape(-1), (len(devices) * length,)).reshape(-1, 1, length)
    shards = jax.device_put(list(slices), list(devices))
    shape = (len(mesh.devices), len(devices) * length)
    result = program(
        jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _SPREAD), shards)
    )
    held = shards_by_device(result)
    rows = np.concatenate([np.asarray(held[device]) for device in devices], axis=1)
    return rows[:, : x.size].reshape(len(rows), *x.shape)


@functools.cache
def _reduction(op: ReduceOp, size: int) -> Callable[[jax.Array], jax.Array]:
    return _compiled(functools.partial(ops.all_reduce, op), size)


@functools.cache
def _gathering(size: int) -> Callable[[jax.Array], jax.Array]:
    return _compiled(ops.all_gather, size)


def _compiled(collective: Callable[..., jax.Array], size: int) -> Callable[[jax.Array], jax.Array]:
    group = Group(_PROCESS_AXIS, jax.process_count(), size)
    return jax.jit(
        jax.shard_map(
            lambda x: collective(x, group),
            mesh=_mesh(),
            in_specs=_SPREAD,
            out_specs=_SPREAD,
            check_vma=False,
        )
    )


def _hosts(timeout: float = 0) -> Hosts:
    """The job's hosts. A script with no strategy joins them here."""
    if (hosts := startup.started_hosts()) is None:
        hosts = startup.start(startup.default_resolver(), Timeouts.choose(startup=timeout or None))
    return hosts


@functools.cache
def _mesh() -> Mesh:
    """A row of devices for each process. Where their numbers differ, the smallest holds for all."""
    rows: list[list[Any]] = [[] for _ in range(jax.process_count())]
    for device in jax.devices():
        rows[device.process_index].append(device)
    width = min(map(len, rows))
    return Mesh(np.array([row[:width] for row in rows]), tuple(_SPREAD))

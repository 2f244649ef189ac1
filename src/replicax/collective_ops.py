"""TensorFlow's `collective_ops`: collectives on one array, within groups.

Inside a step, a group is `group_size` consecutive replicas. Outside, in a job of several
processes, it is that many consecutive processes, and all processes make the call.

`subdiv_offsets` and `communication_hint` are checked and accepted; XLA picks the algorithm.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replicax.cluster import startup
from replicax.collectives import between_hosts, ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.strategies import replica_context
from replicax.strategies.context import require_replica_context

__all__ = ["all_gather", "all_reduce", "broadcast_recv", "broadcast_send"]

_MERGE_OPS = {"Add": ReduceOp.SUM, "Mul": ReduceOp.PROD, "Min": ReduceOp.MIN, "Max": ReduceOp.MAX}


def all_reduce(
    t: Any,
    group_size: int,
    group_key: int,
    instance_key: int,
    merge_op: str = "Add",
    final_op: str = "Id",
    subdiv_offsets: Sequence[int] = (0,),
    communication_hint: str = "auto",
    timeout: float = 0,
) -> jax.Array:
    """Combines the group's arrays by "Add", "Mul", "Min" or "Max".

    With `final_op="Div"` it then divides by `group_size`; integers are rounded toward zero.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> def in_pairs():
    ...     replica = rx.get_replica_context().replica_id_in_sync_group
    ...     return rx.collective_ops.all_reduce(replica, 2, group_key=1, instance_key=1)
    >>> [int(x) for x in strategy.local_results(strategy.run(in_pairs))]
    [1, 1, 5, 5]
    """
    op = _MERGE_OPS[_choice("merge_op", merge_op, _MERGE_OPS)]
    divides = _choice("final_op", final_op, ("Id", "Div")) == "Div"
    offsets_are_ints = isinstance(subdiv_offsets, Sequence) and all(map(_is_int, subdiv_offsets))
    if not offsets_are_ints:
        raise TypeError(f"`subdiv_offsets` must be a list of ints, but is {subdiv_offsets!r}.")
    group = _group(group_size, group_key, instance_key, communication_hint)
    x = _array(t)
    if divides and op is ReduceOp.SUM:
        if group:
            replica_context.note_equal_weights("`collective_ops.all_reduce` with Div")
        if arrays.is_inexact(x.dtype):
            op, divides = ReduceOp.MEAN, False
    if group:
        merged = ops.all_reduce(op, x, group)
    else:
        merged = between_hosts.all_reduce(op, x, group_size, (group_key, instance_key))
    if divides and merged.dtype == bool:
        raise TypeError("Bools cannot be divided. Convert them, or use final_op='Id'.")
    return lax.div(merged, jnp.asarray(group_size, merged.dtype)) if divides else merged


def all_gather(
    t: Any,
    group_size: int,
    group_key: int,
    instance_key: int,
    communication_hint: str = "auto",
    timeout: float = 0,
) -> jax.Array:
    """Concatenates the group's arrays along axis 0."""
    group, x = _group(group_size, group_key, instance_key, communication_hint), _array(t)
    if group is None:
        return between_hosts.all_gather(x, group_size, (group_key, instance_key))
    if group.size == group.total:
        return replica_context.gather_rows(x, group, 0, "all_gather")
    return ops.all_gather(x, group, arrays.checked_axis(0, x.shape, "all_gather"))


def broadcast_send(
    t: Any,
    shape: Sequence[int],
    dtype: Any,
    group_size: int,
    group_key: int,
    instance_key: int,
    communication_hint: str = "auto",
    timeout: float = 0,
    *,
    source: int = 0,
) -> jax.Array:
    """Sends the array of the group's replica `source`, and returns it on all of them.

    All replicas share one trace, so all call this, and none needs to branch on its id. Between
    processes, the one that calls this is the source, and the others call `broadcast_recv`.
    """
    group, x = _group(group_size, group_key, instance_key, communication_hint), _array(t)
    _require_type(x, shape, dtype, "broadcast_send")
    if group is None:
        return between_hosts.broadcast(x, shape, x.dtype, group_size, (group_key, instance_key))
    sent = ops.broadcast(x, group, replica_context.checked_source(source, group.size))
    require_replica_context()._broadcasts[group.size, group_key, instance_key] = sent
    return sent


def broadcast_recv(
    shape: Sequence[int],
    dtype: Any,
    group_size: int,
    group_key: int,
    instance_key: int,
    communication_hint: str = "auto",
    timeout: float = 0,
) -> jax.Array:
    """What `broadcast_send` sends with these keys, earlier in the step or in another process."""
    group = _group(group_size, group_key, instance_key, communication_hint)
    if group is None:
        keys = (group_key, instance_key)
        return between_hosts.broadcast(None, shape, _canonical(dtype), group_size, keys)
    sent = require_replica_context()._broadcasts.get((group.size, group_key, instance_key))
    if sent is None:
        raise ValueError(
            f"`broadcast_recv` has no sender for group_size={group_size}, group_key={group_key} "
            f"and instance_key={instance_key}. Call `broadcast_send` with these earlier in the "
            "step."
        )
    _require_type(sent, shape, dtype, "broadcast_recv")
    return sent


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _choice(name: str, given: Any, choices: Any) -> str:
    for choice in choices:
        if isinstance(given, str) and given.lower() == choice.lower():
            return choice
    raise ValueError(f"`{name}` is {given!r}. Use one of {', '.join(map(repr, choices))}.")


def _array(t: Any) -> jax.Array:
    return jnp.asarray(arrays.as_array(t, "The value given to the collective"))


def _group(size: Any, group_key: Any, instance_key: Any, hint: Any) -> Group | None:
    """The replicas that take part; None where processes do."""
    for name, value in {
        "group_size": size,
        "group_key": group_key,
        "instance_key": instance_key,
    }.items():
        if not _is_int(value):
            raise TypeError(
                f"`{name}` must be a Python int, but is {value!r:.60}. Numbers in `args` are "
                "traced, so close over it instead."
            )
    _choice("communication_hint", hint, ("auto", "ring", "nccl"))
    if size > 0 and current.replica is None and current.frame is None and startup.has_peers():
        return None
    whole = require_replica_context()._group
    if size < 1 or whole.total % size:
        raise ValueError(
            f"group_size={size} does not divide the {whole.total} replica(s) here. Use a divisor "
            "of the replica count, inside `strategy.run` or `rx.replica_context`."
        )
    return Group(whole.axis_name, whole.total, int(size))


def _canonical(dtype: Any) -> Any:
    return dtype if arrays.is_key(dtype) else jax.dtypes.canonicalize_dtype(dtype)


def _require_type(x: jax.Array, shape: Any, dtype: Any, caller: str) -> None:
    wanted = _canonical(dtype)
    if (x.shape, x.dtype) != (tuple(shape), wanted):
        raise ValueError(
            f"`{caller}` declares {arrays.describe(shape, wanted)}, but the value sent is "
            f"{arrays.describe(x.shape, x.dtype)}. Pass its own shape and dtype."
        )

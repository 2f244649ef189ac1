"""TensorFlow's `collective_ops`: collectives within groups.

Inside a step, a group is `group_size` consecutive replicas. Outside, in a job of several
processes, it is that many consecutive processes, and all processes make the call.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat, trees
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.cross_replica import between_hosts
from replicax.multihost import startup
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
) -> Any:
    """Returns the group's arrays combined element by element.

    Args:
        t: An array or a pytree of arrays.
        group_size: How many consecutive replicas or processes form a group.
        group_key: Names the group.
        instance_key: Names this operation.
        merge_op: "Add", "Mul", "Min" or "Max".
        final_op: "Id", or "Div" to divide by `group_size`. Integers are rounded toward zero.
        subdiv_offsets: Ignored.
        communication_hint: "auto", "ring" or "nccl". XLA picks the algorithm.
        timeout: Between processes, the seconds after which a late one raises `TimeoutError` on
            all. With 0 the job's `stuck_timeout` holds. Inside a step it has no effect.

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
    group = _group("all_reduce", group_size, group_key, instance_key, communication_hint, timeout)
    keys = (group_key, instance_key)
    return _map(functools.partial(_reduced, op, divides, group, group_size, keys), t, group)


def _reduced(
    op: ReduceOp, divides: bool, group: Group | None, group_size: int, keys: Any, x: jax.Array
) -> jax.Array:
    if divides and op is ReduceOp.SUM:
        if group:
            replica_context.note_equal_weights("`collective_ops.all_reduce` with Div")
        if arrays.is_inexact(x.dtype):
            op, divides = ReduceOp.MEAN, False
    if group:
        merged = ops.all_reduce(op, x, group)
    else:
        merged = between_hosts.all_reduce(op, x, group_size, keys)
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
) -> Any:
    """Returns the group's arrays concatenated along axis 0.

    Args:
        t: An array or a pytree of arrays.
        group_size: How many consecutive replicas or processes form a group.
        group_key: Names the group.
        instance_key: Names this operation.
        communication_hint: "auto", "ring" or "nccl". XLA picks the algorithm.
        timeout: Between processes, the seconds after which a late one raises `TimeoutError` on
            all. With 0 the job's `stuck_timeout` holds. Inside a step it has no effect.
    """
    group = _group("all_gather", group_size, group_key, instance_key, communication_hint, timeout)

    def gathered(x: jax.Array) -> jax.Array:
        if group is None:
            return between_hosts.all_gather(x, group_size, (group_key, instance_key))
        if group.size == group.total:
            return replica_context.gather_rows(x, group, 0, "all_gather")
        return ops.all_gather(x, group, arrays.checked_axis(0, x.shape, "all_gather"))

    return _map(gathered, t, group)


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
    """Returns the array of the group's replica `source`, on all of its replicas.

    All replicas share one trace, so all call this, and none needs to branch on its id. Between
    processes, the one that calls this is the source, and the others call `broadcast_recv`.

    Args:
        t: The array to send.
        shape: The shape of the array sent.
        dtype: Its dtype.
        group_size: How many consecutive replicas or processes form a group.
        group_key: Names the group.
        instance_key: Names this operation.
        communication_hint: "auto", "ring" or "nccl". XLA picks the algorithm.
        timeout: Between processes, the seconds after which a late one raises `TimeoutError` on
            all. With 0 the job's `stuck_timeout` holds. Inside a step it has no effect.
        source: The sender's place in the group, inside a step.
    """
    x = _array(t)
    _require_type(x, shape, dtype, "broadcast_send")
    group = _group(
        "broadcast_send", group_size, group_key, instance_key, communication_hint, timeout
    )
    if group is None:
        return between_hosts.broadcast(x, shape, x.dtype, group_size, (group_key, instance_key))
    sent = ops.broadcast(x, group, replica_context.checked_source(source, group.size))
    broadcasts, keys = require_replica_context()._broadcasts, (group.size, group_key, instance_key)
    if keys in broadcasts and broadcasts[keys].is_captured:
        raise ValueError(
            f"An earlier broadcast with group_key={group_key} and instance_key={instance_key} was "
            "received under a JAX transformation, whose cached trace would go on giving the old "
            "value. Use another `instance_key`, or the value that `broadcast_send` returns."
        )
    broadcasts[keys] = _Sent(sent, jax_compat.current_trace())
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
    """Returns what `broadcast_send` sent with these keys, in this step or in another process.

    Args:
        shape: The shape of the array sent.
        dtype: Its dtype.
        group_size: How many consecutive replicas or processes form a group.
        group_key: Names the group.
        instance_key: Names this operation.
        communication_hint: "auto", "ring" or "nccl". XLA picks the algorithm.
        timeout: Between processes, the seconds after which a late one raises `TimeoutError` on
            all. With 0 the job's `stuck_timeout` holds. Inside a step it has no effect.
    """
    group = _group(
        "broadcast_recv", group_size, group_key, instance_key, communication_hint, timeout
    )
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
    _require_type(sent.value, shape, dtype, "broadcast_recv")
    sent.is_captured |= jax_compat.current_trace() is not sent.trace
    return sent.value


@dataclasses.dataclass
class _Sent:
    value: jax.Array
    trace: Any
    is_captured: bool = False  # A nested trace closes over it.


def _map(fn: Callable[[jax.Array], jax.Array], t: Any, group: Group | None) -> Any:
    """`fn` of each array, in an order that is the same in every process."""
    leaves, tree = jax.tree.flatten(t, _is_one_array)
    if group is None and not jax.tree_util.treedef_is_leaf(tree):
        between_hosts.announce_structure(trees.describe_tree(tree, ["*"] * len(leaves)))
    for i in trees.sorted_leaf_order(tree):
        leaves[i] = fn(_array(leaves[i]))
    return tree.unflatten(leaves)


def _is_one_array(node: Any) -> bool:
    return node is None or arrays.is_number_list(node) or (type(node) is list and not node)


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _choice(name: str, given: Any, choices: Any) -> str:
    for choice in choices:
        if isinstance(given, str) and given.lower() == choice.lower():
            return choice
    raise ValueError(f"`{name}` is {given!r}. Use one of {', '.join(map(repr, choices))}.")


def _array(t: Any) -> jax.Array:
    return jnp.asarray(arrays.as_array(t, "The value given to the collective"))


def _group(
    caller: str, size: Any, group_key: Any, instance_key: Any, hint: Any, timeout: Any
) -> Group | None:
    """The replicas that take part; None where processes do, once all of them are here."""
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
    if size > 0 and current.replica is None and current.trace_state is None and startup.has_peers():
        is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
        if timeout is not None and not (is_number and timeout >= 0):
            raise ValueError(f"`timeout` must be seconds, or 0 for no limit, but is {timeout!r}.")
        between_hosts.await_processes(caller, float(timeout or 0))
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

"""The rules for reading and writing a storage in each context."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from replicax.collectives import combining, ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.context import current
from replicax.core.enums import ReduceOp, VariableAggregation
from replicax.core.mesh import outside_user_mesh, own_copy
from replicax.core.values import ReplicaSpec
from replicax.jaxprs.markers import Note, mark
from replicax.variables import conversions, shard_ops
from replicax.variables.storage import VariableStorage, state_lock

# From the old value and the argument to the new value. None replaces the old value.
Update: TypeAlias = Callable[[Any, Any], Any] | None


def in_step() -> bool:
    return current.trace_state is not None and current.trace_state.is_step


def require_no_bare_jit(name: str) -> None:
    """Refuses a trace that replicax does not own, which would keep today's value for ever."""
    if not jax_compat.is_eager() and isinstance(mark([0], Note.TRACED)[0], jax.core.Tracer):
        raise RuntimeError(
            f"{name} is used under `jax.jit`, `pmap` or `lax` control flow outside replicax, "
            "which would freeze its value. Use `rx.function` or `strategy.run` instead, or pass "
            "`variable.value` in as an argument."
        )


def stored_arrays(storage: VariableStorage) -> list[jax.Array]:
    """This replica's blocks inside a step, and the stored arrays anywhere else."""
    if current.trace_state is not None:
        return current.trace_state.read(storage)
    require_no_bare_jit(storage.name)
    return storage.lend()


def _has_own_copy() -> bool:
    return current.replica is not None or current.update_device is not None


def read(storage: VariableStorage, aggregation: VariableAggregation) -> list[jax.Array]:
    """The Variable's arrays, whole, as the calling context sees them."""
    layouts = storage.layouts
    if all(layout.is_mirrored for layout in layouts):
        return stored_arrays(storage)
    assert storage.replicas is not None
    replicas, per_replica = storage.replicas, layouts[0].per_replica
    if per_replica and in_step() and _has_own_copy():
        return stored_arrays(storage)
    if per_replica and aggregation is VariableAggregation.NONE:
        raise ValueError(
            f"{storage.name} has a value on each replica and no aggregation, so it has no single "
            "value. Give it an `aggregation`, or use `strategy.local_results(variable)`."
        )
    pairs = list(zip(stored_arrays(storage), layouts))
    if in_step() and per_replica:
        return [aggregate(aggregation, x, Group.of(replicas)) for x, _ in pairs]
    if in_step():
        return [shard_ops.gather(x, lay.split, replicas) if lay.split else x for x, lay in pairs]
    if current.trace_state is None:
        replicas.hosts.announce(f"read {storage.job_name}")
    if not per_replica:
        return [conversions.whole_of(x, layout, storage) for x, layout in pairs]
    specs = [ReplicaSpec.of(replicas, [lay.shape] * replicas.size, lay.dtype) for lay in layouts]
    if aggregation is VariableAggregation.ONLY_FIRST_REPLICA:
        return [combining.first_replica(spec)(x) for spec, (x, _) in zip(specs, pairs)]
    op = ReduceOp(aggregation.name)
    return [combining.reducer(spec, op, None)(x) for spec, (x, _) in zip(specs, pairs)]


def read_to_host(storage: VariableStorage, aggregation: VariableAggregation) -> list[Any]:
    """`read` as NumPy arrays. Those that span hosts are gathered one by one, to spare memory."""
    replicas, layouts = storage.replicas, storage.layouts
    spans_hosts = replicas is not None and replicas.hosts.count > 1 and current.trace_state is None
    values: Iterable[jax.Array]
    if replicas and spans_hosts and any(layout.split or layout.model_spec for layout in layouts):
        if layouts[0].per_replica:
            values = read(storage, aggregation)
        else:
            replicas.hosts.announce(f"read {storage.job_name}")
            values = (
                conversions.whole_of(*pair, storage)
                for pair in zip(stored_arrays(storage), layouts)
            )
        values = map(conversions.replicated, values)
    else:
        values = read(storage, aggregation)
    return [x if arrays.is_key(x.dtype) else np.array(x)[()] for x in values]


def aggregate(aggregation: VariableAggregation, x: Any, group: Group) -> jax.Array:
    if aggregation is VariableAggregation.ONLY_FIRST_REPLICA:
        return ops.broadcast(x, group)
    return ops.all_reduce(ReduceOp(aggregation.name), x, group)


def write(
    storage: VariableStorage,
    aggregation: VariableAggregation,
    values: Sequence[Any],
    update: Update,
) -> None:
    """Applies checked, whole `values` to the Variable, by the rules of the calling context."""
    is_total = (
        aggregation is VariableAggregation.SUM
        and any(layout.per_replica for layout in storage.layouts)
        and not _has_own_copy()
    )
    if is_total and update is not None:
        raise ValueError(
            f"{storage.name} is a sum over replicas, so outside a step it can only be set. Add to "
            "it inside `strategy.run`, or use `variable.assign(variable.value + x)`."
        )
    trace_state = current.trace_state
    if trace_state is None:
        _write_now(storage, values, update, is_total)
        return
    old = trace_state.read(storage) if update else ()
    if trace_state.is_step:
        new = _blocks_to_write(storage, aggregation, values, is_total)
    else:
        new = _to_stored(storage, values, is_total)
    trace_state.write(storage, list(map(update, old, new)) if update else new)


def _to_stored(storage: VariableStorage, values: Sequence[Any], is_total: bool) -> list[jax.Array]:
    pairs = zip(values, storage.layouts)
    return [conversions.stored_from(x, layout, storage, is_total=is_total) for x, layout in pairs]


@outside_user_mesh
def _write_now(
    storage: VariableStorage, values: Sequence[Any], update: Update, is_total: bool
) -> None:
    require_no_bare_jit(storage.name)
    if not jax_compat.is_eager():
        values = mark(jax.lax.stop_gradient(list(values)), Note.MIRRORED_WRITE, storage.name)
    if any(isinstance(x, jax.core.Tracer) for x in values):
        raise RuntimeError(
            f"{storage.name} is given a traced value outside replicax. Write it inside "
            "`rx.function` or `strategy.run`."
        )
    if storage.owner is not None:
        values = storage.owner.hosts.agree_on_write(storage.job_name, list(values))
    with jax.core.eval_context(), state_lock:
        new = _to_stored(storage, values, is_total)
        if update:
            storage.require_value()
            if storage.owner is None:  # The two may lie on different devices.
                storage.arrays = list(map(own_copy, storage.arrays))
                new = [
                    jax.device_put(x, old.sharding) if old.committed else x
                    for x, old in zip(new, storage.arrays)
                ]
            new = list(map(update, storage.arrays, new))
        storage.store(new)
        storage.lent = False


def _blocks_to_write(
    storage: VariableStorage,
    aggregation: VariableAggregation,
    values: Sequence[Any],
    is_total: bool,
) -> list[jax.Array]:
    replicas = current.trace_state.replicas
    group = Group.of(replicas)
    from_replicas = current.replica is not None and current.update_device is None
    written = []
    for value, layout in zip(values, storage.layouts):
        x = arrays.strongly_typed(value)
        if from_replicas and not layout.per_replica and aggregation is not VariableAggregation.NONE:
            if aggregation is VariableAggregation.MEAN:
                current.trace_state.equal_weights.append(f"The MEAN aggregation of {storage.name}")
            x = jnp.asarray(aggregate(aggregation, x, group), layout.dtype)
        if layout.split or is_total:
            (x,) = mark([x], Note.MIRRORED_WRITE, storage.name)
        if is_total:
            x = shard_ops.exact_share(x, group.rank(), group.size)
        written.append(shard_ops.take(x, layout.split, replicas) if layout.split else x)
    return written

"""One update inside a step: sum the gradients, run Optax on shards or rows, write back."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from replicax.core.context import current
from replicax.core.mesh import default_replicas
from replicax.training.optimizer import gradients, sparse
from replicax.training.optimizer.lazy import LazyUpdate
from replicax.training.optimizer.parameters import Parameters
from replicax.training.optimizer.partitioning import LocalShard, run_on_shards, whole_type
from replicax.training.optimizer.state import StateForm
from replicax.variables import rows
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage
from replicax.variables.trace_state import active_trace


def apply_update(
    update: Callable[..., Sequence[Any]],
    local: Sequence[Any],
    parameters: Parameters,
    form: StateForm,
    state_storages: Sequence[VariableStorage],
    wire_dtype: DTypeLike | None,
) -> None:
    """`update` maps summed gradients, parameters and `state_storages`' arrays to the new two."""
    count = len(local)
    parameter_storages = [variable._storage for variable in parameters.variables]
    layouts = parameters.layouts() + [y for storage in state_storages for y in storage.layouts]
    read: Callable[[VariableStorage], list[Any]]
    write: Callable[[VariableStorage, list[Any]], None]
    if current.global_view:  # The update is that of one device, and XLA shards it.
        replicas, layouts = default_replicas(), [Layout(y.shape, y.dtype) for y in layouts]
        read, write = (lambda storage: storage.read()), (lambda storage, x: storage.write(x, None))
    else:
        replicas, read, write = active_trace().replicas, active_trace().read, active_trace().write
    by_variable = list(map(read, parameter_storages))
    old = parameters.select(by_variable) + [x for storage in state_storages for x in read(storage)]
    sharded = [layout.sharded_dims for layout in layouts]
    owners = [*range(count), *form.owners]

    # A gradient is needed only in the shards in which its parameter or its state is held.
    dims_of = {owner: dims for owner, dims in zip(owners, sharded) if dims}
    needed = [dims_of.get(i, ()) for i in range(count)]
    grads = gradients.summed(local, layouts, needed, replicas, wire_dtype)
    if replicas.platform == "cpu":
        _wait_for_all(
            [g for g, dims in zip(grads, sharded) if isinstance(g, LocalShard) and not dims]
        )
    inputs = [LocalShard(x, dims) if dims else x for x, dims in zip(old, sharded)]

    tables = {i: g for i, g in enumerate(grads) if isinstance(g, sparse.Rows)}
    if tables:
        held = list(map(whole_type, inputs))
        types = [None if g is None else x for g, x in zip(grads, held)]
        lazy = LazyUpdate(update, types, held, owners, tables)
        update = lazy if lazy.tables else update
        for i in sorted(tables.keys() - lazy.tables):
            grads[i] = sparse.as_dense(tables.pop(i), layouts[i], needed[i], replicas)
    by_rows = {i: tables[owner].ids for i, owner in enumerate(owners) if owner in tables}
    for i, ids in by_rows.items():
        inputs[i] = rows.take_shared(old[i], sharded[i], replicas, ids)
    grads = [tables[i].values if i in tables else g for i, g in enumerate(grads)]

    wanted = [() if i in by_rows else dims for i, dims in enumerate(sharded)]
    new = run_on_shards(update, grads + inputs, wanted, replicas)
    for i, ids in by_rows.items():
        new[i] = sparse.with_rows(old[i], sharded[i], replicas, sparse.Rows(ids, new[i]))

    remaining = iter(new)
    for v, i in parameters.places:
        by_variable[v][i] = next(remaining)
    for storage, values in zip(parameter_storages, by_variable):
        write(storage, values)
    for storage in state_storages:
        write(storage, [next(remaining) for _ in storage.layouts])


def _wait_for_all(shards: Sequence[LocalShard]) -> None:
    """Holds back the updates of mirrored parameters until the backward pass is over.

    Otherwise a gather might overwrite a parameter that is still needed, so XLA would copy each
    one first. On CPU nothing is lost, since the same cores do both.
    """
    if len(shards) > 1:
        for shard, array in zip(shards, jax.lax.optimization_barrier([x.array for x in shards])):
            shard.array = array

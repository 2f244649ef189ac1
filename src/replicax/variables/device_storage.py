"""Variables on this job's devices, and the rules for reading and writing them in each context."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from replicax import jaxprs
from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays, jax_compat
from replicax.core.context import Relocation, current
from replicax.core.devices import Device
from replicax.core.enums import ReduceOp, VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.mesh import ReplicaMesh, outside_user_mesh, own_copy
from replicax.core.values import ReplicaSpec
from replicax.cross_replica import combining
from replicax.jaxprs.markers import Note, mark
from replicax.variables import conversions, rows, scattering, shard_ops, snapshots, views
from replicax.variables.buffers import BufferStorage
from replicax.variables.initial import InitialValue
from replicax.variables.layout import Layout
from replicax.variables.packs import Packing
from replicax.variables.shard import Shard, unshard
from replicax.variables.storage import (
    ReadRegions,
    SavedArray,
    ScatterOp,
    Update,
    require_concrete,
    require_no_bare_jit,
    state_lock,
    while_writing,
)
from replicax.variables.structure import Structure
from replicax.variables.trace_state import active_trace

# How a Variable's arrays would lie on any replicas, or with None, whole on one device.
LayoutPlan: TypeAlias = Callable[[ReplicaMesh | None], Sequence[Layout]]


class DeviceStorage(BufferStorage):
    """Arrays that stay on a strategy's replicas: mirrored, sharded, or one on each."""

    plan: LayoutPlan

    def initialize(self, initial: InitialValue) -> None:
        """Gives the arrays their first value, which on several hosts is the chief's."""
        hosts, leaves = self.owner.hosts if self.owner else Hosts(), initial.leaves
        if initial.compute is not None and initial.jaxpr is not None:
            if hosts.have_same(f"make {self.job_name}", jaxprs.constants(initial.jaxpr)):
                self.set_arrays(conversions.computed(initial.compute, self))
                return
            # Each host has its own seed, so only the chief's result can count.
            leaves = jax.jit(initial.compute)() if hosts.index == 0 else leaves
        require_no_bare_jit(self.name)
        self.set_arrays(self._to_stored(hosts.from_chief(self.job_name, leaves), False))

    def read(self) -> list[jax.Array]:
        layouts, replicas, aggregation = self.layouts, self.replicas, self.aggregation
        if replicas is None or all(layout.is_stored_whole for layout in layouts):
            return self.stored_arrays()
        per_replica = layouts[0].per_replica
        if per_replica and current.in_step and _has_own_copy():
            return self.stored_arrays()
        if per_replica and aggregation is VariableAggregation.NONE:
            raise ValueError(
                f"{self.name} has a value on each replica and no aggregation, so it has no single "
                "value. Give it an `aggregation`, or use `strategy.local_results(variable)`."
            )
        pairs = list(zip(self.stored_arrays(), layouts))
        if current.in_step and per_replica:
            return [_aggregate(aggregation, x, Group.of(replicas)) for x, _ in pairs]
        if current.in_step:
            return [shard_ops.gather(x, y.sharded_dims, replicas) for x, y in pairs]
        if current.trace_state is None:
            replicas.hosts.announce(f"read {self.job_name}")
        if not per_replica:
            return [conversions.whole_of(x, layout, self) for x, layout in pairs]
        specs = [ReplicaSpec.of(replicas, [y.shape] * replicas.size, y.dtype) for y in layouts]
        if aggregation is VariableAggregation.ONLY_FIRST_REPLICA:
            return [combining.first_replica(spec)(x) for spec, (x, _) in zip(specs, pairs)]
        op = ReduceOp(aggregation.name)
        return [combining.reducer(spec, op, None)(x) for spec, (x, _) in zip(specs, pairs)]

    def read_to_host(self) -> list[Any]:
        replicas, layouts = self.replicas, self.layouts
        spans_hosts = replicas and replicas.hosts.count > 1 and current.trace_state is None
        values: Iterable[jax.Array]
        if not (replicas and spans_hosts and any(y.spec for y in layouts)):
            values = self.read()
        elif layouts[0].per_replica:
            values = map(conversions.replicated, self.read())
        else:  # The arrays are gathered one by one, to spare memory.
            replicas.hosts.announce(f"read {self.job_name}")
            pairs = zip(self.stored_arrays(), layouts)
            values = (conversions.replicated(conversions.whole_of(*pair, self)) for pair in pairs)
        return [x if arrays.is_key(x.dtype) else np.array(x)[()] for x in values]

    def read_local(self) -> list[Any]:
        if not current.in_step or not any(layout.sharded_dims for layout in self.layouts):
            return self.read()
        pairs = zip(self.stored_arrays(), self.layouts)
        return [
            Shard.of(x, layout.sharded_dims) if layout.sharded_dims else x for x, layout in pairs
        ]

    def read_rows(self, ids: jax.Array) -> jax.Array:
        return rows.look_up(self, ids)

    def read_shards(self) -> list[jax.Array]:
        return rows.read_shards(self)

    def write(self, values: Sequence[Any], update: Update) -> None:
        is_total = (
            self.aggregation is VariableAggregation.SUM
            and any(layout.per_replica for layout in self.layouts)
            and not _has_own_copy()
        )
        if is_total and update is not None and not current.global_view:
            raise ValueError(
                f"{self.name} is a sum over replicas, so outside a step it can only be set. Add to "
                "it inside `strategy.run`, or use `variable.assign(variable.value + x)`."
            )
        if current.trace_state is None:
            self._write_now(values, update, is_total)
            return
        trace_state = active_trace()
        old = trace_state.read(self) if update else ()
        convert = self._to_own_shards if trace_state.is_step else self._to_stored
        new = convert(values, is_total)
        trace_state.write(self, list(map(update, old, new)) if update else new)

    @outside_user_mesh
    def _write_now(self, values: Sequence[Any], update: Update, is_total: bool) -> None:
        values = require_concrete(values, self.name, Note.MIRRORED_WRITE)
        if self.owner is not None:
            values = self.owner.hosts.agree_on_write(self.job_name, values)
        with jax.core.eval_context():
            while_writing([self], self._replace, self._to_stored(values, is_total), update)

    def _replace(self, new: list[Any], update: Update) -> None:
        if update:
            self.require_value()
            new = self._updated(update, new)
        self._store(new, False)

    def _updated(self, update: Callable[[Any, Any], Any], new: list[Any]) -> list[jax.Array]:
        return list(map(update, self.arrays, new))

    def scatter(self, op: ScatterOp, indices: Any, values: Any) -> None:
        (layout,), replicas = self.layouts, self.replicas
        updates = scattering.Updates(*jax.lax.stop_gradient((indices, values)))
        if layout.per_replica and not (current.in_step and _has_own_copy()):
            self.write([scattering.on_whole_array(op)(self.read()[0], updates)], None)
            return
        if current.in_step:
            trace_state, updates = active_trace(), self._shared(op, updates)
            (shard,), dims = trace_state.read(self), layout.sharded_dims
            new = scattering.in_shard(op, shard, dims, trace_state.replicas, updates)
            trace_state.write(self, [new])
            return
        apply = scattering.on_whole_array(op)
        if replicas is not None and not (layout.is_stored_whole and current.trace_state):
            apply = scattering.on_stored_array(replicas, layout, op)
        if current.trace_state is None:
            self._scatter_now(apply, updates)
        else:
            active_trace().write(self, [apply(active_trace().read(self)[0], updates)])

    def _shared(self, op: ScatterOp, updates: scattering.Updates) -> scattering.Updates:
        """The updates that this replica applies in a step."""
        trace_state, aggregation = active_trace(), self.aggregation
        if self.layouts[0].per_replica:
            return scattering.Updates(*map(jnp.asarray, updates))
        from_replicas = current.replica is not None and current.update_device is None
        if from_replicas and aggregation is not VariableAggregation.NONE:
            group = Group.of(trace_state.replicas)
            if op in ("min", "max", "update") and aggregation.name in ("SUM", "MEAN"):
                raise NotImplementedError(
                    f"`scatter_{op}` cannot take the {aggregation.name} of the replicas' updates "
                    f"to {self.name}. Use aggregation='only_first_replica', or none and "
                    "`ctx.all_gather` the indices and the values."
                )
            if aggregation is VariableAggregation.MEAN:
                trace_state.equal_weights.append(f"The MEAN aggregation of {self.name}")
            lengths = trace_state.lengths(updates.indices)
            updates = scattering.aggregated(aggregation, updates, group, lengths)
        return scattering.Updates(*mark(updates, Note.MIRRORED_WRITE, self.name))

    @outside_user_mesh
    def _scatter_now(self, apply: Callable[..., jax.Array], updates: Sequence[Any]) -> None:
        updates, replicas = require_concrete(updates, self.name, Note.MIRRORED_WRITE), self.replicas
        if self.owner is not None:
            updates = self.owner.hosts.agree_on_write(self.job_name, updates)
        with jax.core.eval_context():
            placed = (
                replicas.place(x, replicas.replicated)
                if replicas
                else jax.device_put(own_copy(x), self.home)
                for x in updates
            )
            while_writing([self], self._replace, [scattering.Updates(*placed)], apply)

    def _to_stored(self, values: Sequence[Any], is_total: bool) -> list[jax.Array]:
        pairs = zip(values, self.layouts)
        return [conversions.stored_from(x, layout, self, is_total=is_total) for x, layout in pairs]

    def _to_own_shards(self, values: Sequence[Any], is_total: bool) -> list[jax.Array]:
        trace_state, aggregation = active_trace(), self.aggregation
        group = Group.of(trace_state.replicas)
        from_replicas = current.replica is not None and current.update_device is None
        aggregates = from_replicas and aggregation is not VariableAggregation.NONE
        written = []
        for value, layout in zip(values, self.layouts):
            if isinstance(value, Shard):
                if value.dims == layout.sharded_dims and not aggregates:
                    mark([0], Note.MIRRORED_WRITE, self.name)  # All replicas must get here.
                    own = arrays.strongly_typed(value.own_array())
                    written.append(
                        shard_ops.with_zero_padding(own, value.dims, trace_state.replicas)
                    )
                    continue
                value = unshard(value)
            x = arrays.strongly_typed(value)
            if aggregates and not layout.per_replica:
                if aggregation is VariableAggregation.MEAN:
                    trace_state.equal_weights.append(f"The MEAN aggregation of {self.name}")
                x = jnp.asarray(_aggregate(aggregation, x, group), layout.dtype)
            if layout.sharded_dims or is_total:
                (x,) = mark([x], Note.MIRRORED_WRITE, self.name)
            if is_total:
                x = shard_ops.exact_share(x, group.rank(), group.size)
            written.append(shard_ops.take(x, layout.sharded_dims, trace_state.replicas))
        return written

    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        return snapshots.snapshot(self, hosts, turn)

    def load(self, read: ReadRegions) -> Callable[[], None]:
        return snapshots.load(self, read)

    def public_shardings(self) -> list[Any]:
        assert self.replicas is not None
        return [layout.sharding(self.replicas) for layout in self.layouts]

    def describe_placement(self) -> str:
        return views.placement(self)

    def html(self, name: str, structure: Structure) -> str | None:
        return views.variable_html(name, structure, self) if jax_compat.is_eager() else None

    def release(self) -> None:
        # An optimizer state's plan and first value refer to the Variables that it trains.
        self.plan, self.deferred = (lambda _: ()), None
        super().release()

    def relocated(self, relocation: Relocation) -> "DeviceStorage":
        source, target, stand_ins = relocation
        if self.owner is source and self not in stand_ins:
            stand_ins[self] = storage_on(target, None, self.name, self.plan, self.aggregation)
        return stand_ins.get(self, self)


class PackedStorage(DeviceStorage):
    """Many small arrays, which programs take in a few packs. Each form is made when needed."""

    packing: Packing
    _unpacked: list[jax.Array] | None = None

    def _own_arrays(self) -> Any:
        if self._unpacked is None and self.buffers is not None:
            self._unpacked = self.packing.unpacked(self.buffers)
        return self._unpacked

    def _set_own_arrays(self, arrays: list[jax.Array] | None) -> None:
        self._unpacked, self.buffers = arrays, None

    def held_arrays(self) -> list[jax.Array]:
        return [*super().held_arrays(), *(self._unpacked or ())]

    @property
    def has_value(self) -> bool:
        return super().has_value or self._unpacked is not None

    def buffers_to_read(self, replicas: ReplicaMesh) -> list[jax.Array]:
        if self.buffers is None:
            with state_lock:
                self.buffers, self._unpacked = self.packing.packed(self.arrays), None
        return self.buffers

    def take_results(self, buffers: list[jax.Array]) -> None:
        self._unpacked, self.buffers, self.lent = None, buffers, False


class CentralStorage(DeviceStorage):
    """Whole arrays on one device, `home`. Each program copies them to its replicas, and back."""

    def buffers_to_read(self, replicas: ReplicaMesh) -> list[jax.Array]:
        agreed = replicas.hosts.from_chief(self.job_name, self.buffers)
        return [replicas.place(array, replicas.replicated) for array in agreed]

    def take_results(self, buffers: list[jax.Array]) -> None:
        super().take_results(jax.device_put(buffers, self.home))

    def public_shardings(self) -> list[Any]:
        if self.has_value:
            return [x.sharding for x in self.buffers]
        at_home = self.home and jax.sharding.make_single_device_sharding(self.home)
        return [at_home] * len(self.layouts)


class UnownedStorage(CentralStorage):
    """The whole arrays of a Variable of no strategy. They stay where a program last used them."""

    _visiting: ReplicaMesh | None = None

    def _set_own_arrays(self, arrays: list[jax.Array] | None) -> None:
        self.buffers, self._visiting = arrays, None

    def buffers_to_read(self, replicas: ReplicaMesh) -> list[jax.Array]:
        if self._visiting is not replicas:
            self.buffers, self._visiting = super().buffers_to_read(replicas), replicas
        return self.buffers

    def take_results(self, buffers: list[jax.Array]) -> None:
        self.buffers, self.lent = buffers, False

    def _updated(self, update: Callable[[Any, Any], Any], new: list[Any]) -> list[jax.Array]:
        # The old and the new arrays may lie on different devices.
        return [
            update(old, jax.device_put(x, old.sharding) if old.committed else x)
            for old, x in zip(map(own_copy, self.buffers), new)
        ]


def storage_on(
    owner: ReplicaMesh | None,
    home: Device | None,
    name: str,
    plan: LayoutPlan,
    aggregation: VariableAggregation = VariableAggregation.NONE,
) -> DeviceStorage:
    """An empty storage of the kind that suits a strategy's replicas and parameter device."""
    replicas = owner if home is None else None
    layouts = plan(replicas)
    packing = Packing.of(layouts, replicas) if replicas else None
    kind: type[DeviceStorage] = PackedStorage if packing else DeviceStorage
    if replicas is None:
        kind = CentralStorage if owner else UnownedStorage
    storage = kind(name, layouts, owner, aggregation)
    storage.plan, storage.replicas, storage.home, storage.packing = plan, replicas, home, packing
    return storage


def _has_own_copy() -> bool:
    is_one_of_many = current.replica is not None or current.update_device is not None
    return is_one_of_many and not current.global_view


def _aggregate(aggregation: VariableAggregation, x: Any, group: Group) -> jax.Array:
    if aggregation is VariableAggregation.ONLY_FIRST_REPLICA:
        return ops.broadcast(x, group)
    return ops.all_reduce(ReduceOp(aggregation.name), x, group)

"""A metric's state: one array that any replica or worker merges its own contributions into."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import VariableAggregation
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.cross_replica.combining import Combiner
from replicax.jaxprs.markers import Note
from replicax.variables.device_storage import DeviceStorage
from replicax.variables.layout import Layout
from replicax.variables.owner import current_owner
from replicax.variables.partitioners import FixedShardsPartitioner
from replicax.variables.placement import per_replica_layout
from replicax.variables.storage import ReadRegions, Update, require_concrete
from replicax.variables.structure import Structure
from replicax.variables.trace_state import active_trace
from replicax.variables.variable import Variable

# From two states to the state of both. An array of zeros must be the state of nothing.
Merge: TypeAlias = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class MergeUpdate:
    """A `Merge` as a storage's update. A parameter server calls it as it would a ufunc."""

    merge: Merge

    def __call__(self, state: Any, other: Any, out: np.ndarray | None = None) -> Any:
        return self.merge(state, other)


class MergingStorage(DeviceStorage):
    """A state on each replica, read as the merge of all. Set from outside, replica 0 gets it."""

    merge: Merge
    replicas: ReplicaMesh

    @classmethod
    def of(
        cls, replicas: ReplicaMesh, name: str, zeros: np.ndarray, merge: Merge
    ) -> "MergingStorage":
        def plan(replicas: ReplicaMesh | None) -> list[Layout]:
            return [per_replica_layout(zeros.shape, zeros.dtype, replicas, PartitionSpec())]

        self = cls(name, plan(replicas), replicas, VariableAggregation.SUM)
        self.plan, self.merge = plan, merge
        self._set(zeros)
        return self

    def read(self) -> list[jax.Array]:
        (stored,) = self.stored_arrays()
        if current.in_step:
            return [_merged(self.merge, Group.of(self.replicas), stored[None])]
        return [self._combiner(stored)]

    def read_to_host(self) -> list[Any]:
        return [np.array(x) for x in self.read()]

    @functools.cached_property
    def _combiner(self) -> Combiner:
        replicas = self.replicas
        merged = functools.partial(_merged, self.merge, Group.of(replicas))
        mapped = replicas.shard_map(merged, replicas.split.spec, PartitionSpec())
        return Combiner(replicas, f"read {self.job_name}", mapped)

    def write(self, values: Sequence[Any], update: Update) -> None:
        if current.trace_state is None:
            values = require_concrete(values, self.name, Note.MIRRORED_WRITE)
            (state,) = self.replicas.hosts.agree_on_write(self.job_name, values)
            state = np.asarray(state)
            self._set(np.asarray(update(self.read_to_host()[0], state)) if update else state)
            return
        (state,), trace_state = values, active_trace()
        ranks = Group.of(self.replicas).rank() if current.in_step else _ranks(self.replicas, state)
        new = jnp.where(ranks == 0, state if current.in_step else state[None], 0)
        if update:
            new = (update if current.in_step else jax.vmap(update))(trace_state.read(self)[0], new)
        trace_state.write(self, [new])

    def load(self, read: ReadRegions) -> Callable[[], None]:
        (state,) = read([(0, tuple(slice(0, n) for n in self.layouts[0].shape))])
        return functools.partial(self._set, state)

    @outside_user_mesh
    def _set(self, state: np.ndarray) -> None:
        stored = np.zeros((self.replicas.size, *state.shape), state.dtype)
        stored[0] = state
        with jax.core.eval_context():
            self.store([self.replicas.place(stored, self.replicas.split)])


def _ranks(replicas: ReplicaMesh, state: Any) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (replicas.size, *state.shape), 0)


def _merged(merge: Merge, group: Group, own: jax.Array) -> jax.Array:
    """The merge of all replicas' states, in order. `own` has a leading axis of length 1."""
    states = ops.all_gather(own, group)
    return lax.scan(lambda total, state: (merge(total, state), None), states[0], states[1:])[0]


class Accumulator:
    """Holds a metric's state under the strategy in scope, and adds to it in any context."""

    def __init__(self, name: str, shape: arrays.Shape, dtype: Any, merge: Merge) -> None:
        if current.trace_state is not None:
            raise RuntimeError(
                "A metric cannot be made inside a step, which runs its Python code only once. Make "
                "it beforehand, inside `strategy.scope()`."
            )
        self._zeros = zeros = np.zeros(shape, dtype)
        self._update = MergeUpdate(merge)
        owner = current_owner()
        replicas = owner._variable_replicas
        if replicas is not None and (owner._has_copy_per_replica or replicas.size > 1):
            storage = MergingStorage.of(replicas, name, zeros, merge)
            self.variable = Variable._over(owner, name, Structure.of(zeros)[0], storage)
        else:  # One state will do: that of one replica, or that on a parameter server.
            whole = FixedShardsPartitioner(1)
            self.variable = Variable(zeros, trainable=False, name=name, partitioner=whole)

    def add(self, state_of: Callable[..., jax.Array], *rows: Any, may_pad: bool = True) -> None:
        """Merges in `state_of(*rows)`. With `may_pad`, rows of zeros must add nothing to it."""
        storage, replica = self.variable._storage, current.replica
        has_copies = storage.layouts[0].per_replica
        if not has_copies and replica is not None and replica.num_replicas_in_sync > 1:
            raise ValueError(
                f"{self.variable.name} was made outside the scope of the strategy that runs this "
                "step, so it has no state on each replica. Make it inside `strategy.scope()`."
            )
        trace_state = current.trace_state
        if has_copies and current.in_step and replica is not None:
            merge, new = self._update, state_of(*rows)
        elif has_copies and trace_state and (blocks := _blocks(rows, storage.replicas, may_pad)):
            merge, new = jax.vmap(self._update), jax.vmap(state_of)(*blocks)
        else:
            storage.write([state_of(*rows)], self._update)
            return
        active_trace().write(storage, [merge(active_trace().read(storage)[0], new)])

    def read(self) -> Any:
        """The state of all replicas: a NumPy array, unless it is being traced."""
        return self.variable.numpy() if current.trace_state is None else self.variable.value

    def reset(self) -> None:
        self.variable._storage.write([self._zeros], None)


def _blocks(rows: Sequence[Any], replicas: Any, may_pad: bool) -> list[jax.Array] | None:
    """Under `strategy.jit`, each array with a leading axis that has each replica's own rows.

    A sum over the whole batch would make XLA communicate in every step.
    """
    lengths = {np.shape(x)[:1] for x in rows}
    if not current.global_view or len(lengths) != 1 or lengths <= {(), (0,)}:
        return None
    ((length,),), count = lengths, replicas.size
    if length % count and not may_pad:
        return None
    size = -(-length // count)
    padded = (arrays.pad_to(jnp.asarray(x), (count * size, *x.shape[1:])) for x in rows)
    return [x.reshape(count, size, *x.shape[1:]) for x in padded]


class Metric:
    """What all metrics share."""

    _accumulator: Accumulator
    _state_name: str  # It tells a checkpoint of one kind of metric from that of another.

    def reset_state(self) -> None:
        """Forgets all that was added. On several hosts, all must call it."""
        self._accumulator.reset()

    def state_variables(self) -> dict[str, Variable]:
        """Names what a checkpoint holds of the metric.

        Returns:
            The merged state of all replicas, which restores on any number of them.
        """
        return {self._state_name: self._accumulator.variable}

    def __repr__(self) -> str:
        return self._accumulator.variable.name

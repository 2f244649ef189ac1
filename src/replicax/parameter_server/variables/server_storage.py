"""The storage of a Variable whose arrays are on the parameter servers."""

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import VariableAggregation
from replicax.core.hosts import Hosts
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.core.pickling import pickle_code
from replicax.jaxprs.markers import Note
from replicax.parameter_server import views
from replicax.parameter_server.shipping import OnServers
from replicax.parameter_server.storage.layout import StoredArray
from replicax.parameter_server.storage.store import ShardKey
from replicax.parameter_server.variables.copies import ServerCopy
from replicax.parameter_server.variables.initializers import Initializer
from replicax.parameter_server.variables.remote_arrays import RemoteArrays, check_rows, pull
from replicax.parameter_server.variables.server_access import ServerAccess
from replicax.parameter_server.variables.server_program import ServerProgram
from replicax.parameter_server.variables.server_scatter import scatter_write
from replicax.tracing.program import Body, Program, RemoteStorage
from replicax.tracing.trace import Trace
from replicax.variables import partitioners, scattering
from replicax.variables.layout import Layout
from replicax.variables.owner import StorageRequest
from replicax.variables.storage import (
    ReadRegions,
    SavedArray,
    ScatterOp,
    Update,
    require_concrete,
    require_no_bare_jit,
)
from replicax.variables.structure import Structure
from replicax.variables.trace_state import active_trace

# Any other update is sent as it is, and takes a ufunc's arguments.
_OPERATIONS: dict[Update, Any] = {None: None, operator.add: np.add, operator.sub: np.subtract}


class ServerStorage(RemoteStorage, OnServers):
    """Its arrays last as long as its shared pickle, which the Variable and queued calls hold."""

    def __init__(
        self,
        name: str,
        layouts: Sequence[Layout],
        aggregation: VariableAggregation,
        access: ServerAccess,
        remote: RemoteArrays,
    ) -> None:
        super().__init__(name, layouts, access.channel.replicas, aggregation)
        self.access, self.remote = access, remote
        self.channel, self.servers = access.channel, access.channel.servers

    @classmethod
    def empty(
        cls,
        access: ServerAccess,
        name: str,
        types: Sequence[Any],
        leaves: Sequence[StoredArray],
        aggregation: VariableAggregation = VariableAggregation.NONE,
    ) -> Self:
        """A storage with no value, in places that the placer has already counted."""
        shared = access.require_coordinator("A Variable").reserve()
        weakref.finalize(shared, access.placer.account, leaves, -1).atexit = False
        layouts = [Layout(tuple(x.shape), x.dtype) for x in types]
        self = cls(name, layouts, aggregation, access, RemoteArrays(shared.token, tuple(leaves)))
        self.shared = shared
        return self

    @classmethod
    def create(cls, access: ServerAccess, request: StorageRequest) -> Self:
        """Places a new Variable's arrays on the servers that hold least, and fills them."""
        initial, beside = request.initial, current.colocated_with
        access.require_coordinator("A Variable")
        require_no_bare_jit(request.name)
        try:
            pickle_code(initial.structure)
        except Exception as error:
            raise TypeError(
                f"The pytree of {request.name} cannot be pickled, so it cannot go to a worker: "
                f"{error}. Keep such objects out of the Variable."
            ) from error
        neighbours = beside.remote.leaves if isinstance(beside, ServerStorage) else ()
        near = neighbours[0].layout.servers[0] if neighbours else None
        counts = [
            partitioners.choose_shards(partitioner, x.shape, x.dtype, len(access.roster.servers))
            for x, partitioner in zip(initial.leaves, request.partitioners)
        ]
        pairs = zip(initial.leaves, counts)
        leaves = [access.placer.place(*bits_type(x), *count, near) for x, count in pairs]
        self = cls.empty(access, request.name, initial.leaves, leaves, request.aggregation)
        if initial.compute is not None:
            self._compute_on_servers(initial.compute)
        elif not initial.is_abstract:
            self._send(None, initial.leaves)
        return self

    def _compute_on_servers(self, compute: Callable[[], Sequence[Any]]) -> None:
        initializer = Initializer(jax.make_jaxpr(lambda: list(map(to_bits, compute())))())
        fills: dict[int, list[Any]] = collections.defaultdict(list)
        for number, leaf in enumerate(self.remote.leaves):
            layout = leaf.layout
            offsets = [start for start, _ in layout.bounds()] or [0]
            for shard, shape in enumerate(layout.shapes(leaf.shape)):
                key = ShardKey(self.remote.owner, number, shard)
                fill = initializer.fill(key, shape, layout.axis or 0, offsets[shard])
                for server in leaf.holders(shard):
                    fills[server].append(fill)
        self.servers.execute(fills)

    def read(self) -> list[jax.Array]:
        if current.trace_state is not None:  # A step pulls it once, however often it reads it.
            return active_trace().read(self)
        require_no_bare_jit(self.name)
        return self._with_keys(jax.device_put(self._pull()))

    def read_to_host(self) -> list[Any]:
        if current.trace_state is not None:
            return [np.array(x) for x in self.read()]
        require_no_bare_jit(self.name)
        return self._with_keys([np.array(x)[()] for x in self._pull()])

    def _pull(self) -> list[np.ndarray]:
        return pull(self.servers, [(self.remote, i) for i in range(len(self.layouts))])

    def _with_keys(self, bits: Sequence[Any]) -> list[Any]:
        return [from_bits(x, layout.dtype) for x, layout in zip(bits, self.layouts)]

    def refresh(self) -> None:
        """Pulls the result of an update. This is dead code unless the step reads the Variable."""
        trace_state = active_trace()
        trace_state.note_use_of(self)
        if types := [(leaf.shape, leaf.dtype) for leaf in self.remote.leaves]:
            trace_state.write(self, self._with_keys(self.channel.read(self._pull, [], types)))

    def read_rows(self, ids: jax.Array) -> jax.Array:
        (leaf,) = self.remote.leaves

        def fetch(ids: np.ndarray) -> list[np.ndarray]:
            check_rows(ids, leaf.shape[0], f"The ids that are looked up in {self.name}")
            return [self.remote.rows(self.servers, ids)]

        return self._fetch(fetch, [ids], (*ids.shape, *leaf.shape[1:]))

    def read_shards(self) -> list[jax.Array]:
        layout = self.remote.leaves[0].layout
        if layout.axis is None:
            return self.read()
        return [self._range(layout.axis, start, stop) for start, stop in layout.bounds()]

    def read_item(self, key: Any) -> jax.Array:
        """For a row or a slice of rows, it pulls only those rows."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        length = next(iter(self.layouts[0].shape), 0)
        if type(first) is int and -length <= first < length:
            return self._range(0, first % length, first % length + 1)[(0, *rest)]
        if length and isinstance(first, slice) and first.step is None:
            start, stop, _ = first.indices(length)
            return self._range(0, start, max(start, stop))[(slice(None), *rest)]
        return super().read_item(key)

    def _range(self, axis: int, start: int, stop: int) -> jax.Array:
        (leaf,) = self.remote.leaves
        index = [slice(0, length) for length in leaf.shape]
        index[axis] = slice(start, stop)
        shape = arrays.with_length(leaf.shape, axis, stop - start)
        return self._fetch(lambda: [self.remote.region(self.servers, 0, index)], [], shape)

    def _fetch(self, fetch: Callable[..., Any], args: list[Any], shape: arrays.Shape) -> jax.Array:
        if current.trace_state is None:
            require_concrete(args, self.name, Note.TRACED)
        else:
            active_trace().note_use_of(self)
        (bits,) = self.channel.read(fetch, args, [(shape, self.remote.leaves[0].dtype)])
        return from_bits(jnp.asarray(bits), self.layouts[0].dtype)

    def write(self, values: Sequence[Any], update: Update) -> None:
        for x in values if update else ():
            if arrays.is_key(x.dtype) or (x.dtype == bool and update is operator.sub):
                raise TypeError(f"{self.name} holds {x.dtype}, which has no sums. Use `assign`.")
        if current.trace_state is None:
            values = require_concrete(values, self.name, Note.TRACED)
        else:
            values = list(map(arrays.strongly_typed, values))
            active_trace().write(self, list(map(update, self.read(), values)) if update else values)
        self._send(update, values)

    def scatter(self, op: ScatterOp, indices: Any, values: Any) -> None:
        if current.trace_state is None:
            indices, values = require_concrete([indices, values], self.name, Note.TRACED)
        else:  # This is dead code unless the step reads the whole Variable afterwards.
            updates = scattering.Updates(*map(jnp.asarray, (indices, values)))
            active_trace().write(self, [scattering.scattered(op, self.read()[0], updates)])
        build = functools.partial(scatter_write, self.remote, self.name, op)
        self.channel.write(build, [indices, values], {self.remote.owner})

    def _send(self, update: Update, values: Sequence[Any]) -> None:
        build = functools.partial(self.remote.assignment, _OPERATIONS.get(update, update))
        self.channel.write(build, list(map(to_bits, values)), {self.remote.owner})

    def snapshot(self, hosts: Hosts, turn: int) -> Sequence[SavedArray]:
        shipper = self.access.require_coordinator("A checkpoint")
        copy = ServerCopy(self.servers, shipper, self.remote)
        copy.fill_from_original()
        return copy.arrays

    def load(self, read: ReadRegions) -> Callable[[], None]:
        shipper = self.access.require_coordinator("A checkpoint")
        copy = ServerCopy(self.servers, shipper, self.remote)
        copy.fill_with_zeros()
        wanted = [(i, region) for i, array in enumerate(copy.arrays) for region in array.regions()]
        for (i, region), values in zip(wanted, read(wanted)):
            copy.arrays[i].write(region, values)
        return copy.replace_original

    def build_program(self, name: str, body: Body, trace: Trace, *rest: Any) -> Program:
        storages = [storage for storage in trace.storages if isinstance(storage, ServerStorage)]
        if any(storage.channel is not self.channel for storage in storages):
            raise ValueError(
                "This `rx.function` uses Variables of two ParameterServerStrategies. Give each "
                "strategy a function of its own."
            )
        remotes: dict[Any, RemoteArrays] = {storage: storage.remote for storage in storages}
        return ServerProgram(self.channel, remotes, name, body, trace, *rest)

    def public_shardings(self) -> list[Any]:
        tasks = self.servers.tasks
        return [tuple(str(tasks[s]) for s in leaf.layout.servers) for leaf in self.remote.leaves]

    def describe_placement(self) -> str:
        return views.placement(self.remote.leaves)

    def html(self, name: str, structure: Structure) -> str:
        leaves, roster = self.remote.leaves, self.access.roster
        return views.variable_html(name, structure, self.layouts, leaves, roster)

    def release(self) -> None:
        vars(self).pop("shared", None)
        super().release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ServerStorage, (self.name, self.layouts, self.aggregation, self.access, self.remote)

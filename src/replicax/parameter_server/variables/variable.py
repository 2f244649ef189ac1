"""A `Variable` whose arrays are on the parameter servers."""

from __future__ import annotations

import collections
import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays, jax_compat
from replicax.core.context import current
from replicax.core.key_bits import bits_type, from_bits, to_bits
from replicax.jaxprs.markers import Note, mark
from replicax.parameter_server import views
from replicax.parameter_server.per_worker import Recipe
from replicax.parameter_server.shipping import Parcel, Shippable, Shipper
from replicax.parameter_server.storage.layout import Leaf
from replicax.parameter_server.storage.store import Key
from replicax.parameter_server.variables.copies import ServerCopy
from replicax.parameter_server.variables.initializers import Initializer
from replicax.parameter_server.variables.mirror import Mirror
from replicax.parameter_server.variables.remote_arrays import RemoteArrays, check_rows, pull
from replicax.parameter_server.worker_context import current_worker
from replicax.variables import access, partitioners
from replicax.variables.initial import InitialValue
from replicax.variables.layout import Layout
from replicax.variables.structure import Structure, checked_array
from replicax.variables.variable import Variable

_METHODS = {None: "assign", operator.add: "assign_add", operator.sub: "assign_sub"}
_SHIPPED = ("_name", "_label", "_synchronization", "_aggregation", "_trainable", "_structure")


class ServerVariable(Variable, Shippable):
    """What `rx.Variable` makes in the scope of a `ParameterServerStrategy`.

    Its arrays last as long as its parcel, which queued calls that use it hold too.
    """

    _storage: Mirror

    def _allocate(self, initial: InitialValue, chosen: Sequence[Any]) -> None:
        strategy = self._strategy
        session = strategy._require_coordinator("A Variable")
        access.require_no_bare_jit(self._label)
        beside = getattr(current.colocated_with, "_remote", None)
        near = beside.leaves[0].layout.servers[0] if beside and beside.leaves else None
        counts = [
            partitioners.choose_shards(partitioner, x.shape, x.dtype, len(session.servers))
            for x, partitioner in zip(initial.leaves, chosen)
        ]
        leaves = [
            strategy._placer.place(*bits_type(x), *count, near)
            for x, count in zip(initial.leaves, counts)
        ]
        self._settle(initial.leaves, leaves, session.shipper.new_token())
        if initial.compute is not None:
            self._initialize(initial.compute)
        elif not initial.is_abstract:
            self._send("assign", initial.leaves)

    @classmethod
    def _at(
        cls, strategy: Any, name: str, structure: Structure, types: Any, leaves: Sequence[Leaf]
    ) -> Self:
        """An empty Variable for the library's own state, with its arrays in the given places."""
        self = object.__new__(cls)
        self._describe(False, name, "auto", "none")
        self._strategy, self._structure = strategy, structure
        strategy._placer.account(leaves)
        self._settle(types, leaves, strategy._session.shipper.new_token())
        return self

    def _settle(self, types: Sequence[Any], leaves: Sequence[Leaf], owner: int) -> None:
        """Gives the Variable its place, which is freed along with its parcel."""
        strategy, shipper = self._strategy, self._strategy._session.shipper
        layouts = [Layout(tuple(x.shape), x.dtype) for x in types]
        if self._label == "the Variable":
            single = self._structure.is_single
            held = arrays.describe(layouts[0].shape, layouts[0].dtype) if single else "pytree"
            self._label = f"Variable({held})"
        remote = RemoteArrays(owner, tuple(leaves))
        self._storage = Mirror(self._label, layouts, strategy._channel, remote)
        self._plan = lambda _: layouts
        fields = {name: getattr(self, name) for name in _SHIPPED}
        try:
            pickled = shipper.pickle(Recipe(_on_worker, fields, layouts, remote))
        except Exception as error:
            strategy._placer.account(leaves, -1)
            raise TypeError(
                f"The pytree of {self._label} cannot be pickled, so it cannot go to a worker: "
                f"{error}. Keep such objects out of the Variable."
            ) from error
        self._parcel = shipper.wrap(pickled, owner)
        weakref.finalize(self._parcel, strategy._placer.account, leaves, -1).atexit = False
        strategy._variables[id(self)] = self

    def _initialize(self, compute: Callable[[], Sequence[Any]]) -> None:
        initializer = Initializer(jax.make_jaxpr(lambda: list(map(to_bits, compute())))())
        fills: dict[int, list[Any]] = collections.defaultdict(list)
        for number, leaf in enumerate(self._remote.leaves):
            layout = leaf.layout
            offsets = [start for start, _ in layout.bounds()] or [0]
            for shard, shape in enumerate(layout.shapes(leaf.shape)):
                key = Key(self._remote.owner, number, shard)
                fill = initializer.fill(key, shape, layout.axis or 0, offsets[shard])
                for server in leaf.holders(shard):
                    fills[server].append(fill)
        self._storage.channel.servers.execute(fills)

    @property
    def _remote(self) -> RemoteArrays:
        assert self._storage.remote is not None
        return self._storage.remote

    def _parcel_for(self, shipper: Shipper) -> Parcel:
        self._strategy._require_own(shipper, self._label)
        return self._parcel

    def _placement(self) -> str:
        return views.placement(self._remote.leaves)

    def _repr_html_(self) -> str:
        layouts, leaves, roster = self._storage.layouts, self._remote.leaves, self._strategy._roster
        return views.variable_html(self._name, self._structure, layouts, leaves, roster)

    @property
    def sharding(self) -> Any:
        """The task that holds each shard, such as `('ps 0', 'ps 1')`; or a pytree of that."""
        tasks = self._storage.channel.servers.tasks
        homes = [tuple(str(tasks[s]) for s in leaf.layout.servers) for leaf in self._remote.leaves]
        return self._structure.build(homes, with_static=False)

    @property
    def value(self) -> Any:
        """The whole value. A step pulls it once, however often it reads it."""
        if current.trace_state is not None:
            return self._structure.build(current.trace_state.read(self._storage))
        return self._structure.build(self._with_keys(jax.device_put(self._pull())))

    def numpy(self) -> Any:
        if current.trace_state is not None:
            return super().numpy()
        return self._structure.build(self._with_keys([np.array(x)[()] for x in self._pull()]))

    def _pull(self) -> list[np.ndarray]:
        access.require_no_bare_jit(self._label)
        everything = [(self._remote, number) for number in range(len(self._remote.leaves))]
        return pull(self._storage.channel.servers, everything)

    def _with_keys(self, bits: Sequence[Any]) -> list[Any]:
        return [from_bits(x, layout.dtype) for x, layout in zip(bits, self._storage.layouts)]

    def _refresh_mirror(self) -> None:
        """After a write that the servers work out. It is dead code unless the step reads on."""
        channel, remote = self._storage.channel, self._remote
        everything = [(remote, number) for number in range(len(remote.leaves))]
        types = [(leaf.shape, leaf.dtype) for leaf in remote.leaves]
        if not types:
            return
        bits = channel.read(lambda: pull(channel.servers, everything), [], types)
        current.trace_state.write(self._storage, self._with_keys(bits))

    @property
    def shards(self) -> list[jax.Array]:
        """The pieces of a single array, in order, as the servers hold them."""
        self._single_layout("`shards`")
        layout = self._remote.leaves[0].layout
        if layout.axis is None:
            return [self.value]
        return [self._range(layout.axis, start, stop) for start, stop in layout.bounds()]

    def _range(self, axis: int, start: int, stop: int) -> jax.Array:
        channel, remote, (leaf,) = self._storage.channel, self._remote, self._remote.leaves
        index = [slice(0, length) for length in leaf.shape]
        index[axis] = slice(start, stop)
        shape = arrays.with_length(leaf.shape, axis, stop - start)
        return self._read(lambda: [remote.block(channel.servers, 0, index)], [], shape)

    def _lookup(self, ids: Any) -> jax.Array:
        channel, remote, (leaf,) = self._storage.channel, self._remote, self._remote.leaves
        what = f"The ids that are looked up in {self._label}"

        def fetch(ids: np.ndarray) -> list[np.ndarray]:
            check_rows(ids, leaf.shape[0], what)
            return [remote.rows(channel.servers, ids)]

        return self._read(fetch, [ids], (*ids.shape, *leaf.shape[1:]))

    def _read(self, fetch: Callable[..., Any], args: list[Any], shape: arrays.Shape) -> jax.Array:
        if current.trace_state is None:
            require_concrete(args, self._label)
        (bits,) = self._storage.channel.read(fetch, args, [(shape, self._remote.leaves[0].dtype)])
        return from_bits(jnp.asarray(bits), self._storage.layouts[0].dtype)

    def __getitem__(self, key: Any) -> Any:
        """A row or a run of rows comes without the rest of the table."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        length = len(self) if self._structure.is_single and self.ndim else 0
        if type(first) is int and -length <= first < length:
            return self._range(0, first % length, first % length + 1)[(0, *rest)]
        if length and isinstance(first, slice) and first.step is None:
            start, stop, _ = first.indices(length)
            return self._range(0, start, max(start, stop))[(slice(None), *rest)]
        return self.value[key]

    def __len__(self) -> int:
        shapes = self.shape
        if self._structure.is_single and not shapes:
            raise TypeError(f"{self._label} is a scalar, so it has no length.")
        return shapes[0] if self._structure.is_single else len(shapes)

    def __getattr__(self, name: str) -> Any:
        if name in ("ndim", "size") and self._structure.is_single:
            return len(self.shape) if name == "ndim" else math.prod(self.shape)
        return super().__getattr__(name)

    def _write(self, value: Any, update: access.Update) -> Self:
        structure, label, storage = self._structure, self._label, self._storage
        entries = structure.match(value, "The value written", label)
        values = [
            checked_array(entry, layout, f"The value written to {structure.label(label, i)}")
            for i, (entry, layout) in enumerate(zip(entries, storage.layouts))
        ]
        for x in values if update else ():
            if arrays.is_key(x.dtype) or (x.dtype == bool and update is operator.sub):
                raise TypeError(f"{label} holds {x.dtype}, which has no sums. Use `assign`.")
        if trace_state := current.trace_state:
            values = list(map(arrays.strongly_typed, values))
            trace_state.write(
                storage, list(map(update, trace_state.read(storage), values)) if update else values
            )
        else:
            values = require_concrete(values, label)
        self._send(_METHODS[update], values)
        return self

    def _send(self, method: str, values: Sequence[Any]) -> None:
        remote = self._remote
        build = functools.partial(remote.assignment, method)
        self._storage.channel.write(build, list(map(to_bits, values)), {remote.owner})

    def _snapshot(self) -> ServerCopy:
        """The present value, kept on the servers, for a checkpoint to read block by block."""
        return ServerCopy.snapshot(self._session, self._remote)

    def _blank(self) -> ServerCopy:
        """Zeros of the same shapes, for a checkpoint to fill block by block."""
        return ServerCopy.zeros(self._session, self._remote)

    def _adopt(self, filled: ServerCopy) -> None:
        filled.move_to(self._remote)

    @property
    def _session(self) -> Any:
        return self._strategy._require_coordinator("A checkpoint")

    def __reduce__(self) -> Any:
        raise TypeError(
            f"{self._label} lives on parameter servers and cannot be pickled or copied. Use "
            "`variable.numpy()`, `rx.Variable(variable.value)` or an `rx.CheckpointManager`."
        )


def require_concrete(values: list[Any], label: str) -> list[Any]:
    """The values of a read or write outside a step, which happens once and at once."""
    access.require_no_bare_jit(label)
    if not jax_compat.is_eager():
        values = mark(jax.lax.stop_gradient(values), Note.TRACED)
    if any(isinstance(x, jax.core.Tracer) for x in values):
        raise RuntimeError(
            f"{label} is given a traced value outside replicax. Use it inside `rx.function` or "
            "`strategy.run`."
        )
    return values


def _on_worker(fields: dict[str, Any], layouts: list[Layout], remote: RemoteArrays) -> Variable:
    self = object.__new__(ServerVariable)
    vars(self).update(fields, _strategy=current_worker().runner.strategy)
    self._storage = Mirror(self._label, layouts, self._strategy._channel, remote)
    return self

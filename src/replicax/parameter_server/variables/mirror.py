"""A step's own copy of a remote Variable, and the program that fills it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import jax_compat
from replicax.core.key_bits import from_bits
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.parameter_server.variables.last_writes import LastWrites
from replicax.parameter_server.variables.remote_arrays import RemoteArrays, pull
from replicax.tracing.arguments import Arguments
from replicax.tracing.program import Body, Program
from replicax.tracing.trace import Trace
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage

if TYPE_CHECKING:
    from replicax.parameter_server.variables.channel import Channel, WriteCallback


class _Plan(NamedTuple):
    program: Program
    inbox: VariableStorage
    """Where `program` finds the arrays that were pulled."""
    pulls: list[tuple[RemoteArrays, int]]
    pushes: list[tuple[WriteCallback, slice]]
    """The last writes, and where their operands are among the program's results."""


class ServerProgram(Program):
    """Pulls, in one request, the arrays that the program uses, runs it, and pushes its writes.

    A trace reads and writes a `Mirror` like any storage, and also sends each write to the servers.
    So the Mirror's last value is not needed, and without it most of the work on Mirrors is dead
    code: a table that is only looked up and updated is never pulled.
    """

    def __init__(
        self,
        name: str,
        body: Body,
        trace: Trace,
        wrappers: Sequence[Any],
        arguments: Arguments,
        replicas: ReplicaMesh,
    ) -> None:
        super().__init__(name, body, trace, wrappers, arguments, replicas)
        self._mirrors = [storage for storage in trace.storages if isinstance(storage, Mirror)]
        self._channel = self._mirrors[0].channel
        if any(mirror.channel is not self._channel for mirror in self._mirrors):
            raise ValueError(
                "This `rx.function` uses Variables of two ParameterServerStrategies. Give each "
                "strategy a function of its own."
            )
        without_data = copy.copy(arguments)
        without_data.arrays, without_data.leaves = self.argument_types, []
        self._recipe = name, body, trace, list(wrappers), without_data

    @functools.cached_property
    def _plan(self) -> _Plan:
        name, body, trace, wrappers, arguments = self._recipe
        own = [storage for storage in trace.storages if not isinstance(storage, Mirror)]
        written = tuple(storage for storage in trace.written if not isinstance(storage, Mirror))

        def without_mirrors(remote: Any, local: Any, args: Any) -> Any:
            results, final = body(dict(zip([*self._mirrors, *own], remote + local)), args)
            return results, [list(final[storage]) for storage in written]

        types = [
            [self.storage_types(storage) for storage in storages]
            for storages in (self._mirrors, own)
        ]
        traced = jax.make_jaxpr(without_mirrors, return_shape=True)
        jaxpr, returned = traced(*types, self.argument_types)
        leaves = [(mirror, i) for mirror in self._mirrors for i in range(len(mirror.layouts))]
        jaxpr, is_used = jax_compat.without_dead_code(jaxpr, optional_inputs=len(leaves))
        used = [leaf for leaf, flag in zip(leaves, is_used) if flag]
        pulls = [(mirror.remote, i) for mirror, i in used if mirror.remote]
        stored = [Layout(remote.leaves[i].shape, remote.leaves[i].dtype) for remote, i in pulls]
        inbox = VariableStorage(self._mirrors[0].name, stored, self.replicas)
        inbox.packing = None  # Its arrays are new for each call.
        last = LastWrites(jaxpr, self.replicas)

        def pruned(state: Mapping[VariableStorage, Sequence[Any]], args: Sequence[Any]) -> Any:
            pulled = [from_bits(x, m.layouts[i].dtype) for x, (m, i) in zip(state[inbox], used)]
            local = [x for storage in own for x in state[storage]]
            outputs, operands = last.replay(*pulled, *local, *map(jnp.asarray, args))
            results, final = jax.tree.unflatten(jax.tree.structure(returned), outputs)
            return results + jax.tree.leaves(operands), dict(zip(written, final))

        ends = list(
            itertools.accumulate((len(x.invars) for x in last.writes), initial=len(wrappers))
        )
        pushes = [(x.params["fn"], slice(a, b)) for x, a, b in zip(last.writes, ends, ends[1:])]
        wrappers = wrappers + [None] * (ends[-1] - ends[0])
        plain = dataclasses.replace(trace, storages=(inbox, *own), written=written)
        program = Program(name, pruned, plain, wrappers, arguments, self.replicas)
        return _Plan(program, inbox, pulls, pushes)

    def lower(self) -> jax.stages.Lowered:
        return self._plan.program.lower()

    @outside_user_mesh
    def _execute(self, args: list[Any]) -> list[Any]:
        if not jax_compat.is_eager():
            self._require_transformable()
        program, inbox, pulls, pushes = self._plan
        with self._channel.running():
            inbox.arrays = pull(self._channel.servers, pulls)
            try:
                outputs = program._execute(args)
            finally:
                inbox.arrays = None
                jax_compat.wait_for_callbacks()
            for write, operands in pushes:
                self._channel.hold(write, list(map(np.asarray, outputs[operands])))
        return outputs[: len(self.result_kinds)]


class Mirror(VariableStorage):
    """A storage that has a value only inside a trace. Its Variable's arrays are on the servers."""

    __slots__ = ("channel", "remote")
    program_class = ServerProgram

    def __init__(
        self, name: str, layouts: Sequence[Layout], channel: Channel, remote: RemoteArrays | None
    ) -> None:
        super().__init__(name, layouts, channel.replicas)
        self.channel, self.remote = channel, remote

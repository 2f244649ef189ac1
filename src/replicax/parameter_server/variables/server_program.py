"""The program of a step that uses Variables on parameter servers."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import jax_compat
from replicax.core.key_bits import from_bits
from replicax.core.mesh import ReplicaMesh, outside_user_mesh
from replicax.parameter_server.variables.channel import ServerChannel, WriteCallback
from replicax.parameter_server.variables.last_writes import LastWrites
from replicax.parameter_server.variables.remote_arrays import RemoteArrays, pull
from replicax.tracing.arguments import Arguments
from replicax.tracing.program import Body, Program
from replicax.tracing.trace import Trace
from replicax.variables.device_storage import DeviceStorage
from replicax.variables.layout import Layout
from replicax.variables.storage import VariableStorage


class _StepPlan(NamedTuple):
    program: Program
    inbox: DeviceStorage
    """Where `program` finds the arrays that were pulled."""
    pulls: list[tuple[RemoteArrays, int]]
    pushes: list[tuple[WriteCallback, slice]]
    """The last writes, and where their operands are among the program's results."""


class ServerProgram(Program):
    """Pulls, in one request, the arrays that the program uses, runs it, and pushes its writes.

    A trace reads and writes its own copy of each Variable, and also sends each write to the
    servers. So that copy's last value is not needed, and most of the work on it is dead code: a
    table that is only looked up and updated is never pulled.
    """

    def __init__(
        self,
        channel: ServerChannel,
        remotes: Mapping[VariableStorage, RemoteArrays],
        name: str,
        body: Body,
        trace: Trace,
        wrappers: Sequence[Any],
        arguments: Arguments,
        replicas: ReplicaMesh,
    ) -> None:
        super().__init__(name, body, trace, wrappers, arguments, replicas)
        self._channel, self._remotes = channel, remotes
        without_data = copy.copy(arguments)
        without_data.arrays, without_data.leaves = self.argument_types, []
        self._recipe = name, body, trace, list(wrappers), without_data

    @functools.cached_property
    def _plan(self) -> _StepPlan:
        name, body, trace, wrappers, arguments = self._recipe
        own = [storage for storage in trace.storages if storage not in self._remotes]
        written = tuple(storage for storage in trace.written if storage not in self._remotes)

        def without_remote_writes(remote: Any, local: Any, args: Any) -> Any:
            results, final = body(dict(zip([*self._remotes, *own], remote + local)), args)
            return results, [list(final[storage]) for storage in written]

        types = [
            [self.storage_types(storage) for storage in storages]
            for storages in (self._remotes, own)
        ]
        traced = jax.make_jaxpr(without_remote_writes, return_shape=True)
        jaxpr, returned = traced(*types, self.argument_types)
        leaves = [(storage, i) for storage in self._remotes for i in range(len(storage.layouts))]
        jaxpr, is_used = jax_compat.without_dead_code(jaxpr, optional_inputs=len(leaves))
        used = [leaf for leaf, flag in zip(leaves, is_used) if flag]
        pulls = [(self._remotes[storage], i) for storage, i in used]
        stored = [Layout(remote.leaves[i].shape, remote.leaves[i].dtype) for remote, i in pulls]
        inbox = DeviceStorage(next(iter(self._remotes)).name, stored, self.replicas)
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
        return _StepPlan(program, inbox, pulls, pushes)

    def lower(self) -> jax.stages.Lowered:
        return self._plan.program.lower()

    @outside_user_mesh
    def _execute(self, args: list[Any], to_place: Sequence[int] | None = None) -> list[Any]:
        if not jax_compat.is_eager():
            self._require_transformable()
        program, inbox, pulls, pushes = self._plan
        with self._channel.running():
            inbox.buffers = pull(self._channel.servers, pulls)
            try:
                outputs = program._execute(args, to_place)
            finally:
                inbox.buffers = None
                jax_compat.wait_for_callbacks()
            for write, operands in pushes:
                self._channel.hold(write, list(map(np.asarray, outputs[operands])))
        return outputs[: len(self.result_kinds)]

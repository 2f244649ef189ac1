"""A compiled function together with the Variables that it reads and writes."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from replicax import jaxprs
from replicax.core import jax_compat, pacing
from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh, outside_user_mesh, sharding_of
from replicax.core.values import Mirrored, ReplicaSpec
from replicax.tracing.arguments import Arguments, Shared
from replicax.tracing.trace import Trace
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.storage import (
    CallbackSteps,
    VariableStorage,
    is_own_callback,
    require_no_bare_jit,
    state_lock,
    while_writing,
)
from replicax.variables.trace_state import TraceState, active_trace

# From each storage's stored arrays and the array arguments to the results and the written storages.
Body = Callable[
    [Mapping[VariableStorage, Sequence[Any]], Sequence[Any]],
    tuple[list[Any], Mapping[VariableStorage, Sequence[Any]]],
]


class Program:
    """Calls one `jax.jit` of (buffers to write, to read, *arguments), and donates the first.

    A program that calls back into Python donates nothing. JAX runs it from Python code, where
    Ctrl-C would drop its results, and its callbacks may read the Variables meanwhile.
    """

    def __init__(
        self,
        name: str,
        body: Body,
        trace: Trace,
        wrappers: Sequence[Any],
        arguments: Arguments,
        replicas: ReplicaMesh,
        on_buffers: Body | None = None,
    ) -> None:
        """`on_buffers` is `body` for the storages' buffers. By default it unpacks them."""
        self.replicas = replicas
        self.written = written = trace.written
        is_written = set(written)
        self.read = tuple(storage for storage in trace.storages if storage not in is_written)
        self.is_reusable = trace.is_reusable
        self.results = trace.results
        # For each array of the results: its ReplicaSpec, or else its type.
        self.result_kinds = [
            wrapper if isinstance(wrapper, ReplicaSpec) else aval
            for wrapper, aval in zip(wrappers, trace.jaxpr.out_avals)
        ]
        self._wrappers = [_wrapper(wrapper) for wrapper in wrappers]
        self._held = [s for s in trace.storages if isinstance(s, BufferStorage)]
        self._to_read = [s for s in self.read if isinstance(s, BufferStorage)]
        self._to_write = [(s, at) for s, at in _places(written) if isinstance(s, BufferStorage)]
        self._visitors = [s for s in self._held if s.replicas is None]
        self._jaxpr = trace.jaxpr
        self._may_call_back = jax_compat.has_side_effects(trace.jaxpr) or any(
            map(jax_compat.is_callback, jaxprs.all_equations(trace.jaxpr))
        )
        self._is_paced = pacing.is_needed(replicas)
        self._has_run = False
        self._releases = VariableStorage.releases

        self._name = name
        self.argument_types = list(map(self._type, arguments.array_kinds, arguments.arrays))
        self._shardings = [x.sharding for x in self.argument_types]
        self._shared = [
            i for i, kind in enumerate(arguments.array_kinds) if isinstance(kind, Shared)
        ]
        self._donated = [
            i
            for i, kind in enumerate(arguments.array_kinds)
            if isinstance(kind, Shared) and kind.is_donated
        ]
        # What to do if the step does not fit a device.
        self.memory_advice = ""
        is_sharded = any(y.sharded_dims for storage in trace.storages for y in storage.layouts)
        if is_sharded and not (trace.is_global or trace.unshards):
            self.memory_advice = (
                "Under `strategy.run`, `.value` gathers a whole Variable on each device. Use "
                "`strategy.jit`, or read `.local` and call `rx.unshard` on one layer at a time."
            )
        jit = self._jit(on_buffers or _unpacking(body), wrappers)
        self.compiled = self._nested = jit()
        if replicas.platform == "cpu" and trace.unshards:
            self.compiled = jit(compiler_options=jax_compat.CPU_OPTIONS_FOR_LEAST_MEMORY)
        self.line: int | None = None  # Where the function is defined, which tells lambdas apart.
        self._call = ""
        if replicas.hosts.count > 1:
            from replicax.tracing.digest import communicates, describe_call

            if replicas.platform == "gpu" and not communicates(trace, replicas):
                # Hosts share XLA's autotuning by the program's fingerprint, and wait for a day for
                # a host whose program has other constants. Only such a step may have those.
                self.compiled = jit(compiler_options={"xla_gpu_shard_autotuning": False})
            self._call = describe_call(arguments, trace, replicas)

    def _jit(self, body: Body, wrappers: Sequence[Any]) -> Callable[..., Any]:
        written, places, replicas = self.written, _places(self.written + self.read), self.replicas

        def program(to_write: Any, to_read: Any, *args: Any) -> tuple[Any, Any]:
            buffers = to_write + to_read
            results, final = body({storage: buffers[place] for storage, place in places}, args)
            return [x for storage in written for x in final[storage]], results

        program.__name__ = program.__qualname__ = self._name
        to_write, to_read, args = ([x.sharding for x in types] for types in self.input_types())
        results = [
            wrapper
            if isinstance(wrapper, NamedSharding)
            else (replicas.split if isinstance(wrapper, ReplicaSpec) else replicas.replicated)
            for wrapper in wrappers
        ]
        return functools.partial(
            jax.jit,
            program,
            in_shardings=(to_write, to_read, *args),
            out_shardings=(to_write, results),
            donate_argnums=() if self._may_call_back else (0, *(i + 2 for i in self._donated)),
        )

    @functools.cached_property
    def _description(self) -> str:
        return f"run {self._name}{f' of line {self.line}' if self.line else ''} on {self._call}"

    def _type(self, kind: Any, array: Any) -> jax.ShapeDtypeStruct:
        replicas = self.replicas
        if isinstance(kind, ReplicaSpec):
            shape = (replicas.size, *kind.padded_shape)
            return jax.ShapeDtypeStruct(shape, kind.dtype, sharding=replicas.split)
        spec = replicas.on_other_axes(replicas.spec_of(sharding_of(array)))
        sharding = kind.sharding or (
            NamedSharding(replicas.mesh, spec) if spec else replicas.replicated
        )
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
        )

    def storage_types(self, storage: VariableStorage) -> list[jax.ShapeDtypeStruct]:
        """The storage's arrays as the body takes them."""
        return self._types(storage, storage.layouts)

    def _types(
        self, storage: VariableStorage, layouts: Sequence[Layout]
    ) -> list[jax.ShapeDtypeStruct]:
        replicas = storage.replicas or self.replicas
        return [
            jax.ShapeDtypeStruct(
                layout.stored_shape(replicas),
                layout.dtype,
                sharding=layout.stored_sharding(replicas),
            )
            for layout in layouts
        ]

    def input_types(self) -> list[Any]:
        """The types of the buffers to write, of those to read, and of the arguments."""
        state = [
            [x for storage in storages for x in self._types(storage, storage.buffer_layouts)]
            for storages in (self.written, self.read)
        ]
        return [*state, self.argument_types]

    def lower(self) -> jax.stages.Lowered:
        """The program as JAX hands it to the compiler. It needs no data."""
        return self.traced().lower()

    def traced(self) -> jax.stages.Traced:
        to_write, to_read, args = self.input_types()
        return self.compiled.trace(to_write, to_read, *args)

    def is_stale(self) -> bool:
        """Whether one of its Variables is gone, so that the function must mean another now."""
        if self._releases != (releases := VariableStorage.releases):
            if any(storage.released for storage in self.written + self.read):
                return True
            self._releases = releases  # The garbage collector may have raised the count since.
        return False

    def does_the_same_as(self, other: "Program") -> bool:
        """Whether two traces of one function use the same Variables in the same way."""
        return (
            other.is_reusable
            and (self.written, self.read) == (other.written, other.read)
            and self.results.tree.num_leaves == other.results.tree.num_leaves
            and str(self._jaxpr) == str(other._jaxpr)
        )

    def __call__(self, args: list[Any], to_place: Sequence[int] | None = None) -> Any:
        """`to_place` lists the arguments that may lie elsewhere, if the caller knows them."""
        if current.trace_state is None:
            outputs = self._execute(args, to_place)
        else:
            outputs = self._inline(active_trace(), args)
        return self.results.build(
            [wrap(x) if wrap else x for wrap, x in zip(self._wrappers, outputs)]
        )

    def outputs(self, args: list[Any]) -> list[Any]:
        """Like a call inside an `rx.function`, but with the results as bare arrays."""
        return self._inline(active_trace(), args)

    def _inline(self, trace_state: TraceState, args: list[Any]) -> list[Any]:
        trace_state.use(self.replicas)
        self._place(args)
        # The moves in and out of packs cancel, when the function is replayed or compiled.
        state = [
            [x for storage in storages for x in storage.to_buffers(trace_state.read(storage))]
            for storages in (self.written, self.read)
        ]
        final, outputs = self._nested(*state, *args)
        for storage, place in _places(self.written):
            trace_state.write(storage, storage.to_arrays(final[place]))
        return outputs

    def _place(self, args: list[Any], numbers: Sequence[int] | None = None) -> None:
        for i in self._shared if numbers is None else numbers:
            x, sharding = args[i], self._shardings[i]
            if numbers is not None and not isinstance(x, jax.Array):
                # State may start as a number. JAX would compile again once it is an array.
                x = jnp.asarray(x)
            if (
                isinstance(x, jax.Array)
                and not isinstance(x, jax.core.Tracer)
                and x.sharding != sharding
                and not (
                    self.replicas.size == 1
                    and x.sharding == self.replicas.split
                    and sharding is self.replicas.replicated
                )
            ):
                args[i] = self.replicas.place(x, sharding)

    @outside_user_mesh
    def _execute(self, args: list[Any], to_place: Sequence[int] | None = None) -> list[Any]:
        if not jax_compat.is_eager():
            self._require_transformable()
        elif not jax_compat.REFUSES_DELETED_ARRAYS:
            _require_undeleted(args)
        hosts = self.replicas.hosts
        if hosts.count > 1:
            for storage in self._visitors:  # The hosts agree on their values first.
                storage.require_value()
                storage.buffers_to_read(self.replicas)
            shared = [args[i] for i in self._shared]
            hosts.announce(self._description, shared, bool(self._donated))
        if self._shared:
            self._place(args, to_place)
        if not self._has_run:
            for storage in self._held:
                storage.require_value()
        try:
            outputs = self._run(args)
        except jax.errors.JaxRuntimeError as error:
            if self.memory_advice and "RESOURCE_EXHAUSTED" in str(error):
                error.add_note(self.memory_advice)
            raise
        self._has_run = True
        if hosts.count > 1:
            hosts.note_results(outputs)
        if self._is_paced:
            pacing.keep_pace(outputs[:1] or [s.buffers[:1] for s, _ in self._to_write[:1]])
        return outputs

    def _require_transformable(self) -> None:
        for storage in (self.written + self.read)[:1]:
            require_no_bare_jit(storage.name)
        for storage in self.written:
            raise RuntimeError(
                f"{storage.name} is written by a step under `jax.grad` or `jax.vmap`. Put the "
                "transformation inside the step."
            )

    def _run(self, args: list[Any]) -> list[Any]:
        if not self._may_call_back:
            return while_writing(self.written, self._exchange, args)
        if not self._to_write or is_own_callback(self.written):
            return self._run_beside_readers(args)
        with CallbackSteps.lock:
            try:
                CallbackSteps.writing_now = self.written
                return self._run_beside_readers(args)
            finally:
                CallbackSteps.writing_now = ()

    def _run_beside_readers(self, args: list[Any]) -> list[Any]:
        """Borrows the buffers as a reader does, so the Variables stay readable until it ends."""
        replicas = self.replicas
        with state_lock:
            for storage, _ in self._to_write:
                CallbackSteps.have_run = storage.is_written_beside_callbacks = True
            for storage in self._held:
                storage.lent = True
            to_read = [x for storage in self._to_read for x in storage.buffers_to_read(replicas)]
            to_write = [x for s, _ in self._to_write for x in s.buffers_to_read(replicas)]
        try:
            final, outputs = self.compiled(to_write, to_read, *args)
            if replicas.platform == "cpu" and replicas.hosts.count == 1:
                # If the results were stored first, a callback that reads one would wait for ever.
                jax.block_until_ready((final, outputs))
                jax_compat.wait_for_callbacks()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if jax_compat.was_interrupted(error):
                raise KeyboardInterrupt from None
            raise
        with state_lock:
            try:
                self._store(final)
            except BaseException:  # Ctrl-C must not leave some Variables a step behind.
                self._store(final)
                raise
        return outputs

    def _store(self, final: list[jax.Array]) -> None:
        for storage, place in self._to_write:
            storage.take_results(final[place])

    def _exchange(self, args: list[Any]) -> list[Any]:
        """Hands over the storages' buffers and stores the new ones."""
        replicas = self.replicas
        # Flat lists: one for each of many storages would keep the garbage collector busy.
        to_read = [x for storage in self._to_read for x in storage.buffers_to_read(replicas)]
        to_write = [x for storage, _ in self._to_write for x in storage.buffers_to_donate(replicas)]
        if not to_write:
            return self.compiled(to_write, to_read, *args)[1]
        done: list[Any] = []
        try:
            # With no Python code between the call and the append, Ctrl-C cannot drop the result,
            # which by then is the only copy of the state.
            done.extend(itertools.starmap(self.compiled, [(to_write, to_read, *args)]))
            self._store(done[0][0])
        except BaseException:
            if done:
                self._store(done[0][0])
            raise
        return done[0][1]


class RemoteStorage(VariableStorage):
    """A storage that has no buffers to hand over, so its programs must fetch the arrays."""

    @abc.abstractmethod
    def build_program(self, name: str, body: Body, trace: Trace, *rest: Any) -> Program:
        """A program for a trace that uses this storage, from the arguments of `Program`."""


def new_program(name: str, body: Body, trace: Trace, *rest: Any, on_buffers: Body) -> Program:
    """A `Program` that can reach all the storages of the trace."""
    for storage in trace.storages:
        if isinstance(storage, RemoteStorage):
            return storage.build_program(name, body, trace, *rest)
    return functools.partial(Program, on_buffers=on_buffers)(name, body, trace, *rest)


def _require_undeleted(args: Sequence[Any]) -> None:
    for x in args:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
            raise RuntimeError(
                f"An argument of the shape {x.shape} was donated to an earlier call, and is "
                "deleted. Pass the array that the call returned."
            )


def _places(storages: Sequence[VariableStorage]) -> list[tuple[VariableStorage, slice]]:
    """Where each storage's buffers are in a list of them all."""
    ends = [0, *itertools.accumulate(len(storage.buffer_layouts) for storage in storages)]
    return list(zip(storages, map(slice, ends, ends[1:])))


def _unpacking(body: Body) -> Body:
    def on_buffers(state: Mapping[VariableStorage, Sequence[Any]], args: Sequence[Any]) -> Any:
        results, final = body({storage: storage.to_arrays(x) for storage, x in state.items()}, args)
        return results, {storage: storage.to_buffers(x) for storage, x in final.items()}

    return on_buffers


def _wrapper(wrapper: Any) -> Callable[[Any], Any] | None:
    if isinstance(wrapper, ReplicaSpec):
        return wrapper.wrap
    if wrapper is None or isinstance(wrapper, NamedSharding):
        return None
    return lambda array: Mirrored(array, wrapper)

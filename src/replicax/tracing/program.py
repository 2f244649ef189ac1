"""A compiled function together with the Variables that it reads and writes."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from replicax import jaxprs
from replicax.core import jax_compat, pacing
from replicax.core.context import current
from replicax.core.cpu_tuning import keep_freed_memory
from replicax.core.mesh import ReplicaMesh, outside_user_mesh, sharding_of
from replicax.core.shape_assignment import ShapeAssignment, TracedSpec
from replicax.core.values import Mirrored, ReplicaSpec
from replicax.tracing.arguments import Arguments, Shared
from replicax.tracing.compiler_options import compiler_options
from replicax.tracing.exchange import Exchange, places
from replicax.tracing.trace import Trace
from replicax.variables import pack_sharing
from replicax.variables.buffers import BufferStorage
from replicax.variables.layout import Layout
from replicax.variables.pack_sharing import Holder
from replicax.variables.shared_packs import SharedPack
from replicax.variables.storage import (
    CallbackSteps,
    VariableStorage,
    is_own_callback,
    require_no_bare_jit,
    state_lock,
    while_writing,
)
from replicax.variables.trace_state import active_trace

# From each storage's stored arrays and the array arguments to the results and the written storages.
# On buffers, it has the `Holder`s of those in the place of the storages.
Body = Callable[
    [Mapping[Any, Sequence[Any]], Sequence[Any]], tuple[list[Any], Mapping[Any, Sequence[Any]]]
]
# The written buffers, and the results.
_Outputs: TypeAlias = tuple[list[Any], list[Any]]
# A program inside a trace, of the buffers to write and the arguments.
_Step: TypeAlias = Callable[[list[Any], list[Any]], _Outputs]
_T = TypeVar("_T")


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
        self.assignment = trace.assignment
        # For each array of the results: its ReplicaSpec, or else its type.
        self.result_kinds = [
            wrapper if isinstance(wrapper, ReplicaSpec) else aval
            for wrapper, aval in zip(wrappers, trace.jaxpr.out_avals)
        ]
        self._kinds_of_wrappers = wrappers
        self._wrappers = [_wrapper(wrapper) for wrapper in wrappers]
        self._summed = trace.summed
        self._held = [s for s in trace.storages if isinstance(s, BufferStorage)]
        self._to_write = [s for s in written if isinstance(s, BufferStorage)]
        self._visitors = [s for s in self._held if s.replicas is None]
        self._jaxpr = trace.jaxpr
        self._may_call_back = jax_compat.has_side_effects(trace.jaxpr) or any(
            map(jax_compat.is_callback, jaxprs.all_equations(trace.jaxpr))
        )
        self._is_paced = pacing.is_needed(replicas)
        if replicas.platform == "cpu":
            keep_freed_memory()
        self._has_run = False
        self._releases = VariableStorage.releases

        self._name = name
        self.argument_types = list(map(self._type, arguments.array_kinds, arguments.arrays))
        if self.assignment:
            shape, everywhere = (len(self.assignment.of_replica),), replicas.replicated
            self.argument_types.append(jax.ShapeDtypeStruct(shape, "int32", sharding=everywhere))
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
        self._body = on_buffers or _unpacking(body)
        self._forms_packs = on_buffers is not None
        self._result_shardings = [
            wrapper
            if isinstance(wrapper, NamedSharding)
            else (replicas.split if isinstance(wrapper, ReplicaSpec) else replicas.replicated)
            for wrapper in wrappers
        ] + [replicas.replicated] * len(trace.summed)
        # Whether `call_again` does all that a call needs.
        self.is_repeatable = (
            type(self) is Program
            and replicas.hosts.count == 1
            and not self._may_call_back
            and all(type(kind) is ReplicaSpec and kind.is_even for kind in arguments.kinds)
        )
        self._exchange: Exchange | None = None
        self._pack_moves = -1  # `SharedPack.moves` when `_exchange` was last known to be right.
        self._nested: tuple[Any, Any] = None, None  # Its holders and its `jax.jit` inside a trace.
        self._compiler_options = compiler_options(trace, replicas)
        self.line: int | None = None  # Where the function is defined, which tells lambdas apart.
        self._call = ""
        if replicas.hosts.count > 1:
            from replicax.tracing.digest import describe_call

            self._call = describe_call(arguments, trace, replicas)

    def _jit(self, to_write: Sequence[Holder], to_read: Sequence[Holder], **options: Any) -> Any:
        body, all_places = self._body, places([*to_write, *to_read])

        def program(written: Any, read: Any, *args: Any) -> tuple[Any, Any]:
            buffers = written + read
            results, final = body({holder: buffers[place] for holder, place in all_places}, args)
            return [x for holder in to_write for x in final[holder]], results

        program.__name__ = program.__qualname__ = self._name
        written, read = ([x.sharding for x in self._buffer_types(y)] for y in (to_write, to_read))
        return jax.jit(
            program,
            in_shardings=(written, read, *self._shardings),
            out_shardings=(written, self._result_shardings),
            donate_argnums=() if self._may_call_back else (0, *(i + 2 for i in self._donated)),
            compiler_options=options or None,
        )

    def _holders(self, only_whole_packs: bool = False) -> tuple[list[Holder], list[Holder]]:
        """What the program would write and read if it ran now. No Variable moves."""
        groups = (self.written, self.read) if self._forms_packs else ()
        planned = [pack for storages in groups for pack in pack_sharing.new_packs(storages)]
        return pack_sharing.holders_of(self.written, self.read, planned, only_whole_packs)

    def _exchange_for(self, holders: tuple[list[Holder], list[Holder]]) -> Exchange:
        if self._exchange and self._exchange.holders == holders:
            return self._exchange
        return Exchange(*holders, self.replicas, self._jit(*holders, **self._compiler_options))

    def _nested_jit(self, holders: tuple[list[Holder], list[Holder]]) -> Any:
        """The program without compiler options, which only the outermost `jax.jit` may have."""
        known, nested = self._nested
        if known != holders:
            _, nested = self._nested = holders, self._jit(*holders)
        return nested

    def _current_exchange(self) -> Exchange:
        """Under `state_lock`. If its Variables have changed packs, the program compiles again."""
        if self._compiler_options and not jax_compat.is_eager():
            holders = pack_sharing.holders_of(self.written, self.read)
            return Exchange(*holders, self.replicas, self._nested_jit(holders))
        if self._pack_moves != SharedPack.moves or self._exchange is None:
            if self._exchange is None and self._forms_packs:
                pack_sharing.share_packs(self.written)
                pack_sharing.share_packs(self.read)
            self._exchange = self._exchange_for(pack_sharing.holders_of(self.written, self.read))
            self._pack_moves = SharedPack.moves
        return self._exchange

    @property
    def compiled(self) -> Any:
        """The `jax.jit` that a call would run."""
        return self._exchange_for(self._holders()).compiled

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

    def _buffer_types(self, holders: Sequence[Holder]) -> list[jax.ShapeDtypeStruct]:
        return [x for holder in holders for x in self._types(holder, holder.buffer_layouts)]

    def _types(self, holder: Holder, layouts: Sequence[Layout]) -> list[jax.ShapeDtypeStruct]:
        replicas = holder.replicas or self.replicas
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
        return [*map(self._buffer_types, self._holders()), self.argument_types]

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
            and _is_fixed(self) == _is_fixed(other)
            and (self.written, self.read) == (other.written, other.read)
            and self.results.tree.num_leaves == other.results.tree.num_leaves
            and str(self._jaxpr) == str(other._jaxpr)
        )

    def call(self, arguments: Arguments) -> Any:
        """Runs on the arguments that it was found for, whichever replicas have which shapes."""
        if self.assignment is None:
            return self(arguments.arrays)
        assignment = self._assignment_of(arguments)
        wrappers = list(map(_wrapper, self._assigned(self._kinds_of_wrappers, assignment)))
        return self([*arguments.arrays, assignment.array_on(self.replicas)], None, wrappers)

    def call_again(self, args: list[Any]) -> Any:
        """A call of a program that `is_repeatable`, outside any trace or `jax.set_mesh`."""
        try:
            with state_lock:
                # Once a step with a callback has run, a writer may have to wait for it.
                is_current = self._pack_moves == SharedPack.moves and not CallbackSteps.have_run
                outputs = self._exchange.run(args) if is_current else None  # type: ignore[union-attr]
        except jax.errors.JaxRuntimeError as error:
            self._add_advice(error)
            raise
        if outputs is None:
            return self(args)
        if self._is_paced:
            pacing.keep_pace(outputs[1][:1] or outputs[0][:1])
        return self._results_of(outputs[1], self._wrappers)

    def _results_of(self, outputs: list[Any], wrappers: Sequence[Any]) -> Any:
        values = [wrap(x) if wrap else x for wrap, x in zip(wrappers, outputs)]
        if self._summed:
            for number, total in zip(self._summed, outputs[len(wrappers) :]):
                if not isinstance(outputs[number], jax.core.Tracer):  # The sum has no derivative.
                    values[number]._sum = total
        return self.results.build(values)

    def result_kinds_for(self, arguments: Arguments) -> list[Any]:
        """`result_kinds`, with the shapes on each replica that these arguments lead to."""
        if self.assignment is None:
            return self.result_kinds
        return self._assigned(self.result_kinds, self._assignment_of(arguments))

    def _assignment_of(self, arguments: Arguments) -> ShapeAssignment:
        uneven = arguments.uneven()
        assert uneven is not None
        if _is_fixed(self):
            uneven.assignment.fix()  # An `rx.function` around this program is then fixed too.
        return uneven.assignment

    @staticmethod
    def _assigned(kinds: Sequence[Any], assignment: ShapeAssignment) -> list[Any]:
        return [assignment.spec(x.shape_set) if type(x) is TracedSpec else x for x in kinds]

    def __call__(
        self, args: list[Any], to_place: Sequence[int] | None = None, wrappers: Any = None
    ) -> Any:
        """`to_place` lists the arguments that may lie elsewhere, if the caller knows them."""
        if current.trace_state is None:
            outputs = self._execute(args, to_place)
        else:  # In one program with its `reduce`, a step has no call to save.
            outputs = self._inline(lambda step, state: step(state, args))
        return self._results_of(outputs, wrappers or self._wrappers)

    def repeat(
        self,
        count: jax.Array,
        arguments: Callable[[jax.Array], list[Any]],
        keep: Callable[[jax.Array, _T, list[Any]], _T],
        kept: _T,
    ) -> _T:
        """Inside an `rx.function`, a loop of `kept = keep(i, kept, results of arguments(i))`."""

        def loop(step: _Step, state: list[Any]) -> tuple[list[Any], _T]:
            def one_step(i: jax.Array, carry: tuple[list[Any], _T]) -> tuple[list[Any], _T]:
                state, results = step(carry[0], arguments(i))
                return state, keep(i, carry[1], results)

            return lax.fori_loop(0, count, one_step, (state, kept))

        return self._inline(loop)

    def _inline(self, use: Callable[[_Step, list[Any]], tuple[list[Any], _T]]) -> _T:
        """Traces `use(step, buffers to write)`, which gives new buffers and something to return."""
        trace_state = active_trace()
        trace_state.use(self.replicas)
        # The moves in and out of packs cancel, when the function is replayed or compiled.
        holders = self._holders(only_whole_packs=True)
        nested = self._nested_jit(holders)
        arrays = {storage: trace_state.read(storage) for storage in self.written + self.read}
        written, read = (
            [x for holder in each for x in pack_sharing.packed(holder, (), arrays)]
            for each in holders
        )

        def step(state: list[Any], args: list[Any]) -> tuple[list[Any], list[Any]]:
            self._place(args)
            final, results = nested(state, read, *args)
            return final, results[: len(self._wrappers)]

        final, result = use(step, written)
        new = pack_sharing.unpacked({holder: final[place] for holder, place in places(holders[0])})
        for storage in self.written:
            trace_state.write(storage, new[storage])
        return result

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
            if self._may_call_back:
                final, outputs = self._run_with_callbacks(args)
            else:
                final, outputs = while_writing(self.written, self._run, args)
        except jax.errors.JaxRuntimeError as error:
            self._add_advice(error)
            raise
        self._has_run = True
        if hosts.count > 1:
            hosts.note_results(outputs)
        if self._is_paced:
            pacing.keep_pace(outputs[:1] or final[:1])
        return outputs

    def _add_advice(self, error: Exception) -> None:
        if self.memory_advice and "RESOURCE_EXHAUSTED" in str(error):
            error.add_note(self.memory_advice)

    def _require_transformable(self) -> None:
        for storage in (self.written + self.read)[:1]:
            require_no_bare_jit(storage.name)
        for storage in self.written:
            raise RuntimeError(
                f"{storage.name} is written by a step under `jax.grad` or `jax.vmap`. Put the "
                "transformation inside the step."
            )

    def _run(self, args: list[Any]) -> _Outputs:
        return self._current_exchange().run(args)

    def _run_with_callbacks(self, args: list[Any]) -> _Outputs:
        if not self._to_write or is_own_callback(self.written):
            return self._run_beside_readers(args)
        with CallbackSteps.lock:
            try:
                CallbackSteps.writing_now = self.written
                return self._run_beside_readers(args)
            finally:
                CallbackSteps.writing_now = ()

    def _run_beside_readers(self, args: list[Any]) -> _Outputs:
        """Borrows the buffers as a reader does, so the Variables stay readable until it ends."""
        replicas = self.replicas
        with state_lock:
            exchange = self._current_exchange()
            for storage in self._to_write:
                CallbackSteps.have_run = storage.is_written_beside_callbacks = True
            to_write, to_read = exchange.borrow()
        try:
            final, outputs = exchange.compiled(to_write, to_read, *args)
            if replicas.platform == "cpu" and replicas.hosts.count == 1:
                # If the results were stored first, a callback that reads one would wait for ever.
                jax.block_until_ready((final, outputs))
                jax_compat.wait_for_callbacks()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if jax_compat.was_interrupted(error):
                raise KeyboardInterrupt from None
            raise
        with state_lock:
            exchange.give_back(to_write, final)
        return final, outputs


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


def _is_fixed(program: Program) -> bool:
    return program.assignment is not None and program.assignment.is_fixed


def _unpacking(body: Body) -> Body:
    def on_buffers(state: Mapping[Holder, Sequence[Any]], args: Sequence[Any]) -> Any:
        results, final = body(pack_sharing.unpacked(state), args)
        return results, {
            holder: pack_sharing.packed(holder, old, final)
            for holder, old in state.items()
            if pack_sharing.is_written(holder, final)
        }

    return on_buffers


def _wrapper(wrapper: Any) -> Callable[[Any], Any] | None:
    if isinstance(wrapper, ReplicaSpec):
        return wrapper.wrap
    if wrapper is None or isinstance(wrapper, NamedSharding):
        return None
    return lambda array: Mirrored(array, wrapper)

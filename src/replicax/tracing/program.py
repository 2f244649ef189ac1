"""A compiled function together with the Variables that it reads and writes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from replicax.core import jax_compat
from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh, in_new_buffers, outside_user_mesh
from replicax.core.values import Mirrored, ReplicaSpec
from replicax.tracing.arguments import Arguments
from replicax.tracing.digest import describe_call
from replicax.tracing.trace import Trace
from replicax.variables import access
from replicax.variables.cell import Cell, state_lock

# From each Cell's stored arrays and the array arguments to the results and the written Cells.
Body = Callable[
    [Mapping[Cell, Sequence[Any]], Sequence[Any]], tuple[list[Any], Mapping[Cell, Sequence[Any]]]
]


class Program:
    """Calls one `jax.jit` of (written Cells, read Cells, arguments), which donates the first."""

    def __init__(
        self,
        name: str,
        body: Body,
        trace: Trace,
        wrappers: Sequence[Any],
        arguments: Arguments,
        replicas: ReplicaMesh,
    ) -> None:
        self.replicas = replicas
        self.written = written = trace.written
        is_written = set(written)
        self.read = read = tuple(cell for cell in trace.cells if cell not in is_written)
        self.is_reusable = trace.is_reusable
        self.results = trace.results
        # For each array of the results: its ReplicaSpec, or else its type.
        self.result_kinds = [
            wrapper if isinstance(wrapper, ReplicaSpec) else aval
            for wrapper, aval in zip(wrappers, trace.jaxpr.out_avals)
        ]
        self._wrappers = [_wrapper(wrapper) for wrapper in wrappers]
        self._visitors = [cell for cell in trace.cells if cell.replicas is None]
        self._may_call_back = jax_compat.has_side_effects(trace.jaxpr)
        self._has_run = False
        self._releases = Cell.releases

        def program(to_write: Any, to_read: Any, args: Any) -> tuple[Any, Any]:
            results, final = body(dict(zip(written + read, to_write + to_read)), args)
            return [list(final[cell]) for cell in written], results

        program.__name__ = program.__qualname__ = name
        self.argument_types = list(map(self._type, arguments.array_kinds, arguments.arrays))
        self._shared = [
            (i, self.argument_types[i].sharding)
            for i, kind in enumerate(arguments.array_kinds)
            if not isinstance(kind, ReplicaSpec)
        ]
        state = [[[x.sharding for x in self.cell_types(c)] for c in cs] for cs in (written, read)]
        results = [
            replicas.split if isinstance(wrapper, ReplicaSpec) else replicas.replicated
            for wrapper in wrappers
        ]
        jit = functools.partial(
            jax.jit,
            program,
            in_shardings=(*state, [x.sharding for x in self.argument_types]),
            out_shardings=(state[0], results),
            donate_argnums=0,
        )
        self.compiled = self._nested = jit()
        if replicas.platform == "cpu" and trace.unshards:
            self.compiled = jit(compiler_options=jax_compat.CPU_OPTIONS_FOR_LEAST_MEMORY)
        self.line: int | None = None  # Where the function is defined, which tells lambdas apart.
        self._name = name
        self._call = describe_call(arguments, trace, replicas) if replicas.hosts.count > 1 else ""

    @functools.cached_property
    def _description(self) -> str:
        return f"run {self._name}{f' of line {self.line}' if self.line else ''} on {self._call}"

    def _type(self, kind: Any, array: Any) -> jax.ShapeDtypeStruct:
        replicas = self.replicas
        if isinstance(kind, ReplicaSpec):
            shape = (replicas.size, *kind.padded_shape)
            return jax.ShapeDtypeStruct(shape, kind.dtype, sharding=replicas.split)
        spec = replicas.model_spec(array)
        sharding = (
            NamedSharding(replicas.mesh, PartitionSpec(*spec)) if spec else replicas.replicated
        )
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
        )

    def cell_types(self, cell: Cell) -> list[jax.ShapeDtypeStruct]:
        """The Cell's arrays as the program takes them."""
        replicas = cell.replicas or self.replicas
        return [
            jax.ShapeDtypeStruct(
                layout.stored_shape(replicas),
                layout.dtype,
                sharding=layout.stored_sharding(replicas),
            )
            for layout in cell.layouts
        ]

    def input_types(self) -> list[Any]:
        """The types of the three arguments of `compiled`."""
        state = [[self.cell_types(cell) for cell in cells] for cells in (self.written, self.read)]
        return [*state, self.argument_types]

    def lower(self) -> jax.stages.Lowered:
        """The program as JAX hands it to the compiler. It needs no data."""
        return self.compiled.lower(*self.input_types())

    def is_stale(self) -> bool:
        """Whether one of its Variables is gone, so that the function must mean another now."""
        if self._releases != Cell.releases:
            if any(cell.released for cell in self.written + self.read):
                return True
            self._releases = Cell.releases
        return False

    def __call__(self, args: list[Any]) -> Any:
        if current.frame is None:
            outputs = self._execute(args)
        else:
            outputs = self._inline(current.frame, args)
        return self.results.build(
            [wrap(x) if wrap else x for wrap, x in zip(self._wrappers, outputs)]
        )

    def outputs(self, args: list[Any]) -> list[Any]:
        """Like a call inside an `rx.function`, but with the results as bare arrays."""
        return self._inline(current.frame, args)

    def _inline(self, frame: Any, args: list[Any]) -> list[Any]:
        frame.use(self.replicas)
        self._place(args)
        state = [[frame.read(cell) for cell in cells] for cells in (self.written, self.read)]
        final, outputs = self._nested(*state, args)
        for cell, values in zip(self.written, final):
            frame.write(cell, values)
        return outputs

    def _place(self, args: list[Any]) -> None:
        for i, sharding in self._shared:
            x = args[i]
            if (
                isinstance(x, jax.Array)
                and not isinstance(x, jax.core.Tracer)
                and x.sharding != sharding
            ):
                args[i] = self.replicas.place(x, sharding)

    @outside_user_mesh
    def _execute(self, args: list[Any]) -> list[Any]:
        if not jax_compat.is_eager():
            self._require_transformable()
        hosts = self.replicas.hosts
        if hosts.count > 1:
            for cell in self._visitors:  # The hosts agree on their values first.
                cell.require_value()
                cell.bring_to(self.replicas)
            hosts.announce(self._description, [args[i] for i, _ in self._shared])
        if self._shared:
            self._place(args)
        if self._has_run:
            return self._run(args)
        for cell in self.written + self.read:
            cell.require_value()
        outputs = self._run(args)
        self._has_run = True
        return outputs

    def _require_transformable(self) -> None:
        for cell in (self.written + self.read)[:1]:
            access.require_no_bare_jit(cell.name)
        for cell in self.written:
            raise RuntimeError(
                f"{cell.name} is written by a step under `jax.grad` or `jax.vmap`. Put the "
                "transformation inside the step."
            )

    def _run(self, args: list[Any]) -> list[Any]:
        if self._may_call_back:  # A callback that reads a Variable would wait for the lock.
            return self._exchange(args)
        with state_lock:
            return self._exchange(args)

    def _exchange(self, args: list[Any]) -> list[Any]:
        """Hands over the Cells' buffers and stores the new ones."""
        if self._visitors:
            brought = {cell: cell.bring_to(self.replicas) for cell in self._visitors}
            to_read = [brought.get(cell, cell.arrays) for cell in self.read]
            to_write = [brought.get(cell, cell.arrays) for cell in self.written]
        else:
            to_read = [cell.arrays for cell in self.read]
            to_write = [cell.arrays for cell in self.written]
        if not to_write:
            return self.compiled(to_write, to_read, args)[1]
        for i, cell in enumerate(self.written):
            if cell.lent:
                to_write[i] = in_new_buffers(to_write[i])
        done: list[Any] = []
        try:
            # With no Python code between the call and the append, Ctrl-C cannot drop the result,
            # which by then is the only copy of the state.
            done.extend(map(self.compiled, (to_write,), (to_read,), (args,)))
        finally:
            if done:
                self._store(done[0][0])
        return done[0][1]

    def _store(self, final: list[list[jax.Array]]) -> None:
        for cell, values in zip(self.written, final):
            cell.arrays = values if cell.home is None else jax.device_put(values, cell.home)
            cell.lent = False


def new_program(name: str, body: Body, trace: Trace, *rest: Any) -> Program:
    """A `Program`, or the subclass that one of the trace's Cells needs."""
    needed = (cell.program_class for cell in trace.cells if cell.program_class)
    return next(needed, Program)(name, body, trace, *rest)


def _wrapper(wrapper: Any) -> Callable[[Any], Any] | None:
    if isinstance(wrapper, ReplicaSpec):
        return wrapper.wrap
    return wrapper and (lambda array: Mirrored(array, wrapper))

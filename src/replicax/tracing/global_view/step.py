"""Builds the program of a `strategy.jit` step."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from replicax.core import arrays, jax_compat
from replicax.core.arrays import Shape
from replicax.core.context import ContextFields, entered
from replicax.core.mesh import ReplicaMesh, axis_names_in, outside_user_mesh
from replicax.core.values import ReplicaSpec
from replicax.tracing.cache import function_name
from replicax.tracing.global_view import rows
from replicax.tracing.global_view.arguments import GlobalArguments
from replicax.tracing.global_view.results import ResultForm, call_flat, output_shardings
from replicax.tracing.program import Body, Program, new_program
from replicax.tracing.trace import Trace, record
from replicax.variables.storage import VariableStorage
from replicax.variables.trace_state import TraceState


class GlobalStep:
    """One function and one signature of its arguments, on the way to a program."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: GlobalArguments,
        new_context: Callable[[], ContextFields],
        batch_spec: PartitionSpec | None,
        row_axis: int,
    ) -> None:
        """`row_axis` is 1 for the stacked batches of several steps, and otherwise 0."""
        self._fn, self._arguments, self._new_context = fn, arguments, new_context
        self._replicas: ReplicaMesh = arguments.replicas
        self._kinds, self._row_axis = arguments.array_kinds, row_axis
        entries = [self._replicas.axes] if batch_spec is None else batch_spec
        self._batch_axes = {row_axis + i: axis_names_in(entry) for i, entry in enumerate(entries)}
        self._has_own_spec = batch_spec is not None
        self._batches = [i for i, kind in enumerate(self._kinds) if arguments.is_batch(kind)]
        self._shapes = [
            rows.joined_shape(kind, row_axis, arguments.path(index))
            if isinstance(kind, ReplicaSpec)
            else kind.shape
            for index, kind in zip(arguments.arrays_at, self._kinds)
        ]

    @outside_user_mesh
    def build(self) -> Program:
        replicas = self._replicas
        with self._on_mesh():
            trace = self._record(self._shapes)
            probes = self._probes(trace)
            has_rows = self._outputs_with_rows(trace, probes)
            constraints = rows.find_constraints(trace.jaxpr, [(p.jaxpr, n) for p, n in probes])
            if constraints:
                jaxpr = rows.with_constraints(trace.jaxpr, constraints)
                trace = dataclasses.replace(trace, jaxpr=jaxpr)
        if any(trace.results.wrappers):
            raise TypeError("The step returns a PerReplica that it closed over. Pass it in.")
        form: ResultForm = trace.results.build([0] * len(trace.results.wrappers))[0]
        paths = [p for i, p in enumerate(form.paths) if i not in trace.results.static_leaves]
        outputs = [
            None if is_rows and not is_update else (path, is_update, aval.shape)
            for (path, is_update), aval, is_rows in zip(paths, trace.jaxpr.out_avals, has_rows)
        ]
        return new_program(
            function_name(self._fn),
            self._joining_rows(trace.replay),
            dataclasses.replace(trace, is_global=True),
            output_shardings(self._arguments, outputs),
            self._arguments,
            replicas,
            on_buffers=self._joining_rows(trace.replay_on_buffers),
        )

    @outside_user_mesh
    def run_eagerly(self) -> Any:
        """What the program would give, from running the Python code on real arrays.

        They are whole on each device, so that any host can print them.
        """
        replicas, arguments = self._replicas, self._arguments
        values = [replicas.place(jnp.asarray(x), replicas.replicated) for x in arguments.arrays]
        for i, kind in enumerate(self._kinds):
            if isinstance(kind, ReplicaSpec):
                values[i] = rows.join(values[i], kind, self._row_axis, self._shapes[i])
        mesh = jax.set_mesh(replicas.mesh) if jax_compat.is_eager() else contextlib.nullcontext()
        with mesh, jax.disable_jit(), entered(**self._new_context()), self._explaining_named_axes():
            outputs = call_flat(self._fn, arguments, values)
        leaves, tree = jax.tree.flatten(outputs)
        described = [
            (path, is_update, getattr(x, "shape", ()))
            for (path, is_update), x in zip(outputs[0].paths, leaves)
        ]
        return tree.unflatten(
            replicas.place(x, sharding) if isinstance(x, jax.Array) else x
            for x, sharding in zip(leaves, output_shardings(arguments, described))
        )

    def _on_mesh(self) -> contextlib.AbstractContextManager[Any]:
        """Lets the step's own sharding constraints name the mesh's axes."""
        return jax.sharding.use_abstract_mesh(self._replicas.mesh.abstract_mesh)

    def _record(self, shapes: Sequence[Shape]) -> Trace:
        avals = [
            jax_compat.array_type(shape, kind.dtype, getattr(kind, "weak_type", False))
            for shape, kind in zip(shapes, self._kinds)
        ]
        with self._explaining_named_axes():
            return record(
                lambda values: call_flat(self._fn, self._arguments, values),
                avals,
                lambda: TraceState(self._replicas, is_step=False),
                keeps_weak_types=True,
                **self._new_context(),
            )[0]

    @contextlib.contextmanager
    def _explaining_named_axes(self) -> Iterator[None]:
        try:
            yield
        except NameError as error:
            axis = jax_compat.unbound_axis(error, self._replicas.mesh.axis_names)
            if axis is None:
                raise
            raise ValueError(
                f"The step uses a collective on the axis {axis!r}, but under `strategy.jit` it "
                "sees the whole batch, as on one device, and needs none. Remove the collective or "
                "the layer's `axis_name`, or run the step with `strategy.run`."
            ) from error

    def _probes(self, trace: Trace) -> list[tuple[Trace, tuple[str, ...]]]:
        """The step traced for other lengths, once for each sharded axis of the batches."""
        whole = self._replicas.replicated
        is_sharded = any(y.spec for storage in trace.storages for y in storage.layouts) or any(
            kind.sharding != whole for i, kind in enumerate(self._kinds) if i not in self._batches
        )
        if not (is_sharded or self._has_own_spec):  # XLA then follows the rows unasked.
            return []
        probes = []
        for axis, names in self._batch_axes.items():
            for shapes in self._other_shapes(axis) if names else ():
                # The step may well depend on a length. It then just gets fewer constraints.
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    probes.append((self._record(shapes), names))
                    break
        return probes

    def _other_shapes(self, axis: int) -> Iterator[list[Shape]]:
        lengths = {i: self._shapes[i][axis] for i in self._batches if len(self._shapes[i]) > axis}
        trials: list[Callable[[int], int]] = [lambda n: 2 * n, lambda n: (n + 1) // 2]
        if axis != self._row_axis:
            # Only the longest are sequences, or one token shorter. Position tables bound them.
            longest = max(lengths.values(), default=0)
            lengths = {i: n for i, n in lengths.items() if n >= longest - 1}
            trials = [lambda n: n - longest // 2, lambda n: n + longest // 2 * 2]
        for changed in trials if lengths else ():
            yield [
                arrays.with_length(shape, axis, changed(lengths[i])) if i in lengths else shape
                for i, shape in enumerate(self._shapes)
            ]

    @staticmethod
    def _outputs_with_rows(trace: Trace, probes: Sequence[tuple[Trace, Any]]) -> list[bool]:
        ours = trace.jaxpr.out_avals
        theirs = [p.jaxpr.out_avals for p, _ in probes if len(p.jaxpr.out_avals) == len(ours)]
        return [
            any(rows.differing_axis(aval, other) is not None for other in others)
            for aval, *others in zip(ours, *theirs)
        ]

    def _joining_rows(self, replay: Body) -> Body:
        # The program lives on, so its body must not hold `self`, which holds this call's arrays.
        batches = [(i, self._kinds[i], self._shapes[i]) for i in self._batches]
        mesh, row_axis, axes = self._replicas.mesh.abstract_mesh, self._row_axis, self._batch_axes

        def body(state: Mapping[VariableStorage, Sequence[Any]], args: Sequence[Any]) -> Any:
            values = list(args)
            with jax.sharding.use_abstract_mesh(mesh):
                for i, kind, shape in batches:
                    if isinstance(kind, ReplicaSpec):
                        values[i] = rows.join(values[i], kind, row_axis, shape)
                    values[i] = rows.constrained(values[i], axes)
                return replay(state, values)

        return body

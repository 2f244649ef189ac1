"""Gives a function that is being traced its Variables, and records what it writes to them."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core as jex

from replicax.core import jax_compat
from replicax.core.context import current, new_trace_key
from replicax.core.mesh import ReplicaMesh
from replicax.core.shape_assignment import TracedAssignment
from replicax.jaxprs.markers import Note, mark
from replicax.variables.nnx_changes import NnxChanges
from replicax.variables.storage import VariableStorage

# Stands for a storage's arrays until the trace ends: only then is it known which storages are used.
storage_input_p = jex.Primitive("replicax_storage_input")
storage_input_p.multiple_results = True
storage_input_p.def_abstract_eval(
    lambda *, storage, types: [jax_compat.array_type(shape, dtype) for shape, dtype in types]
)

_read_numbers = itertools.count()


class NeedsRefs(BaseException):
    """A storage that was read as a plain value turns out to be written under a transformation."""


class TraceState:
    """The state of the storages during one trace of a step (`is_step`) or of an `rx.function`.

    A step sees one replica's shards; a function sees the stored arrays. At the top of the trace
    a storage is just its latest value. Once it is used under a JAX transformation it moves into
    refs, which JAX keeps in order through control flow and differentiation.

    JAX cannot transform every `cond` that uses a ref. For such a function, `only_in_refs` lists
    the storages that need refs, and transformations close over the latest value of the others.
    """

    def __init__(
        self,
        replicas: ReplicaMesh | None,
        *,
        is_step: bool,
        lengths_on_replicas: Callable[[int], tuple[int, ...]] | None = None,
        assignment: TracedAssignment | None = None,
    ) -> None:
        """With an `assignment`, `lengths_on_replicas` gives one length for each shape class."""
        self._assignment = assignment
        self.replicas: Any = replicas
        self.is_step = is_step
        self.lengths_on_replicas = lengths_on_replicas  # None unless the replicas' shapes differ.
        self.written: dict[VariableStorage, None] = {}
        self.equal_weights: list[str] = []  # Means in the step that do not weigh by rows.
        self.only_in_refs: set[VariableStorage] | None = None
        self.closed_over: set[VariableStorage] = set()
        self.nnx_changes = NnxChanges()
        self.exits = contextlib.ExitStack()  # Closed when the trace ends.
        self._root = jax_compat.current_trace()
        self._manual_axes = jax.sharding.get_abstract_mesh().manual_axes
        self._values: dict[VariableStorage, list[Any]] = {}
        self._refs: dict[VariableStorage, list[Any]] = {}
        self.exits.callback(self._drop_tracers)

    def _drop_tracers(self) -> None:
        """This object outlives the trace, and `jax.checking_leaks` lets no tracer do so."""
        self._root = None
        for held in (self._values, self._refs):
            held.update({storage: [] for storage in held})

    @property
    def storages(self) -> list[VariableStorage]:
        """Every storage that was read or written."""
        return list(self._values)

    @property
    def has_refs(self) -> bool:
        return bool(self._refs)

    def use(self, replicas: ReplicaMesh) -> None:
        """Notes that the function runs something on these replicas."""
        if self.replicas is None:
            self.replicas = replicas
        elif list(replicas.mesh.devices.flat) != list(self.replicas.mesh.devices.flat):
            raise ValueError(
                "This `rx.function` uses strategies on different devices, but one program runs "
                "on one set of devices. Give each strategy a function of its own."
            )

    def lengths(self, x: Any, axis: int = 0) -> tuple[int, ...] | None:
        """The length of `x` on each replica. None if all replicas have the same shapes."""
        lengths = self.distinct_lengths(x, axis)
        return self._assignment.on_replicas(lengths) if lengths and self._assignment else lengths

    def distinct_lengths(self, x: Any, axis: int = 0) -> tuple[int, ...] | None:
        """All the `lengths`, but not who has which. So the program suits other assignments too."""
        if self.lengths_on_replicas is None:
            return None
        if self._assignment and self._assignment.tracer is None:  # The step's own trace has ended.
            raise RuntimeError(
                "A custom derivative cannot be applied from outside the step, because on this "
                "uneven batch it uses other replicas' lengths. Take the gradient inside the step."
            )
        lengths = self.lengths_on_replicas(x.shape[axis])
        # All shapes' traces must carry the same note, which proves the answer right.
        mark([0], Note.LENGTHS, lengths)
        return lengths

    def total_length(self, x: Any) -> int | jax.Array | None:
        """The sum of the `lengths`. It is traced if it depends on the assignment."""
        lengths, assignment = self.distinct_lengths(x), self._assignment
        if lengths is None or assignment is None:
            return sum(lengths) if lengths else None
        is_nested = jax.sharding.get_abstract_mesh().manual_axes != self._manual_axes
        may_overflow = max(lengths) * len(assignment.of_replica) >= 2**31
        if len(set(lengths)) == 1 or is_nested or may_overflow or not assignment.may_be_read:
            return sum(assignment.on_replicas(lengths))
        assignment.is_read = True
        return jnp.sum(jnp.asarray(lengths, jnp.int32)[assignment.array])

    def note_use_of(self, storage: VariableStorage) -> None:
        """Makes the storage one of the trace's own, without reading it."""
        with jex.set_current_trace(self._root):
            self._latest(storage)

    def read(self, storage: VariableStorage) -> list[Any]:
        if self._is_direct(storage):
            return list(self._latest(storage))
        if self.only_in_refs is not None and storage not in self.only_in_refs:
            self.closed_over.add(storage)
            with jex.set_current_trace(self._root):
                return list(self._latest(storage))
        values = [ref[...] for ref in self._refs_of(storage)]
        values = values if self.is_step else list(storage.to_arrays(values))
        return mark(values, Note.READ, (storage, next(_read_numbers)))

    def write(self, storage: VariableStorage, values: Sequence[Any]) -> None:
        values = list(values)
        if self.only_in_refs is not None and storage not in self.only_in_refs:
            if not self._is_direct(storage) or current.merging:
                raise NeedsRefs(storage)
            if storage in self.closed_over:  # JAX's caches hold traces with the old value.
                self.exits.enter_context(new_trace_key())
        if jax_compat.current_trace() is not self._root:
            values = jax.lax.stop_gradient(values)
        for note, mirrored in ((Note.MIRRORED_WRITE, True), (Note.LOCAL_WRITE, False)):
            indices = [
                i for i, layout in enumerate(storage.layouts) if layout.is_mirrored == mirrored
            ]
            for i, marked in zip(indices, mark([values[i] for i in indices], note, storage.name)):
                values[i] = marked
        if self._is_direct(storage):
            self._latest(storage)
            self._values[storage] = values
        else:
            for ref, value in zip(self._refs_of(storage), self._for_refs(storage, values)):
                ref[...] = value
        self.written[storage] = None

    def _is_direct(self, storage: VariableStorage) -> bool:
        return storage not in self._refs and jax_compat.current_trace() is self._root

    def _latest(self, storage: VariableStorage) -> list[Any]:
        if storage not in self._values:
            self._admit(storage)
            self._values[storage] = self.input_of(storage)
        return self._values[storage]

    def _refs_of(self, storage: VariableStorage) -> list[Any]:
        if jax.sharding.get_abstract_mesh().manual_axes != self._manual_axes:
            raise RuntimeError(
                f"{storage.name} is used inside `shard_map`, which cannot hold state. Read "
                "`variable.value` before it, and write after it."
            )
        if storage not in self._refs:
            with jex.set_current_trace(self._root):
                contents = mark(self._for_refs(storage, self._latest(storage)), Note.REF, storage)
                self._refs[storage] = [jax.new_ref(x) for x in contents]
        return self._refs[storage]

    def _for_refs(self, storage: VariableStorage, values: Sequence[Any]) -> Sequence[Any]:
        """A function's loop over steps carries the buffers, which is what the steps take."""
        return values if self.is_step else storage.to_buffers(values)

    def input_of(self, storage: VariableStorage) -> list[Any]:
        """The storage's arrays at the start of the trace."""
        whole = not self.is_step and storage.replicas
        shapes = [
            layout.stored_shape(whole) if whole else layout.shard_shape
            for layout in storage.layouts
        ]
        types = tuple(zip(shapes, (layout.dtype for layout in storage.layouts)))
        return storage_input_p.bind(storage=storage, types=types) if types else []

    def _admit(self, storage: VariableStorage) -> None:
        if storage.owner is None:
            return
        if not self.is_step:
            self.use(storage.owner)
        elif storage.owner is not self.replicas:
            raise ValueError(
                f"{storage.name} was made in the scope of another strategy than the one that runs "
                "this step. Make it inside this strategy's `scope()`, or run the step with the "
                "strategy that made it."
            )


def active_trace() -> TraceState:
    """The state of the step or `rx.function` that this thread is tracing."""
    assert current.trace_state is not None
    return cast(TraceState, current.trace_state)

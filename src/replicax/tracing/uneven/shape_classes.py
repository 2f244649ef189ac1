"""Traces a step once for each set of local shapes, and merges the traces."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays, jax_compat
from replicax.core.arrays import Shape
from replicax.core.context import new_trace_key
from replicax.core.mesh import ReplicaMesh
from replicax.core.shape_assignment import TracedAssignment
from replicax.tracing.trace import Trace
from replicax.tracing.uneven.empty_replicas import EmptyReplicaAids
from replicax.tracing.uneven.merging import Branching, Merger
from replicax.variables.trace_state import TraceState, active_trace

# From a length in one class's trace to the same length in each class's.
LengthsInClasses = Callable[[int], tuple[int, ...]]
# Traces the step for one class's avals.
Recorder = Callable[[Sequence[Any], LengthsInClasses], Trace]


class ShapeClasses:
    """The distinct argument types among the replicas, largest first. The assignment is the last."""

    def __init__(self, avals: Sequence[tuple[Any, ...]], assignment: TracedAssignment) -> None:
        self.avals, self.assignment, self.of_replica = avals, assignment, assignment.of_replica
        lengths = zip(*([n for aval in row for n in aval.shape] for row in self.avals))
        self.rows: tuple[int, ...] = next(each for each in lengths if len(set(each)) > 1)
        self.is_empty = [
            any(a.size == 0 < b.size for a, b in zip(row, self.avals[0])) for row in self.avals
        ]
        self.labels = [
            f"replica {self.of_replica.index(i)}{' (which is empty)' * empty}"
            for i, empty in enumerate(self.is_empty)
        ]


class _Attempt:
    """One try at tracing a shape class, with the lengths that its gathers had and assumed.

    A gather's shape depends on the other classes' lengths, which only their traces reveal. So
    unknown ones are guessed, and a class is traced again if a guess turns out to be wrong.
    """

    def __init__(self, index: int, classes: ShapeClasses, attempts: Sequence[Any]) -> None:
        self._index, self._classes, self._attempts = index, classes, attempts
        self.lengths: list[int] = []
        self._assumed: list[list[int]] = []
        self.outcome: Any = None

    def lengths_in_classes(self, length: int) -> tuple[int, ...]:
        # A second call of a `jax.jit` around this may have the same shapes here, but not elsewhere.
        active_trace().exits.enter_context(new_trace_key())
        self.lengths.append(length)
        site, rows = len(self.lengths) - 1, self._classes.rows
        per_row, extra = divmod(length, rows[self._index] or 1)
        guesses = [length if extra else per_row * count for count in rows]
        self._assumed.append(self._best_known(site, guesses))
        return tuple(self._assumed[-1])

    def _best_known(self, site: int, guesses: Sequence[int]) -> list[int]:
        return [
            other.lengths[site] if other and site < len(other.lengths) else guess
            for other, guess in zip(self._attempts, guesses)
        ]

    def assumed_right(self) -> bool:
        return all(
            assumed == self._best_known(site, assumed) for site, assumed in enumerate(self._assumed)
        )


def _trace_each(record: Recorder, classes: ShapeClasses) -> list[Trace]:
    attempts: list[Any] = [None] * len(classes.avals)
    with EmptyReplicaAids().applied() if any(classes.is_empty) else contextlib.nullcontext():
        while stale := [i for i, one in enumerate(attempts) if not (one and one.assumed_right())]:
            for index in stale:
                attempt = attempts[index] = _Attempt(index, classes, attempts)
                try:
                    attempt.outcome = record(classes.avals[index], attempt.lengths_in_classes)
                except Exception as error:
                    attempt.outcome = error
    for index, attempt in enumerate(attempts):
        if isinstance(error_or_trace := attempt.outcome, Exception):
            raise _explained(error_or_trace, classes, index)
    return [attempt.outcome for attempt in attempts]


def _holds_tracers(trace: Trace) -> bool:
    bodies = (x for eqn in jaxprs.all_equations(trace.jaxpr) for x in jaxprs.nested_jaxprs(eqn))
    return any(isinstance(x, jax.core.Tracer) for y in bodies for x in jax_compat.open_jaxpr(y)[1])


def _trace_all(record: Recorder, classes: ShapeClasses) -> list[Trace]:
    """JAX cannot let every function close over the assignment: a custom derivative may not."""
    assignment = classes.assignment
    try:
        traces = _trace_each(record, classes)
        if not (assignment.is_read and any(map(_holds_tracers, traces))):
            return traces
    except Exception:
        if not assignment.is_read:
            raise
    assignment.may_be_read = False
    return _trace_each(record, classes)


def _explained(error: Exception, classes: ShapeClasses, index: int) -> Exception:
    replica = classes.of_replica.index(index)
    if not classes.is_empty[index]:
        shapes = ", ".join(aval.str_short() for aval in classes.avals[index][:-1])
        error.add_note(f"The replicas' shapes differ. This is replica {replica}, with {shapes}.")
        return error
    explained = ValueError(
        f"Replica {replica} is empty, since this batch has fewer rows than there are replicas, "
        f"and the step fails on zero rows with {type(error).__name__}: {error}\nWrite it so that "
        "zero rows work, such as `x.max(initial=-jnp.inf)` or a reshape with no -1, or pass "
        "`drop_remainder=True` to `distribute_dataset`."
    )
    explained.__cause__ = error
    return explained


def _require_same_results(traces: Sequence[Trace], labels: Sequence[str]) -> None:
    def types(trace: Trace) -> list[Any]:
        return trace.split_outputs(trace.jaxpr.out_avals)[0]

    def form(trace: Trace) -> Any:
        results = trace.results
        return results.tree, results.static_leaves, [(a.dtype, a.ndim) for a in types(trace)]

    for trace, label in zip(traces, labels):
        if form(trace) != form(traces[0]):
            first, other = (
                t.results.build([a.str_short() for a in types(t)]) for t in (traces[0], trace)
            )
            raise ValueError(
                f"On this uneven batch {labels[0]} returns {first} and {label} returns {other}. "
                "Lengths may differ, but return the same structure, dtypes and number of axes."
            )


class _MeanFinder(jaxprs.Dataflow[int]):
    """A fact is 1 for a replica's own data, n for a sum of n replicas' data, and otherwise 0."""

    def __init__(self, replicas: ReplicaMesh) -> None:
        self._replicas, self.found = replicas, False

    def join(self, facts: Sequence[int]) -> int:
        return 1 if 1 in facts else max(facts, default=0)

    def transfer(self, eqn: jex.JaxprEqn, operands: list[int], control: int) -> list[int]:
        name, fact = eqn.primitive.name, int(1 in operands)
        if jaxprs.is_collective(eqn, self._replicas.axes):
            fact = self._terms(eqn) if name == "psum" and fact else 0
        elif name == "convert_element_type":
            fact = operands[0]
        elif name == "div" and isinstance(divisor := eqn.invars[1], jex.Literal):
            self.found |= operands[0] > 1 and bool(divisor.val == operands[0])
        return [fact] * len(eqn.outvars)

    def _terms(self, psum: jex.JaxprEqn) -> int:
        if groups := psum.params["axis_index_groups"]:
            return len(groups[0])
        return math.prod(self._replicas.mesh.shape.get(axis, 1) for axis in jaxprs.named_axes(psum))


def uses_pmean(trace: Trace, replicas: ReplicaMesh) -> bool:
    """Whether it divides a `psum` of the replicas' own data by its count, as `pmean` does.

    An optimizer's mean over the shards of a summed gradient is not such a mean.
    """
    finder = _MeanFinder(replicas)
    finder.run(trace.jaxpr, [1] * len(trace.jaxpr.in_avals), 0)
    return finder.found


def trace_uneven(
    record: Recorder, classes: ShapeClasses, replicas: ReplicaMesh
) -> tuple[Trace, list[tuple[Shape, ...]]]:
    """One trace on padded arguments and results, and each result's shape in each class."""
    traces = _trace_all(record, classes)
    _require_same_results(traces, classes.labels)
    storages = tuple(dict.fromkeys(storage for trace in traces for storage in trace.storages))
    written = tuple(dict.fromkeys(storage for trace in traces for storage in trace.written))

    def merged(*args: Any) -> list[Any]:
        index = lax.dynamic_index_in_dim(args[-1], lax.axis_index(replicas.axis_name), 0, False)
        merger = Merger(Branching(index, classes.labels, replicas.axes))
        trace_state, state = TraceState(replicas, is_step=True), {}
        for storage in storages:
            values = trace_state.input_of(storage)
            state[storage] = merger.inputs([list(map(jax.typeof, values))] * len(traces), values)[0]
        outputs = merger.run([t.jaxpr for t in traces], merger.inputs(classes.avals, args), state)
        rows = []
        for trace, nodes in zip(traces, outputs):
            results, final = trace.split_outputs(nodes)
            rows.append(
                results + [x for storage in written for x in final.get(storage, state[storage])]
            )
        return merger.collect(list(zip(*rows)))

    padded = [
        jax.core.ShapedArray(
            arrays.bounding_shape([a.shape for a in each]), each[0].dtype, each[0].weak_type
        )
        for each in zip(*classes.avals)
    ]
    jaxpr = jax.make_jaxpr(merged)(*padded)
    trace = Trace(jaxpr, traces[0].results, storages, written, assignment=classes.assignment)
    result_avals = zip(*(t.split_outputs(t.jaxpr.out_avals)[0] for t in traces))
    return trace, [tuple(aval.shape for aval in each) for each in result_avals]

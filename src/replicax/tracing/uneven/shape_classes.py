"""Traces a step once for each set of local shapes, and merges the traces."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex

from replicax import jaxprs
from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.context import new_trace_key
from replicax.core.mesh import ReplicaMesh
from replicax.tracing.trace import Trace
from replicax.tracing.uneven.empty_replicas import EmptyReplicaAids
from replicax.tracing.uneven.merging import Branching, Merger
from replicax.variables.trace_state import TraceState, active_trace

LengthsOnReplicas = Callable[[int], tuple[int, ...]]
# Traces the step for one replica's avals.
Recorder = Callable[[Sequence[Any], LengthsOnReplicas], Trace]


class ShapeClasses:
    """The distinct argument types among the replicas, largest first."""

    def __init__(self, avals_by_replica: Sequence[tuple[Any, ...]]) -> None:
        self.avals = sorted(
            dict.fromkeys(avals_by_replica), key=lambda row: -sum(aval.size for aval in row)
        )
        number = {row: i for i, row in enumerate(self.avals)}
        self.of_replica = [number[row] for row in avals_by_replica]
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

    def lengths_on_replicas(self, length: int) -> tuple[int, ...]:
        # A second call of a `jax.jit` around this may have the same shapes here, but not elsewhere.
        active_trace().exits.enter_context(new_trace_key())
        self.lengths.append(length)
        site, rows = len(self.lengths) - 1, self._classes.rows
        per_row, extra = divmod(length, rows[self._index] or 1)
        guesses = [length if extra else per_row * count for count in rows]
        self._assumed.append(self._best_known(site, guesses))
        return tuple(self._assumed[-1][index] for index in self._classes.of_replica)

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
                    attempt.outcome = record(classes.avals[index], attempt.lengths_on_replicas)
                except Exception as error:
                    attempt.outcome = error
    for index, attempt in enumerate(attempts):
        if isinstance(error_or_trace := attempt.outcome, Exception):
            raise _explained(error_or_trace, classes, index)
    return [attempt.outcome for attempt in attempts]


def _explained(error: Exception, classes: ShapeClasses, index: int) -> Exception:
    replica = classes.of_replica.index(index)
    if not classes.is_empty[index]:
        shapes = ", ".join(aval.str_short() for aval in classes.avals[index])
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


def uses_pmean(trace: Trace, replicas: ReplicaMesh) -> bool:
    """Whether it divides a `psum` by the number of its terms, which is all that `pmean` does."""
    terms: dict[object, int] = {}
    for eqn in jaxprs.all_equations(trace.jaxpr):
        name, (x, y, *_) = eqn.primitive.name, [*eqn.invars, None, None]
        count = terms.get(x) if isinstance(x, jex.Var) else None
        if name == "psum" and jaxprs.is_collective(eqn, replicas.axes):
            groups = eqn.params["axis_index_groups"]
            sizes = [replicas.mesh.shape.get(axis, 1) for axis in jaxprs.named_axes(eqn)]
            terms.update(dict.fromkeys(eqn.outvars, len(groups[0]) if groups else math.prod(sizes)))
        elif count and name == "convert_element_type":
            terms[eqn.outvars[0]] = count
        elif count and name == "div" and isinstance(y, jex.Literal) and y.val == count:
            return True
    return False


def trace_uneven(
    record: Recorder, classes: ShapeClasses, replicas: ReplicaMesh
) -> tuple[Trace, list[list[Shape]]]:
    """One trace on padded arguments and results, and each result's shape on each replica."""
    traces = _trace_each(record, classes)
    _require_same_results(traces, classes.labels)
    storages = tuple(dict.fromkeys(storage for trace in traces for storage in trace.storages))
    written = tuple(dict.fromkeys(storage for trace in traces for storage in trace.written))

    def merged(*args: Any) -> list[Any]:
        index = jnp.asarray(classes.of_replica)[lax.axis_index(replicas.axis_name)]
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
    trace = Trace(jax.make_jaxpr(merged)(*padded), traces[0].results, storages, written)
    result_avals = zip(*(t.split_outputs(t.jaxpr.out_avals)[0] for t in traces))
    return trace, [[each[i].shape for i in classes.of_replica] for each in result_avals]

"""`rx.function`: a whole cross-replica function as one program."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np

from replicax.core import jax_compat
from replicax.core.context import current
from replicax.core.mesh import default_replicas, outside_user_mesh
from replicax.core.shape_assignment import ShapeSet, TracedAssignment
from replicax.core.values import ReplicaSpec
from replicax.tracing.arguments import Arguments
from replicax.tracing.cache import ProgramCache, function_name
from replicax.tracing.iterator_feed import IteratorFeed, NeedsPython, allowing_python
from replicax.tracing.program import Program, new_program
from replicax.tracing.trace import record
from replicax.variables.trace_state import TraceState, active_trace

P = ParamSpec("P")
T = TypeVar("T")


@outside_user_mesh
def build_function(fn: Callable[..., Any], arguments: Arguments) -> Program:
    """Traces `fn` on whole arrays, in the caller's context."""
    kinds, assignment = arguments.array_kinds, None
    if uneven := arguments.uneven():
        assignment = TracedAssignment(uneven.assignment.of_replica)
        kinds = [assignment.spec(k) if isinstance(k, ShapeSet) else k for k in uneven.array_kinds]

    def call(values: Sequence[Any]) -> Any:
        for kind in kinds:
            if isinstance(kind, ReplicaSpec):
                active_trace().use(kind.replicas)
        args, kwargs = arguments.for_trace(
            [k.wrap(x) if isinstance(k, ReplicaSpec) else x for k, x in zip(kinds, values)]
        )
        with assignment.traced_as(values[-1]) if assignment else contextlib.nullcontext():
            return fn(*args, **kwargs)

    avals = [
        jax.core.ShapedArray((kind.replicas.size, *kind.padded_shape), kind.dtype)
        if isinstance(kind, ReplicaSpec)
        else jax.core.ShapedArray(kind.shape, kind.dtype, kind.weak_type)
        for kind in kinds
    ]
    if assignment:
        avals.append(jax.core.ShapedArray((len(assignment.of_replica),), np.int32))
    in_scope = current.strategy._replicas if current.strategy else None
    trace, trace_state = record(call, avals, lambda: TraceState(in_scope, is_step=False))
    trace = dataclasses.replace(trace, assignment=assignment)
    wrappers = trace.results.wrappers
    for wrapper in wrappers:
        if isinstance(wrapper, ReplicaSpec):
            trace_state.use(wrapper.replicas)
    replicas = trace_state.replicas or default_replicas()
    return new_program(
        function_name(fn),
        trace.replay,
        trace,
        wrappers,
        arguments,
        replicas,
        on_buffers=trace.replay_on_buffers,
    )


class Function:
    """What `rx.function` returns."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._programs = ProgramCache(by_shape_set=True)
        self._feed = IteratorFeed(fn)
        self._uncompiled: set[Hashable] = set()  # The signatures that loop over a dataset.
        functools.update_wrapper(self, fn, updated=())

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_inside = current.trace_state is not None or current.replica is not None
        if is_inside or jax_compat.is_jit_disabled():
            return self._fn(*args, **kwargs)
        for value in (*args, *kwargs.values()):
            if hasattr(type(value), "__next__"):
                return self._feed.call(self._traced, args, kwargs)
        try:
            program, arguments = self._traced(self._fn, args, kwargs)
        except NeedsPython:
            pass
        else:
            return program(arguments)
        return self._fn(*args, **kwargs)

    def _traced(self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        arguments = Arguments(args, kwargs)
        scope = current.strategy and current.strategy._replicas, current.update_device
        if self._uncompiled and arguments.signature in self._uncompiled:
            raise NeedsPython
        program = self._programs.program(fn, arguments, self._build, scope)
        return lambda given: given.with_columns(program.call(given)), arguments

    def _build(self, fn: Callable[..., Any], arguments: Arguments) -> Program:
        try:
            with allowing_python():
                return build_function(fn, arguments)
        except NeedsPython:
            self._uncompiled.add(arguments.signature)
            raise

    def __reduce__(self) -> Any:
        return Function, (self._fn,)


@overload
def function(func: Callable[P, T], **options: Any) -> Callable[P, T]: ...
@overload
def function(**options: Any) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def function(func: Any = None, **options: Any) -> Any:
    """Compiles a cross-replica function, with its `run`s, `reduce`s and writes, into one program.

    Arguments are traced or static as in `Strategy.run`. An iterator argument advances on each call
    by as many items as the function takes. A function that loops over a distributed dataset, or
    calls `iter` on one, runs as Python on each call, with each of its `run`s compiled.

    Args:
        func: The function to compile.
        **options: TensorFlow's `jit_compile`, `autograph`, `reduce_retracing` and
            `input_signature`, which change nothing.

    Returns:
        The compiled function, or without `func` a decorator.

    >>> strategy = rx.MirroredStrategy(jax.devices()[:4])
    >>> @rx.function
    ... def total(x):
    ...     return strategy.reduce("sum", strategy.run(lambda x: 2 * x, args=(x,)), axis=None)
    >>> int(total(3))
    24
    """
    ignored = {"jit_compile", "autograph", "reduce_retracing", "input_signature"}
    if unknown := sorted(set(options) - ignored):
        raise TypeError(f"`rx.function` has no option {unknown[0]!r}. Leave it out.")
    if func is None:
        return function
    if not callable(func):
        raise TypeError(f"`rx.function` needs a function, but got {func!r:.80}.")
    return Function(func)

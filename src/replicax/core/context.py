"""Which strategy, replica and trace the calling thread is in."""

import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypedDict, Unpack

import jax

from replicax.core import jax_compat
from replicax.core.devices import Device
from replicax.core.mesh import AxisName, ReplicaMesh

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
jax_compat.hide_from_tracebacks(_PACKAGE_FOLDER)


class StrategyInScope(Protocol):
    """What the layers below `strategies/` may ask of a `Strategy`."""

    _first_key_stream: int

    @property
    def _replicas(self) -> ReplicaMesh: ...
    @property
    def num_replicas_in_sync(self) -> int: ...


class ReplicaInStep(Protocol):
    """What the layers below `strategies/` may ask of a `ReplicaContext`."""

    @property
    def num_replicas_in_sync(self) -> int: ...
    @property
    def replica_id_in_sync_group(self) -> Any: ...
    @property
    def axis_name(self) -> AxisName: ...
    @property
    def devices(self) -> tuple[Device, ...]: ...


class TraceInProgress(Protocol):
    """What the layers below `variables/` may ask of a `TraceState`."""

    is_step: bool
    replicas: ReplicaMesh
    equal_weights: list[str]

    def use(self, replicas: ReplicaMesh) -> None: ...
    def lengths(self, x: Any, axis: int = 0) -> tuple[int, ...] | None: ...
    def distinct_lengths(self, x: Any, axis: int = 0) -> tuple[int, ...] | None: ...
    def total_length(self, x: Any) -> int | jax.Array | None: ...


class Relocation(NamedTuple):
    """Lets one thread trace a strategy's steps for other devices, such as a pod's."""

    source: ReplicaMesh
    target: ReplicaMesh
    stand_ins: dict[Any, Any]  # For each storage on `source`, an empty one on `target`.


class ContextFields(TypedDict, total=False):
    """The fields of an `ExecutionContext` that a `with` block may set."""

    strategy: StrategyInScope | None
    in_scope: bool
    replica: ReplicaInStep | None
    merging: bool
    global_view: bool
    in_microbatch: bool
    trace_state: TraceInProgress | None
    update_device: Device | None
    colocated_with: object
    relocation: Relocation | None


class ExecutionContext(threading.local):
    """Where the calling thread is: outside any trace, in an `rx.function`, or in a step."""

    strategy: StrategyInScope | None = None  # None under the default strategy.
    in_scope: bool = False  # The strategy comes from a `with` block, not from `set_strategy`.
    replica: ReplicaInStep | None = None  # Set inside a step, but not in its `merge_call`.
    merging: bool = False  # Inside `merge_call`.
    global_view: bool = False  # Under `strategy.jit`, where one replica sees whole arrays.
    in_microbatch: bool = False  # Inside the function of `accumulate_gradients`.
    trace_state: TraceInProgress | None = None
    update_device: Device | None = None
    colocated_with: object = None  # The storage beside which new Variables go.
    relocation: Relocation | None = None

    @property
    def in_step(self) -> bool:
        """Whether arrays here are one replica's own, as they are under `strategy.run`."""
        return self.trace_state is not None and self.trace_state.is_step


current = ExecutionContext()

_trace_key = jax.make_user_context(default_value=None)
_trace_keys = itertools.count()


@contextlib.contextmanager
def with_fields(state: threading.local, fields: Mapping[str, object]) -> Iterator[None]:
    """Sets fields of a thread's state, and restores what it found."""
    saved = {name: getattr(state, name) for name in fields}
    vars(state).update(fields)
    try:
        yield
    finally:
        vars(state).update(saved)


def entered(**fields: Unpack[ContextFields]) -> contextlib.AbstractContextManager[None]:
    """Sets fields of `current`, and restores what it found."""
    return with_fields(current, fields)


def new_trace_key() -> contextlib.AbstractContextManager[Any]:
    """Within this, JAX reuses no earlier trace of a function."""
    return _trace_key(next(_trace_keys))


def without_trace_key() -> contextlib.AbstractContextManager[Any]:
    """Undoes `new_trace_key`."""
    return _trace_key(None)


@contextlib.contextmanager
def entered_for_tracing(**fields: Unpack[ContextFields]) -> Iterator[None]:
    """Like `entered`, and a `jax.jit` called inside reuses no trace from another context."""
    with new_trace_key(), entered(**fields):
        yield


def is_cross_replica() -> bool:
    return current.replica is None and (current.strategy is not None or current.merging)


def warn(message: str, *other_libraries: str) -> None:
    """Warns at the user's own line, however deep in replicax, JAX or those folders the cause is."""
    frame: Any = sys._getframe()
    level, folders = 1, (_PACKAGE_FOLDER, _JAX_FOLDER, *other_libraries)
    while frame.f_back and frame.f_code.co_filename.startswith(folders):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)

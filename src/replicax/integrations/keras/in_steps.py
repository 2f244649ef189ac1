"""Keras variables inside `strategy.run`, `strategy.jit` and `rx.function`, which cannot carry them.

There a weight is a constant of the program. So the program is dropped when the weight changes, and
a write is refused.
"""

import dataclasses
import weakref

import keras

from replicax.core.context import warn
from replicax.integrations.keras import ownership
from replicax.variables.device_storage import DeviceStorage
from replicax.variables.trace_state import TraceState, active_trace

_CHANGES_BEFORE_WARNING = 5
_FIX = "Keep the weights in an `rx.Variable`, and call `model.stateless_call`."


@dataclasses.dataclass
class _Constant:
    """A variable whose value some programs contain."""

    token: DeviceStorage  # It has no arrays. The programs hold it, and are stale once it is freed.
    changes: int = 0


@dataclasses.dataclass
class _SeenInTrace:
    token: DeviceStorage
    made: set[int] = dataclasses.field(default_factory=set)  # The `id`s of its own variables.
    has_warned: bool = False


_constants: dict[int, _Constant] = {}  # By `id`, since Keras variables cannot be hashed.
_traces: weakref.WeakKeyDictionary[TraceState, _SeenInTrace] = weakref.WeakKeyDictionary()


def _seen() -> _SeenInTrace:
    trace = active_trace()
    if trace not in _traces:
        token = DeviceStorage("Keras's weights", (), None)
        token.set_arrays([])
        _traces[trace] = _SeenInTrace(token)
    return _traces[trace]


def note_new(variable: keras.Variable) -> None:
    _seen().made.add(id(variable))


def note_read(variable: keras.Variable) -> None:
    seen = _seen()
    if id(variable) in seen.made:
        return
    if (constant := _constants.get(id(variable))) is None:
        constant = _constants[id(variable)] = _Constant(seen.token)
        weakref.finalize(variable, _constants.pop, id(variable), None).atexit = False
    elif constant.token.released:
        constant.token, constant.changes = seen.token, constant.changes + 1
        if constant.changes == _CHANGES_BEFORE_WARNING and not seen.has_warned:
            seen.has_warned = True
            warn(
                f"This step reads the Keras variable {variable.path}, and is compiled again each "
                f"time that it changes. {_FIX}",
                ownership.KERAS_FOLDER,
            )
    active_trace().note_use_of(constant.token)


def require_own(variable: keras.Variable) -> None:
    """A traced value would stay in the variable, in place of its own."""
    if id(variable) not in _seen().made:
        raise RuntimeError(
            f"The step writes to the Keras variable {variable.path}, but a step can change only "
            f"an `rx.Variable`. {_FIX} In place of Keras's optimizers and metrics, use "
            "`rx.Optimizer` and `rx.metrics`. Or train with `model.fit`."
        )


def note_write(variable: keras.Variable) -> None:
    constant = _constants.get(id(variable))
    if constant is not None and not constant.token.released:
        constant.token.release()

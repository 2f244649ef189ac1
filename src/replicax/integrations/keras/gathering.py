"""Reads Keras variables that are sharded over several hosts, and lets the chief act for all.

The chief may need such a variable at any point of a save. So the other hosts wait for its
requests, and join each gather, until it says that it has finished.
"""

import collections
import contextlib
import itertools
import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from replicax.core.context import current, with_fields
from replicax.core.hosts import Hosts
from replicax.core.mesh import own_copy
from replicax.integrations.keras import in_steps, keras_compat, ownership
from replicax.multihost.fingerprints import is_local

# All hosts make these variables in the same order, so a number names one on all of them.
_variables: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
_numbers: dict[int, int] = {}  # By `id`, since Keras variables cannot be hashed.
_next_number = itertools.count()
_NO_MESH = jax.sharding.AbstractMesh((), ())

# The other hosts raise the same class as the chief, so that one `except` serves on all.
_SHARED_ERRORS = {cls.__name__: cls for cls in (ValueError, TypeError, KeyError, OSError)}


class _Running(threading.local):
    topic: str | None = None  # Set on the chief while it acts for all.
    is_alone = False  # The other hosts do not run this code.
    is_step = False  # One of Keras's own. What it reads from a variable becomes a constant.


_running = _Running()


def running(**fields: object) -> contextlib.AbstractContextManager[None]:
    return with_fields(_running, fields)


class TaskCount:
    """Names each task by its place after the last step, which all hosts have run together.

    So a save that only the chief has called does not put the later ones out of step.
    """

    steps = 0
    _counted_at = 0
    _tasks: collections.Counter[str] = collections.Counter()

    @classmethod
    def next_topic(cls, task: str) -> str:
        if cls._counted_at != cls.steps:
            cls._counted_at, cls._tasks = cls.steps, collections.Counter()
        cls._tasks[task] += 1
        return f"{task}, number {cls._tasks[task]} after {cls.steps} Keras steps"


def job_name(variable: keras.Variable) -> str:
    """Keras numbers all layers of a process, so the numbers in a name may differ between hosts."""
    name = re.sub(r"_\d+", "", variable.name)
    return f"the Keras variable {name} of shape {tuple(variable.shape)}"


def register(variable: keras.Variable) -> None:
    number = _numbers[id(variable)] = next(_next_number)
    _variables[number] = variable
    weakref.finalize(variable, _numbers.pop, id(variable), None).atexit = False


def _gather(variable: keras.Variable, value: jax.Array) -> jax.Array:
    strategy = ownership.strategy_of_variable(variable)
    assert strategy
    replicas = strategy._replicas
    if _running.topic:
        replicas.hosts.post(_running.topic, {"gather": _numbers[id(variable)]})
    replicas.hosts.announce(f"read {job_name(variable)}, which is sharded over the hosts")
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):  # Also under a trace.
        return replicas.place(value, replicas.replicated)


def _is_spread(variable: keras.Variable, value: Any) -> bool:
    """Whether `value` is the variable's own, and this host has only some of its shards."""
    return id(variable) in _numbers and value is not None and not is_local(own_copy(value))


def read_value(original: Callable[..., Any], variable: keras.Variable) -> Any:
    """`variable.value`. It is the array as it lies, but for code that needs it whole.

    The chief must compute alone when it acts for all, as when a save merges LoRA's weights. The
    result of `model(x)` must be whole on each host, and so must a step's constants.
    """
    is_traced = current.trace_state is not None
    if not (is_traced or _running.is_alone or id(variable) in _numbers):
        return original(variable)
    if (value := keras_compat.own_value(variable)) is None:
        return original(variable)
    if is_traced:
        in_steps.note_read(variable)
    if _is_spread(variable, value) and (
        is_traced or _running.is_step or _running.topic or keras_compat.is_in_stateful_layer()
    ):
        value = _gather(variable, value)
    return keras_compat.autocast(variable, own_copy(value) if _running.is_alone else value)


def as_array(
    original: Callable[..., np.ndarray], variable: keras.Variable, dtype: Any = None, **options: Any
) -> np.ndarray:
    if _is_spread(variable, value := keras_compat.own_value(variable)):
        if current.trace_state is not None:
            in_steps.note_read(variable)
        return np.array(own_copy(_gather(variable, value)), dtype)
    return original(variable, dtype, **options)


def on_chief(hosts: Hosts, task: str, fn: Callable[[], object]) -> None:
    """Runs `fn` on the chief alone. Each other host that calls this waits, and gets its error."""
    if hosts.count == 1 or _running.topic:
        fn()
        return
    topic = TaskCount.next_topic(task)
    try:
        if hosts.index == 0:
            _lead(hosts, topic, fn)
        else:
            _follow(hosts, topic, task)
    finally:
        hosts.drop_topic(topic)


def _lead(hosts: Hosts, topic: str, fn: Callable[[], object]) -> None:
    try:
        with running(topic=topic, is_alone=True):
            fn()
    except Exception as error:
        kind = next((name for name, cls in _SHARED_ERRORS.items() if isinstance(error, cls)), "")
        hosts.post(topic, {"error": f"{type(error).__name__}: {error}"[:2000], "kind": kind})
        raise
    else:
        hosts.post(topic, {})


def _follow(hosts: Hosts, topic: str, task: str) -> None:
    doing = f"waits for the chief to {task}"
    while "gather" in (message := hosts.collect(hosts.post(topic, None), doing)[0]):
        variable = _variables[message["gather"]]
        _gather(variable, keras_compat.own_value(variable))
    if "error" in message:
        raise _SHARED_ERRORS.get(message["kind"], RuntimeError)(
            f"The chief failed to {task}, with {message['error']}"
        )

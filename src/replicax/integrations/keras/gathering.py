"""Reads Keras variables that are sharded over several hosts, and lets the chief act for all.

The chief may need such a variable at any point of a save. So the other hosts wait for its
requests, and join each gather, until it says that it has finished.
"""

import collections
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from replicax.core.hosts import Hosts
from replicax.core.mesh import own_copy
from replicax.integrations.keras import ownership

# All hosts make these variables in the same order, so a number names one on all of them.
_variables: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()
_numbers: dict[int, int] = {}  # By `id`, since Keras variables cannot be hashed.
_next_number = itertools.count()

# The other hosts raise the same class as the chief, so that one `except` serves on all.
_SHARED_ERRORS = {cls.__name__: cls for cls in (ValueError, TypeError, KeyError, OSError)}


class _ChiefTasks(threading.local):
    topic: str | None = None  # Set on the chief while it acts for all.


_running = _ChiefTasks()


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
    """Its path may differ between hosts, since Keras numbers all layers of a process."""
    return f"the Keras variable {variable.name} of shape {tuple(variable.shape)}"


def register(variable: keras.Variable) -> None:
    number = _numbers[id(variable)] = next(_next_number)
    _variables[number] = variable
    weakref.finalize(variable, _numbers.pop, id(variable), None).atexit = False


def _gather(variable: keras.Variable) -> Any:
    strategy = ownership.strategy_of_variable(variable)
    assert strategy
    replicas = strategy._replicas
    if _running.topic:
        replicas.hosts.post(_running.topic, {"gather": _numbers[id(variable)]})
    replicas.hosts.announce(f"read {job_name(variable)}, which is sharded over the hosts")
    return own_copy(replicas.place(variable.value, replicas.replicated))


def as_array(
    original: Callable[..., np.ndarray], variable: keras.Variable, dtype: Any = None, **options: Any
) -> np.ndarray:
    if id(variable) in _numbers and ownership.strategy_of_variable(variable):
        return np.array(_gather(variable), dtype)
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
    _running.topic = topic
    try:
        fn()
    except Exception as error:
        kind = next((name for name, cls in _SHARED_ERRORS.items() if isinstance(error, cls)), "")
        hosts.post(topic, {"error": f"{type(error).__name__}: {error}"[:2000], "kind": kind})
        raise
    else:
        hosts.post(topic, {})
    finally:
        _running.topic = None


def _follow(hosts: Hosts, topic: str, task: str) -> None:
    doing = f"waits for the chief to {task}"
    while "gather" in (message := hosts.collect(hosts.post(topic, None), doing)[0]):
        _gather(_variables[message["gather"]])
    if "error" in message:
        raise _SHARED_ERRORS.get(message["kind"], RuntimeError)(
            f"The chief failed to {task}, with {message['error']}"
        )

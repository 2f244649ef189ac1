"""What an object refers to, found without running any code of the user's."""

import collections
import contextvars
import gc
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from replicax.core.closures import global_names, nested_code

_ATOMS = (
    type(None), int, float, complex, str, bytes, range, types.CodeType,
    np.ndarray, np.generic, np.dtype, jax.Array, jax.core.Tracer,
)  # fmt: skip
_PLAIN_KEYS = (str, int, bool, float, type(None))
# Installed libraries may lie in several places, such as the user's own and the system's.
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Reference(NamedTuple):
    """One way from an object to another: `follow(holder, key)`."""

    follow: Callable[[Any, Any], Any]
    key: Any


def is_atom(value: object) -> bool:
    """True for numbers, text and arrays, which lead to nothing else."""
    return issubclass(type(value), _ATOMS)


def is_ours(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] == "replicax"


def _is_users(module: object) -> bool:
    """False for the name of a module of Python's, of an installed library's or of ours."""
    if type(module) is not str or is_ours(module):
        return False
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return not (isinstance(file, str) and any(folder in file for folder in _INSTALLED))


def references(value: Any) -> Iterator[Reference]:
    """The items, attributes and named values of `value`. Libraries' globals are left out."""
    kind = type(value)
    if kind is types.FunctionType:
        yield from _of_function(value)
    elif issubclass(kind, types.ModuleType):
        if _is_users(vars(value).get("__name__")):
            yield from (Reference(_entry, name) for name in list(vars(value)) if name[:2] != "__")
    elif issubclass(kind, type):
        if _is_users(vars(value).get("__module__")):
            yield from (Reference(_entry, name) for name in list(vars(value)))
            yield Reference(type.__getattribute__, "__bases__")
    else:
        yield from _of_container(value)
        yield from (Reference(object.__getattribute__, name) for name in _attributes(value))
        if _is_users(kind.__module__):
            yield Reference(_class, None)


def _of_function(fn: types.FunctionType) -> Iterator[Reference]:
    yield from (Reference(_cell, i) for i in range(len(fn.__closure__ or ())))
    for name in ("__defaults__", "__kwdefaults__", *vars(fn)):
        yield Reference(getattr, name)
    if _is_users(fn.__globals__.get("__name__")):
        yield from (Reference(_global, name) for name in global_names(fn.__code__))
        # These may be imported inside the function.
        names = {name for code in nested_code(fn.__code__) for name in code.co_names}
        yield from (Reference(_module, name) for name in sorted(names) if name in sys.modules)


def _of_container(value: Any) -> Iterator[Reference]:
    kind = type(value)
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            items = enumerate(sequence.__iter__(value))
            follow = sequence.__getitem__
            yield from (Reference(follow, i) for i, item in items if not is_atom(item))
    if issubclass(kind, dict):
        keys = list(dict.keys(value))
        if all(type(key) in _PLAIN_KEYS for key in keys):
            yield from (Reference(dict.get, key) for key in keys)
        else:  # A reference that held such a key would keep it alive.
            yield Reference(_members, None)
    elif issubclass(kind, (set, frozenset, collections.deque, types.MappingProxyType)):
        yield Reference(_members, None)
    elif issubclass(kind, weakref.ref):
        yield Reference(_referent, None)
    elif kind is contextvars.ContextVar:
        yield Reference(contextvars.ContextVar.get, None)
    elif issubclass(kind, threading.local):
        yield Reference(threading.local.__getattribute__, "__dict__")


def _attributes(value: object) -> list[str]:
    try:
        own = list(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        own = []
    return [*_slots(type(value)), *own]


def _slots(kind: type) -> list[str]:
    """Also the fields of built-in types, such as a partial's `args` or a method's `__self__`."""
    if kind in (list, tuple, dict):
        return []
    return [
        name
        for cls in kind.__mro__[:-1]
        for name, member in vars(cls).items()
        if type(member) is types.MemberDescriptorType
    ]


def _cell(fn: Any, index: int) -> Any:
    return fn.__closure__[index].cell_contents


def _global(fn: types.FunctionType, name: str) -> Any:
    return fn.__globals__[name]


def _module(_: object, name: str) -> Any:
    return sys.modules[name]


def _entry(namespace: object, name: str) -> Any:
    return vars(namespace)[name]


def _class(value: object, _: None) -> type:
    return type(value)


def _referent(reference: Any, _: None) -> Any:
    return weakref.ref.__call__(reference)


def _members(container: Any, _: None) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return gc.get_referents(container)


def holds_tracer(value: object, ends_at: tuple[type, ...]) -> bool:
    """Whether a traced array lies anywhere inside `value`, short of objects of these types."""
    seen, waiting = {id(value): value}, [value]
    while waiting:
        kind = type(holder := waiting.pop())
        if issubclass(kind, jax.core.Tracer):
            return True
        if is_atom(holder) or issubclass(kind, (type, types.ModuleType, *ends_at)):
            continue
        for held in _held_by(holder):
            if id(held) not in seen:
                seen[id(held)] = held
                waiting.append(held)
    return False


def _held_by(holder: Any) -> list[Any]:
    if type(holder) is types.FunctionType:  # Its globals are no part of it.
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, vars(holder)]
    if type(holder) is jax.tree_util.PyTreeDef:
        return [holder.node_data(), holder.children()]
    return gc.get_referents(holder)

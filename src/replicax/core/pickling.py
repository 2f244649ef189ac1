"""Cloudpickle for code from a script or a notebook that another process is to run.

This is the one file that relies on cloudpickle's internals: how it reduces code and classes.
`tests/core/test_pickling.py` checks them.
"""

import dataclasses
import enum
import functools
import io
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from replicax.core import jax_compat

_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[type] = weakref.WeakSet()


class CodePickler(cloudpickle.Pickler):
    """Also sends modules that nobody could import, and keeps a pytree class a pytree."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.FunctionType | type):
            _send_by_value_unless_importable(getattr(obj, "__module__", None))
        if isinstance(obj, types.CodeType):
            # Cloudpickle drops the file's name, which a remote traceback needs.
            return _code_in_file, (obj.co_filename, *self.dispatch_table[types.CodeType](obj))
        if sentinel := _as_sentinel(obj):
            return getattr, sentinel
        reduced = super().reducer_override(obj)
        # For a class that it sends by value, cloudpickle gives all six items of a reduce tuple.
        by_value = isinstance(reduced, tuple) and len(reduced) == 6
        if by_value and isinstance(obj, type) and not issubclass(obj, enum.Enum):
            return _reduce_class(obj, *reduced)
        return reduced


def pickle_code(value: Any) -> bytes:
    file = io.BytesIO()
    CodePickler(file).dump(value)
    return file.getvalue()


def _code_in_file(filename: str, build: Callable[..., Any], args: Any) -> types.CodeType:
    return build(*args).replace(co_filename=filename)


def _as_sentinel(obj: Any) -> tuple[types.ModuleType, str] | None:
    """Where a library keeps a marker such as `MISSING`, which it tests for with `is`."""
    cls = type(obj)
    if cls.__new__ is not object.__new__ or getattr(obj, "__dict__", True):
        return None
    module = sys.modules.get(cls.__module__)
    if module is None or module.__name__ == "__main__" or not _importable(module.__name__):
        return None
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return None
    return next(((module, name) for name, value in vars(module).items() if value is obj), None)


def _reduce_class(cls: type, make: Any, args: Any, state: Any, *rest: Any) -> tuple[Any, ...]:
    """Cloudpickle makes an empty class and then fills it. This wraps both steps, for pytrees."""
    (_metaclass, _name, _bases, _namespace, identity, _extra), fill = args, rest[-1]
    _classes[identity] = cls
    register = jax_compat.pytree_registration(cls)
    fields = {}
    if register and any(map(dataclasses.is_dataclass, cls.__bases__)):
        # The base class, as in Equinox, may register the empty class by the fields that it has.
        own = [f for f in dataclasses.fields(cls) if f.name in cls.__annotations__]
        fields = {f.name: {k: v for k, v in f.metadata.items() if type(v) is bool} for f in own}
    return _empty_class, (make, args, fields), (fill, state, register), None, None, _fill_class


def _empty_class(make: Callable[..., type], args: Any, fields: dict[str, Any]) -> type:
    metaclass, name, bases, namespace, identity, extra = args
    if (known := _classes.get(identity)) is not None:
        return known
    if fields:
        declared = {n: dataclasses.field(kw_only=True, metadata=m) for n, m in fields.items()}
        namespace = {**namespace, **declared, "__annotations__": dict.fromkeys(fields, Any)}
    cls = _classes[identity] = make(metaclass, name, bases, namespace, identity, extra)
    for field in fields.keys() & vars(cls).keys():
        delattr(cls, field)
    _copies.add(cls)
    return cls


def _fill_class(cls: type, contents: tuple[Any, ...]) -> None:
    """Fills only copies: an original that comes back in a result must keep its own methods."""
    fill, state, register = contents
    if cls in _copies:
        fill(cls, state)
        if register and not jax_compat.pytree_registration(cls):
            register(cls)


@functools.cache
def _send_by_value_unless_importable(name: str | None) -> None:
    module = sys.modules.get(name or "")
    if name is None or name == "__main__" or not getattr(module, "__file__", None):
        return
    if not _importable(name):
        cloudpickle.register_pickle_by_value(module)


@functools.cache
def _importable(name: str) -> bool:
    """Whether a new process with this one's `sys.path` would find the module's package."""
    top = name.partition(".")[0]
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return any(finder.find_spec(top, None) for finder in finders)

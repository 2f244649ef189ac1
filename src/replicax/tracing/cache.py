"""Keeps each function's programs for as long as the function lives."""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from replicax.core.closures import named_values
from replicax.core.context import current, warn
from replicax.tracing.arguments import Arguments
from replicax.tracing.program import Program
from replicax.variables.variable import is_stateful

_NEW_FUNCTIONS_BEFORE_WARNING = 5
_SIGNATURES_BEFORE_WARNING = 10


def function_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def code_of(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn))


def _bindings(fn: Any, seen: set[Any]) -> Iterator[tuple[Callable[[], Any], int]]:
    """How to look up each Variable that `fn` or its helpers name, and its present id."""
    fn = getattr(fn, "__func__", getattr(fn, "__wrapped__", fn))
    if not isinstance(fn, types.FunctionType) or fn in seen:
        return
    seen.add(fn)
    for value, getter in named_values(fn):
        if is_stateful(value):
            yield getter, id(value)
        elif callable(value) and getattr(value, "__module__", None) == fn.__module__:
            yield from _bindings(value, seen)


class _Entry:
    """One function's programs, by signature."""

    def __init__(self, fn: Any, references: list[Any]) -> None:
        self.references = references
        self.programs: dict[Any, Program] = {}
        self.bindings = list(_bindings(fn, set()))
        self.has_warned = False


class ProgramCache:
    """Finds or builds the program for a call, and warns of needless compiling."""

    def __init__(self) -> None:
        self._entries: dict[Any, _Entry] = {}
        self._new_functions: collections.Counter[Any] = collections.Counter()

    def program(
        self, fn: Any, arguments: Arguments, build: Callable[[Any, Arguments], Program], *key: Any
    ) -> Program:
        is_method = type(fn) is types.MethodType
        identity = (id(fn.__self__), id(fn.__func__)) if is_method else id(fn)
        entry = self._entries.get(identity) or self._new_entry(fn, identity)
        for getter, expected in entry.bindings:
            if id(getter()) != expected:  # A notebook cell made the Variable anew.
                entry = self._entries[identity] = _Entry(fn, entry.references)
                break
        config: Any = jax.config
        key = (arguments.signature, config.jax_enable_x64, config.jax_default_matmul_precision, key)
        program = entry.programs.get(key)
        if program is None or program.is_stale():
            program = build(fn, arguments)
            program.line = getattr(code_of(fn), "co_firstlineno", None)
            entry.programs = {k: p for k, p in entry.programs.items() if not p.is_stale()}
            self._warn_of_new_signatures(fn, entry, arguments)
            if program.is_reusable:
                entry.programs[key] = program
        return program

    def _new_entry(self, fn: Any, identity: Any) -> _Entry:
        if not callable(fn):
            raise TypeError(
                f"The step must be a function, but is {fn!r:.80}. Do not call it yourself."
            )
        cache = weakref.ref(self)

        def forget(_: Any) -> None:
            if (alive := cache()) is not None:
                alive._entries.pop(identity, None)

        references: list[Any] = []
        for part in (fn.__self__, fn.__func__) if type(fn) is types.MethodType else (fn,):
            try:
                references.append(weakref.ref(part, forget))
            except TypeError:
                references.append(part)
        self._warn_of_new_functions(fn)
        self._entries[identity] = _Entry(fn, references)
        return self._entries[identity]

    def _warn_of_new_functions(self, fn: Any) -> None:
        if current.trace_state is not None:
            return
        self._new_functions[code_of(fn)] += 1
        if self._new_functions[code_of(fn)] == _NEW_FUNCTIONS_BEFORE_WARNING:
            warn(
                f"`{function_name(fn)}` has been traced and compiled "
                f"{_NEW_FUNCTIONS_BEFORE_WARNING} times, because each call passes a new function "
                "object (retracing). Define it once, outside the loop, and pass what changes in "
                "`args`."
            )

    def _warn_of_new_signatures(self, fn: Any, entry: _Entry, arguments: Arguments) -> None:
        if entry.has_warned or len(entry.programs) + 1 < _SIGNATURES_BEFORE_WARNING:
            return
        entry.has_warned = True
        tree, kinds = next(reversed(entry.programs))[0]
        changes = [
            f"{arguments.path(i)} was {old} and is now {new}"
            for i, (old, new) in enumerate(zip(kinds, arguments.kinds))
            if old != new
        ]
        if tree != arguments.signature[0]:
            changes = [f"the structure was {tree} and is now {arguments.signature[0]}"]
        warn(
            f"`{function_name(fn)}` has been traced and compiled {_SIGNATURES_BEFORE_WARNING} "
            "times, for ever new shapes or static arguments (retracing): "
            f"{'; '.join(changes[:3])}. Pad the data to a few fixed shapes, and pass changing "
            "numbers as arrays."
        )

"""Keeps each function's programs for as long as the function lives."""

import collections
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from replicax.core import jax_compat
from replicax.core.context import current, warn
from replicax.core.jax_settings import tracing_settings
from replicax.core.shape_assignment import ShapeSet
from replicax.core.values import PerReplica
from replicax.tracing.arguments import Arguments, Static
from replicax.tracing.program import Program
from replicax.tracing.reach import Reach

_NEW_FUNCTIONS_BEFORE_WARNING = 5
_SHAPES_BEFORE_WARNING = 10
_PROGRAMS_BEFORE_WARNING = 32  # A few length buckets make many sets of shapes.
_VERSIONS_KEPT = 8  # A step may be given each of a few models in turn.
NOT_REPEATED = object()


def function_name(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def code_of(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn))


class _Version(NamedTuple):
    """A program, and the Variables that its function could reach when it was last right."""

    program: Program
    reach: Reach


class _Key(NamedTuple):
    """What a program is compiled for. A plain tuple of the same fields finds it too."""

    signature: tuple[Any, tuple[Any, ...]]
    settings: int
    context: tuple[Any, ...]
    assignment: tuple[int, ...] | None  # If it suits only one assignment of its shapes to replicas.

    def shapes(self) -> set[Any]:
        """One entry for each set of arguments that a replica may see."""
        tree, kinds = self.signature
        counts = [len(kind.by_class) for kind in kinds if isinstance(kind, ShapeSet)]
        if not counts or self.assignment:
            return {(self.signature, self.assignment)}
        return {
            (tree, tuple(x.by_class[i] if isinstance(x, ShapeSet) else x for x in kinds))
            for i in range(counts[0])
        }


class _Entry:
    """One function's programs. For each key, the version that was used last comes first."""

    def __init__(self, references: list[Any]) -> None:
        self.references = references
        self.programs: dict[Any, list[_Version]] = {}  # By `_Key`.
        self.has_warned = False
        # The last call that may be repeated: its version, its signature and JAX's settings.
        self.latest: tuple[_Version, tuple[Any, tuple[Any, ...]], object] | None = None

    def drop_stale(self) -> None:
        self.latest = None
        self.programs = {
            key: alive
            for key, versions in list(self.programs.items())
            if (alive := [version for version in versions if not version.program.is_stale()])
        }


class ProgramCache:
    """Finds or builds the program for a call, and warns of needless compiling."""

    def __init__(self, by_shape_set: bool = False) -> None:
        """With `by_shape_set`, programs take an uneven batch's `ShapeAssignment` as an argument."""
        self._by_shape_set = by_shape_set
        self._entries: dict[Any, _Entry] = {}
        self._new_functions: collections.Counter[Any] = collections.Counter()

    def repeat(self, fn: Any, args: tuple[Any, ...]) -> Any:
        """Runs the program of the last call if this one is like it, or returns `NOT_REPEATED`.

        This is `program(...).call(...)` for a training loop, in few Python calls. Each of those
        costs microseconds there, since the devices' threads evict it from the CPU's caches.
        """
        is_method = type(fn) is types.MethodType
        entry = self._entries.get((id(fn.__self__), id(fn.__func__)) if is_method else id(fn))
        if entry is None or (latest := entry.latest) is None:
            return NOT_REPEATED
        (program, reach), (tree, specs), settings = latest
        if jax_compat.trace_context() != settings or not jax_compat.is_eager():
            return NOT_REPEATED
        try:
            leaves = tree.flatten_up_to((args, None))
        except (ValueError, TypeError):
            return NOT_REPEATED
        for i, leaf in enumerate(leaves):
            if type(leaf) is not PerReplica or leaf._spec is not specs[i]:
                return NOT_REPEATED
            leaves[i] = leaf._array
        if not reach.is_unchanged(fn) or program.is_stale():
            return NOT_REPEATED
        return program.call_again(leaves)

    def program(
        self,
        fn: Any,
        arguments: Arguments,
        build: Callable[[Any, Arguments], Program],
        *context: Any,
    ) -> Program:
        is_method = type(fn) is types.MethodType
        identity = (id(fn.__self__), id(fn.__func__)) if is_method else id(fn)
        entry = self._entries.get(identity) or self._new_entry(fn, identity)
        fields = arguments.signature, tracing_settings(), context, None
        versions, uneven = entry.programs.get(fields), None
        if not versions and self._by_shape_set and (uneven := arguments.uneven()):
            fields = (arguments.tree, uneven.kinds), *fields[1:]
            fixed = *fields[:3], uneven.assignment.of_replica
            versions = entry.programs.get(fields) or entry.programs.get(fixed)
        if versions:
            program, reach = versions[0]
            if reach.is_unchanged(fn) and not program.is_stale():
                if program.is_repeatable and not current.trace_state and jax_compat.jits_plainly():
                    entry.latest = versions[0], arguments.signature, jax_compat.trace_context()
                return program
        entry.drop_stale()
        keys = [_Key(*fields), *([_Key(*fixed)] if uneven else [])]
        versions = [version for key in keys for version in entry.programs.get(key, ())]
        found = _right_version(versions, fn, arguments, build)
        assignment = found.program.assignment
        key = keys[-1] if assignment and assignment.is_fixed else keys[0]
        if not versions:
            self._warn_of_new_signatures(fn, entry, key, arguments)
        if found.program.is_reusable:
            others = [x for x in entry.programs.get(key, ()) if x.program is not found.program]
            entry.programs[key] = [found, *others][:_VERSIONS_KEPT]
        return found.program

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
        self._entries[identity] = _Entry(references)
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

    def _warn_of_new_signatures(
        self, fn: Any, entry: _Entry, key: _Key, arguments: Arguments
    ) -> None:
        if entry.has_warned:
            return
        keys = {(x.signature, x.assignment): x for x in [*entry.programs, key]}
        shapes = set().union(*(x.shapes() for x in keys.values()))
        if min(len(shapes), len(keys)) < _SHAPES_BEFORE_WARNING and (
            len(keys) < _PROGRAMS_BEFORE_WARNING
        ):
            return
        entry.has_warned = True
        tree, kinds = next(reversed(entry.programs)).signature
        changes = [
            f"{arguments.path(i)} was {old} and is now {new}"
            for i, (old, new) in enumerate(zip(kinds, key.signature[1]))
            if old != new
        ] or ["the same shapes lie on other replicas, and the step gathers their rows"]
        if tree != arguments.signature[0]:
            changes = [f"the structure was {tree} and is now {arguments.signature[0]}"]
        warn(
            f"`{function_name(fn)}` has been traced and compiled {len(keys)} "
            "times, for ever new shapes or static arguments (retracing): "
            f"{'; '.join(changes[:3])}. Pad the data to a few fixed shapes, and pass changing "
            "numbers as arrays."
        )


def _right_version(
    versions: list[_Version],
    fn: Any,
    arguments: Arguments,
    build: Callable[[Any, Arguments], Program],
) -> _Version:
    """The program for the Variables that `fn` means now. In any doubt, `fn` is traced again."""
    static = tuple(kind.value for kind in arguments.kinds if type(kind) is Static)
    if versions:
        reach = Reach(fn, static)
        for program, then in versions:
            if reach == then and reach.explains(program.written + program.read):
                return _Version(program, reach)
    new = build(fn, arguments)
    new.line = getattr(code_of(fn), "co_firstlineno", None)
    compiled = (version.program for version in versions if version.program.does_the_same_as(new))
    return _Version(next(compiled, new), Reach(fn, static))

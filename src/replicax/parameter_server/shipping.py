"""Pickling for the cluster. What calls share travels once, as a `SharedPickle`."""

from __future__ import annotations

import collections
import copyreg
import functools
import hashlib
import io
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from replicax.core.closures import named_values
from replicax.core.pickling import CodePickler
from replicax.parameter_server.errors import CannotShipError
from replicax.parameter_server.worker_context import load_shared
from replicax.training.optimizer.optimizer import Optimizer
from replicax.variables.variable import Variable

_RECENT_PICKLES = 64
_RECENT_BYTES = 16 << 20


class Pickled(NamedTuple):
    """Bytes, and the shared pickles that they refer to."""

    data: bytes
    needs: list[SharedPickle]


class SharedPickle:
    """A pickle that the scheduler stores under a token, and that each worker loads once.

    When this object is collected, all tasks drop what they keep under its token.
    """

    def __init__(self, shipper: Shipper, pickled: Pickled) -> None:
        self.token, self._shipper = shipper.new_token(), weakref.ref(shipper)
        self.data, self.needs = pickled
        self.published = False
        self.is_dropped = False  # Whether the Variable or Optimizer that it carries is gone.
        self._accounted = False
        weakref.finalize(self, shipper.released.append, self.token).atexit = False

    def require_from(self, shipper: Shipper, what: str) -> SharedPickle:
        if self._shipper() is not shipper:
            raise CannotShipError(
                f"{what} belongs to another ParameterServerStrategy than this coordinator's. Make "
                "the Variables in the scope of `coordinator.strategy`."
            )
        return self

    def uses_dropped(self) -> bool:
        """Whether it refers to a Variable or Optimizer that the script no longer has."""
        return self.is_dropped or any(need.uses_dropped() for need in self.needs)

    def unaccounted_bytes(self) -> int:
        """Its size, for the first call that asks: later ones add nothing to the queue's memory."""
        first, self._accounted = not self._accounted, True
        return len(self.data) if first else 0


class Shippable:
    """An object that decides for itself how it reaches a worker."""

    __slots__ = ()

    def _shared_pickle(self, shipper: Shipper) -> SharedPickle:
        raise NotImplementedError


class OnServers:
    """A storage or an update back end. Its pickle carries the Variable or Optimizer that has it.

    The pickle is filled when it is first sent, so that a subclass's own attributes go along.
    """

    shared: SharedPickle


class Shipper:
    """Makes the shared pickles of one coordinator."""

    def __init__(self, num_workers: int) -> None:
        self.num_workers = num_workers
        self.released: collections.deque[int] = collections.deque()
        self.by_object = weakref.WeakKeyDictionary[Shippable, SharedPickle]()
        self._has_dropped = False
        self._tokens = itertools.count()
        self._lock = threading.RLock()
        self._functions = weakref.WeakKeyDictionary[object, tuple[list[object], SharedPickle]]()
        self._by_content = weakref.WeakValueDictionary[bytes, SharedPickle]()
        # Keeps the compiled step of a lambda that is written anew, but the same, for each call.
        self._recent: dict[bytes, tuple[SharedPickle, int]] = {}

    def new_token(self) -> int:
        return next(self._tokens)

    def pickle(
        self, value: object, *, is_argument: bool = False, within: Sequence[object] = ()
    ) -> Pickled:
        """`within` lists the Variables and Optimizers that are being pickled, outermost first."""
        pickler = _SharingPickler(file := io.BytesIO(), self, is_argument, within)
        pickler.dump(value)
        return Pickled(file.getvalue(), pickler.needs)

    def share(self, value: object) -> SharedPickle:
        return SharedPickle(self, self.pickle(value))

    def reserve(self) -> SharedPickle:
        """An empty pickle. The servers keep arrays under its token for as long as it lives."""
        return SharedPickle(self, Pickled(b"", []))

    def holder(self, holder: object, part: OnServers, within: Sequence[object]) -> SharedPickle:
        """The pickle of the Variable or Optimizer whose storage or back end is `part`."""
        name = holder._label if isinstance(holder, Variable) else "The Optimizer"
        shared = part.shared.require_from(self, name)
        if any(outer is holder for outer in within):
            raise CannotShipError(
                f"{holder!r} and {within[-1]!r} hold each other, so neither can reach a worker "
                "first. Remove one of the two attributes."
            )
        with self._lock:
            if not (shared.data or shared.published):
                shared.data, shared.needs = self.pickle(holder, within=[*within, holder])
                weakref.finalize(holder, self._note_dropped, weakref.ref(shared)).atexit = False
        return shared

    def function(self, fn: Callable[..., Any]) -> SharedPickle:
        """The pickle of a callable, made again only when a name that it uses is rebound."""
        with self._lock:
            holder = getattr(fn, "__self__", fn) if isinstance(fn, types.MethodType) else fn
            bindings = list(_bindings(fn, set()))
            try:
                known, shared = self._functions[holder]
                if len(known) == len(bindings) and all(map(_is_same, known, bindings)):
                    return shared
            except (KeyError, TypeError):
                pass
            shared = self.by_content(fn)
            if type(holder).__hash__ is object.__hash__ and type(holder).__weakrefoffset__:
                self._functions[holder] = (list(map(_held_weakly, bindings)), shared)
            return shared

    def by_content(self, value: object) -> SharedPickle:
        """One pickle for all values that pickle alike."""
        with self._lock:
            pickled = self.pickle(value)
            digest = hashlib.sha256(pickled.data).digest()
            shared = self._by_content.get(digest) or SharedPickle(self, pickled)
            self._by_content[digest] = shared
            self._recent[digest] = self._recent.pop(digest, (shared, len(pickled.data)))
            while len(self._recent) > _RECENT_PICKLES or (
                len(self._recent) > 1 and sum(n for _, n in self._recent.values()) > _RECENT_BYTES
            ):
                del self._recent[next(iter(self._recent))]
            return shared

    def _note_dropped(self, reference: weakref.ref[SharedPickle]) -> None:
        if shared := reference():
            shared.is_dropped = self._has_dropped = True

    def forget_dropped(self) -> None:
        """Lets go of cached functions that use a dropped Variable, so that its servers free it."""
        if not self._has_dropped or not self._lock.acquire(blocking=False):
            return
        try:
            self._has_dropped = False
            self._recent = {k: x for k, x in self._recent.items() if not x[0].uses_dropped()}
            for holder, (_, shared) in list(self._functions.items()):
                if shared.uses_dropped():
                    del self._functions[holder]
        finally:
            self._lock.release()

    def forget_recent(self) -> None:
        """Lets go of functions that only the cache keeps, and so of the Variables they use."""
        with self._lock:
            self._recent.clear()


class _SharingPickler(CodePickler):
    def __init__(
        self, file: io.BytesIO, shipper: Shipper, is_argument: bool, within: Sequence[object]
    ) -> None:
        super().__init__(file)
        self.needs: list[SharedPickle] = []
        self._shipper, self._is_argument, self._within = shipper, is_argument, within

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, SharedPickle):
            self.needs.append(obj)
            return int, (obj.token,)
        if isinstance(obj, Shippable):
            return load_shared, (obj._shared_pickle(self._shipper),)
        if self._within and obj is self._within[-1]:
            return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
        if isinstance(obj, Variable | Optimizer):
            part = obj._storage if isinstance(obj, Variable) else obj._backend
            if isinstance(part, OnServers):
                return load_shared, (self._shipper.holder(obj, part, self._within),)
            raise CannotShipError(
                f"{obj!r} is not on the parameter servers, so each worker would change a copy of "
                "its own. Make it inside `with strategy.scope():`."
            )
        reduced = super().reducer_override(obj)
        if not self._is_argument:
            return reduced
        if isinstance(obj, Iterator):
            raise CannotShipError(
                f"An argument is a {type(obj).__name__}. Each call would get a copy, and so the "
                "same items. Pass `next(iterator)`, a list, or `iter` of the result of "
                "`coordinator.create_per_worker_dataset`."
            )
        # A step that is passed as an argument must stay one object, or each call would compile it.
        if isinstance(obj, types.FunctionType):
            if reduced is not NotImplemented:  # Otherwise the worker imports it.
                return load_shared, (self._shipper.function(obj),)
        elif callable(obj) and not isinstance(obj, type | types.BuiltinFunctionType):
            return load_shared, (self._shipper.by_content(obj),)
        return reduced


class _WeakBinding(weakref.ref[object]):
    """Stands for an object that a function's name is bound to, and does not keep it alive."""


def _held_weakly(value: object) -> object:
    return _WeakBinding(value) if type(value).__weakrefoffset__ else value


def _is_same(known: object, value: object) -> bool:
    return known is value or (
        type(known) is _WeakBinding and value is not None and known() is value
    )


def _bindings(fn: Any, seen: set[int]) -> Iterator[object]:
    """What the names in a function stand for now, through the helpers of its own module."""
    if id(fn) in seen:
        return
    seen.add(id(fn))
    if isinstance(fn, types.MethodType):
        yield fn.__func__
        yield from getattr(fn.__self__, "__dict__", {}).values()
        yield from _bindings(fn.__func__, seen)
    elif isinstance(fn, functools.partial):
        for part in (fn.func, *fn.args, *fn.keywords.values()):
            if isinstance(part, types.FunctionType | types.MethodType):
                yield from _bindings(part, seen)
    elif isinstance(fn, types.FunctionType):
        yield fn.__code__
        for value, _ in named_values(fn):
            inner = getattr(value, "__wrapped__", value) if callable(value) else value
            if isinstance(inner, types.FunctionType) and inner.__globals__ is fn.__globals__:
                yield from _bindings(inner, seen)
            else:
                yield value
    elif hasattr(fn, "__wrapped__"):
        yield from _bindings(fn.__wrapped__, seen)
    else:
        yield from getattr(fn, "__dict__", {}).values()

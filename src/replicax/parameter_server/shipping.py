"""Pickling for the cluster. What calls share travels once, as a parcel that they refer to."""

from __future__ import annotations

import collections
import contextvars
import copyreg
import dis
import functools
import hashlib
import io
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from replicax.core.pickling import CodePickler
from replicax.parameter_server.errors import CannotShipError
from replicax.training.optimizer.optimizer import Optimizer
from replicax.variables.variable import Variable

_RECENT_PARCELS = 64
_RECENT_BYTES = 16 << 20

claimer: contextvars.ContextVar[Callable[[int], Any]] = contextvars.ContextVar("claimer")
"""Turns a token into its object. Set by whoever unpickles."""


def claim(token: int) -> Any:
    return claimer.get()(token)


class Pickled(NamedTuple):
    """Bytes, and the parcels that they refer to."""

    data: bytes
    needs: list[Parcel]


class Parcel:
    """A pickle that each worker fetches and loads once. The cluster drops it when we do."""

    def __init__(self, token: int, pickled: Pickled) -> None:
        self.token = token
        self.data, self.needs = pickled
        self.published = False
        self._accounted = False

    def unaccounted_bytes(self) -> int:
        """Its size, for the first call that asks: later ones add nothing to the queue's memory."""
        first, self._accounted = not self._accounted, True
        return len(self.data) if first else 0


class Shippable:
    """An object that decides for itself how it reaches a worker."""

    __slots__ = ()

    def _parcel_for(self, shipper: Shipper) -> Parcel:
        raise NotImplementedError


class OnServers:
    """A storage or an update back end. Its parcel carries the Variable or Optimizer that has it.

    The parcel is filled when it is first sent, so that a subclass's own attributes go along.
    """

    parcel: Parcel

    def parcel_for(self, shipper: Shipper) -> Parcel:
        raise NotImplementedError


class Shipper:
    """Makes the parcels of one coordinator."""

    def __init__(self, num_workers: int) -> None:
        self.num_workers = num_workers
        self.released: collections.deque[int] = collections.deque()
        self.by_object: weakref.WeakKeyDictionary[Any, Parcel] = weakref.WeakKeyDictionary()
        self._tokens = itertools.count()
        self._lock = threading.RLock()
        self._functions: weakref.WeakKeyDictionary[Any, tuple[list[Any], Parcel]]
        self._functions = weakref.WeakKeyDictionary()
        self._by_content: weakref.WeakValueDictionary[bytes, Parcel] = weakref.WeakValueDictionary()
        # Keeps the compiled step of a lambda that is written anew, but the same, for each call.
        self._recent: dict[bytes, tuple[Parcel, int]] = {}

    def new_token(self) -> int:
        return next(self._tokens)

    def pickle(self, value: Any, *, is_argument: bool = False) -> Pickled:
        file = io.BytesIO()
        pickler = _ParcelPickler(file, self, is_argument, [])
        pickler.dump(value)
        return Pickled(file.getvalue(), pickler.needs)

    def holder(self, holder: Variable | Optimizer, part: OnServers, within: list[Any]) -> Parcel:
        """The parcel of a Variable or an Optimizer. `within` lists those that refer to it."""
        with self._lock:
            parcel = part.parcel_for(self)
            if any(outer is holder for outer in within):
                raise CannotShipError(
                    f"{holder!r} and {within[-1]!r} hold each other, so neither can reach a worker "
                    "first. Remove one of the two attributes."
                )
            if not parcel.data:
                file = io.BytesIO()
                pickler = _ParcelPickler(file, self, False, [*within, holder])
                pickler.dump(holder)
                parcel.data, parcel.needs = file.getvalue(), pickler.needs
            return parcel

    def wrap(self, pickled: Pickled, token: int | None = None) -> Parcel:
        parcel = Parcel(self.new_token() if token is None else token, pickled)
        weakref.finalize(parcel, self.released.append, parcel.token).atexit = False
        return parcel

    def function(self, fn: Callable[..., Any]) -> Parcel:
        """The parcel of a callable, pickled again only when a name that it uses is rebound."""
        with self._lock:
            holder = getattr(fn, "__self__", fn) if isinstance(fn, types.MethodType) else fn
            bindings = list(_bindings(fn, set()))
            try:
                known, parcel = self._functions[holder]
                if len(known) == len(bindings) and all(map(operator.is_, known, bindings)):
                    return parcel
            except (KeyError, TypeError):
                pass
            parcel = self.by_content(fn)
            if type(holder).__hash__ is object.__hash__ and type(holder).__weakrefoffset__:
                self._functions[holder] = (bindings, parcel)
            return parcel

    def by_content(self, value: Any) -> Parcel:
        """One parcel for all values that pickle alike."""
        with self._lock:
            pickled = self.pickle(value)
            digest = hashlib.sha256(pickled.data).digest()
            parcel = self._by_content.get(digest) or self.wrap(pickled)
            self._by_content[digest] = parcel
            self._recent[digest] = self._recent.pop(digest, (parcel, len(pickled.data)))
            while len(self._recent) > _RECENT_PARCELS or (
                len(self._recent) > 1 and sum(n for _, n in self._recent.values()) > _RECENT_BYTES
            ):
                del self._recent[next(iter(self._recent))]
            return parcel

    def forget_recent(self) -> None:
        """Lets go of functions that only the cache keeps, and so of the Variables they use."""
        with self._lock:
            self._recent.clear()


class _ParcelPickler(CodePickler):
    def __init__(
        self, file: io.BytesIO, shipper: Shipper, is_argument: bool, within: list[Any]
    ) -> None:
        super().__init__(file)
        self.needs: list[Parcel] = []
        self._shipper = shipper
        self._is_argument = is_argument
        self._within = within

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Parcel):
            self.needs.append(obj)
            return int, (obj.token,)
        if isinstance(obj, Shippable):
            return claim, (obj._parcel_for(self._shipper),)
        if self._within and obj is self._within[-1]:
            return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
        if isinstance(obj, Variable | Optimizer):
            part = obj._storage if isinstance(obj, Variable) else obj._backend
            if isinstance(part, OnServers):
                return claim, (self._shipper.holder(obj, part, self._within),)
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
            return reduced if reduced is NotImplemented else (claim, (self._shipper.function(obj),))
        if callable(obj) and not isinstance(obj, type | types.BuiltinFunctionType):
            return claim, (self._shipper.by_content(obj),)
        return reduced


def _bindings(fn: Any, seen: set[int]) -> Iterator[Any]:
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
        values = [fn.__globals__.get(name) for name in _global_names(fn.__code__)]
        values += [_contents(cell) for cell in fn.__closure__ or ()]
        for value in values:
            inner = getattr(value, "__wrapped__", value) if callable(value) else value
            if isinstance(inner, types.FunctionType) and inner.__globals__ is fn.__globals__:
                yield from _bindings(inner, seen)
            else:
                yield value
    elif hasattr(fn, "__wrapped__"):
        yield from _bindings(fn.__wrapped__, seen)
    else:
        yield from getattr(fn, "__dict__", {}).values()


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.update(_global_names(constant))
    return tuple(sorted(names))

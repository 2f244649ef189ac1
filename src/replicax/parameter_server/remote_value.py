"""`RemoteValue`: the result of a scheduled call."""

from __future__ import annotations

import io
import pickle
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import jax
import numpy as np

from replicax.core.pickling import CodePickler
from replicax.parameter_server.errors import CannotShipError
from replicax.parameter_server.shipping import OnServers, Parcel, Shippable, Shipper
from replicax.variables.variable import Variable

if TYPE_CHECKING:
    from replicax.parameter_server.call_queue import CallQueue

T = TypeVar("T")

_NONE = pickle.dumps(None)


class RemoteValue(Shippable, Generic[T]):
    """What `ClusterCoordinator.schedule` returns. Dropping it frees the result, not the call."""

    __slots__ = ("__weakref__", "_outcome", "_owner", "_queue")

    def __init__(self, queue: CallQueue, owner: object) -> None:
        self._queue = queue
        self._owner = owner  # The connection stays open while a result is awaited.
        self._outcome: bytes | Exception | None = None

    def fetch(self) -> T:
        """Waits for the call and returns its result, with JAX arrays as NumPy arrays.

        Raises the call's own error, or a `concurrent.futures.CancelledError` if it never ran.
        """
        return unpickle_result(self._queue.result(self))

    def get(self) -> T:
        """Like `fetch`, but JAX arrays come back as JAX arrays."""
        return _DeviceUnpickler(io.BytesIO(self._queue.result(self))).load()

    def _parcel_for(self, shipper: Shipper) -> Parcel:
        raise CannotShipError(
            "A RemoteValue cannot be an input of a scheduled function. Pass `value.fetch()`."
        )

    def __repr__(self) -> str:
        failed = isinstance(self._outcome, Exception)
        state = "pending" if self._outcome is None else "failed" if failed else "ready"
        return f"<RemoteValue: {state}>"


def pickle_result(result: Any) -> bytes:
    if result is None:
        return _NONE
    file = io.BytesIO()
    try:
        _ResultPickler(file).dump(result)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"The call ran, but its result cannot be pickled: {error}. Return arrays and plain "
            "Python values."
        ) from error
    return file.getvalue()


def unpickle_result(data: bytes) -> Any:
    return pickle.loads(data)


def _device_array(array: np.ndarray) -> np.ndarray:
    """Marks an array that was a JAX array on the worker. `get` replaces this function."""
    return array


def _identity(value: T) -> T:
    return value


class _ResultPickler(CodePickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.Array) and not jax.dtypes.issubdtype(obj.dtype, jax.dtypes.prng_key):
            return _device_array, (np.asarray(obj),)
        if isinstance(obj, Variable) and isinstance(obj._storage, OnServers):
            return _identity, (obj.read_value(),)
        return super().reducer_override(obj)


class _DeviceUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return jax.device_put if found is _device_array else found

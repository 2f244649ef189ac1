"""`RemoteValue`: the result of a scheduled call."""

import io
import pickle
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from replicax.core.pickling import CodePickler
from replicax.parameter_server.call_queue import CallOutcome, CallQueue
from replicax.parameter_server.errors import CannotShipError
from replicax.parameter_server.shipping import OnServers, SharedPickle, Shippable, Shipper
from replicax.variables.variable import Variable

T = TypeVar("T")

_NONE = pickle.dumps(None)


class RemoteValue(Shippable, Generic[T]):
    """What `ClusterCoordinator.schedule` returns. Dropping it frees the result, not the call."""

    __slots__ = ("__weakref__", "_outcome", "_queue")

    def __init__(self, queue: CallQueue, outcome: CallOutcome) -> None:
        self._queue, self._outcome = queue, outcome

    def fetch(self) -> T:
        """Waits for the call.

        Returns:
            The call's result, with JAX arrays as NumPy arrays.

        Raises:
            Exception: The call's own error, or `concurrent.futures.CancelledError` if it never ran.
        """
        return pickle.loads(self._queue.result(self._outcome))

    def get(self) -> T:
        """Waits for the call, as `fetch` does.

        Returns:
            The call's result, with JAX arrays as JAX arrays.
        """
        return _DeviceUnpickler(io.BytesIO(self._queue.result(self._outcome))).load()

    def _shared_pickle(self, shipper: Shipper) -> SharedPickle:
        raise CannotShipError(
            "A RemoteValue cannot be an input of a scheduled function. Pass `value.fetch()`."
        )

    def __repr__(self) -> str:
        value = self._outcome.value
        state = "pending" if value is None else "ready" if isinstance(value, bytes) else "failed"
        return f"<RemoteValue: {state}>"


def pickle_result(result: object) -> bytes:
    if result is None:
        return _NONE
    file = io.BytesIO()
    try:
        _CallResultPickler(file).dump(result)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"The call ran, but its result cannot be pickled: {error}. Return arrays and plain "
            "Python values."
        ) from error
    return file.getvalue()


def _device_array(array: np.ndarray) -> np.ndarray:
    """Marks an array that was a JAX array on the worker. `get` replaces this function."""
    return array


def _identity(value: T) -> T:
    return value


class _CallResultPickler(CodePickler):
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

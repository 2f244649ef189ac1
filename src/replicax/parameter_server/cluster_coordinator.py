"""`ClusterCoordinator`: runs functions on whichever worker is free."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import jax

from replicax.inputs.dataset import DistributedDataset
from replicax.parameter_server.call_queue import Call
from replicax.parameter_server.errors import CallCancelledError, CannotShipError
from replicax.parameter_server.per_worker import (
    BuiltOnLoad,
    BuiltValues,
    PerWorkerDataset,
    PerWorkerValues,
    build_value,
)
from replicax.parameter_server.remote_value import RemoteValue
from replicax.parameter_server.shipping import Pickled, SharedPickle
from replicax.parameter_server.strategy import ParameterServerStrategy
from replicax.parameter_server.worker_context import load_shared

T = TypeVar("T")
Built = TypeVar("Built", bound=BuiltValues[Any])

_NO_ARGUMENTS = Pickled(pickle.dumps(((), {})), [])
_LARGE_ARGUMENT_BYTES = 1 << 20


class ClusterCoordinator:
    """Schedules calls on the workers of a `ParameterServerStrategy`.

    A call whose worker dies runs again on another, and its writes to Variables are applied exactly
    once. The coordinators of one strategy share one queue.

    Args:
        strategy: The strategy whose workers run the calls.

    >>> with rx.local_cluster(workers=1, ps=1) as resolver:
    ...     strategy = rx.ParameterServerStrategy(resolver)
    ...     coordinator = rx.ClusterCoordinator(strategy)
    ...     print(coordinator.fetch([coordinator.schedule(pow, args=(n, 2)) for n in range(4)]))
    [0, 1, 4, 9]
    """

    def __init__(self, strategy: ParameterServerStrategy) -> None:
        if not isinstance(strategy, ParameterServerStrategy) or strategy._session is None:
            raise ValueError(
                "A ClusterCoordinator needs a ParameterServerStrategy, and is made on the "
                f"coordinator, but got {strategy!r}. Other strategies call `strategy.run` directly."
            )
        self._strategy = strategy
        self._session = strategy._session

    @property
    def strategy(self) -> ParameterServerStrategy:
        """The strategy whose workers run the calls."""
        return self._strategy

    def schedule(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> RemoteValue[T]:
        """Queues `fn(*args, **kwargs)`, and returns at once unless 4,096 calls are unfinished.

        Args:
            fn: Ordinary Python; `strategy.run` inside it compiles. It is sent to each worker once,
                with the objects that it uses as they are now.
            args: Positional arguments, which are copied for each call.
            kwargs: Keyword arguments, which are copied too.

        Returns:
            A `RemoteValue`, from which to fetch the result.

        Raises:
            Exception: An earlier call's error that nobody has seen yet; `fn` is then not queued.
        """
        call = self._prepare(fn, args, kwargs)
        call.outcome.keep_alive = self
        self._session.need()
        self._session.calls.put(call)
        return RemoteValue(self._session.calls, call.outcome)

    def join(self) -> None:
        """Waits for all scheduled calls, and raises the first error that nobody has seen yet."""
        self._session.calls.join()

    def done(self) -> bool:
        """Checks on the scheduled calls without waiting.

        Returns:
            Whether all have ended. If they have, it first raises what `join` would.
        """
        return self._session.calls.done()

    def fetch(self, val: Any) -> Any:
        """Waits for several results.

        Args:
            val: A `RemoteValue`, or a pytree that holds some.

        Returns:
            `val`, with each `RemoteValue` replaced by its result.
        """
        remote = [leaf for leaf in jax.tree.leaves(val) if isinstance(leaf, RemoteValue)]
        outcomes = [leaf._queue.wait(leaf._outcome) for leaf in remote]
        for leaf, outcome in zip(remote, outcomes):
            if isinstance(outcome, Exception) and not isinstance(outcome, CallCancelledError):
                leaf.fetch()  # The cause is more use than a cancellation that comes before it.
        return jax.tree.map(lambda x: x.fetch() if isinstance(x, RemoteValue) else x, val)

    def create_per_worker_dataset(
        self, dataset_fn: Callable[..., Iterable[Any]] | Iterable[Any]
    ) -> PerWorkerDataset:
        """Makes a dataset on each worker.

        Args:
            dataset_fn: Returns the dataset. It takes nothing, or an `InputContext` with one
                pipeline for each worker. Given a dataset itself, each worker gets all of it.
                Given a distributed dataset of this strategy, each worker makes it anew.

        Returns:
            The datasets. Pass them to `run_epoch`, or `iter` of them to `schedule`.
        """
        if isinstance(dataset_fn, DistributedDataset):
            dataset_fn = self._strategy._recipe_of(dataset_fn)
        if isinstance(dataset_fn, Iterator) or not (
            callable(dataset_fn) or isinstance(dataset_fn, Iterable)
        ):
            raise TypeError(
                "create_per_worker_dataset takes a function that returns a dataset, or a dataset "
                f"that can be gone through more than once, but got {dataset_fn!r}."
            )
        return self._shipped(PerWorkerDataset(dataset_fn), "The dataset function")

    def create_per_worker_values(self, fn: Callable[..., T]) -> PerWorkerValues[T]:
        """Makes a value on each worker, on first use and again after a restart.

        Args:
            fn: Takes nothing, or the worker's index. Its result never leaves the worker.

        Returns:
            A `PerWorkerValues` for the arguments of `schedule`.
        """
        _require_callable(fn, "create_per_worker_values")
        return self._shipped(BuiltValues(build_value, fn), "The function")

    def run_epoch(
        self,
        fn: Callable[..., T],
        per_worker_dataset: PerWorkerDataset,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[T]:
        """Calls `fn(batch, *args, **kwargs)` for each batch of each worker, after a `join`.

        If a worker dies, another builds its dataset and goes on from the same place.

        Args:
            fn: The function, as for `schedule`.
            per_worker_dataset: The result of `create_per_worker_dataset`.
            args: Further positional arguments.
            kwargs: Keyword arguments.

        Returns:
            The fetched results: worker 0's in order, then worker 1's, and so on.
        """
        if not isinstance(per_worker_dataset, PerWorkerDataset):
            raise TypeError(
                "run_epoch takes the result of `coordinator.create_per_worker_dataset`, without "
                f"`iter`, but got {per_worker_dataset!r}."
            )
        call = self._prepare(fn, args, kwargs)
        dataset = per_worker_dataset._shared_pickle(self._session.shipper)
        self.join()
        return list(map(pickle.loads, self._session.run_epoch(call, dataset)))

    def _prepare(self, fn: Callable[..., object], args: object, kwargs: object) -> Call:
        _require_callable(fn, "schedule")
        if not isinstance(args, list | tuple | None) or not isinstance(kwargs, Mapping | None):
            raise TypeError(
                "args must be a tuple or list and kwargs a dict, but got a "
                f"{type(args).__name__} and a {type(kwargs).__name__}. Write `args=(x,)`."
            )
        shipper = self._session.shipper
        with _pickling(f"The function {getattr(fn, '__name__', fn)!r}, or something that it uses,"):
            function = shipper.function(fn)
        arguments = _NO_ARGUMENTS
        if args or kwargs:
            with _pickling("An argument"):
                value = (tuple(args or ()), dict(kwargs or {}))
                arguments = shipper.pickle(value, is_argument=True)
        nbytes = len(arguments.data) + function.unaccounted_bytes()
        if len(arguments.data) > _LARGE_ARGUMENT_BYTES:
            # Dask copies a task's arguments several times, and warns of large ones.
            arguments = shipper.pickle(BuiltOnLoad(load_shared, SharedPickle(shipper, arguments)))
        return Call(function, arguments, nbytes, getattr(fn, "__code__", function.token))

    def _shipped(self, values: Built, what: str) -> Built:
        with _pickling(f"{what}, or something that it uses,"):
            values._shared_pickle(self._session.shipper)
        return values

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ClusterCoordinator stays on the coordinator")


def _require_callable(fn: object, method: str) -> None:
    if not callable(fn):
        raise TypeError(f"{method} takes a function, but got {fn!r}. Pass it without calling it.")


@contextlib.contextmanager
def _pickling(what: str) -> Iterator[None]:
    try:
        yield
    except CannotShipError:
        raise
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled, so it cannot go to a worker: {error}. Make such objects "
            "on the workers, with `coordinator.create_per_worker_values(fn)`."
        ) from error

"""Values that differ from worker to worker."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

from replicax.parameter_server.errors import CannotShipError
from replicax.parameter_server.shipping import SharedPickle, Shippable, Shipper
from replicax.parameter_server.worker_context import (
    current_worker,
    get_current_worker_index,
    load_shared,
)

T = TypeVar("T")


class BuiltOnLoad:
    """Unpickles as `build(*args)`."""

    def __init__(self, build: Callable[..., object], *args: object) -> None:
        self._call = build, *args

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, self._call


class PerWorkerValues(Shippable, Generic[T]):
    """One value for each worker, in task order.

    Anywhere inside the arguments of `ClusterCoordinator.schedule`, it stands for the value of the
    worker that runs the call. That worker keeps its value from call to call, and a restarted
    worker begins again from the value given here.

    Args:
        values: As many values as the cluster has workers.

    >>> PerWorkerValues(["a", "b"])
    PerWorkerValues(['a', 'b'])
    """

    def __init__(self, values: Iterable[T]) -> None:
        if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
            raise TypeError(
                "PerWorkerValues takes a list with one value for each worker, but got "
                f"{values!r}. To make them on the workers, use "
                "`coordinator.create_per_worker_values(fn)`."
            )
        self._values = tuple(values)

    def _shared_pickle(self, shipper: Shipper) -> SharedPickle:
        if self not in shipper.by_object:
            shipper.by_object[self] = shipper.share(self._recipe(shipper))
        return shipper.by_object[self]

    def _recipe(self, shipper: Shipper) -> BuiltOnLoad:
        if len(self._values) != shipper.num_workers:
            raise CannotShipError(
                f"This PerWorkerValues holds {len(self._values)} values, but the cluster has "
                f"{shipper.num_workers} workers. Give it one value for each worker."
            )
        # A shared pickle each, so that a worker fetches only its own value.
        return BuiltOnLoad(_load_own, list(map(shipper.share, self._values)))

    def __repr__(self) -> str:
        return f"PerWorkerValues({list(self._values)!r})"


PerWorkerValue = PerWorkerValues


class BuiltValues(PerWorkerValues[T]):
    """Values that each worker builds when a call first needs them."""

    def __init__(self, build: Callable[..., T], *args: Any) -> None:
        self._build = BuiltOnLoad(build, *args)

    def _recipe(self, shipper: Shipper) -> BuiltOnLoad:
        return self._build

    def __next__(self) -> NoReturn:
        raise TypeError(
            "These values live on the workers. Pass them in the `args` of `coordinator.schedule`, "
            "and call `next` inside the scheduled function."
        )

    def __repr__(self) -> str:
        return "<PerWorkerValues built on the workers>"


class PerWorkerDataset(BuiltValues[Iterable[Any]]):
    """A dataset on each worker. `iter` of it is a `PerWorkerValues` of new iterators."""

    def __init__(self, dataset_fn: Callable[..., Iterable[Any]] | Iterable[Any]) -> None:
        super().__init__(_WorkerDataset, dataset_fn)

    def __iter__(self) -> BuiltValues[Iterator[Any]]:
        return BuiltValues(iter, self)

    def __repr__(self) -> str:
        return "<a dataset on each worker>"


def build_value(fn: Callable[..., T]) -> T:
    return fn(get_current_worker_index()) if _wants_argument(fn) else fn()


def _load_own(tokens: list[int]) -> Any:
    return load_shared(tokens[get_current_worker_index()])


def _wants_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    except ValueError:  # A built-in without a signature, such as `dict`.
        pass
    return False


class _WorkerDataset:
    def __init__(self, dataset_fn: Any) -> None:
        self._dataset_fn = dataset_fn
        self._dataset = None if callable(dataset_fn) else dataset_fn

    def __iter__(self) -> Iterator[Any]:
        dataset = self._build() if self._dataset is None else self._dataset
        # A generator has one pass in it, so its function is called again for the next.
        self._dataset = None if isinstance(dataset, Iterator) else dataset
        return iter(dataset)

    def _build(self) -> Any:
        wants_context = _wants_argument(self._dataset_fn)
        dataset = self._dataset_fn(*([current_worker().input_context] if wants_context else []))
        if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"The dataset function must return an iterable of batches, but gave {dataset!r}."
            )
        return dataset

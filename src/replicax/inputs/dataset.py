"""What `distribute_dataset` and `distribute_datasets_from_function` return."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from replicax.core.hosts import Hosts
from replicax.core.mesh import ReplicaMesh
from replicax.inputs.distributors import (
    BatchDistributor,
    GlobalBatchDistributor,
    ReplicaBatchDistributor,
    replicas_of_hosts,
)
from replicax.inputs.element_spec import element_spec
from replicax.inputs.iterator import DistributedIterator
from replicax.inputs.options import InputContext, InputOptions, InputReplicationMode
from replicax.inputs.sources import DataSource, SourceReader
from replicax.tracing.iterator_feed import leave_function_trace

# All hosts make their datasets in the same order, so a number names one on all of them.
_dataset_numbers: weakref.WeakKeyDictionary[Hosts, Iterator[int]] = weakref.WeakKeyDictionary()


class DistributedDataset(Iterable[Any]):
    """An iterable of per-replica batches. Each `iter` starts a new pass over the source."""

    def __init__(
        self,
        replicas: ReplicaMesh,
        sources: Sequence[DataSource],
        options: InputOptions,
        is_split: bool,
    ) -> None:
        self._replicas, self._sources, self._options = replicas, sources, options
        self._is_split = is_split
        hosts = replicas.hosts
        self._name = f"dataset {next(_dataset_numbers.setdefault(hosts, itertools.count(1)))}"
        self._runs = itertools.count(1)
        self._next_readers: list[SourceReader] | None = None  # Begun by `element_spec`.
        # Posted now, so that one host alone can ask for the length, as a progress bar does.
        self._lengths = None if is_split else hosts.post("dataset lengths", self._own_length())

    def __iter__(self) -> DistributedIterator:
        leave_function_trace()
        readers, self._next_readers = self._readers(), None
        size, is_per_host = self._options.per_replica_buffer_size, not self._is_split
        return DistributedIterator(
            readers, self._new_distributor, size, self._replicas, is_per_host
        )

    def _readers(self) -> list[SourceReader]:
        return self._next_readers or [SourceReader(source) for source in self._sources]

    @functools.cached_property
    def element_spec(self) -> Any:
        """A batch's structure, with each leaf's `shape` and `dtype` on one replica.

        The number of rows is None. It reads the first batch, which the next pass still gives.
        """
        readers = self._next_readers = self._readers()
        return element_spec(map(SourceReader.peek, readers), self._replicas.size, self._is_split)

    def _new_distributor(self, readers: Sequence[SourceReader]) -> BatchDistributor:
        cls = GlobalBatchDistributor if self._is_split else ReplicaBatchDistributor
        return cls(self._replicas, readers, self._options, f"{self._name}, pass {next(self._runs)}")

    def __len__(self) -> int:
        """The number of steps, where the sources have a length."""
        lengths = self._all_lengths if self._replicas.hosts.count > 1 and self._lengths else None
        lengths = lengths or [self._own_length()]
        if None in lengths:
            dropping = " with `drop_remainder`" * self._sources[0].drop_remainder
            raise TypeError(
                f"The length of this dataset{dropping} is not known before it is read. Count the "
                "steps as you iterate, or pass a list."
            )
        return max(length or 0 for length in lengths)

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def _all_lengths(self) -> list[int | None]:
        assert self._lengths
        return self._replicas.hosts.collect(self._lengths, "asks for the length of a dataset")

    def _own_length(self) -> int | None:
        lengths = [n for source in self._sources if (n := source.length()) is not None]
        if len(lengths) < len(self._sources):
            return None
        per_step = 1 if self._is_split else len(self._replicas.local_devices) // len(lengths)
        return -(-max(lengths) // per_step)

    def __repr__(self) -> str:
        source = type(self._sources[0].iterable).__name__
        return f"DistributedDataset({source} on {self._replicas.size} replicas)"


def from_global_batches(
    replicas: ReplicaMesh,
    dataset: Iterable[Any],
    options: InputOptions | None,
    drop_remainder: bool,
) -> DistributedDataset:
    """Implements `Strategy.distribute_dataset`."""
    options = _checked(options)
    if options.replication_mode is InputReplicationMode.PER_REPLICA:
        raise ValueError(
            "replication_mode='per_replica' needs a dataset for each replica. Use "
            "`distribute_datasets_from_function`."
        )
    source = _source(dataset, "The dataset", is_split=True, drop_remainder=drop_remainder)
    return DistributedDataset(replicas, [source], options, is_split=True)


def from_function(
    replicas: ReplicaMesh,
    dataset_fn: Callable[[InputContext], Iterable[Any]],
    options: InputOptions | None,
) -> DistributedDataset:
    """Implements `Strategy.distribute_datasets_from_function`."""
    options = _checked(options)
    if not callable(dataset_fn):
        raise TypeError(
            f"`dataset_fn` must be a function of an InputContext, but is a "
            f"{type(dataset_fn).__name__}. For a dataset of global batches, use "
            "`distribute_dataset`."
        )
    what = "What the dataset function returns"
    if options.replication_mode is InputReplicationMode.PER_WORKER:
        sources = [_source(dataset_fn(_host_context(replicas)), what)]
    else:
        sources = []
        for replica, (device, *_) in replicas.local_devices.items():
            on_device = options.place_dataset_on_device
            with jax.default_device(device) if on_device else contextlib.nullcontext():
                made = dataset_fn(InputContext(replicas.size, replica, replicas.size))
            sources.append(_source(made, what))
    return DistributedDataset(replicas, sources, options, is_split=False)


def _host_context(replicas: ReplicaMesh) -> InputContext:
    """Hosts that share their replicas must read the same data, so they are one pipeline."""
    pipelines = list(dict.fromkeys(replicas_of_hosts(replicas)))
    if sum(map(len, pipelines)) > replicas.size:
        raise ValueError(
            "In this mesh some hosts share only some of their replicas, so they cannot each read "
            "their own data. Use `distribute_dataset`, or replication_mode='per_replica'."
        )
    own = pipelines.index(tuple(replicas.local_devices))
    return InputContext(len(pipelines), own, replicas.size)


def _source(
    iterable: Iterable[Any], what: str, is_split: bool = False, drop_remainder: bool = False
) -> DataSource:
    if isinstance(iterable, (DistributedDataset, DistributedIterator)):
        raise TypeError(f"{what} is distributed already. Iterate over it as it is.")
    return DataSource(iterable, what, is_split, drop_remainder)


def _checked(options: InputOptions | None) -> InputOptions:
    if options is not None and not isinstance(options, InputOptions):
        raise TypeError(f"`options` must be an `rx.InputOptions`, but is {options!r:.60}.")
    return options or InputOptions()

"""What a dataset function is told, and the options of a distributed dataset."""

import dataclasses
from typing import Any

from replicax.core.counts import require_count
from replicax.core.enums import Choice


class InputReplicationMode(Choice):
    """Whether a dataset function is called once on each host, or once for each replica."""

    PER_WORKER = "PER_WORKER"
    PER_REPLICA = "PER_REPLICA"


@dataclasses.dataclass(frozen=True)
class InputContext:
    """Tells a dataset function which part of the data to read.

    Args:
        num_input_pipelines: How many calls of the function share the data.
        input_pipeline_id: Which of them this is, from 0.
        num_replicas_in_sync: The number of replicas on all hosts.

    >>> context = rx.InputContext(2, input_pipeline_id=1, num_replicas_in_sync=4)
    >>> ["a", "b", "c", "d"][context.input_pipeline_id :: context.num_input_pipelines]
    ['b', 'd']
    >>> context.get_per_replica_batch_size(64)
    16
    """

    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def __post_init__(self) -> None:
        count = require_count("num_input_pipelines", self.num_input_pipelines, 1)
        require_count("num_replicas_in_sync", self.num_replicas_in_sync, 1)
        if require_count("input_pipeline_id", self.input_pipeline_id, 0) >= count:
            raise ValueError(
                f"`input_pipeline_id` is {self.input_pipeline_id}, but there are {count} input "
                f"pipelines. Use 0 to {count - 1}."
            )

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """Returns the number of rows for one replica.

        Args:
            global_batch_size: The rows of all replicas, a multiple of their number.
        """
        replicas = self.num_replicas_in_sync
        rows, extra = divmod(require_count("global_batch_size", global_batch_size, 0), replicas)
        if extra:
            raise ValueError(
                f"A global batch of {global_batch_size} rows does not divide among {replicas} "
                f"replicas. Use {(rows + 1) * replicas}, or `strategy.distribute_dataset`, which "
                "takes any batch size."
            )
        return rows


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), doc=f"TensorFlow's name for `{name}`.")


@dataclasses.dataclass(frozen=True, init=False)
class InputOptions:
    """Options for `distribute_dataset` and `distribute_datasets_from_function`.

    Args:
        fetch_to_device: With False, batches that are read ahead wait in host memory.
        replication_mode: `"per_worker"` calls a dataset function once on each host, and
            `"per_replica"` once for each replica.
        place_dataset_on_device: With `"per_replica"`, calls the dataset function with the
            replica's device as JAX's default.
        per_replica_buffer_size: How many steps' batches wait ready. With 0 there is no background
            thread, and each batch is read when you ask for it.
        even_batches: Promises that in every step all hosts have batches of the same shapes, so
            that they need not compare them.
        **long_names: The first four under TensorFlow's names, which start with `experimental_`.

    >>> rx.InputOptions(experimental_replication_mode="per_replica").replication_mode.name
    'PER_REPLICA'
    """

    fetch_to_device: bool
    replication_mode: InputReplicationMode
    place_dataset_on_device: bool
    per_replica_buffer_size: int
    even_batches: bool

    def __init__(
        self,
        fetch_to_device: bool | None = None,
        replication_mode: InputReplicationMode | str = InputReplicationMode.PER_WORKER,
        place_dataset_on_device: bool = False,
        per_replica_buffer_size: int = 1,
        *,
        even_batches: bool = False,
        **long_names: Any,
    ) -> None:
        def given(name: str, value: Any) -> Any:
            return long_names.pop(f"experimental_{name}", value)

        fetch = given("fetch_to_device", fetch_to_device)
        size = given("per_replica_buffer_size", per_replica_buffer_size)
        vars(self).update(
            fetch_to_device=fetch is None or bool(fetch),
            replication_mode=InputReplicationMode(given("replication_mode", replication_mode)),
            place_dataset_on_device=bool(given("place_dataset_on_device", place_dataset_on_device)),
            per_replica_buffer_size=require_count("per_replica_buffer_size", size, 0),
            even_batches=bool(even_batches),
        )
        for name in long_names:
            raise TypeError(f"`InputOptions` has no option {name!r}. It has {list(vars(self))}.")
        per_worker = self.replication_mode is InputReplicationMode.PER_WORKER
        if self.place_dataset_on_device and per_worker:
            raise ValueError(
                "`place_dataset_on_device` needs a dataset for each device. Also pass "
                "replication_mode='per_replica'."
            )

    experimental_fetch_to_device = _alias("fetch_to_device")
    experimental_replication_mode = _alias("replication_mode")
    experimental_place_dataset_on_device = _alias("place_dataset_on_device")
    experimental_per_replica_buffer_size = _alias("per_replica_buffer_size")

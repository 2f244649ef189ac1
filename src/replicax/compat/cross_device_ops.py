"""TensorFlow's all-reduce algorithms. XLA chooses the algorithm, so all four act alike."""

from collections.abc import Iterable
from typing import Any

import jax

from replicax.core.context import current, warn
from replicax.core.counts import require_count
from replicax.core.devices import DeviceLike
from replicax.core.enums import ReduceOp
from replicax.core.values import PerReplica
from replicax.strategies.base import Strategy
from replicax.strategies.context import get_strategy
from replicax.strategies.extended import StrategyExtended

_IMPLEMENTATIONS = {f"{name}_implementation" for name in ("reduce", "batch_reduce", "broadcast")}


def _extended_for(values: Any) -> StrategyExtended:
    """That of the current strategy, or outside any scope, of one on the values' replicas."""
    found = [x for x in jax.tree.leaves(values) if isinstance(x, PerReplica)]
    if current.strategy is None and found:
        return Strategy(found[0]._spec.replicas).extended
    return get_strategy().extended


class CrossDeviceOps:
    """The base of what `MirroredStrategy` takes as `cross_device_ops`. It is only advice.

    >>> total = rx.NcclAllReduce().reduce("sum", rx.PerReplica([1, 2]), destinations="CPU:0")
    >>> [int(x) for x in total.values]
    [3]
    """

    def __init_subclass__(cls) -> None:
        for name in sorted(_IMPLEMENTATIONS.intersection(vars(cls))):
            warn(
                f"`{cls.__name__}.{name}` will never be called, since XLA compiles the collectives "
                "into the step. Write your own in the step, from `rx.get_replica_context()`'s."
            )

    def reduce(
        self,
        reduce_op: ReduceOp | str,
        per_replica_value: Any,
        destinations: Any,
        options: object = None,
    ) -> Any:
        """Returns what `strategy.extended.reduce_to` does.

        Args:
            reduce_op: "sum", "mean", "min", "max" or "prod".
            per_replica_value: A `PerReplica`, or a pytree of them.
            destinations: A Variable, a distributed value, an array or devices.
            options: `CommunicationOptions`, which change nothing here.
        """
        extended = _extended_for(per_replica_value)
        return extended.reduce_to(reduce_op, per_replica_value, destinations, options)

    def batch_reduce(
        self,
        reduce_op: ReduceOp | str,
        value_destination_pairs: Iterable[tuple[Any, Any]],
        options: object = None,
    ) -> list[Any]:
        """Returns what `strategy.extended.batch_reduce_to` does.

        Args:
            reduce_op: As for `reduce`.
            value_destination_pairs: The arguments of each `reduce`.
            options: As for `reduce`.
        """
        pairs = list(value_destination_pairs)
        return _extended_for(pairs).batch_reduce_to(reduce_op, pairs, options)

    def broadcast(self, tensor: Any, destinations: Any) -> Any:
        """Returns what `strategy.extended.broadcast_to` does.

        Args:
            tensor: An array or a pytree of arrays.
            destinations: As for `reduce`.
        """
        return _extended_for(destinations).broadcast_to(tensor, destinations)


class NcclAllReduce(CrossDeviceOps):
    """Asks for NCCL, which XLA uses on NVIDIA GPUs whatever you ask.

    Args:
        num_packs: Only advice: the optimizer and XLA choose how to pack gradients.
    """

    def __init__(self, num_packs: int = 1) -> None:
        self.num_packs = require_count("num_packs", num_packs, 0)


class HierarchicalCopyAllReduce(CrossDeviceOps):
    """Asks for reduction along a tree of devices. It is only advice.

    Args:
        num_packs: Only advice: the optimizer and XLA choose how to pack gradients.
    """

    def __init__(self, num_packs: int = 1) -> None:
        self.num_packs = require_count("num_packs", num_packs, 0)


class ReductionToOneDevice(CrossDeviceOps):
    """Asks for reduction on one device. It is only advice.

    Args:
        reduce_to_device: Only advice.
        accumulation_fn: Must be None, since another function than the sum would change results.
    """

    def __init__(
        self, reduce_to_device: DeviceLike | None = None, accumulation_fn: object = None
    ) -> None:
        if accumulation_fn is not None:
            raise ValueError(
                "XLA adds the replicas' values itself, and would never call `accumulation_fn`. "
                "Leave it out, or apply it in the step to the result of `all_gather`."
            )
        self.reduce_to_device = reduce_to_device

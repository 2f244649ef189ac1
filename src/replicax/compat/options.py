"""TensorFlow's options for collectives and for `run`."""

import dataclasses
import numbers
from typing import Any

from replicax.core.counts import require_count
from replicax.core.enums import Choice


class CommunicationImplementation(Choice):
    """Which library should carry collectives. It is only advice: XLA chooses for the devices."""

    AUTO = "AUTO"
    RING = "RING"
    NCCL = "NCCL"


@dataclasses.dataclass(init=False)
class CommunicationOptions:
    """Options for `MultiWorkerMirroredStrategy`. A single collective accepts and ignores them.

    Args:
        bytes_per_pack: Only advice: the optimizer and XLA choose how to pack arrays.
        timeout_seconds: Becomes the strategy's `stuck_timeout`, unless it is None or 0.
        implementation: A `CommunicationImplementation`, or its name. Only advice.

    >>> rx.CommunicationOptions(implementation="nccl").implementation
    <CommunicationImplementation.NCCL: 'NCCL'>
    """

    bytes_per_pack: int
    timeout_seconds: float | None
    implementation: CommunicationImplementation

    def __init__(
        self,
        bytes_per_pack: int = 0,
        timeout_seconds: float | None = None,
        implementation: CommunicationImplementation | str = CommunicationImplementation.AUTO,
    ) -> None:
        is_seconds = isinstance(timeout_seconds, numbers.Real) and timeout_seconds >= 0
        if not (is_seconds or timeout_seconds is None):
            raise ValueError(
                f"`timeout_seconds` is {timeout_seconds!r}. Pass seconds, or None for the default."
            )
        self.bytes_per_pack = require_count("bytes_per_pack", bytes_per_pack, 0)
        self.timeout_seconds = timeout_seconds
        self.implementation = CommunicationImplementation(implementation)


@dataclasses.dataclass(frozen=True, init=False)
class RunOptions:
    """TensorFlow's options for `run` on a TPU. They are only advice, and change nothing.

    A step always sees its true rows, and is compiled once for each set of shapes.

    Args:
        enable_dynamic_batch_size: Whether batches may differ in size. They always may.
        bucketizing_dynamic_shape: Whether to round sizes up, to compile less. They never are.
        xla_options: Options for TensorFlow's compiler. Set `XLA_FLAGS` instead.
        **long_names: The same under TensorFlow's names, which start with `experimental_`.

    >>> rx.RunOptions(experimental_enable_dynamic_batch_size=False).enable_dynamic_batch_size
    False
    """

    enable_dynamic_batch_size: bool
    bucketizing_dynamic_shape: bool
    xla_options: object

    def __init__(
        self,
        enable_dynamic_batch_size: bool = True,
        bucketizing_dynamic_shape: bool = False,
        xla_options: object = None,
        **long_names: Any,
    ) -> None:
        values = (enable_dynamic_batch_size, bucketizing_dynamic_shape, xla_options)
        names = [field.name for field in dataclasses.fields(self)]
        for name, value in zip(names, values):
            chosen = long_names.pop(f"experimental_{name}", value)
            vars(self).update({name: chosen, f"experimental_{name}": chosen})
        for name in long_names:
            raise TypeError(f"`RunOptions` has no option {name!r}. It has {names}.")

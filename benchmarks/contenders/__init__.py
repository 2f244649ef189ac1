"""One training step in each framework. Importing this package imports no framework."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    module: str
    processes: tuple[int, ...] = (1,)
    is_limit: bool = False  # It leaves work out, so it reaches another loss.

    @property
    def uses_jax(self):
        return self.module in ("with_jax", "with_replicax")

    def runs_on(self, platform, processes):
        return processes in self.processes and (self.uses_jax or platform != "tpu")


CONTENDERS = {
    "replicax": Contender("replicax", "with_replicax", (1, 2)),
    "shard_map": Contender("hand-written jit(shard_map)", "with_jax", (1, 2)),
    "auto_sharding": Contender("jit, automatic sharding", "with_jax"),
    "pmap": Contender("jax.pmap", "with_jax"),
    "tensorflow": Contender("TensorFlow MirroredStrategy", "with_tensorflow"),
    "tensorflow_xla": Contender("TensorFlow MirroredStrategy, XLA", "with_tensorflow"),
    "ddp": Contender("PyTorch DDP", "with_torch", (2,)),
    "one_device": Contender("PyTorch, one device", "with_torch", ()),  # Only for `gpu_check`.
    "no_communication": Contender("limit: no communication", "with_jax", is_limit=True),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """Where one process of a contender runs."""

    platform: str
    replicas: int
    addresses: list[str]  # One for each process.
    index: int = 0

    @property
    def processes(self):
        return len(self.addresses)

    def own_rows(self, batch):
        """This process's part of the global batch."""
        rows = len(batch) // self.processes
        return batch[self.index * rows : (self.index + 1) * rows]


@dataclasses.dataclass(frozen=True)
class Trainer:
    step: Callable[[], Any]  # Starts one step.
    finish: Callable[[Any], float]  # Waits for the step that returned this, and gives its loss.
    version: str

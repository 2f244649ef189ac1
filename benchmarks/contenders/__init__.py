"""One training step in each framework. Importing this package imports no framework."""

import dataclasses
from collections.abc import Callable
from typing import Any

# glibc would otherwise map and zero a step's large temporaries anew each time.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_ARENA_MAX": "1",
}


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    trainer: str  # A module of this package, and its function that makes the `Trainer`.
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    uses_jax: bool = True  # The others run in the peers' environment.
    is_limit: bool = False  # It leaves work out, so it reaches another loss.


def _tuned(label, trainer, **options):
    return Contender(label, trainer, KEEP_FREED_MEMORY, **options)


def _keras(label, function, backend="jax"):
    return Contender(label, f"with_keras.{function}", {"KERAS_BACKEND": backend}, backend == "jax")


CONTENDERS = {
    "replicax": Contender("replicax", "with_replicax.replicax"),
    "replicax_allocator": _tuned("replicax, allocator set", "with_replicax.replicax"),
    "replicax_jit": Contender("replicax, `strategy.jit`", "with_replicax.global_view"),
    "replicax_sharded": Contender("replicax, fully sharded", "with_replicax.fully_sharded"),
    "expert_sharded": _tuned("expert JAX, sharded update", "with_expert_jax.sharded_update"),
    "expert_packed": _tuned("expert JAX, all-reduce", "with_expert_jax.whole_update"),
    "shard_map_allocator": _tuned("hand-written JAX, allocator set", "with_jax.shard_map"),
    "shard_map": Contender("hand-written JAX", "with_jax.shard_map"),
    "auto_sharding": Contender("`jax.jit`, automatic sharding", "with_jax.auto_sharding"),
    "pmap": Contender("`jax.pmap`", "with_jax.pmap"),
    "tensorflow": Contender("TensorFlow", "with_tensorflow.tensorflow", uses_jax=False),
    "tensorflow_xla": Contender("TensorFlow, XLA", "with_tensorflow.with_xla", uses_jax=False),
    "ddp": _tuned("PyTorch DDP", "with_torch.ddp", uses_jax=False),
    "ddp_compiled": _tuned("PyTorch DDP, compiled", "with_torch.ddp_compiled", uses_jax=False),
    "fsdp2": _tuned("PyTorch FSDP2", "with_torch.fsdp2", uses_jax=False),
    "one_device": Contender("PyTorch, one device", "with_torch.one_device", uses_jax=False),
    "compute_alone": _tuned("limit: the compute alone", "with_jax.compute_alone", is_limit=True),
    "all_reduce": _tuned("limit: a bare all-reduce", "with_jax.bare_all_reduce", is_limit=True),
    "keras_replicax": _keras("replicax", "replicax"),
    "keras_data_parallel": _keras("Keras `DataParallel`", "data_parallel"),
    "keras_tensorflow": _keras("TensorFlow `MirroredStrategy`", "tensorflow", "tensorflow"),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """Where one process of a contender runs."""

    platform: str
    replicas: int
    addresses: list[str]  # One for each process.
    index: int = 0
    interface: str | None = None  # The one that has this process's address, unless it is loopback.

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
    steps: int = 1  # How many steps a call of `step` takes, as an epoch of Keras's `fit` does.

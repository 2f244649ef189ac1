"""Who meets whom in a training step, where, and the ratios that replicax is held to."""

import contextlib
import dataclasses

from benchmarks.contenders import CONTENDERS
from benchmarks.network import Link, Loopback, UnavailableError
from benchmarks.peers import python_with_peers
from benchmarks.steps import balanced_workload, measure_steps, teams_for
from benchmarks.timing import ROUNDS
from benchmarks.workloads import MODELS

EXPERT = ("expert_sharded", "expert_packed")
DDP = ("ddp", "ddp_compiled")
LIMITS = ("compute_alone", "all_reduce")


@dataclasses.dataclass(frozen=True)
class StepPart:
    title: str
    contenders: tuple[str, ...]  # The others are compared with the first.
    processes: int = 1
    gigabits: int | None = None  # The rate of the link between two hosts.
    workloads: tuple[str, ...] = MODELS
    rounds: int = ROUNDS

    def measure(self, options, hardware):
        """Yields the name and the figures of each workload."""
        if self.processes > 1:
            if hardware.platform == "tpu" or hardware.replicas < self.processes:
                raise UnavailableError("a TPU host, or one GPU, serves one process")
            hardware = dataclasses.replace(hardware, replicas=self.processes)
        if self.gigabits and hardware.platform != "cpu":
            raise UnavailableError("the GPUs of one machine would go round the link")
        names = [name for name in self.contenders if name in (options.contenders or CONTENDERS)]
        if hardware.platform == "tpu":  # All share one process there, and so its settings.
            names = [n for n in names if CONTENDERS[n].uses_jax and not CONTENDERS[n].environment]
        workloads = [
            w for w in options.workloads or self.workloads if w in (*self.workloads, "tiny")
        ]
        if not names or not workloads:
            return
        needs_peers = not all(CONTENDERS[name].uses_jax for name in names)
        python = python_with_peers(options.peers, hardware.platform) if needs_peers else None
        loopback = contextlib.nullcontext(Loopback(self.processes))
        with (
            Link(self.gigabits) if self.gigabits else loopback as network,
            teams_for(names, hardware, network, python) as teams,
        ):
            for name in workloads:
                sized = balanced_workload(hardware, network) if name == "balanced" else name
                yield name, measure_steps(sized, teams, options.rounds or self.rounds)


_TUNED_PEERS = (*EXPERT, *DDP)
STEP_PARTS = {
    "one_process": StepPart(
        "One process",
        (
            *("replicax", "replicax_allocator", "replicax_jit", *EXPERT),
            *("shard_map_allocator", "shard_map", "auto_sharding", "pmap"),
            *("tensorflow", "tensorflow_xla", "compute_alone"),
        ),
    ),
    "two_processes": StepPart("Two processes", ("replicax", *_TUNED_PEERS), 2),
    "link_1": StepPart("1 Gbit/s", ("replicax", "replicax_jit", *_TUNED_PEERS, *LIMITS), 2, 1),
    "link_10": StepPart("10 Gbit/s", ("replicax", *_TUNED_PEERS, *LIMITS), 2, 10, MODELS[1:], 7),
    "sharded": StepPart("1 Gbit/s, fully sharded", ("replicax_sharded", "fsdp2"), 2, 1, MODELS[1:]),
    "balanced": StepPart("1 Gbit/s, little compute", ("replicax", *LIMITS), 2, 1, ("balanced",)),
    "keras": StepPart(
        "Keras's `fit`",
        ("keras_replicax", "keras_data_parallel", "keras_tensorflow"),
        workloads=("tiny", "deep", "wide"),
        rounds=7,
    ),
}


@dataclasses.dataclass(frozen=True)
class StepTarget:
    label: str
    part: str
    peers: tuple[str, ...]  # The fastest counts.
    bounds: tuple[float | None, ...]  # For each of the part's workloads.
    ours: str = "replicax"


STEP_TARGETS = (
    StepTarget(
        "hand-written JAX, the allocator set alike",
        "one_process",
        ("shard_map_allocator",),
        (0.50, 0.85, 0.97),
        ours="replicax_allocator",
    ),
    StepTarget("the faster expert JAX", "one_process", EXPERT, (0.90, 1.00, 1.00)),
    StepTarget("the faster DDP, 2 processes", "two_processes", DDP, (0.40, 0.85, 0.95)),
    StepTarget("the faster DDP, on 1 Gbit/s", "link_1", DDP, (0.70, 1.00, 0.90)),
    StepTarget("FSDP2, on 1 Gbit/s", "sharded", ("fsdp2",), (1.00, 1.00), "replicax_sharded"),
    StepTarget("an all-reduce twice as long as the compute", "balanced", ("all_reduce",), (1.35,)),
    StepTarget(
        "Keras's `DataParallel`", "keras", ("keras_data_parallel",), (1.03,) * 3, "keras_replicax"
    ),
)

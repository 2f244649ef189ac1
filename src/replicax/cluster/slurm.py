"""`SlurmClusterResolver`: a cluster from the variables that `srun` sets."""

import os
import pathlib
import re
from collections.abc import Mapping

from replicax.cluster import environment, hardware
from replicax.cluster.address import MAX_PORT
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.slurm_lists import expand_node_list, expand_task_counts
from replicax.cluster.spec import ClusterSpec

_PORTS_BETWEEN_STEPS = 1021  # Far enough that the next job's first step gets another port.


def slurm_task_count() -> int:
    """The tasks that `srun` started together with this process: 1 outside a job step.

    A batch script, an `salloc` shell and the shell of `srun --pty` have `SLURM_NTASKS`, but each
    is a single process.
    """
    if _is_pty_shell():
        return 1
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _number("SLURM_STEP_NUM_TASKS")
    # A container may be given only the variables that JAX reads.
    is_task = all(map(environment.is_set, ("SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID")))
    return _number("SLURM_NTASKS") if is_task else 1


def slurm_step() -> "SlurmClusterResolver":
    """The step of several tasks that this process belongs to, at the job's own port."""
    counts = None
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        hosts = expand_node_list(_variable("SLURM_STEP_NODELIST"))
        each, extra = divmod(slurm_task_count(), len(hosts))
        counts = {host: each + (index < extra) for index, host in enumerate(hosts)}
    return SlurmClusterResolver(port_base=_port(), tasks_per_node=counts)


def _port() -> int:
    """A port that follows from the job and the step, since other jobs may share the node."""
    job, step = (
        _number(name) if environment.is_set(name) else 0
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    return environment.port_of_job(job + _PORTS_BETWEEN_STEPS * step)


def _is_pty_shell() -> bool:
    """Whether this process descends from the shell of `srun --pty`, and from no later `srun`."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return False
    # The tasks of a step that was started from that shell inherit the variable. Unlike the shell's
    # children, they are in the session of slurmstepd, or are its own children.
    return not any(map(_is_slurmstepd, (os.getsid(0), os.getppid())))


def _is_slurmstepd(pid: int) -> bool:
    try:
        return pathlib.Path(f"/proc/{pid}/comm").read_text().startswith("slurmstepd")
    except OSError:
        return False


class SlurmClusterResolver(ClusterResolver):
    """The tasks of the current `srun` step.

    Args:
        jobs: Tasks for each job name; by default all are workers. Jobs take ranks in name order.
        port_base: The first task's port on each node. The others count up from it.
        gpus_per_node: By default the GPUs that this process sees.
        gpus_per_task: By default an equal share of the node's GPUs.
        tasks_per_node: A count, or a dict from host to count, in place of Slurm's.
        auto_set_gpu: Whether the strategy hides the other tasks' GPUs. If you give a number of
            GPUs or a "ps" job, `cluster_spec()` does so already, as in TensorFlow.
        rpc_layer: The scheme in `master()`.
    """

    def __init__(
        self,
        jobs: Mapping[str, int] | None = None,
        port_base: int = 8888,
        gpus_per_node: int | None = None,
        gpus_per_task: int | None = None,
        tasks_per_node: int | Mapping[str, int] | None = None,
        auto_set_gpu: bool = True,
        rpc_layer: str | None = "grpc",
    ) -> None:
        rank, nodes = _read_layout(tasks_per_node)
        total, most = sum(nodes.values()), max(nodes.values(), default=0)
        jobs = {"worker": total} if jobs is None else jobs
        if sum(jobs.values()) != total or min(jobs.values(), default=0) < 0:
            raise RuntimeError(
                f"jobs={dict(jobs)} asks for {sum(jobs.values())} tasks, but Slurm started "
                f"{total}. Make them agree, or leave `jobs` out."
            )
        if rank >= total:
            raise ValueError(f"SLURM_PROCID is {rank}, outside the step's {total} tasks.")
        if not 0 < port_base <= MAX_PORT + 1 - most:
            raise ValueError(
                f"port_base={port_base} gives a bad port to one of a node's {most} tasks. "
                f"Use a number from 1024 to {MAX_PORT + 1 - most}."
            )
        slots = _slots_by_rank(nodes)
        tasks = [(job, index) for job in sorted(jobs) for index in range(jobs[job])]
        cluster: dict[str, list[str]] = {job: [] for job in sorted(jobs)}
        for (job, _), (host, slot) in zip(tasks, slots):
            cluster[job].append(f"{host}:{port_base + slot}")

        self._cluster = ClusterSpec(cluster)
        self.task_type, self.task_id = tasks[rank]
        self.rpc_layer = rpc_layer
        self._auto_set_gpu = auto_set_gpu
        self._sets_gpus = gpus_per_node is not None or gpus_per_task is not None or "ps" in jobs
        host, slot = slots[rank]
        if tasks_per_node is None and "SLURM_LOCALID" in os.environ:
            slot = _number("SLURM_LOCALID")  # Right under `--distribution=arbitrary` too.
        sharers = 1 if nodes[host] == 1 and gpus_per_node is None else most
        self._gpus = _share(_node_gpus(gpus_per_node), slot, sharers, gpus_per_node, gpus_per_task)

    def cluster_spec(self) -> ClusterSpec:
        if self._sets_gpus:
            hardware.keep_gpus(self._gpu_share())
        return self._cluster

    def get_task_info(self) -> tuple[str | None, int | None]:
        """Returns this process's job name and task index."""
        return self.task_type, self.task_id

    def num_accelerators(
        self, task_type: str | None = None, task_id: int | None = None, config_proto: object = None
    ) -> dict[str, int]:
        return {"GPU": len(self._gpus)}

    def _gpu_share(self) -> list[str]:
        return self._gpus if self._auto_set_gpu else []


def _read_layout(tasks_per_node: int | Mapping[str, int] | None) -> tuple[int, dict[str, int]]:
    """This process's rank, and the number of tasks on each host in rank order."""
    in_step = any(name.startswith("SLURM_STEP_") for name in os.environ)
    is_shell = ("SLURM_JOB_ID" in os.environ and not in_step) or _is_pty_shell()
    if is_shell and tasks_per_node is None:
        return 0, {"localhost": 1}
    rank = _number("SLURM_PROCID")
    if isinstance(tasks_per_node, Mapping):
        return rank, dict(tasks_per_node)
    hosts = expand_node_list(_variable("SLURM_STEP_NODELIST"))
    if tasks_per_node is not None:
        return rank, dict.fromkeys(hosts, int(tasks_per_node))
    counts = expand_task_counts(_variable("SLURM_STEP_TASKS_PER_NODE"))
    tasks = _number("SLURM_STEP_NUM_TASKS")
    if len(set(hosts)) != len(counts) or sum(counts) != tasks:
        raise RuntimeError(
            f"Slurm's variables disagree: SLURM_STEP_NODELIST has {len(set(hosts))} hosts, "
            f"SLURM_STEP_TASKS_PER_NODE has {sum(counts)} tasks on {len(counts)} hosts, and "
            f"SLURM_STEP_NUM_TASKS is {tasks}. Start the script with `srun`, and leave them as "
            "it sets them."
        )
    return rank, dict(zip(hosts, counts))


def _slots_by_rank(nodes: Mapping[str, int]) -> list[tuple[str, int]]:
    """Each rank's host, and its place among that host's tasks, under `srun --distribution`."""
    slots = [(host, slot) for host, count in nodes.items() for slot in range(count)]
    method = os.environ.get("SLURM_DISTRIBUTION", "")
    if method.startswith("cyclic"):
        return sorted(slots, key=lambda each: each[1])
    if method.startswith("plane") and environment.is_set("SLURM_DIST_PLANESIZE"):
        size = max(_number("SLURM_DIST_PLANESIZE"), 1)
        return sorted(slots, key=lambda each: each[1] // size)
    return slots


def _are_gpus_bound() -> bool:
    """Whether Slurm shows each task only its own GPUs. Version 23.11 renamed the variables."""
    binding = re.search(r"gres/gpu:([^+]*)", os.environ.get("SLURM_TRES_BIND", ""))
    if method := binding[1] if binding else os.environ.get("SLURM_GPU_BIND"):
        return "none" not in method.split(",")
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")


def _node_gpus(gpus_per_node: int | None) -> list[str]:
    visible = hardware.node_gpus()
    if gpus_per_node is None or gpus_per_node <= len(visible):
        return visible[:gpus_per_node]
    return [str(index) for index in range(gpus_per_node)]


def _share(
    gpus: list[str], slot: int, sharers: int, gpus_per_node: int | None, gpus_per_task: int | None
) -> list[str]:
    if gpus_per_node is None and (_are_gpus_bound() or len(gpus) < sharers):
        slot, sharers = 0, 1  # Slurm shows each task only the GPUs that are its own.
    each = len(gpus) // sharers if gpus_per_task is None else gpus_per_task
    if each * sharers > len(gpus):
        raise RuntimeError(
            f"{sharers} tasks with {each} GPUs each need {each * sharers} GPUs on a node, but it "
            f"has {len(gpus)}. Lower gpus_per_task, or ask Slurm for more GPUs."
        )
    return gpus[slot * each : (slot + 1) * each]


def _variable(name: str) -> str:
    if name not in os.environ:
        raise RuntimeError(
            f"{name} is not set, so this process is not a task of a Slurm step. "
            "Start it with `srun python script.py`."
        )
    return os.environ[name]


def _number(name: str) -> int:
    _variable(name)
    return environment.number(name)

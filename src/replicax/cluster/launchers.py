"""Jobs whose launcher gives each process a rank: MPI, torchrun, Kubernetes, SageMaker and others.

Such a launcher names the chief at most, and that is enough: all other hosts connect to it.
"""

import dataclasses
import importlib.util
import json
import logging
import os
import pathlib
import zlib
from collections.abc import Callable

from replicax.cluster import environment, hardware
from replicax.cluster.address import LOOPBACK, Address, parse_address
from replicax.cluster.environment import first_set, is_set, number
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.slurm import slurm_step, slurm_task_count
from replicax.cluster.spec import ClusterSpec
from replicax.cluster.tpu import TPUClusterResolver
from replicax.core import jax_compat

_logger = logging.getLogger("replicax")

_ADDRESS = "JAX_COORDINATOR_ADDRESS"
_SAGEMAKER_FILE = pathlib.Path("/opt/ml/input/config/resourceconfig.json")
_ALONE = "To let each process train alone, set JAX_NUM_PROCESSES=1."


class RankResolver(ClusterResolver):
    """Process `rank` of the `count` that `launcher` has started. `gpus` are its own, if it shares.

    The addresses of the workers after the chief are unknown, and have the port 0.
    """

    def __init__(
        self, launcher: str, chief: Address, count: int, rank: int, gpus: list[str] | None = None
    ) -> None:
        others = [f"worker-{index}.invalid:0" for index in range(1, count)]
        self._cluster = ClusterSpec({"worker": [str(chief), *others]})
        self._gpus = gpus or []
        self.launcher, self.task_type, self.task_id = launcher, "worker", rank

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster

    def _gpu_share(self) -> list[str]:
        return self._gpus


def _torch_master(host: str = "MASTER_ADDR", port: str = "MASTER_PORT") -> Address | None:
    if not is_set(host):
        return None
    # torchrun's own store listens at that port.
    own_port = environment.port_of_job(number(port) if is_set(port) else 0)
    return Address(os.environ[host].strip().strip("[]"), own_port)


def _open_mpi_chief() -> Address | None:
    """Open MPI says where `mpirun` is, and from version 5 not even that, unless through mpi4py."""
    job = first_set("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    if job and os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == os.environ["OMPI_COMM_WORLD_SIZE"]:
        return Address(LOOPBACK, environment.port_of_job(zlib.crc32(os.environ[job].encode())))
    if is_set("OMPI_MCA_orte_hnp_uri"):
        return _chief_found_by_jax("OmpiCluster")
    return None


def _chief_found_by_jax(cluster: str) -> Address:
    host, _, port = jax_compat.detect_cluster(cluster)[0].rpartition(":")
    return Address(host.strip("[]"), int(port))


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """The names of a launcher's variables. Of a tuple, the first that is set holds."""

    name: str
    count: str
    ranks: tuple[str, ...]
    local_counts: tuple[str, ...] = ()
    local_ranks: tuple[str, ...] = ()
    find_chief: Callable[[], Address | None] = lambda: None
    needs: tuple[str, ...] = ()  # One of these must be set too, where `count` is a common word.
    unless: str = ""  # With this one set, the variables are those of an outer launcher.

    def is_present(self) -> bool:
        is_meant = is_set(self.count) and (not self.needs or first_set(*self.needs))
        return bool(is_meant) and not is_set(self.unless) and number(self.count) != 1

    def repeats_slurm(self, tasks: int) -> bool:
        """Whether `srun --mpi=pmi2` or the batch script has set these for the step's own tasks."""
        is_own_launcher = self.count != "PMI_SIZE" and first_set(*self.local_counts)
        return number(self.count) == tasks and not is_own_launcher

    def resolver(self) -> RankResolver:
        count, variable = number(self.count), first_set(*self.ranks)
        if variable is None:
            raise RuntimeError(
                f"{self.count} is {count}, but nothing says which of those processes this one is. "
                f"Set {self.ranks[0]}, from 0 up. {_ALONE}"
            )
        if (rank := number(variable)) >= count:
            raise ValueError(f"{variable} is {rank}, but {self.count} is {count}. Count from 0.")
        chief = _given_chief() or self.find_chief() or _torch_master()
        if chief is None:
            raise RuntimeError(
                f"{variable} says that this is process {rank} of {count}, but it cannot "
                f"find the others. Set {_ADDRESS} for all of them to the host of process 0 and a "
                f"free port, as in `{_ADDRESS}=node0:2222`. {_ALONE}"
            )
        return RankResolver(self.name, chief, count, rank, self._gpus())

    def _gpus(self) -> list[str]:
        if (local_rank := first_set(*self.local_ranks)) is None:
            return []
        gpus, slot = hardware.node_gpus(), number(local_rank)
        if (local_count := first_set(*self.local_counts)) is None:
            return gpus[slot : slot + 1]  # JAX's own rule: one GPU for each process.
        each = len(gpus) // max(number(local_count), 1)
        return gpus[slot * each : (slot + 1) * each]


def _chief_from_parts(host: str, port: str) -> Callable[[], Address | None]:
    return lambda: _address_in(host, environment.chosen_port(port)) if is_set(host) else None


_KUBERNETES_RANK = "JOB_COMPLETION_INDEX"
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
# One launcher may start another, as when `srun` starts `torchrun`, so the inner ones come first.
_LAUNCHERS = (
    # Where a pod runs the script without torchrun, WORLD_SIZE counts processes that do not exist.
    _Launcher(
        "Kubeflow's PyTorch pods",
        "PET_NNODES",
        ("PET_NODE_RANK",),
        find_chief=lambda: _torch_master("PET_MASTER_ADDR", "PET_MASTER_PORT"),
        needs=("PET_NODE_RANK",),
        unless="LOCAL_RANK",
    ),
    _Launcher(
        "torchrun",
        "WORLD_SIZE",
        ("RANK",),
        ("LOCAL_WORLD_SIZE",),
        ("LOCAL_RANK",),
        needs=("RANK", "MASTER_ADDR"),
    ),
    _Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_SIZE",
        ("OMPI_COMM_WORLD_RANK",),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        ("OMPI_COMM_WORLD_LOCAL_RANK",),
        _open_mpi_chief,
    ),
    _Launcher(
        "MVAPICH",
        "MV2_COMM_WORLD_SIZE",
        ("MV2_COMM_WORLD_RANK",),
        ("MV2_COMM_WORLD_LOCAL_SIZE",),
        ("MV2_COMM_WORLD_LOCAL_RANK",),
    ),
    _Launcher(
        "MPI",
        "PMI_SIZE",
        ("PMI_RANK",),
        ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"),
        ("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
    ),
    _Launcher(
        "JAX_NUM_PROCESSES",
        "JAX_NUM_PROCESSES",
        ("JAX_PROCESS_ID", _KUBERNETES_RANK, *_MPI_RANKS),
    ),
    _Launcher(
        "Kubeflow",
        "NUM_PROCESSES",
        ("PROCESS_ID",),
        find_chief=_chief_from_parts("COORDINATOR_ADDRESS", "COORDINATOR_PORT"),
        needs=("COORDINATOR_ADDRESS", _ADDRESS),
    ),
    _Launcher(
        "the JobSet",
        "NNODES",
        ("NODE_RANK", _KUBERNETES_RANK),
        find_chief=_chief_from_parts("JAX_COORDINATOR_IP", "JAX_COORDINATOR_PORT"),
        needs=("JAX_COORDINATOR_IP", _ADDRESS),
    ),
)


def detect_launcher() -> ClusterResolver | None:
    """The job that this process was started in; None if it is alone.

    It raises for a process that is one of several, and cannot find the rest.
    """
    if is_set("JAX_NUM_PROCESSES") and number("JAX_NUM_PROCESSES") == 1:
        return None
    present = [launcher for launcher in _LAUNCHERS if launcher.is_present()]
    ranked = [launcher for launcher in present if first_set(*launcher.ranks)]
    tasks = slurm_task_count()
    if tasks > 1 and (not ranked or ranked[0].repeats_slurm(tasks)):
        return _slurm_step(tasks)  # Slurm's own variables say more.
    if ranked:
        return ranked[0].resolver()
    if hardware.uses_tpu():
        return TPUClusterResolver()
    found = _sagemaker() or (present[0].resolver() if present else _kubernetes())
    if found is None and not any(_count_in(launcher.count) == 1 for launcher in _LAUNCHERS):
        # A common word for the count is meant after all, if its word for the rank is set too.
        for launcher in _LAUNCHERS:
            if _count_in(launcher.count) > 1 and is_set(launcher.ranks[0]):
                return launcher.resolver()
        _require_alone()
    return found


def _count_in(variable: str) -> int:
    """0 if it holds no number."""
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def _slurm_step(tasks: int) -> ClusterResolver:
    step = slurm_step()
    if chief := _given_chief():
        rank = number("JAX_PROCESS_ID" if is_set("JAX_PROCESS_ID") else "SLURM_PROCID")
        return RankResolver("Slurm", chief, tasks, rank, step._gpu_share())
    return step


def _given_chief() -> Address | None:
    return _address_in(_ADDRESS, environment.chosen_port()) if is_set(_ADDRESS) else None


def _address_in(variable: str, port: int | None) -> Address:
    """The variable's `host:port`, or its bare host with `port`."""
    text = os.environ[variable].strip()
    if ":" not in text or text.endswith("]"):
        text = f"{text}:{port or environment.port_of_job(0)}"
    try:
        return parse_address(text)
    except ValueError as error:
        raise ValueError(f"{variable} is not valid. {error}") from None


def _sagemaker() -> RankResolver | None:
    """SageMaker's own containers set the variables. Any other has only the file."""
    source = "SM_HOSTS and SM_CURRENT_HOST" if is_set("SM_HOSTS") else str(_SAGEMAKER_FILE)
    try:
        if is_set("SM_HOSTS"):
            hosts, own = json.loads(os.environ["SM_HOSTS"]), os.environ.get("SM_CURRENT_HOST")
        elif os.path.isfile(_SAGEMAKER_FILE):
            config = json.loads(_SAGEMAKER_FILE.read_text())
            hosts, own = config["hosts"], config["current_host"]
        else:
            return None
        if len(hosts := sorted(hosts)) == 1:
            return None
        rank = hosts.index(own)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"SageMaker's {source} must give a JSON list of hosts, and this one among them: {error}"
        ) from None
    chief = _given_chief() or Address(hosts[0], environment.port_of_job(0))
    return RankResolver("SageMaker", chief, len(hosts), rank)


def _kubernetes() -> RankResolver | None:
    """A pod of an Indexed Job has its index. JAX asks Kubernetes for the rest."""
    is_indexed = is_set(_KUBERNETES_RANK) and is_set("KUBERNETES_SERVICE_HOST")
    if not is_indexed or importlib.util.find_spec("kubernetes") is None:
        return None
    try:
        _, count, rank = jax_compat.detect_cluster("K8sCluster")
        chief = _given_chief() or _chief_found_by_jax("K8sCluster")
    except Exception as error:  # The client has errors of its own, and those of urllib3.
        _logger.warning("Kubernetes did not say which job this pod belongs to: %s", error)
        return None
    return RankResolver("Kubernetes", chief, count, rank) if rank < count > 1 else None


def _require_alone() -> None:
    """Raises where a variable shows that there are other processes, but not how many."""
    fix = (
        f"Set JAX_NUM_PROCESSES to their number, {_ADDRESS} to the host of process 0 and a free "
        "port, and JAX_PROCESS_ID to this one's rank where the launcher gives none."
    )
    ranks = ("JAX_PROCESS_ID", "SLURM_PROCID", _KUBERNETES_RANK, *_MPI_RANKS)
    signs = [name for name in ranks if is_set(name) and os.environ[name].strip() != "0"]
    is_only_task = is_set("SLURM_STEP_NUM_TASKS")
    if name := first_set(*signs, *[_ADDRESS] * (not is_only_task)):
        raise RuntimeError(
            f"{name} is {os.environ[name]}, so this process is one of several, but it cannot "
            f"find the others. {fix} {_ALONE}"
        )
    if not is_only_task and (rank := first_set(_KUBERNETES_RANK, *_MPI_RANKS)):
        _logger.warning("%s is 0, and this process trains alone. Are there others? %s", rank, fix)

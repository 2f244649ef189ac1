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
from replicax.cluster.slurm import SlurmClusterResolver, slurm_port, slurm_task_count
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


def _torch_master() -> Address | None:
    if not is_set("MASTER_ADDR"):
        return None
    # torchrun's own store listens at MASTER_PORT.
    port = environment.port_of_job(number("MASTER_PORT") if is_set("MASTER_PORT") else 0)
    return Address(os.environ["MASTER_ADDR"].strip().strip("[]"), port)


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
    """The names of a launcher's variables. Of several for the rank, the first that is set holds."""

    name: str
    count: str
    ranks: tuple[str, ...]
    local_count: str = ""
    local_rank: str = ""
    find_chief: Callable[[], Address | None] = lambda: None
    needs: tuple[str, ...] = ()  # One of these must be set too, where `count` is a common word.

    def is_present(self) -> bool:
        is_meant = is_set(self.count) and (not self.needs or first_set(*self.needs))
        return bool(is_meant) and number(self.count) != 1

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
        if not is_set(self.local_rank):
            return []
        gpus, slot = hardware.node_gpus(), number(self.local_rank)
        if not is_set(self.local_count):
            return gpus[slot : slot + 1]  # JAX's own rule: one GPU for each process.
        each = len(gpus) // max(number(self.local_count), 1)
        return gpus[slot * each : (slot + 1) * each]


def _chief_from_parts(host: str, port: str) -> Callable[[], Address | None]:
    return lambda: _address_in(host, environment.chosen_port(port)) if is_set(host) else None


_KUBERNETES_RANK = "JOB_COMPLETION_INDEX"
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
# One launcher may start another, as when `srun` starts `torchrun`, so the inner ones come first.
_LAUNCHERS = (
    _Launcher(
        "torchrun",
        "WORLD_SIZE",
        ("RANK",),
        "LOCAL_WORLD_SIZE",
        "LOCAL_RANK",
        needs=("RANK", "MASTER_ADDR"),
    ),
    _Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_SIZE",
        ("OMPI_COMM_WORLD_RANK",),
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        _open_mpi_chief,
    ),
    _Launcher(
        "MVAPICH",
        "MV2_COMM_WORLD_SIZE",
        ("MV2_COMM_WORLD_RANK",),
        "MV2_COMM_WORLD_LOCAL_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
    ),
    _Launcher("MPI", "PMI_SIZE", ("PMI_RANK",), "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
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
    # `srun --mpi=pmi2` sets MPI's variables too, and Slurm's own say more.
    if tasks > 1 and (not ranked or _repeats_slurm(ranked[0], tasks)):
        return _slurm_step(tasks)
    if ranked:
        return ranked[0].resolver()
    if hardware.uses_tpu():
        return TPUClusterResolver()
    found = _sagemaker() or (present[0].resolver() if present else _kubernetes())
    if found is None:
        _require_alone()
    return found


def _repeats_slurm(launcher: _Launcher, tasks: int) -> bool:
    return launcher.count == "PMI_SIZE" and number(launcher.count) == tasks


def _slurm_step(tasks: int) -> ClusterResolver:
    step = SlurmClusterResolver(port_base=slurm_port())
    if chief := _given_chief():
        return RankResolver("Slurm", chief, tasks, number("SLURM_PROCID"), step._gpu_share())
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
    counts = [launcher.count for launcher in _LAUNCHERS if is_set(launcher.count)]
    if any(os.environ[name].strip() == "1" for name in counts) or is_set("SLURM_STEP_NUM_TASKS"):
        return
    for name in ("JAX_PROCESS_ID", _KUBERNETES_RANK, *_MPI_RANKS, _ADDRESS):
        if is_set(name) and (os.environ[name].strip() != "0" or is_set(_ADDRESS)):
            raise RuntimeError(
                f"{name} is {os.environ[name]}, so this process is one of several, but it cannot "
                f"find the others. {fix} {_ALONE}"
            )
    if rank := first_set(_KUBERNETES_RANK, *_MPI_RANKS):
        _logger.warning("%s is 0, and this process trains alone. Are there others? %s", rank, fix)

"""`TPUClusterResolver`: the hosts of the TPU slice that this process runs on."""

import collections
import itertools
import os
import pathlib
from collections.abc import Iterator

import jax

from replicax.cluster import environment, hardware
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.roles import join_names
from replicax.cluster.spec import ClusterSpec, parse_task_index

_PORT = 8482  # Where JAX itself puts the coordinator of a pod.


class TPUClusterResolver(ClusterResolver):
    """The TPU slice that this process runs on. Run the script on every host of it.

    On Kubernetes the hosts come from `TPU_PROCESS_ADDRESSES` or `TPU_WORKER_HOSTNAMES`, and
    `TPU_WORKER_ID`. On plain TPU VMs and across slices, JAX detects them when the strategy is made,
    and `cluster_spec()` is empty.

    Args:
        tpu: A label for the slice. JAX cannot drive a TPU on another machine.
        zone: A label for its zone.
        project: A label for its project.
        job_name: The job that holds the hosts in `cluster_spec()`.
    """

    def __init__(
        self,
        tpu: str | None = None,
        zone: str | None = None,
        project: str | None = None,
        job_name: str = "worker",
    ) -> None:
        if tpu is not None and "://" in tpu:
            raise ValueError(
                f"tpu={tpu!r} names a remote TPU, which JAX cannot drive. Run the script on each "
                "host of the TPU, with `rx.TPUClusterResolver()`."
            )
        self.tpu, self.zone, self.project = tpu, zone, project
        variable, hosts = listed_processes()
        if os.environ.get("MEGASCALE_NUM_SLICES", "1").strip() not in ("", "1"):
            hosts = []  # The variable lists this slice alone.
        # A host is listed once for each of its processes.
        first = environment.chosen_port() or _PORT
        ports: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(first))
        addresses = [f"{host}:{next(ports[host])}" for host in hosts]
        self._cluster = ClusterSpec({job_name: addresses} if hosts else {})
        self.task_type, self.task_id = job_name, 0
        if len(hosts) > 1:
            if "TPU_WORKER_ID" not in os.environ:
                raise ValueError(
                    f"{variable} lists {len(hosts)} processes, but TPU_WORKER_ID is not set. "
                    "Set it to this one's place in that list, from 0."
                )
            self.task_id = parse_task_index(os.environ["TPU_WORKER_ID"])
            self._cluster.task_address(job_name, self.task_id)

    @classmethod
    def connect(
        cls, tpu: str | None = None, zone: str | None = None, project: str | None = None
    ) -> "TPUClusterResolver":
        """Returns a resolver for this machine's TPU. The strategy then connects its hosts.

        Args:
            tpu: A label for the slice.
            zone: A label for its zone.
            project: A label for its project.

        Raises:
            ValueError: There is no TPU, so that a script can fall back to another strategy.
        """
        resolver = cls(tpu, zone, project)
        require_tpu()
        return resolver

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        return super().master(task_type, task_id, rpc_layer) if self._cluster else ""


def listed_processes() -> tuple[str | None, list[str]]:
    """The variable that lists the slice's processes, in JAX's order of trust, and their hosts."""
    variable = environment.first_set(
        "TPU_PROCESS_ADDRESSES_PATH", "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES"
    )
    text = os.environ[variable] if variable else ""
    if variable == "TPU_PROCESS_ADDRESSES_PATH":
        try:
            text = pathlib.Path(text).read_text()
        except OSError as error:
            raise ValueError(f"{variable} names a file that cannot be read: {error}") from None
    return variable, [name.strip().partition(":")[0] for name in text.split(",") if name.strip()]


class NoTPUError(RuntimeError, ValueError):
    """There is no TPU. Scripts for TensorFlow catch `ValueError` to find that out."""


def require_tpu() -> None:
    """Says what is missing where JAX would find no TPU. It loads no TPU runtime."""
    platforms = jax.config.jax_platforms
    checks = {
        "this machine has no TPU chips": hardware.has_tpu_chips(),
        "libtpu is not installed (`pip install 'replicax[tpu]'`)": hardware.has_libtpu(),
        f"JAX_PLATFORMS={platforms} leaves out tpu": hardware.platform_allowed("tpu"),
    }
    if causes := [cause for cause, is_fine in checks.items() if not is_fine]:
        raise NoTPUError(
            f"TPUStrategy found no TPU: {join_names(causes)}. Run the script on a TPU VM, or use "
            "`rx.auto_strategy()` for the devices that are here. `rx.explain(..., topology=)` "
            "compiles a step for a TPU without one."
        )

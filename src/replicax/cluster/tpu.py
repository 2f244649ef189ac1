"""`TPUClusterResolver`: the hosts of the TPU slice that this process runs on."""

import os

import jax

from replicax.cluster import hardware
from replicax.cluster.resolvers import ClusterResolver
from replicax.cluster.roles import join_names
from replicax.cluster.spec import ClusterSpec, parse_task_index

_PORT = 8482  # Where JAX itself puts the coordinator of a pod.


class TPUClusterResolver(ClusterResolver):
    """The TPU slice that this process runs on. Run the script on every host of it.

    On Kubernetes the hosts come from `TPU_WORKER_HOSTNAMES` and `TPU_WORKER_ID`. On plain TPU VMs
    and across slices, JAX detects them when `TPUStrategy` is made, and `cluster_spec()` is empty.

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
        names = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
        hosts = [name.strip().partition(":")[0] for name in names if name.strip()]
        if os.environ.get("MEGASCALE_NUM_SLICES", "1").strip() not in ("", "1"):
            hosts = []  # The variable lists this slice alone.
        self._cluster = ClusterSpec({job_name: [f"{h}:{_PORT}" for h in hosts]} if hosts else {})
        self.task_type, self.task_id = job_name, 0
        if len(hosts) > 1:
            if "TPU_WORKER_ID" not in os.environ:
                raise ValueError(
                    f"TPU_WORKER_HOSTNAMES lists {len(hosts)} hosts, but TPU_WORKER_ID is not set. "
                    "Set it to this host's place in that list, from 0."
                )
            self.task_id = parse_task_index(os.environ["TPU_WORKER_ID"])
            self._cluster.task_address(job_name, self.task_id)

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster

    def master(
        self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None
    ) -> str:
        return super().master(task_type, task_id, rpc_layer) if self._cluster else ""


def require_tpu() -> None:
    """Says what is missing where JAX would find no TPU. It loads no TPU runtime."""
    platforms = jax.config.jax_platforms
    checks = {
        "this machine has no TPU chips": hardware.has_tpu_chips(),
        "libtpu is not installed (`pip install 'replicax[tpu]'`)": hardware.has_libtpu(),
        f"JAX_PLATFORMS={platforms} leaves out tpu": hardware.platform_allowed("tpu"),
    }
    if causes := [cause for cause, is_fine in checks.items() if not is_fine]:
        raise RuntimeError(
            f"TPUStrategy found no TPU: {join_names(causes)}. Run the script on a TPU VM, or use "
            "`rx.auto_strategy()` for the devices that are here. `rx.explain(..., topology=)` "
            "compiles a step for a TPU without one."
        )

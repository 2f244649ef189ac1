"""The tasks of a job on this machine: their `TF_CONFIG`, ports and devices."""

import os
import sys
from collections.abc import Sequence

from replicax.cluster import hardware
from replicax.cluster.address import free_addresses
from replicax.cluster.tf_config import format_tf_config
from replicax.launcher.processes import ProcessSpec

SERVER_COMMAND = (sys.executable, "-m", "replicax", "server")


def local_tasks(
    command: Sequence[str], workers: int, devices_per_worker: int | None = None, ps: int = 0
) -> list[ProcessSpec]:
    """`command` on every worker; or, with `ps` tasks, on a chief beside servers."""
    counts = {"chief": 1, "worker": workers, "ps": ps} if ps else {"worker": workers}
    addresses = iter(free_addresses(sum(counts.values())))
    cluster = {job: [next(addresses) for _ in range(count)] for job, count in counts.items()}
    shares = _device_shares(workers, devices_per_worker, may_share=bool(ps))
    tasks = []
    for job, count in counts.items():
        for index in range(count):
            devices = shares[index] if job == "worker" else {"JAX_PLATFORMS": "cpu"}
            env = {**os.environ, **devices, "TF_CONFIG": format_tf_config(cluster, job, index)}
            serves = ps and job != "chief"
            tasks.append(ProcessSpec(job, index, SERVER_COMMAND if serves else command, env))
    return tasks


def _device_shares(workers: int, each: int | None, may_share: bool) -> list[dict[str, str]]:
    """The environment variables that give each worker its own devices."""
    on_cpu = "or set JAX_PLATFORMS=cpu to try the job on CPU devices"
    if workers > 1 and hardware.uses_tpu():
        raise RuntimeError(
            "One process drives all the TPU chips of a host. Run the script once on each host "
            f"with `rx.TPUStrategy()`, {on_cpu}."
        )
    gpus = hardware.usable_gpus()
    if not gpus:
        return [{"JAX_NUM_CPU_DEVICES": str(each)} if each else {}] * workers
    if may_share and not each:
        # A worker of parameter servers uses one GPU and joins no collective, so it can share.
        on_demand = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return [{hardware.gpu_variable(): gpus[i % len(gpus)], **on_demand} for i in range(workers)]
    each = each or max(len(gpus) // workers, 1)
    if each * workers > len(gpus):
        raise ValueError(
            f"{workers} workers with {each} GPUs each need {each * workers} GPUs, but "
            f"{len(gpus)} are visible. Ask for fewer, {on_cpu}."
        )
    shares = (gpus[index * each : (index + 1) * each] for index in range(workers))
    return [{hardware.gpu_variable(): ",".join(share)} for share in shares]

"""`replicax doctor`: what was detected, and whether the devices can talk to each other."""

import argparse
import collections
import os
import platform
import time

import jax

import replicax as rx
from replicax.auto import choose_strategy
from replicax.cluster import hardware
from replicax.cluster.launchers import RankResolver
from replicax.cluster.roles import join_names
from replicax.multihost import startup

_VARIABLES = ("JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "XLA_FLAGS", *hardware.GPU_VARIABLES)
_CUDA_13_DRIVER = 580


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full",
        action="store_true",
        help="also check training, each collective and a checkpoint, and measure the bandwidth",
    )
    parser.add_argument(
        "--checkpoint-dir",
        metavar="DIRECTORY",
        help="where --full saves a checkpoint and removes it again; all hosts must share it",
    )
    parser.epilog = "On a cluster, start it on every host as you would start the training script."


def run(args: argparse.Namespace) -> int:
    if args.checkpoint_dir and not args.full:
        raise ValueError("Only the self-test uses --checkpoint-dir. Add --full.")
    python = platform.python_version()
    _show("versions", f"replicax {rx.__version__}, JAX {jax.__version__}, Python {python}")
    if settings := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        _show("settings", " ".join(settings))
    _show("cluster", _describe_cluster(startup.default_resolver()))
    cls, options, why = choose_strategy()
    _show("strategy", f"{cls.__name__}, because {why}")
    if cls.__name__ == "ParameterServerStrategy":
        # Its workers never reduce together, and only the coordinator may make the strategy.
        cls, options = rx.MirroredStrategy, {}
        _show("note", "only this machine's devices are checked, and no other task is contacted")
    strategy = cls(**options)
    _show("devices", _describe_devices())
    if jax.default_backend() == "cpu" and (unused := _unused_accelerators()):
        _show("note", unused)
    _show("all-reduce", _check_all_reduce(strategy))
    if not args.full:
        return 0
    from replicax.cli.self_test import run_checks  # It imports Optax and Orbax.

    return 0 if run_checks(strategy, args.checkpoint_dir, _show) else 1


def _show(label: str, text: str) -> None:
    print(f"{label + ':':<12}{text}", flush=True)


def _describe_cluster(resolver: rx.ClusterResolver) -> str:
    cluster = resolver.cluster_spec()
    if isinstance(resolver, RankResolver):
        chief, count = cluster.task_address("worker", 0), cluster.num_tasks("worker")
        return f"{count} workers, the first at {chief}; this is worker {resolver.task_id}"
    jobs = [
        f"{job} at {join_names(list(filter(None, cluster.job_tasks(job))))}"
        for job in cluster.jobs
        if cluster.num_tasks(job)
    ]
    task = f"; this is {resolver.task_type} {resolver.task_id}" if resolver.task_type else ""
    return ("; ".join(jobs) or "none in the environment") + task


def _describe_devices() -> str:
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if jax.process_count() > 1:
        text += f" in {jax.process_count()} processes, {jax.local_device_count()} in this one"
    return text


def _unused_accelerators() -> str | None:
    driver = hardware.nvidia_driver() or _CUDA_13_DRIVER
    cuda = "cuda13" if driver >= _CUDA_13_DRIVER else "cuda12"
    gpus = "GPUs" if cuda == "cuda13" else f"GPUs whose driver, {driver}, is too old for CUDA 13"
    for kind, extra, present in (
        ("TPU chips", "tpu", hardware.has_tpu_chips()),
        (gpus, cuda, hardware.visible_gpus()),
    ):
        if present:
            return (
                f"this machine has {kind}, but JAX runs on the CPU. Check JAX_PLATFORMS, or "
                f"`pip install 'replicax[{extra}]'`."
            )
    return None


def _check_all_reduce(strategy: rx.Strategy) -> str:
    count, started = strategy.num_replicas_in_sync, time.perf_counter()
    numbers = strategy.distribute_values_from_function(lambda c: c.replica_id_in_sync_group + 1)
    sums = strategy.run(
        lambda x: rx.require_replica_context().all_reduce("sum", x), args=(numbers,)
    )
    found, expected = [int(x) for x in strategy.local_results(sums)], count * (count + 1) // 2
    if set(found) != {expected}:
        raise RuntimeError(
            f"The all-reduce of 1 to {count} gave {found}, not {expected}. Check the drivers and "
            "the links between the devices."
        )
    seconds = time.perf_counter() - started
    return f"ok, sum {expected} on {count} replica(s), in {seconds:.2f} s with compiling"

"""The side channel beside JAX's coordination service, in real processes on 127.0.0.1.

python -m benchmarks.coordination [rounds] [broadcast] [failures]
"""

import functools
import itertools
import subprocess
import sys
import time

import jax
import numpy as np
from jax.experimental import multihost_utils

import replicax as rx
from benchmarks.hosts import report, samples_in_turns
from replicax.cluster.address import free_addresses
from replicax.core.jax_compat import distributed_job
from replicax.multihost import startup, transfers


def seconds_per_call(fn, calls):
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - start) / calls


def time_rounds():
    rx.MultiWorkerMirroredStrategy()
    hosts, store, numbers = startup.current_hosts(), distributed_job()[3], itertools.count()

    def with_store():
        """The cheapest round for two hosts: one write, one read, and no cleaning up."""
        number = next(numbers)
        store.key_value_set(f"round/{number}/{hosts.index}", "[32]")
        store.blocking_key_value_get(f"round/{number}/{1 - hosts.index}", 60_000)

    def with_barrier():
        """Three calls for any number of hosts."""
        folder = f"round/{next(numbers)}"
        store.key_value_set(f"{folder}/{hosts.index}", "[32]")
        store.wait_at_barrier(folder, 60_000)
        store.key_value_dir_get(folder)

    calls = {"hub": lambda: hosts.share("x", [32]), "get": with_store, "barrier": with_barrier}
    timers = {name: functools.partial(seconds_per_call, fn) for name, fn in calls.items()}
    return samples_in_turns(timers, 20)


def rounds():
    """Every host learns every host's small value."""
    times = rx.launch(time_rounds, workers=2)[0]
    report("JAX's set and get / the hub", times["get"], times["hub"])
    report("JAX's set, barrier and listing / the hub", times["barrier"], times["hub"])


def time_broadcasts():
    rx.MultiWorkerMirroredStrategy()
    lengths = itertools.count(1)

    def timer(send):
        return functools.partial(seconds_per_call, lambda: send(np.ones(next(lengths), np.float32)))

    sends = {"ours": transfers.from_first_host, "jax": multihost_utils.broadcast_one_to_all}
    keeps_sign = {name: bool(np.signbit(send(np.float32(-0.0)))) for name, send in sends.items()}
    return samples_in_turns({name: timer(send) for name, send in sends.items()}, 3, 15), keeps_sign


def broadcast():
    """The chief's initial value of an array of a new shape, as when a model is made."""
    times, keeps_sign = rx.launch(time_broadcasts, workers=2, devices_per_worker=2)[0]
    report("broadcast_one_to_all / from_first_host", times["jax"], times["ours"])
    print(f"-0.0 arrives as -0.0: {keeps_sign}")


PLAIN_JAX = """
import os, sys, time, jax
from jax._src.distributed import global_state
address, index, victim = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address,
    initialization_timeout=3 if victim < 0 else 60, heartbeat_timeout_seconds=20,
)
global_state.client.wait_at_barrier("started", 60_000)
if index == victim:
    time.sleep(0.1)  # Lets the other leave the barrier.
    os.kill(os.getpid(), 9)
print("waiting", flush=True)
try:
    global_state.client.blocking_key_value_get("never set", 60_000)
except Exception as error:
    print("raised", error, file=sys.stderr)
"""


def failures():
    """What plain JAX tells a host whose peer never comes, or is killed."""
    cases = {"process 1 never starts": -1, "process 0 is killed": 0, "process 1 is killed": 1}
    for (case, victim), address in zip(cases.items(), free_addresses(len(cases))):
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", PLAIN_JAX, address, str(index), str(victim)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for index in range(1 if victim < 0 else 2)
        ]
        survivor = processes[victim == 0]
        survivor.stdout.readline()
        start = time.perf_counter()
        errors = survivor.communicate()[1]
        when = f", {time.perf_counter() - start:.1f} s later" if victim >= 0 else ""
        print(f"{case}: status {survivor.returncode}{when}")
        print(*(line for line in errors.splitlines() if "absl::Status" in line), sep="\n")
        for process in processes:
            process.wait()


BENCHMARKS = {"rounds": rounds, "broadcast": broadcast, "failures": failures}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()

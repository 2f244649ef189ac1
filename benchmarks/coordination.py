"""The side channel beside JAX's coordination service, in real processes on 127.0.0.1.

`python -m benchmarks.coordination` shows what plain JAX tells a host whose peer fails.
"""

import functools
import itertools
import subprocess
import sys
import time

import numpy as np
from jax.experimental import multihost_utils

import replicax as rx
from benchmarks.timing import MANY_ROUNDS, compare, timer_of
from replicax.cluster.address import free_addresses
from replicax.core.jax_compat import distributed_job
from replicax.multihost import startup, transfers


def beside_jax(settings):
    on_hosts = functools.partial(_on_two_hosts, settings.rounds(MANY_ROUNDS))
    return rx.launch(on_hosts, workers=2, devices_per_worker=2)[0]


def _on_two_hosts(rounds):
    rx.MultiWorkerMirroredStrategy()
    return _sharing(rounds) | _broadcast(min(rounds, 15))


def _sharing(rounds):
    """Every host learns every host's small value."""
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

    ours = timer_of(lambda: hosts.share("x", [32]))
    theirs = {"a set and a get": with_store, "a set, a barrier and a listing": with_barrier}
    return {
        f"sharing a value, beside {name}": compare(ours, timer_of(fn), rounds=rounds, calls=20)
        for name, fn in theirs.items()
    }


def _broadcast(rounds):
    """The chief's initial value of an array of a new shape, as when a model is made."""
    lengths = itertools.count(1)
    timers = (
        timer_of(lambda send=send: send(np.ones(next(lengths), np.float32)))
        for send in (transfers.from_first_host, multihost_utils.broadcast_one_to_all)
    )
    return {"a new shape, beside `broadcast_one_to_all`": compare(*timers, rounds=rounds, calls=3)}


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


if __name__ == "__main__":
    failures()

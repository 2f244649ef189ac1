"""What the side channel adds to a steady step at 1,024 hosts, which are simulated.

    python -m benchmarks.side_channel [hosts ...]

The hub and the relays are the real ones, over TCP on 127.0.0.1, and serve every host's messages:
its batch's shapes and checksum, the fingerprints of a step's arguments, and its status twice a
second. Other hosts work at the same time on a real cluster, so what counts is the processor time
on the busiest one. To that is added the time that one host's own thread takes to send and read.
"""

import atexit
import json
import resource
import socket
import statistics
import sys
import threading
import time

from replicax.cluster.address import LOOPBACK
from replicax.multihost import tree
from replicax.multihost.hosts import ClusterHosts
from replicax.multihost.hub import Hub
from replicax.multihost.hub_client import HubClient
from replicax.multihost.json_socket import JsonSocket
from replicax.multihost.relay import Relay
from replicax.multihost.timeouts import Timeouts
from replicax.multihost.watchdog import HostStatus

ROUNDS, STEPS = 7, 20
STEPS_BETWEEN_REPORTS = 10  # As with steps of 50 ms.
BATCH = [json.dumps([[[[32, 224, 224, 3], "float32"], [[32], "int32"]]]), 123456789]
PROGRAM = "run train_step of line 12 on " + "float32[32,224,224,3], " * 10


def connected_pair(listener):
    near = socket.create_connection(listener.getsockname())
    return JsonSocket(near), JsonSocket(listener.accept()[0])


def build(subtree, names, listener, clients, threads):
    """Starts the nodes of a subtree, and returns its parent's end of the connection to it."""
    host = subtree.start
    clients[host], own_end = connected_pair(listener)
    if len(subtree) == 1:
        return own_end
    children = {host: own_end}
    for branch in tree.branches(subtree):
        children[branch.start] = build(branch, names, listener, clients, threads)
    if host:
        upward, parents_end = connected_pair(listener)
        parent = tree.path_to(host, len(names))[-2].start
        node = Relay(children, len(subtree), names, parent, upward)
    else:
        node, parents_end = Hub(children, names, Timeouts(heartbeat=1e6)), None
    threads[host] = threading.Thread(target=node.serve, daemon=True)
    threads[host].start()
    return parents_end


def simulate_step(others, step):
    """The messages that `HubClient` sends in a steady loop of `run` and `reduce`."""
    for host, channel in others.items():
        runs = [[host, host + 1, BATCH]]
        channel.send({"kind": "post", "topic": "batches", "number": step, "runs": runs})
        if step % STEPS_BETWEEN_REPORTS == 0 and step:
            programs = range(2 * (step - STEPS_BETWEEN_REPORTS), 2 * step, 2)
            entries = [[program, [[host, host + 1, "0.001"]]] for program in programs]
            channel.send({"kind": "arguments", "entries": entries})
            status = HostStatus(2 * step + host % 2, PROGRAM, where="train.py:40, in <module>")
            channel.send({"kind": "status", "statuses": [[host, status]]})


def cpu_seconds(thread):
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def measure(count):
    """Milliseconds a step on the chief, on the busiest relay, and in one host's own threads."""
    names, clients, nodes = [f"worker {i}" for i in range(count)], {}, {}
    with socket.create_server((LOOPBACK, 0)) as listener:
        build(range(count), names, listener, clients, nodes)
    # The last host has a real client. It is not the chief, so that it leaves the hub's time alone.
    before = set(threading.enumerate())
    client = HubClient(clients.pop(count - 1), names, count - 1, Timeouts(heartbeat=1e6))
    hosts = ClusterHosts(client)
    own_threads = set(threading.enumerate()) - before
    atexit.unregister(hosts._leave)
    samples, step = {"chief": [], "relay": [], "own": []}, 0
    for _ in range(ROUNDS):
        started = {thread: cpu_seconds(thread) for thread in (*nodes.values(), *own_threads)}
        own = 0
        for _ in range(STEPS):
            simulate_step(clients, step)
            own -= time.thread_time()
            answers = hosts.share("batches", BATCH)
            hosts._arguments.add(2 * step, [0.001])
            own += time.thread_time()
            assert answers == [BATCH] * count
            for channel in clients.values():
                channel.socket.recv(1 << 16)
            step += 1
        used = {thread: cpu_seconds(thread) - start for thread, start in started.items()}
        samples["chief"].append(used[nodes[0]])
        samples["relay"].append(max([used[nodes[host]] for host in nodes if host], default=0))
        samples["own"].append(own + sum(used[thread] for thread in own_threads))
    return {name: [1e3 * x / STEPS for x in seconds] for name, seconds in samples.items()}


def main(counts):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * sum(counts) + 1024), hard))
    for count in counts:
        times = measure(count)
        totals = [max(chief, relay) + own for chief, relay, own in zip(*times.values())]
        parts = ", ".join(f"{name} {statistics.median(each):.2f}" for name, each in times.items())
        print(
            f"{count} hosts, {tree.depth(count)} levels: {statistics.median(totals):.2f} ms a step "
            f"({min(totals):.2f} to {max(totals):.2f}), target at most 1; {parts}",
            flush=True,
        )


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [1024])

"""What the side channel adds to a steady step at 1,024 hosts, most of which are simulated.

Two hosts are real: the chief, and the relay with the largest subtree. Each serves its connections
over TCP on 127.0.0.1, and gets what its subtree would send in a loop of 50 ms steps with default
options: every batch's shapes and checksum, the fingerprints of the arguments, and every host's
status. Each message wakes it anew. The figure is processor time: that of the busier
of the two, and that of a host's own client.
"""

import atexit
import json
import socket
import threading
import time

from benchmarks.timing import ROUNDS, comparison, in_turns, summary
from replicax.cluster.address import LOOPBACK
from replicax.multihost import tree
from replicax.multihost.hosts import ClusterHosts
from replicax.multihost.hub import Hub
from replicax.multihost.hub_client import HubClient
from replicax.multihost.json_socket import JsonSocket
from replicax.multihost.relay import TICK_SECONDS, Relay
from replicax.multihost.timeouts import REPORT_SECONDS, Timeouts
from replicax.multihost.watchdog import HostStatus

HOSTS, STEPS = 1024, 80
BUDGET_SECONDS = 1e-3
STEP_SECONDS = 0.05
STEPS_IN_A_REPORT, STEPS_IN_A_TICK = (
    round(REPORT_SECONDS / STEP_SECONDS),
    round(TICK_SECONDS / STEP_SECONDS),
)
BATCH = [json.dumps([[[[32, 224, 224, 3], "float32"], [[32], "int32"]]]), 123456789]
PROGRAM = "run train_step of line 12 on " + "float32[32,224,224,3], " * 10
_STAND_IN_HUBS = []  # They stay open to the end, or the client would report that the chief died.


def connected_pair():
    with socket.create_server((LOOPBACK, 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        return JsonSocket(near), JsonSocket(listener.accept()[0])


def messages_from(hosts, step, count):
    """What these hosts send in one step, as their relay has merged it."""
    ends = [hosts.start, hosts.stop]
    yield {"kind": "post", "topic": "batches", "number": step, "runs": [[*ends, BATCH]]}
    if step % STEPS_IN_A_REPORT == 0:
        programs = range(step, step + STEPS_IN_A_REPORT)
        yield {"kind": "arguments", "entries": [[i, [[*ends, "0.001"]]] for i in programs]}
    if step % STEPS_IN_A_TICK == 0:
        ticks = Timeouts().report_stride(count) * STEPS_IN_A_REPORT // STEPS_IN_A_TICK
        reporting = hosts[step // STEPS_IN_A_TICK % ticks :: ticks]
        status = HostStatus(step, PROGRAM, where="train.py:40, in <module>")
        yield {"kind": "status", "statuses": [[host, status] for host in reporting]}


def answer(step, count):
    return {"kind": "round", "topic": "batches", "number": step, "runs": [[0, count, BATCH]]}


class SimulatedSubtree:
    """One real node of the tree, and stand-ins for the hosts at the far ends of its connections."""

    def __init__(self, subtree, names):
        self._count, self._step = len(names), 0
        self._ends, children = {}, {}
        for hosts in subtree[:1], *tree.branches(subtree):
            self._ends[hosts], children[hosts.start] = connected_pair()
        self._parent, upward = connected_pair() if subtree.start else (None, None)
        if upward:
            self._node = Relay(children, len(subtree), names, 0, upward)
        else:
            self._node = Hub(children, names, Timeouts())

    def seconds_per_step(self, steps):
        self._used = 0.0
        for _ in range(steps):
            self._take_step()
            self._step += 1
        return self._used / steps

    def _take_step(self):
        for hosts, end in self._ends.items():
            for message in messages_from(hosts, self._step, self._count):
                end.send(message)
                self._timed(self._node.read_ready, 1)
        if self._parent:
            assert any(message["kind"] == "post" for message in self._parent.receive(1 << 20))
            self._parent.send(answer(self._step, self._count))
            self._timed(self._node.read_ready, 1)
        if self._step % STEPS_IN_A_TICK == 0:
            self._timed(self._node._tick, time.monotonic())
        for end in self._ends.values():
            assert answer(self._step, self._count) in end.receive()

    def _timed(self, fn, argument):
        self._used -= time.thread_time()
        fn(argument)
        self._used += time.thread_time()


class OwnClient:
    """One real client, whose hub is a stand-in."""

    def __init__(self, names):
        own_end, self._hub = connected_pair()
        before = set(threading.enumerate())
        self._hosts = ClusterHosts(HubClient(own_end, names, 0, Timeouts(heartbeat=1e6)))
        self._threads = set(threading.enumerate()) - before
        atexit.unregister(self._hosts._leave)  # It would wait for the other hosts.
        _STAND_IN_HUBS.append(self._hub)

    def seconds_per_step(self, steps):
        hosts, used = self._hosts, -self._in_background()
        for _ in range(steps):
            used -= time.thread_time()
            hosts._arguments.add(0, [0.001])
            ticket = hosts.post("batches", BATCH)
            used += time.thread_time()
            self._hub.receive()
            self._hub.send(answer(ticket.number, hosts.count))
            used -= time.thread_time()
            types, checksums = zip(*hosts.collect(ticket, "waits for a batch"))
            assert len(set(types)) == len(set(checksums)) == 1
            used += time.thread_time()
        return (used + self._in_background()) / steps

    def _in_background(self):
        clocks = (time.pthread_getcpuclockid(thread.ident) for thread in self._threads)
        return sum(map(time.clock_gettime, clocks))


def busiest_host(settings):
    everyone = range(HOSTS)
    names = [f"worker {index}" for index in everyone]
    timers = {
        "chief": SimulatedSubtree(everyone, names).seconds_per_step,
        "relay": SimulatedSubtree(max(tree.branches(everyone), key=len), names).seconds_per_step,
        "client": OwnClient(names).seconds_per_step,
    }
    times = in_turns(timers, settings.rounds(ROUNDS), calls=STEPS)
    rounds = zip(*(each["rounds"] for each in times.values()))
    totals = [max(chief, relay) + client for chief, relay, client in rounds]
    budget = summary([BUDGET_SECONDS] * len(totals))
    return {f"a step at {HOSTS:,} hosts": comparison(summary(totals), budget, 1.0)}

"""Where a contender's processes run: side by side, or at the two ends of a slow link."""

import contextlib
import itertools
import os
import shutil
import subprocess
import uuid

from replicax.cluster.address import free_addresses


class UnavailableError(Exception):
    """This machine cannot run a part of the benchmark. The message says why."""


class Loopback:
    """Processes that talk over 127.0.0.1."""

    def __init__(self, count):
        self.count = count
        self.interface = None

    def new_addresses(self):
        return free_addresses(self.count)

    def command_on(self, index, command):
        return command


class Link(contextlib.ExitStack):
    """Two network namespaces, joined only to each other by a veth pair of limited rate."""

    count = 2
    interface = "wire"
    _IPS = ("10.77.0.1", "10.77.0.2")

    def __init__(self, gigabits):
        super().__init__()
        self._gigabits = gigabits
        self._names = [f"replicax-{uuid.uuid4().hex[:8]}" for _ in self._IPS]
        self._ports = itertools.count(20000, 10)  # Nothing else listens in these namespaces.

    def __enter__(self):
        if not (shutil.which("ip") and shutil.which("tc")):
            raise UnavailableError("it needs `ip` and `tc`, from Linux's iproute2")
        if os.geteuid():
            raise UnavailableError("it needs root, to make network namespaces")
        try:
            self._connect()
        except BaseException:
            self.close()
            raise
        return self

    def _connect(self):
        for name in self._names:
            _configure(f"ip netns add {name}")
            self.callback(_configure, f"ip netns delete {name}")
        first, second = self._names
        _configure(f"ip -n {first} link add wire type veth peer name wire netns {second}")
        limit = f"tbf rate {self._gigabits}gbit burst 256kb latency 50ms"
        for name, ip in zip(self._names, self._IPS):
            _configure(f"ip -n {name} address add {ip}/24 dev wire")
            _configure(f"ip -n {name} link set lo up")
            _configure(f"ip -n {name} link set wire up")
            _configure(f"tc -n {name} qdisc add dev wire root {limit}")

    def new_addresses(self):
        port = next(self._ports)
        return [f"{ip}:{port}" for ip in self._IPS]

    def command_on(self, index, command):
        return ["ip", "netns", "exec", self._names[index], *command]


def _configure(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"`{command}` failed: {done.stderr.strip()}")

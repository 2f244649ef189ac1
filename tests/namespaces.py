"""Hosts in network namespaces of a test's own, which reach each other and nothing else."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import uuid

from cluster_tools import wait_until


@functools.cache
def why_no_namespaces():
    if not shutil.which("ip"):
        return "needs `ip`, from iproute2"
    if os.geteuid():
        return "needs root, to make network namespaces"
    name = f"replicax-{uuid.uuid4().hex[:8]}"
    made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
    if made.returncode:
        return f"cannot make a network namespace: {made.stderr.strip()}"
    _ip("netns", "delete", name)
    return None


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


class Process:
    """A command on a host, whose output goes to a file."""

    def __init__(self, command, log, env):
        self._log = log
        with log.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.popen = subprocess.Popen(command, cwd=log.parent, env=os.environ | env, **streams)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def await_output(self, text):
        wait_until(lambda: text in self.output or self.popen.poll() is not None, 200)
        assert text in self.output, self.output

    def result(self):
        """The exit status and the output."""
        try:
            return self.popen.wait(200), self.output
        except subprocess.TimeoutExpired:
            raise AssertionError(f"It has not ended. So far:\n{self.output}") from None


class Host:
    """A namespace with only a loopback interface, until it is linked to another."""

    def __init__(self, folder):
        self.name, self._folder = f"replicax-{uuid.uuid4().hex[:8]}", folder
        self.names = {}  # Its own /etc/hosts, if it has any.
        self._started = []
        _ip("netns", "add", self.name)
        self.ip("link set lo up")
        # glibc resolves no name for a program that asks for the configured address families only,
        # unless there is an address besides 127.0.0.1.
        self.ip("address add 127.0.0.2/8 dev lo")

    def ip(self, command):
        _ip("-netns", self.name, *command.split())

    def start(self, *command, **env):
        command = list(map(str, command))
        if self.names:  # `ip netns exec` gives the command mounts of its own.
            lines = [
                f"{ip} {name}\n" for name, ip in {"localhost": "127.0.0.1", **self.names}.items()
            ]
            (file := self._folder / f"{self.name}.hosts").write_text("".join(lines))
            command[:0] = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', str(file)]
        log = self._folder / f"{self.name}-{len(self._started)}.log"
        self._started.append(Process(["ip", "netns", "exec", self.name, *command], log, env))
        return self._started[-1]

    def close(self):
        """Ends all that runs here, daemons' children included, and removes the namespace."""
        while pids := _ip("netns", "pids", self.name).split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
        _ip("netns", "delete", self.name)


class Network(contextlib.ExitStack):
    """Makes hosts, and removes them at the end of its `with` block."""

    ADDRESSES = ("10.77.0.1", "10.77.0.2")

    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def host(self):
        return self.enter_context(contextlib.closing(Host(self._folder)))

    def linked_hosts(self):
        """Two hosts at `ADDRESSES`, joined by a veth pair whose ends are both named `wire`."""
        first, second = hosts = self.host(), self.host()
        first.ip(f"link add wire type veth peer name wire netns {second.name}")
        for host, address in zip(hosts, self.ADDRESSES):
            host.ip(f"address add {address}/24 dev wire")
            host.ip("link set wire up")
        return hosts

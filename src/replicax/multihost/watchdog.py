"""Works out from the hosts' reports who waits for whom, and when that can never end.

It has no clock, socket or thread of its own: the hub feeds it and acts on what it finds.
"""

import dataclasses
import os
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from replicax.cluster.roles import join_names
from replicax.core.hosts import Ticket
from replicax.multihost import tree
from replicax.multihost.timeouts import NOTICE_SECONDS, REPORT_SECONDS, Timeouts

PROGRAMS = "programs"
EXIT = "exit"
FINISHED = "has finished its script"
TRACE_CHECKSUM = ", traced as "

# A background thread may yet supply what a wait lacks, so a deadlock must last this long.
_DEADLOCK_SECONDS = 5.0
_SHOWN_CHARACTERS = 600
_LONG_COMPILE_SECONDS = 300.0

# For each incomplete round, the hosts that have joined it.
OpenRounds = Mapping[Ticket, Container[int]]


class Wait(NamedTuple):
    """A round that a host is blocked on, what it is doing, and the program that was expected."""

    topic: str
    number: int
    doing: str
    expected: str | None = None

    @property
    def round(self) -> Ticket:
        return Ticket(self.topic, self.number)


class HostStatus(NamedTuple):
    """What a host last said about itself."""

    programs: int = 0
    last_program: str = "starting"
    compiling: bool = False
    running: bool = False  # Its devices have not finished a program.
    where: str = "start-up"
    wait: Wait | None = None


@dataclasses.dataclass(frozen=True)
class Finding:
    """A warning, or if `fatal` the job's failure. `culprits` are the hosts that caused it."""

    text: str
    fatal: bool = False
    culprits: Sequence[int] = ()


@dataclasses.dataclass
class _Stall:
    mark: object  # Changes when there is progress.
    since: float
    next_notice: float


class Watchdog:
    """Watches the hosts `names`."""

    def __init__(self, names: Sequence[str], timeouts: Timeouts, now: float) -> None:
        self._names, self._timeouts = names, timeouts
        self._statuses = [HostStatus()] * len(names)
        self._heard = [now] * len(names)
        self._called_silent: set[int] = set()
        self._chief_compiled = float("-inf")  # When it was last seen compiling.
        self._stalls: dict[int, _Stall] = {}
        self._deadlocked_since: dict[Ticket, float] = {}
        self._running = _Stall(None, now, min(NOTICE_SECONDS, timeouts.stuck / 2))
        self._compiling = _Stall(None, now, _LONG_COMPILE_SECONDS)

    def hear(self, host: int, status: HostStatus, now: float) -> None:
        self._statuses[host], self._heard[host] = status, now
        self._called_silent.discard(host)

    def inspect(self, open_rounds: OpenRounds, now: float) -> list[Finding]:
        """The warnings and failures that are due now."""
        waits = {
            host: status.wait
            for host, status in enumerate(self._statuses)
            if status.wait and status.wait.round in open_rounds
        }
        findings = (
            self._divergence(waits, open_rounds, now),
            self._silence(now),
            self._stall(waits, open_rounds, now),
            self._endless_program(now),
            self._long_compile(now),
        )
        return [finding for finding in findings if finding]

    def _divergence(self, waits: dict[int, Wait], rounds: OpenRounds, now: float) -> Finding | None:
        """Finds a deadlock: a round that a host has gone past, or misses as it waits in another."""
        earlier, self._deadlocked_since = self._deadlocked_since, {}
        for key, waiter in {wait.round: host for host, wait in waits.items()}.items():
            wait, programs = waits[waiter], self._statuses[waiter].programs
            absent = [host for host in range(len(self._names)) if host not in rounds[key]]
            past = [host for host in absent if self._statuses[host].programs > programs]
            if not past and len(waits) < len(self._names):
                continue
            self._deadlocked_since[key] = earlier.get(key, now)
            joined = {waits[host].topic for host in absent if host in waits} | {wait.topic}
            certain = joined <= {PROGRAMS, EXIT} and (bool(past) or len(joined) > 1)
            if certain or now - self._deadlocked_since[key] >= _DEADLOCK_SECONDS:
                doing = {host: f"is at {s.where}" for host, s in enumerate(self._statuses)}
                doing |= {host: other.doing for host, other in waits.items()}
                for host in past:
                    doing[host] = wait.expected or self._statuses[host].last_program
                finished = [host for host, text in doing.items() if text == FINISHED]
                return Finding(describe_mismatch(self._names, doing), True, finished)
        return None

    def _silence(self, now: float) -> Finding | None:
        """Warns of silent hosts. Ending the job is left to JAX's heartbeat, which needs no GIL."""
        limit = self._timeouts.silence
        silent = {host for host, heard in enumerate(self._heard) if now - heard > limit}
        silent -= self._called_silent
        # A compile may hold the GIL. But one that far outlasts the chief's may be a last report.
        if self._statuses[0].compiling:
            self._chief_compiled = now
        if now - self._chief_compiled <= limit:
            silent -= {host for host, status in enumerate(self._statuses) if status.compiling}
        self._called_silent |= silent
        # Reports pass through other hosts, and one that is frozen silences all those below it.
        lag = REPORT_SECONDS * (1 + self._timeouts.report_stride(len(self._names)))
        named = [
            host
            for host in sorted(silent)
            if all(
                now - self._heard[above.start] < limit - lag
                for above in tree.path_to(host, len(self._names))[1:-1]
            )
        ]
        return Finding(describe_silence(self._list(named), self._timeouts)) if named else None

    def _stall(self, waits: dict[int, Wait], rounds: OpenRounds, now: float) -> Finding | None:
        """Finds stuck hosts: others wait for them, but they neither wait nor make progress."""
        least = min(status.programs for status in self._statuses)
        ahead = {host for host, status in enumerate(self._statuses) if status.programs > least}
        waiting = ahead | waits.keys()
        tickets = {wait.round for wait in waits.values()}
        earlier, self._stalls = self._stalls, {}
        for host, status in enumerate(self._statuses):
            awaited = ahead or any(host not in rounds[key] for key in tickets)
            if awaited and host not in waiting and not status.compiling:
                mark = (status.programs, sorted(tickets) if not ahead else None)
                stall = earlier.get(host)
                if stall is None or stall.mark != mark:
                    stall = _Stall(mark, now, min(NOTICE_SECONDS, self._timeouts.stuck / 2))
                self._stalls[host] = stall
        if not self._stalls:
            return None
        longest = min(self._stalls.values(), key=lambda stall: stall.since)
        seconds = now - longest.since
        # A host that has finished can wait for ever for one that still works, say on an export.
        patient = all(host in waits and waits[host].doing == FINISHED for host in waiting)
        fatal = seconds >= self._timeouts.stuck and not patient
        if not fatal and seconds < longest.next_notice:
            return None
        longest.next_notice *= 2
        text = self._describe_stall(sorted(waiting), waits, seconds)
        if not patient:
            is_busy = all(self._statuses[host].running for host in self._stalls)
            text += self._describe_limit(fatal) + f" {_ALL_HOSTS}" * (fatal and not is_busy)
        return Finding(text, fatal, list(self._stalls))

    def _endless_program(self, now: float) -> Finding | None:
        """Finds a program that all hosts have started, and that the devices do not finish."""
        counts, stall = {status.programs for status in self._statuses}, self._running
        running = [host for host, status in enumerate(self._statuses) if status.running]
        is_stalled = running and len(counts) == 1 and not any(s.compiling for s in self._statuses)
        if not is_stalled or stall.mark != counts:
            stall.mark, stall.since = counts, now
        seconds = now - stall.since
        fatal = seconds >= self._timeouts.stuck
        if not fatal and seconds < stall.next_notice:
            return None
        stall.next_notice *= 2  # Never reset, so that a job of long steps is warned only once.
        places = {host: f"is at {status.where}" for host, status in enumerate(self._statuses)}
        text = (
            f"The devices of {self._list(running)} have been waiting or working for {seconds:.0f} "
            f"s, on this call or one before it: {_excerpt(self._statuses[0].last_program, 0)}\n"
            f"{tabulate(self._names, places)}"
        )
        return Finding(text + self._describe_limit(fatal), fatal)

    def _long_compile(self, now: float) -> Finding | None:
        """Warns of a compiler that takes minutes. It is never fatal, since some programs do."""
        compiling = [host for host, status in enumerate(self._statuses) if status.compiling]
        stall, counts = self._compiling, {self._statuses[host].programs for host in compiling}
        if not compiling or stall.mark != counts:
            self._compiling = _Stall(counts, now, _LONG_COMPILE_SECONDS)
        if (seconds := now - self._compiling.since) < self._compiling.next_notice:
            return None
        self._compiling.next_notice *= 2
        places = {host: f"is at {self._statuses[host].where}" for host in compiling}
        return Finding(
            f"Still compiling after {seconds:.0f} s:\n{tabulate(self._names, places)}\nOn GPUs, "
            "hosts share XLA's autotuning, and wait for ever for a host that compiles another "
            "program. XLA_FLAGS=--xla_gpu_shard_autotuning=false turns that off."
        )

    def _describe_limit(self, is_reached: bool) -> str:
        opening = "The job has reached" if is_reached else "That may be healthy. The job ends at"
        return (
            f"\n{opening} its limit of {self._timeouts.stuck:g} s, which stuck_timeout= or "
            "REPLICAX_STUCK_TIMEOUT sets."
        )

    def _describe_stall(self, waiting: list[int], waits: dict[int, Wait], seconds: float) -> str:
        doing = {
            host: waits[host].doing if host in waits else self._statuses[host].last_program
            for host in waiting
        }
        doing |= {host: f"is at {self._statuses[host].where}" for host in self._stalls}
        verb = "is" if len(waiting) == 1 else "are"
        return (
            f"{self._list(waiting)} {verb} waiting for {self._list(list(self._stalls))}, for "
            f"{seconds:.0f} s now:\n{tabulate(self._names, doing)}"
        )

    def _list(self, hosts: Sequence[int]) -> str:
        return join_names([self._names[host] for host in hosts])


_ALL_HOSTS = (
    "All hosts must make the same calls in the same order, with the same structures and shapes: "
    "run, reduce, gather, making a Variable, and reading a sharded or sync-on-read one. Read on "
    "every host, and let only the chief print or write."
)
_SAME_TRACE = (
    "The step does not do the same on every host. Look in it for a branch, a `jax.debug.print` or "
    "a closed-over value that depends on the host, and for a loop over a set. Make each host's own "
    "values with `strategy.distribute_values_from_function`, and pass them in `args`."
)


def describe_mismatch(names: Sequence[str], doing: Mapping[int, str]) -> str:
    """The error for hosts that went different ways, with each one's version."""
    only_traces_differ = len({text.partition(TRACE_CHECKSUM)[0] for text in doing.values()}) == 1
    return (
        "The hosts disagree on what to do next, and would be waiting for each other for ever:\n"
        f"{tabulate(names, doing)}\n{_SAME_TRACE if only_traces_differ else _ALL_HOSTS}"
    )


def describe_loss(name: str) -> str:
    """The error for a host whose connection closed."""
    return (
        f"{name} died or lost its connection, so the job cannot go on. Its own log has the cause; "
        "a process that runs out of memory is killed without one. Restart from the last checkpoint."
    )


def describe_silence(hosts: str, timeouts: Timeouts) -> str:
    """The warning for hosts that have stopped reporting."""
    return (
        f"No sign of life from {hosts} for {timeouts.silence:.0f} s. If it is frozen or cut off, "
        f"the job ends within {timeouts.heartbeat:g} s."
    )


def describe_arguments(names: Sequence[str], program: str, given: Mapping[int, str]) -> str:
    """The error for plain arguments that differ between hosts."""
    return (
        f"The hosts passed different plain arguments to {_excerpt(program, 0)}, so their copies of "
        f"mirrored values would drift apart:\n{tabulate(names, given)}\nPass the same on every "
        "host, or make each host's own value with `strategy.distribute_values_from_function`."
    )


def tabulate(names: Sequence[str], versions: Mapping[int, str], most: int = 8) -> str:
    """A line for each version with the hosts that hold it. Long ones show where they differ."""
    holders: dict[str, list[str]] = {}
    for host in sorted(versions):
        holders.setdefault(versions[host], []).append(names[host])
    common = len(os.path.commonprefix(list(holders)))  # noqa: RUF071
    lines = [f"  {join_names(hosts)}: {_excerpt(text, common)}" for text, hosts in holders.items()]
    return "\n".join(lines[:most] + [f"  and {len(lines) - most} more"] * (len(lines) > most))


def _excerpt(text: str, difference: int) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    head = _SHOWN_CHARACTERS // 4
    start = max(difference - head, head)
    end = start + _SHOWN_CHARACTERS - head
    return text[:head] + " ... " * (start > head) + text[start:end] + " ..." * (end < len(text))

"""Reads and writes on the parameter servers, from a worker or the coordinator."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from replicax.core.pickling import pickle_code
from replicax.parameter_server.roster import Roster, Task
from replicax.parameter_server.storage.changes import Write, WriteId
from replicax.parameter_server.storage.store import Key, ShardStore

Request = tuple[Task, str, tuple[Any, ...]]
CallScope = Callable[[], AbstractContextManager[tuple[int, collections.Counter[int]]]]


class Transport(Protocol):
    def ask_all(self, requests: Sequence[Request]) -> list[Any]:
        """Calls a method on each of several tasks at once, and waits for their answers."""


class Read(NamedTuple):
    """A shard, or the part of it that a NumPy index selects."""

    server: int
    key: Key
    part: Any = None


class Servers:
    """All parameter servers as one store.

    `call_scope` gives the number of the call that is writing, and its count of writes by owner.
    """

    def __init__(self, roster: Roster, transport: Transport, call_scope: CallScope) -> None:
        self.tasks = roster.servers
        self._transport = transport
        self._call_scope = call_scope

    def __len__(self) -> int:
        return len(self.tasks)

    def ask(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        requests = [(self.tasks[server], method, args) for server, args in arguments.items()]
        return self._transport.ask_all(requests) if requests else []

    def execute(self, jobs: Mapping[int, Sequence[Callable[[ShardStore], Any]]]) -> list[Any]:
        """Calls functions of its store on each of some servers, with no write in between."""
        return self.ask("execute", {server: (pickle_code(js),) for server, js in jobs.items()})

    def read(self, reads: Sequence[Read]) -> list[np.ndarray]:
        """Makes one request of each server involved, and all of them at once."""
        wanted = collections.defaultdict(list)
        for read in reads:
            wanted[read.server].append((read.key, read.part))
        answers = self.ask("read", {server: (parts,) for server, parts in wanted.items()})
        arrays = dict(zip(wanted, map(iter, answers)))
        return [next(arrays[read.server]) for read in reads]

    def write(self, writes: Sequence[Write]) -> None:
        """Applies writes to different owners, each exactly once however often its call runs.

        A write's first server decides it. The others only stage their parts, and that server
        tells them to apply these, so the death of the writer never leaves a write half done.
        """
        attempt = os.urandom(8).hex()
        staged, decided = collections.defaultdict(list), collections.defaultdict(list)
        with self._call_scope() as (call, counts):
            for owner, changes in writes:
                if not changes:
                    continue
                name = WriteId(call, owner, counts[owner])
                counts[owner] += 1
                first, *others = sorted(changes)
                decided[first].append((name, changes[first], others))
                for server in others:
                    staged[server].append((name, changes[server]))
            self.ask("stage", {server: (attempt, parts) for server, parts in staged.items()})
            self.ask("commit", {server: (attempt, parts) for server, parts in decided.items()})

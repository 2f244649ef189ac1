"""Reads and writes on the parameter servers, from a worker or the coordinator."""

import collections
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from replicax.core.pickling import pickle_code
from replicax.parameter_server.protocol import R, Request, ServerApi, Transport
from replicax.parameter_server.roster import TaskId, TaskRoster
from replicax.parameter_server.storage.changes import Change, Write, WriteId
from replicax.parameter_server.storage.store import Index, ShardKey, ShardStore

CallScope = Callable[[], AbstractContextManager[tuple[int, collections.Counter[int]]]]
"""Gives the number of the call that is writing, and how often it has written to each owner."""


class Read(NamedTuple):
    """A shard, or what a NumPy index selects from it."""

    server: int
    key: ShardKey
    selection: Index = None


class Servers:
    """All parameter servers as one store."""

    def __init__(self, roster: TaskRoster, transport: Transport, call_scope: CallScope) -> None:
        self.tasks = roster.servers
        self._transport = transport
        self._call_scope = call_scope

    def __len__(self) -> int:
        return len(self.tasks)

    def ask(self, requests: Sequence[Request[R]]) -> list[R]:
        return self._transport.call_all(requests) if requests else []

    def execute(self, jobs: Mapping[int, Sequence[Callable[[ShardStore], Any]]]) -> list[Any]:
        """Calls functions of its store on each of some servers, with no write in between."""
        pickled = {self.tasks[server]: pickle_code(each) for server, each in jobs.items()}
        return self.ask([Request(task, ServerApi.execute, x) for task, x in pickled.items()])

    def read(self, reads: Sequence[Read]) -> list[np.ndarray]:
        """Makes one request of each server involved, and all of them at once."""
        wanted = collections.defaultdict(list)
        for read in reads:
            wanted[read.server].append((read.key, read.selection))
        answers = self.ask([Request(self.tasks[s], ServerApi.read, x) for s, x in wanted.items()])
        arrays = dict(zip(wanted, map(iter, answers)))
        return [next(arrays[read.server]) for read in reads]

    def write(self, writes: Sequence[Write]) -> None:
        """Applies writes to different owners, each exactly once however often its call runs.

        This is a two-phase commit. The writer stages the changes on all servers but the first,
        which then commits them everywhere. So a writer that dies leaves no write half done.
        """
        attempt = os.urandom(8).hex()
        stage: dict[TaskId, dict[WriteId, Change]] = collections.defaultdict(dict)
        commit: dict[TaskId, dict[WriteId, tuple[Change, list[int]]]] = collections.defaultdict(
            dict
        )
        with self._call_scope() as (call, counts):
            for owner, changes in writes:
                if not changes:
                    continue
                write = WriteId(call, owner, counts[owner])
                counts[owner] += 1
                first, *others = sorted(changes)
                commit[self.tasks[first]][write] = changes[first], others
                for server in others:
                    stage[self.tasks[server]][write] = changes[server]
            self.ask([Request(task, ServerApi.stage, attempt, x) for task, x in stage.items()])
            self.ask([Request(task, ServerApi.commit, attempt, x) for task, x in commit.items()])

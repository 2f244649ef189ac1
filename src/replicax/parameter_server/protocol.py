"""The messages that the tasks of a cluster exchange, and the RPC methods that they answer."""

import dataclasses
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from replicax.parameter_server.errors import RemoteError
from replicax.parameter_server.ledger import FinishedCalls
from replicax.parameter_server.roster import TaskId, TaskRoster
from replicax.parameter_server.storage.changes import Change, Messages, WriteId
from replicax.parameter_server.storage.store import Index, ShardKey
from replicax.strategies.base import Strategy

P = ParamSpec("P")
R = TypeVar("R")

BATCH_SECONDS = 0.1
"""A worker starts no further call of a batch after this long, and hands the rest back."""

BATCH_BYTES = 8 << 20
BATCH_CALLS = 512


@dataclasses.dataclass(frozen=True)
class SessionConfig:
    """What every task needs to know of a session, which is one strategy's use of the cluster."""

    roster: TaskRoster
    patience: float
    """How long to wait for a task, in seconds."""
    python_path: list[str]
    jax_settings: dict[str, object]
    make_worker_strategy: Callable[..., Strategy]
    """Given the roster, a worker's task and its `Servers`, makes the strategy of its calls."""

    def extend_python_path(self) -> None:
        """Lets a task import the modules beside the script, where it sees the same files."""
        sys.path.extend(f for f in self.python_path if f not in sys.path and os.path.isdir(f))


def python_path() -> list[str]:
    """The folders that modules are imported from, without those of this Python's installation."""
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return [folder for folder in folders if not folder.startswith(installed)]


class EpochPosition(NamedTuple):
    """Where in an epoch a batch of calls gets its data. `dataset` and `epoch` are tokens."""

    dataset: int
    epoch: int
    worker: int
    """Whose share of the dataset it is. Another worker runs it when that one has died."""
    offset: int


class CallRequest(NamedTuple):
    """One call: its number in the ledger, its function's token and its pickled arguments."""

    number: int
    function: int
    arguments: bytes


class CallBatch(NamedTuple):
    """Calls for one worker to run in turn. An error cancels all calls of the same `group`."""

    group: str
    calls: list[CallRequest]
    position: EpochPosition | None


class BatchResult(NamedTuple):
    """The pickled result and the duration of each call that ran, and why the next did not."""

    results: list[bytes]
    seconds: list[float]
    error: RemoteError | None = None
    exhausted: bool = False


class Notice(NamedTuple):
    """A broadcast that tells all tasks what they may forget, or must stop."""

    finished: FinishedCalls | None = None
    released: tuple[int, ...] = ()
    cancelled: str | None = None
    closed: bool = False


class ConnectedTask(NamedTuple):
    """A task that the scheduler hears from. Its `identity` is new each time that it connects."""

    address: str
    identity: str


class MembershipUpdate(NamedTuple):
    """The live tasks by name, or `None` if they are those of the version that the asker has."""

    version: int
    members: dict[str, ConnectedTask] | None
    workers_silent_for: float
    fell_silent: tuple[str, ...] = ()
    """With `members`: the identities of workers that were given up, and not seen to die."""


class SchedulerApi(Protocol):
    """The RPC methods of the task that hosts the scheduler."""

    async def register(self, session: str, config: SessionConfig, worker_ttl: float) -> None: ...
    async def fetch_config(self, session: str) -> SessionConfig: ...
    async def store_pickles(self, session: str, pickles: dict[int, bytes]) -> None: ...
    async def fetch_pickles(self, session: str, tokens: set[int]) -> dict[int, bytes]: ...
    async def broadcast(self, session: str, notice: Notice) -> None: ...
    async def poll_membership(self, session: str, known_version: int) -> MembershipUpdate: ...


class ServerApi(Protocol):
    """The RPC methods of a `ps` task. `attempt` tells apart the runs of a call that is retried."""

    async def open(self, session: str, config: SessionConfig) -> None: ...
    async def read(
        self, session: str, shards: list[tuple[ShardKey, Index]]
    ) -> list[np.ndarray]: ...
    async def execute(self, session: str, jobs: bytes) -> list[Any]: ...
    async def stage(self, session: str, attempt: str, changes: dict[WriteId, Change]) -> None: ...
    async def commit(
        self, session: str, attempt: str, changes: dict[WriteId, tuple[Change, list[int]]]
    ) -> None: ...
    async def exchange_staged(
        self, session: str, write: WriteId, attempt: str, number: int, heard: Messages
    ) -> Messages: ...
    async def apply_staged(
        self, session: str, write: WriteId, attempt: str, heard: Messages
    ) -> None: ...


class Request(Generic[R]):
    """A type-checked call of an RPC method, such as `Request(task, ServerApi.read, shards)`.

    The transport adds the session. It may send a request twice, so every method is idempotent.
    """

    def __init__(
        self,
        task: TaskId,
        method: Callable[Concatenate[Any, str, P], Awaitable[R]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self.task, self.method, self.args, self.kwargs = task, method.__name__, args, kwargs


class Transport(Protocol):
    def call_all(self, requests: Sequence[Request[R]]) -> list[R]:
        """Sends the requests at once, and blocks until all have been answered."""

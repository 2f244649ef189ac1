"""What the coordinator and a worker say to each other."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from replicax.parameter_server.errors import RemoteError
from replicax.parameter_server.ledger import Horizon
from replicax.parameter_server.roster import Roster

BATCH_SECONDS = 0.1
"""A worker starts no further call of a batch after this long, and hands the rest back."""

BATCH_BYTES = 8 << 20
BATCH_CALLS = 512


@dataclasses.dataclass(frozen=True)
class Terms:
    """What every task needs to know of a coordinator."""

    session: str
    roster: Roster
    patience: float
    """How long to wait for a task, in seconds."""
    python_path: list[str]
    jax_options: dict[str, Any]


class Source(NamedTuple):
    """Where in an epoch a batch of calls gets its data."""

    dataset: int
    epoch: int
    worker: int
    """Whose share it is. Another worker runs it when that one has died."""
    position: int


class Order(NamedTuple):
    """One call: its number in the ledger, its function's token and its pickled arguments."""

    number: int
    function: int
    arguments: bytes


class Batch(NamedTuple):
    """Calls for one worker to run in turn."""

    group: str
    """An error cancels the calls of the same group."""
    orders: list[Order]
    source: Source | None = None


class Report(NamedTuple):
    """The pickled result and the duration of each call that ran, and why the next did not."""

    results: list[bytes]
    seconds: list[float]
    error: RemoteError | None = None
    exhausted: bool = False


class Notice(NamedTuple):
    """What all tasks may forget, or must stop."""

    horizon: Horizon | None = None
    released: tuple[int, ...] = ()
    cancelled: str | None = None
    closed: bool = False

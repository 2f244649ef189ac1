"""Reads and writes on the servers, made at once or by the host callbacks of a compiled step."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from replicax.core.context import current
from replicax.core.mesh import ReplicaMesh
from replicax.parameter_server.servers import Servers
from replicax.parameter_server.storage.changes import Write
from replicax.parameter_server.variables.host_call import Type, host_call


@dataclasses.dataclass(eq=False)
class WriteCallback:
    """One write in a program."""

    channel: ServerChannel
    build: Callable[..., Write]
    touches: set[int]

    def __call__(self, *operands: np.ndarray) -> Sequence[Any]:
        self.channel.hold(self, list(map(np.array, operands)))  # XLA reuses its buffers.
        return ()


class ServerChannel:
    """Buffers a step's writes until it reads or ends, so that they share one request."""

    def __init__(self, servers: Servers, replicas: ReplicaMesh) -> None:
        self.servers = servers
        self.replicas = replicas
        self._lock = threading.Lock()
        self._held: list[Write] = []
        self._touched: set[int] = set()
        self._error: Exception | None = None

    def read(
        self, fetch: Callable[..., Sequence[Any]], args: Sequence[Any], types: Sequence[Type]
    ) -> list[Any]:
        """Calls `fetch(*args)` on NumPy arrays: now, or, in a trace, each time the program runs."""
        if current.trace_state is None:
            return list(fetch(*map(np.asarray, args)))

        def callback(*arrays: np.ndarray) -> Sequence[Any]:
            with self._keeping_error():
                if self._error is None:
                    self._flush()
                    return fetch(*arrays)
            batch = arrays[-1].shape[: arrays[-1].ndim - rank] if arrays else ()
            return [np.zeros(batch + shape, dtype) for shape, dtype in types]

        rank = args[-1].ndim if args else 0
        return host_call(callback, args, types)

    def write(self, build: Callable[..., Write], args: Sequence[Any], touches: set[int]) -> None:
        """Applies `build(*args)`, which changes the arrays of the owners in `touches`."""
        if current.trace_state is None:
            self.servers.write([build(*map(np.asarray, args))])
            return

        host_call(WriteCallback(self, build, touches), jax.lax.stop_gradient(list(args)), [])

    def hold(self, write: WriteCallback, operands: Sequence[np.ndarray]) -> None:
        with self._keeping_error():
            if self._error is None:
                if self._touched & write.touches:
                    self._flush()
                self._held.append(write.build(*operands))
                self._touched |= write.touches

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps one run of a program. When it ends, the program's writes have been applied."""
        with self._lock:
            try:
                yield
                if self._error is not None:
                    raise self._error
                self._flush()
            finally:
                self._held, self._touched, self._error = [], set(), None

    @contextlib.contextmanager
    def _keeping_error(self) -> Iterator[None]:
        """Keeps a callback's error, which XLA would turn into text. Later callbacks do nothing."""
        try:
            yield
        except Exception as error:
            self._error = error

    def _flush(self) -> None:
        held, self._held, self._touched = self._held, [], set()
        if held:
            self.servers.write(held)

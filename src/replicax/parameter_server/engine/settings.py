"""Where a long training job needs other settings than Dask's defaults."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import dask

MAX_LOST_WORKERS = 20
"""A call that was running on this many workers when they died is taken to be the cause."""

SEND_INTERVAL = 0.0005
"""Dask holds messages back for up to 10 ms to send them together. Ours are batches already."""

_SETTINGS = {
    "distributed.scheduler.allowed-failures": MAX_LOST_WORKERS - 1,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.work-stealing": True,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.log-length": 10,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.low-level-log-length": 100,
    "distributed.client.scheduler-info-interval": "1h",
}

_lock = threading.Lock()


@contextlib.contextmanager
def dask_settings() -> Iterator[None]:
    """For the constructors of Dask's objects only: the user's own use of Dask is left alone."""
    with _lock, dask.config.set(_SETTINGS):
        yield

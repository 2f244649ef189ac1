"""How long hosts wait for each other."""

from __future__ import annotations

import dataclasses
import math
import os

# Hosts say whom they wait for after this long, whatever the time-outs are.
NOTICE_SECONDS = 20.0
REPORT_SECONDS = 0.5
_HOSTS_AT_FULL_RATE = 256


@dataclasses.dataclass(frozen=True)
class Timeouts:
    """Seconds until the job fails because a host has not started, is silent, or is stuck."""

    startup: float = 300.0
    heartbeat: float = 20.0
    stuck: float = 600.0

    @property
    def silence(self) -> float:
        """When a silent host is named, ahead of JAX, which may abort after half the time-out."""
        return max(0.4 * self.heartbeat, 2)

    def report_stride(self, hosts: int) -> int:
        """How many times less often a large job's hosts report, and its watchdog looks."""
        return max(1, min(math.ceil(hosts / _HOSTS_AT_FULL_RATE), int(min(self.silence, 8) / 2)))

    @classmethod
    def choose(cls, **given: float | None) -> Timeouts:
        """Each from its argument, else from `REPLICAX_<NAME>_TIMEOUT`, else the default."""
        chosen = {}
        for field in dataclasses.fields(cls):
            variable = f"REPLICAX_{field.name.upper()}_TIMEOUT"
            if given.get(field.name) is not None:
                chosen[field.name] = _seconds(f"{field.name}_timeout", given[field.name])
            elif os.environ.get(variable, "").strip():
                chosen[field.name] = _seconds(variable, os.environ[variable])
        return cls(**chosen)


def whole_seconds(seconds: float) -> int:
    """For JAX, which takes an integer and overflows on a large one."""
    return math.ceil(min(seconds, 20 * 24 * 3600))


def _seconds(name: str, value: object) -> float:
    try:
        seconds = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, or inf; got {value!r}.")
    return seconds

"""Turns the ways users name devices into `jax.Device` objects."""

import collections
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax

from replicax.core import jax_compat

Device: TypeAlias = Any  # jax.Device, which type checkers cannot see.
DeviceLike: TypeAlias = Device | str

_NAME = re.compile(
    r"(?:/job:localhost)?(?:/replica:0)?(?:/task:0)?/?(?:device:)?([a-z]+)(?::(\d+))?"
)


def set_cpu_device_count(n: int) -> None:
    """Splits the CPU into several devices, to try replicas on a machine with no accelerator.

    Call it before JAX does any work.

    Args:
        n: The number of devices. Repeating the call with the same number is harmless.
    """
    if isinstance(n, bool) or not isinstance(n, int):
        raise TypeError(f"The CPU device count must be an int, such as 8, but is {n!r}.")
    if n < 1:
        raise ValueError(f"The CPU device count must be at least 1, but is {n}.")
    if not jax_compat.backend_started():
        jax.config.update("jax_num_cpu_devices", n)
    elif (count := len(jax.local_devices(backend="cpu"))) != n:
        raise RuntimeError(
            f"JAX has already started with {count} CPU device(s), so it cannot have {n}. Call "
            "`rx.set_cpu_device_count` first, before any array or strategy is made; in a "
            "notebook, restart the kernel."
        )


def device_name(device: Device) -> str:
    return f"{device.platform.upper()}:{device.id}"


def resolve_device(device: DeviceLike) -> Device:
    """The device for a name such as "CPU:0", "/gpu:1" or "/device:GPU:0" on this host."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"A device is a `jax.Device` or a name such as 'CPU:0', not {device!r}.")
    candidates = []
    if match := _NAME.fullmatch(device.strip().lower()):
        candidates = _local_devices(match[1])
        if (index := int(match[2] or 0)) < len(candidates):
            return candidates[index]
    known = candidates or jax.local_devices()
    names = ", ".join(f"{d.platform.upper()}:{i}" for i, d in enumerate(known))
    raise ValueError(
        f"Unknown device {device!r}. Use one of {names}, or make more CPU devices with "
        "`rx.set_cpu_device_count(n)` before JAX starts."
    )


def _local_devices(platform: str) -> list[Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def resolve_devices(devices: Iterable[DeviceLike] | None) -> list[Device]:
    """Distinct devices of one platform. None stands for all of this host's."""
    if devices is None:
        return jax.local_devices()
    if isinstance(devices, (str, jax.Device)) or not isinstance(devices, Iterable):
        raise TypeError(f"`devices` must be a list, such as ['CPU:0', 'CPU:1'], not {devices!r}.")
    resolved = [resolve_device(device) for device in devices]
    if not resolved:
        raise ValueError("`devices` is empty. List at least one, or pass None to use them all.")
    repeated = [device_name(d) for d, n in collections.Counter(resolved).items() if n > 1]
    if repeated:
        raise ValueError(f"`devices` repeats {', '.join(repeated)}. List each device once.")
    if len(platforms := {device.platform for device in resolved}) > 1:
        raise ValueError(
            f"`devices` mixes {' and '.join(sorted(platforms))}, but one program cannot span "
            "platforms. List devices of one kind."
        )
    return resolved

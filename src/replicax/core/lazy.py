"""Lets a package import some of its names on first use."""

import importlib
import types
from collections.abc import Callable, Mapping
from typing import Any


def attach(
    namespace: dict[str, Any], sources: Mapping[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__all__`, `__getattr__` and `__dir__`. A source is ".module[:name]"."""
    package = namespace["__name__"]

    def get(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        path, _, attribute = sources[name].partition(":")
        module = importlib.import_module(path, package)
        namespace[name] = getattr(module, attribute) if attribute else module
        return namespace[name]

    present = [
        name
        for name, value in namespace.items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    ]
    return sorted([*present, *sources]), get, lambda: sorted({*namespace, *sources})

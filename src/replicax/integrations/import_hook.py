"""A post-import hook: loads one of our modules as soon as the user has imported a library."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any


def import_with(library: str, module: str) -> None:
    """Imports `module` now if `library` is loaded, and otherwise right after it."""
    if sys.modules.get(library) is not None:
        importlib.import_module(module)
    else:
        sys.meta_path.insert(0, _PostImportFinder(library, module))


class _PostImportFinder(importlib.abc.MetaPathFinder):
    """Lets the other finders find the library, and wraps the loader that they name."""

    def __init__(self, library: str, module: str) -> None:
        self.library, self.module = library, module

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname != self.library:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(fullname, path, target)):
                if spec.loader is not None:
                    spec.loader = _PostImportLoader(spec.loader, self)
                return spec
        return None


class _PostImportLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, finder: _PostImportFinder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # The finder stays on `sys.meta_path`, which another thread may be walking.
        importlib.import_module(self._finder.module)

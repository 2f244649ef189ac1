"""Where a directory's files lie: on a file system, or in a bucket."""

import abc
import contextlib
import functools
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterable, Mapping
from typing import Any


class FileStore(abc.ABC):
    """Files by their names under one directory, with "/" between folders. Nothing is cached."""

    # Where False, a checkpoint is written in place, and its commit file completes it.
    renames_folders = False

    @abc.abstractmethod
    def folders(self) -> list[str]:
        """The folders at the top."""

    @abc.abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file at any depth of `folder`, by its name within that."""

    @abc.abstractmethod
    def read_many(self, names: Iterable[str]) -> list[bytes | None]:
        """Each file's bytes, or None for one that is missing."""

    @abc.abstractmethod
    def write_many(self, files: Mapping[str, bytes]) -> None:
        """Writes files so that they survive a power cut."""

    @abc.abstractmethod
    def delete_many(self, names: Iterable[str]) -> None:
        """Deletes files, which need not exist."""

    @abc.abstractmethod
    def kvstore(self, folder: str) -> dict[str, Any]:
        """TensorStore's spec for a folder."""

    def read(self, name: str) -> bytes | None:
        return self.read_many([name])[0]

    def is_link(self, folder: str) -> bool:
        return False

    def delete_folder(self, folder: str) -> None:
        self.delete_many(f"{folder}/{name}" for name in self.sizes(folder))

    def rename(self, old: str, new: str) -> None:
        raise NotImplementedError("Only a store with `renames_folders` can rename.")


class LocalStore(FileStore):
    """A directory on a local or mounted file system. No link is ever deleted through."""

    def __init__(self, directory: str) -> None:
        self._root = pathlib.Path(directory)

    @functools.cached_property
    def renames_folders(self) -> bool:  # type: ignore[override]
        """A mounted bucket refuses to rename a folder, or moves its files one by one."""
        if _mount_type(self._root) in ("fuse.gcsfuse", "fuse.s3fs", "fuse.rclone"):
            return False
        names = [f"0.orbax-checkpoint-tmp-{uuid.uuid4().hex[:8]}" for _ in range(2)]
        (self._root / names[0] / "probe").mkdir(parents=True)
        try:
            self.rename(*names)
        except OSError:
            return False
        finally:
            for name in names:
                shutil.rmtree(self._root / name, ignore_errors=True)
        return True

    def folders(self) -> list[str]:
        try:
            with os.scandir(self._root) as entries:
                return [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def is_link(self, folder: str) -> bool:
        return (self._root / folder).is_symlink()

    def sizes(self, folder: str) -> dict[str, int]:
        top, found = self._root / folder, {}
        for parent, _, names in os.walk(top):
            for path in (pathlib.Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[path.relative_to(top).as_posix()] = path.lstat().st_size
        return found

    def read_many(self, names: Iterable[str]) -> list[bytes | None]:
        def read(name: str) -> bytes | None:
            try:
                return (self._root / name).read_bytes()
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        return list(map(read, names))

    def write_many(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            path = self._root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for parent in {(self._root / name).parent for name in files}:
            _flush_folder(parent)

    def delete_many(self, names: Iterable[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def rename(self, old: str, new: str) -> None:
        os.rename(self._root / old, self._root / new)
        _flush_folder(self._root)

    def kvstore(self, folder: str) -> dict[str, Any]:
        return {"driver": "file", "path": f"{(self._root / folder).as_posix()}/"}


def _flush_folder(path: pathlib.Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some mounts cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _mount_type(path: pathlib.Path) -> str | None:
    import psutil

    real = path.resolve()
    mounts = [x for x in psutil.disk_partitions(all=True) if real.is_relative_to(x.mountpoint)]
    return max(reversed(mounts), key=lambda x: len(x.mountpoint)).fstype if mounts else None

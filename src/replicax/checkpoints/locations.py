"""Checks the directory that a user names, before anything is read or written."""

import os
import re
import urllib.parse

from replicax.checkpoints.stores import FileStore, LocalStore


def checked_directory(directory: object) -> str:
    """An absolute local path, or a URL of the form `s3://bucket/path` or `gs://bucket/path`."""
    path = _normalized(directory)
    if "\\" in path and os.sep != "\\":
        raise ValueError(
            f"{path!r} has a backslash, which TensorStore would read as a slash. Choose a path "
            "or a `bucket/path` without one."
        )
    return path


def _normalized(directory: object) -> str:
    path = os.fspath(directory) if isinstance(directory, (str, os.PathLike)) else None
    if not path or not isinstance(path, str):
        raise TypeError(f"`directory` must be a path, but is {directory!r:.60}.")
    if not (url := re.fullmatch(r"([a-zA-Z][\w+.:-]+):(/.*)", path, re.DOTALL)):
        return os.path.abspath(os.path.expanduser(path))
    scheme, rest = url[1].lower(), url[2]
    if scheme == "file" and (parts := urllib.parse.urlsplit(path)).netloc in ("", "localhost"):
        from urllib.request import url2pathname  # It is slow to import.

        return os.path.abspath(url2pathname(rest.removeprefix(f"//{parts.netloc}")))
    if scheme not in ("s3", "gs"):
        raise ValueError(
            f"Checkpoints cannot be kept at {path!r}. Use a local or mounted path, "
            "`s3://bucket/path` or `gs://bucket/path`."
        )
    names = rest[2:].rstrip("/").split("/")
    if not re.match(r"//[\w.-]+(/|$)", rest) or {"", ".", ".."} & set(names):
        raise ValueError(
            f"{path!r} is not of the form `{scheme}://bucket/path`. Pass the URL as a string, as "
            "`pathlib` drops one of its slashes, and with no empty, `.` or `..` part."
        )
    return f"{scheme}://{'/'.join(names)}"


def open_store(directory: str) -> FileStore:
    """The store of a `checked_directory`."""
    if not directory.startswith(("s3://", "gs://")):
        return LocalStore(directory)
    from replicax.checkpoints.buckets import GcsStore, S3Store

    return (S3Store if directory.startswith("s3") else GcsStore)(directory)

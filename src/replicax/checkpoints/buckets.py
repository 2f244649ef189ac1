"""Object stores. TensorStore moves the bytes, and each vendor's client lists the names.

TensorStore can only list every object under a prefix, which for a long run is millions.
"""

import abc
import contextlib
import importlib
import os
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorstore as ts

from replicax.checkpoints import orbax_compat
from replicax.checkpoints.agreement import cause_of
from replicax.checkpoints.stores import FileStore

# About two minutes in all. TensorStore's default would wait a quarter of an hour in silence.
_RETRIES = {"max_retries": 8, "initial_delay": "1s", "max_delay": "32s"}


class BucketStore(FileStore):
    """The objects under a URL. Whatever a client raises becomes an `OSError`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, path = url.partition("://")[2].partition("/")
        self._prefix = f"{path}/" if path else ""
        with self._as_os_error():
            self._spec = self._connect()
            self._objects = ts.KvStore.open(self._spec | {"path": self._prefix}).result()

    @abc.abstractmethod
    def _connect(self) -> dict[str, Any]:
        """Makes the client that lists, and returns TensorStore's spec for the same bucket."""

    @abc.abstractmethod
    def _list(self, prefix: str, delimiter: str) -> tuple[list[str], dict[str, int]]:
        """The folders and the objects' sizes under a prefix, by their full names."""

    def folders(self) -> list[str]:
        with self._as_os_error():
            return [name[len(self._prefix) : -1] for name in self._list(self._prefix, "/")[0]]

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = f"{self._prefix}{folder}/"
        with self._as_os_error():
            return {name[len(prefix) :]: size for name, size in self._list(prefix, "")[1].items()}

    def read_many(self, names: Iterable[str]) -> list[bytes | None]:
        results = self._results(map(self._objects.read, names))
        return [result.value if result.state == "value" else None for result in results]

    def write_many(self, files: Mapping[str, bytes]) -> None:
        self._results(self._objects.write(name, data) for name, data in files.items())

    def delete_many(self, names: Iterable[str]) -> None:
        self._results(self._objects.write(name, None) for name in names)

    def kvstore(self, folder: str) -> dict[str, Any]:
        return self._spec | {"path": f"{self._prefix}{folder}/"}

    def _results(self, futures: Iterable[Any]) -> list[Any]:
        with self._as_os_error():
            return [future.result() for future in list(futures)]

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, OSError):
            raise
        except Exception as error:
            raise OSError(
                f"{self._url} cannot be used ({cause_of(error)}). Check the bucket's name, the "
                "endpoint and the credentials."
            ) from error


class S3Store(BucketStore):
    """Amazon S3, or a compatible server that `AWS_ENDPOINT_URL` names."""

    def _connect(self) -> dict[str, Any]:
        session = _import("boto3", "s3").Session(region_name=os.environ.get("AWS_REGION"))
        self._client = session.client("s3")
        spec = {"driver": "s3", "bucket": self._bucket, "s3_request_retries": _RETRIES}
        endpoint = self._client.meta.endpoint_url
        if not (urllib.parse.urlsplit(endpoint).hostname or "").endswith(".amazonaws.com"):
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": self._client.meta.region_name}
        if getattr(session.get_credentials(), "method", None) == "env":
            spec["aws_credentials"] = {"type": "environment"}  # No other source is asked.
        return spec

    def _list(self, prefix: str, delimiter: str) -> tuple[list[str], dict[str, int]]:
        options = {"Delimiter": delimiter} if delimiter else {}
        paginator = self._client.get_paginator("list_objects_v2")
        pages = list(paginator.paginate(Bucket=self._bucket, Prefix=prefix, **options))
        return (
            [x["Prefix"] for page in pages for x in page.get("CommonPrefixes", ())],
            {x["Key"]: x["Size"] for page in pages for x in page.get("Contents", ())},
        )


class GcsStore(BucketStore):
    """Google Cloud Storage, or the emulator that `STORAGE_EMULATOR_HOST` names."""

    def _connect(self) -> dict[str, Any]:
        storage = _import("google.cloud.storage", "gcs")
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            # Google's client then asks for no credentials. TensorStore and Orbax learn the same
            # only from variables of their own, and would otherwise go to the real service.
            os.environ["TENSORSTORE_GCS_HTTP_URL"] = emulator.rstrip("/")
            os.environ["TENSORSTORE_GCS_BACKEND"] = "gcs"
            os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")
        self._client = storage.Client(project=None)
        return orbax_compat.gcs_kvstore(self._bucket) | {"gcs_request_retries": _RETRIES}

    def _list(self, prefix: str, delimiter: str) -> tuple[list[str], dict[str, int]]:
        blobs = self._client.list_blobs(self._bucket, prefix=prefix, delimiter=delimiter or None)
        sizes = {blob.name: blob.size for blob in blobs}
        return list(blobs.prefixes), sizes


def _import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Checkpoints in this bucket need {module}. Run `pip install 'replicax[{extra}]'`."
        ) from error

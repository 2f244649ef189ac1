"""`Strategy.gather` of a column that stays on the host."""

import datetime
import pathlib
from typing import Any

import numpy as np

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.host_columns import HostColumn, HostRows, StackedColumn

# Hosts exchange only JSON, and never run code that another sent. These types travel as text.
_AS_TEXT: dict[str, tuple[type, Any, Any]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
}
_SEQUENCES = {"list": list, "tuple": tuple}


def gather_column(column: HostColumn, axis: int) -> HostRows:
    """All replicas' rows in order. For a dataset function's batches, all hosts must call it."""
    if isinstance(column, StackedColumn) and arrays.checked_int(axis, "gather") == 1:
        return [gather_column(step, 0) for step in column.steps]
    if arrays.checked_int(axis, "gather") != 0:
        raise ValueError("A column of strings or other objects can only be gathered with axis=0.")
    if column.is_complete:
        return column.joined()
    if current.trace_state is not None:
        raise RuntimeError("Other hosts' strings can only be gathered outside `rx.function`.")
    message: Any
    try:
        message = [[i, _encode(rows)] for i, rows in column.rows_by_replica.items()]
    except TypeError as error:
        message = str(error)  # All hosts must raise, or the others would wait.
    hosts, rows_by_replica = column.replicas.hosts, {}
    hosts.announce("gather a column of objects")
    for answer in hosts.share("host columns", message):
        if isinstance(answer, str):
            raise TypeError(answer)
        rows_by_replica.update({replica: _decode(rows) for replica, rows in answer})
    return HostColumn(column.replicas, rows_by_replica).joined()


def _encode(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.names is None:
        if value.dtype.kind in "OT":
            return {"objects": [_encode(x) for x in value.flat], "shape": value.shape}
        return {"array": value.tobytes().hex(), "dtype": value.dtype.str, "shape": value.shape}
    if value is None or type(value) in (str, bool, int, float):
        return value
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: [_encode(item) for item in value]}
    if type(value) is dict:
        return {"dict": _encode(list(value.items()))}
    for name, (cls, to_text, _) in _AS_TEXT.items():
        if type(value) is cls or (name == "path" and isinstance(value, cls)):
            return {name: to_text(value)}
    raise TypeError(
        f"A {type(value).__name__} cannot be gathered from another host, since hosts never "
        "unpickle each other's data. Convert it to strings, or use `strategy.local_results`."
    )


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    name, content = next(iter(value.items()))
    if name == "objects":
        return np.fromiter(map(_decode, content), object, len(content)).reshape(value["shape"])
    if name == "array":
        return np.ndarray(value["shape"], value["dtype"], bytearray.fromhex(content))[()]
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(_decode, content))
    return dict(_decode(content)) if name == "dict" else _AS_TEXT[name][2](content)

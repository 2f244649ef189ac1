"""Turns a source's state into plain JSON data and back, with no pickling."""

import base64
from typing import Any

import jax
import numpy as np

_TAG = "__replicax__"


def to_plain(value: Any) -> Any:
    """Tags what JSON would refuse or change. Objects of unknown types stay as they are."""
    if isinstance(value, dict):
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: to_plain(item) for key, item in value.items()}
        return {_TAG: "dict", "value": [[to_plain(k), to_plain(v)] for k, v in value.items()]}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    if isinstance(value, tuple):
        return {_TAG: "tuple", "value": [to_plain(item) for item in value]}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    is_array = isinstance(value, (np.ndarray, np.generic, jax.Array))
    if is_array and isinstance(value.dtype, np.dtype) and value.dtype.kind in "biufU":
        form = {"dtype": value.dtype.str, "shape": list(value.shape)}
        return {_TAG: "array", "value": value.tolist(), **form}
    return value


def from_plain(value: Any) -> Any:
    """Undoes `to_plain`."""
    if isinstance(value, list):
        return [from_plain(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "dict":
            return dict(from_plain(value["value"]))
        case "tuple":
            return tuple(from_plain(value["value"]))
        case "bytes":
            return base64.b64decode(value["value"])
        case "array":
            return np.array(value["value"], value["dtype"]).reshape(value["shape"])[()]
    return {key: from_plain(item) for key, item in value.items()}

"""Sorts the leaves of a batch into arrays, columns that stay on the host, and single values."""

import dataclasses
import datetime
import enum
import numbers
import pathlib
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from replicax.core import arrays
from replicax.core.arrays import Shape
from replicax.core.key_bits import to_bits

# Any other object may hold rows of its own, so it must not go whole to every replica.
_SETTING_TYPES = (
    *(bool, str, bytes, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64),
)


@dataclasses.dataclass(frozen=True)
class HostType:
    """Stands for the dtype of a leaf that is no array. That of a flag or name holds its value."""

    name: str


HOST_COLUMN = HostType("object")
LeafType: TypeAlias = tuple[Shape, Any]


def type_of(leaf: Any) -> LeafType:
    """The shape and dtype of a result of `own_copy`."""
    if isinstance(leaf, _SETTING_TYPES):
        return (), HostType(repr(leaf))
    if type(leaf) in (int, float, complex):
        return (), jax.dtypes.canonicalize_dtype(type(leaf))
    if isinstance(leaf, list) or (isinstance(leaf, np.ndarray) and not _holds_numbers(leaf)):
        return (len(leaf),), HOST_COLUMN
    return leaf.shape, leaf.dtype


def is_single_value(leaf: Any) -> bool:
    """True for what a global batch hands whole to every replica."""
    is_number = type(leaf) in (int, float, complex) or isinstance(leaf, np.generic)
    return (
        is_number
        or isinstance(leaf, _SETTING_TYPES)
        or (type(leaf) is np.ndarray and not leaf.ndim)
    )


def _holds_numbers(array: np.ndarray | np.generic) -> bool:
    return arrays.is_number_dtype(array.dtype)


def is_row_list(node: object) -> bool:
    """True for a list or tuple that is one leaf, with an entry for each row."""
    if not isinstance(node, (list, tuple)) or type(node) not in (list, tuple) or not node:
        return False
    if _is_number_rows(node):
        return True
    items = [item for item in node if item is not None]
    if all(type(item) is str for item in items):
        return bool(items)
    if any(_has_rows(item) or _is_number_rows(item) for item in items):
        return False
    forms = {frozenset(item) if isinstance(item, Mapping) else type(item) for item in items}
    if len(forms) > 1 and (type(node) is tuple or any(map(_is_nested, items))):
        return False
    inside = [x for item in items for x in _contents(item)]
    if any(map(_has_rows, inside)):
        return False
    has_objects = not all(_is_scalar(x) or _is_number_rows(x) for x in inside)
    if type(node) is tuple:  # A tuple of lists holds several columns.
        return has_objects and not forms & {list, tuple}
    return has_objects or not any(map(_is_number_rows, inside))


def _is_number_rows(node: object) -> bool:
    """True for nested lists with at least one number, and nothing else. They may be ragged."""
    return (
        type(node) is list
        and all(_is_scalar(item) or _is_number_rows(item) or _is_empty(item) for item in node)
        and not all(map(_is_empty, node))
    )


def _is_empty(node: object) -> bool:
    return type(node) is list and not node


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.generic):
        return _holds_numbers(value)
    return isinstance(value, arrays.NUMBER_TYPES) or getattr(value, "shape", None) == ()


def _has_rows(value: Any) -> bool:
    return type(value) is not str and hasattr(value, "__array__") and bool(np.shape(value))


def _is_nested(value: object) -> bool:
    return isinstance(value, (list, tuple, Mapping))


def _contents(value: Any) -> list[Any]:
    """The leaves inside `value`, also in containers that JAX does not open."""
    found = []
    for leaf in jax.tree.leaves(value, _is_number_rows):
        if isinstance(leaf, Mapping):
            found += _contents(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf):
            found += _contents([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])
        else:
            found.append(leaf)
    return found


def own_copy(leaf: Any, what: str) -> Any:
    """The leaf in a form that its source cannot change. `what` names it in errors."""
    if isinstance(leaf, jax.Array):
        return _own_jax_array(leaf, what)
    if isinstance(leaf, (np.bool_, np.str_, np.bytes_)):
        return leaf.item()
    if isinstance(leaf, _SETTING_TYPES):
        return leaf
    if type(leaf) in (int, float, complex):
        arrays.as_array(leaf, what)
        return leaf
    if isinstance(leaf, (list, tuple)) and not _is_number_rows(leaf):
        return list(leaf)
    if hasattr(leaf, "detach"):  # PyTorch, whose bfloat16 NumPy cannot read.
        leaf = leaf.detach().cpu()
        if str(leaf.dtype).endswith("bfloat16"):
            return leaf.float().numpy().astype(jnp.bfloat16)
    arrays.require_no_gaps(leaf, what)
    if hasattr(leaf, "__array__") and not _holds_numbers(array := np.asarray(leaf)):
        if array.ndim:
            return array.copy()
        if isinstance(array[()], _SETTING_TYPES):
            return own_copy(array[()], what)
    if type(leaf) is list and len({len(row) if type(row) is list else -1 for row in leaf}) > 1:
        raise ValueError(
            f"{what} is not a rectangular array: its rows have different lengths. Pad them to one "
            "length and add a mask, or keep them on the host with `np.fromiter(rows, object)`."
        )
    return np.array(arrays.as_array(leaf, what))


def _own_jax_array(leaf: jax.Array, what: str) -> np.ndarray | jax.Array:
    if not leaf.is_fully_addressable:
        raise ValueError(f"{what} is spread over several hosts. Yield this host's own arrays.")
    devices = leaf.devices()
    on_one_accelerator = len(devices) == 1 and next(iter(devices)).platform != "cpu"
    if on_one_accelerator or arrays.is_key(leaf.dtype):
        # Work on several devices from this thread could overtake a step's collectives.
        return jax.device_put(leaf, min(devices, key=lambda device: device.id))
    return np.array(leaf)


def checksum(leaf: Any, dtype: Any, start: int) -> int:
    """Continues the CRC `start` over the leaf's contents, alike in any process."""
    if dtype is HOST_COLUMN:
        # The `repr` of any other object may hold its address.
        known = [x for x in leaf if isinstance(x, (*_SETTING_TYPES, numbers.Number))]
        return zlib.crc32(repr(known).encode(errors="replace"), start)
    if isinstance(dtype, HostType):
        return zlib.crc32(dtype.name.encode(errors="replace"), start)
    bits = leaf if isinstance(leaf, arrays.NUMBER_TYPES) else to_bits(leaf)
    return zlib.crc32(np.asarray(bits).tobytes(), start)

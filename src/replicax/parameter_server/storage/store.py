"""The arrays that one parameter server holds for one coordinator."""

from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

Index = np.ndarray | slice | EllipsisType | tuple[slice | EllipsisType, ...] | None
"""A NumPy index into a shard. `None` selects all of it."""


class NoValueError(RuntimeError):
    def __str__(self) -> str:
        return (
            "A Variable was made from shapes alone and has no value yet. Assign one, or restore it "
            "from a checkpoint."
        )


class ShardKey(NamedTuple):
    """Names one shard. `owner` is the token of the Variable or Optimizer that it belongs to."""

    owner: int
    leaf: int
    shard: int


class ShardStore:
    """Shards as NumPy arrays. One thread makes every call, so each is atomic.

    Shards are copy-on-write. A read returns the array itself, which the network may still be
    sending when a write comes, so the read marks it read-only and the write then copies it.
    """

    def __init__(self) -> None:
        self._arrays: dict[int, dict[ShardKey, np.ndarray]] = {}
        self.attachments: dict[int, Any] = {}
        """What else an owner keeps here, such as an optimizer's compiled update."""

    def peek(self, key: ShardKey) -> np.ndarray:
        """The shard itself, for a use that ends before the next write."""
        try:
            return self._arrays[key.owner][key]
        except KeyError:
            raise NoValueError from None

    def read(self, key: ShardKey, index: Index = None) -> np.ndarray:
        """The shard, or the part that a NumPy index selects, as it is now and will stay."""
        array = self.peek(key)
        if index is None:
            array.flags.writeable = False
            return array
        part = array[index]
        return np.array(part) if np.may_share_memory(part, array) else np.asarray(part)

    def put(self, key: ShardKey, array: np.ndarray) -> None:
        self._arrays.setdefault(key.owner, {})[key] = np.require(array, requirements=["C", "A"])

    def put_part(self, key: ShardKey, index: Index, values: np.ndarray) -> None:
        array = self.peek(key)
        if not array.flags.writeable:
            array = np.array(array)
            self.put(key, array)
        array[index] = values

    def combine(self, key: ShardKey, operand: np.ndarray, operation: np.ufunc) -> None:
        array = self.peek(key)
        with np.errstate(all="ignore"):
            out = array if array.flags.writeable else np.empty_like(array)
            self.put(key, operation(array, operand, out=out))

    def snapshot(self, owner: int, original: int) -> None:
        """Gives `owner` the shards that `original` has now. One is copied only if it changes."""
        if original not in self._arrays:
            raise NoValueError
        for key in self._arrays[original]:
            self.put(key._replace(owner=owner), self.read(key))

    def allocate(self, key: ShardKey, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.put(key, np.zeros(shape, dtype))

    def adopt(self, owner: int, donor: int) -> None:
        """Makes the shards that were uploaded under `donor` those of `owner`."""
        for key, array in self._arrays.pop(donor, {}).items():
            self.put(key._replace(owner=owner), array)

    def release(self, *owners: int) -> None:
        for owner in owners:
            self._arrays.pop(owner, None)
            self.attachments.pop(owner, None)

    def sizes(self) -> dict[ShardKey, int]:
        """The number of elements in each shard."""
        return {key: a.size for arrays in self._arrays.values() for key, a in arrays.items()}

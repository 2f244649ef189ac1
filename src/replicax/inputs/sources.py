"""Reads a user's iterable batch by batch, and finds a saved position in it again."""

import collections
import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.tree_util import PyTreeDef

from replicax.core.context import warn
from replicax.inputs.batches import HostBatch, LeafTypes, structure_error
from replicax.inputs.containers import is_data_frame
from replicax.inputs.plain import from_plain, to_plain

_END: Any = object()
_MOST_CHECKED_TYPES = 1024


class DataSource:
    """An iterable of batches: global ones that are split by rows, or ones that are dealt whole.

    With `drop_remainder`, those shorter than the first are left out.
    """

    def __init__(self, iterable: Any, what: str, is_split: bool, drop_remainder: bool) -> None:
        is_iterable = hasattr(type(iterable), "__iter__") or hasattr(type(iterable), "__getitem__")
        if (
            not is_iterable
            or isinstance(iterable, (Mapping, str, bytes))
            or is_data_frame(iterable)
        ):
            fix = "Put a single batch in a list."
            if callable(iterable):
                fix = "Call it, or pass it to `distribute_datasets_from_function`."
            raise TypeError(
                f"{what} must be an iterable of batches, but is a {type(iterable).__name__}. {fix}"
            )
        self.iterable, self.is_split, self.drop_remainder = iterable, is_split, drop_remainder
        self.is_one_shot = isinstance(iterable, Iterator) and iter(iterable) is iterable
        self.is_used = (
            inspect.isgenerator(iterable) and inspect.getgeneratorstate(iterable) == "GEN_CLOSED"
        )

    def require_unused(self) -> None:
        if self.is_one_shot and self.is_used:
            raise RuntimeError(
                f"The dataset is a {type(self.iterable).__name__}, which can be iterated only "
                "once, and has been. Distribute a new generator for each epoch, or pass what can "
                "be iterated again: a list, or an object with `__iter__`."
            )

    def length(self) -> int | None:
        """The number of batches, if that can be known without reading them all."""
        source = self.iterable
        try:
            count = len(source)
        except (TypeError, NotImplementedError):
            return None
        if not self.drop_remainder or count < 2:
            return count
        if isinstance(source, Sequence):
            rows = [HostBatch(item, n).require_same_rows() for n, item in enumerate(source, 1)]
            return sum(each >= rows[0] for each in rows)
        return count if hasattr(source, "shape") else None


class SourceReader:
    """One pass over a DataSource. One thread at a time reads it."""

    def __init__(self, source: DataSource, iterator: Any = None) -> None:
        if iterator is None:
            source.require_unused()
        self._source = source
        self._iterator = iter(source.iterable) if iterator is None else iterator
        self._has_state = all(hasattr(self._iterator, name) for name in ("get_state", "set_state"))
        self._count = 0
        self._has_begun = iterator is not None
        self._has_ended = False
        self._full_rows: int | None = None
        self._tree: PyTreeDef = None
        self._checked: set[LeafTypes] = set()
        self._start = self._position(0, self._source_state(), None)
        self.returned: collections.deque[HostBatch] = collections.deque()  # Read but never used.

    def read(self) -> HostBatch | None:
        """The next batch, or None at the end."""
        if self.returned:
            return self.returned.popleft()
        if not self._has_begun:
            self._begin()
        while not self._has_ended and (item := next(self._iterator, _END)) is not _END:
            self._count += 1
            batch = HostBatch(item, self._count, self._source_state() if self._has_state else None)
            if batch.types not in self._checked or batch.tree != self._tree:
                self._check(batch)
            if not self._source.drop_remainder or (batch.rows or 0) >= (self._full_rows or 0):
                return batch
        self._has_ended = True
        return None

    def peek(self) -> HostBatch | None:
        """The next batch, which `read` will then give too."""
        if batch := self.read():
            self.returned.appendleft(batch)
        return batch

    def _begin(self) -> None:
        if not self._has_begun:
            self._source.require_unused()
            self._source.is_used = self._has_begun = True

    def _source_state(self) -> Any:
        return copy.deepcopy(self._iterator.get_state()) if self._has_state else None

    def _check(self, batch: HostBatch) -> None:
        if self._tree is not None and batch.tree != self._tree:
            subject = f"Batch {batch.number} of the dataset"
            raise structure_error(subject, batch.tree, "those before it", self._tree)
        batch.require_leaves()
        if self._source.is_split:
            batch.require_same_rows()
            if self._tree is None:
                batch.require_no_rows_in_tuple()
                batch.warn_of_row_lists()
        self._tree = batch.tree
        self._full_rows = self._full_rows or batch.rows
        if len(self._checked) >= _MOST_CHECKED_TYPES:
            self._checked.clear()
        self._checked.add(batch.types)

    def position_after(self, batch: HostBatch | None) -> dict[str, Any]:
        """Plain data for the position after `batch`, or with None, for where this pass began."""
        if batch is None:
            return copy.deepcopy(self._start)
        checksum = None if self._has_state else batch.checksum()
        return self._position(batch.number, batch.source_state, checksum)

    def _position(self, count: int, source_state: Any, checksum: int | None) -> dict[str, Any]:
        position: dict[str, Any] = {"batches": count, "full_rows": self._full_rows}
        if self._has_state:
            return position | {"source_state": to_plain(source_state)}
        return position | {"checksum": checksum}

    def moved_to(
        self, position: Mapping[str, Any], used: int, mismatch: str | None
    ) -> "SourceReader":
        """A reader that goes on from `position`. This one has given the user `used` batches.

        `mismatch` is a message, given if the state was taken with another replica count. It is
        raised unless a checksum shows that the source yields the same batches as it did then.
        """
        source, count = self._source, position["batches"]
        # A second `iter` would be the second epoch of a source that shuffles anew for each.
        keeps_iterator = source.is_one_shot or not self._has_begun
        moved = SourceReader(source, self._iterator if keeps_iterator else None)
        if moved._has_state and "source_state" in position:
            if mismatch and count:
                raise ValueError(mismatch)
            self._begin()
            moved._iterator.set_state(from_plain(position["source_state"]))
        else:
            if source.is_one_shot:
                if count < used:
                    raise ValueError(
                        f"The state is from after batch {count}, but this iterator has passed "
                        f"batch {used}, and a {type(source.iterable).__name__} cannot go back. "
                        "Set the state on an iterator over a new one."
                    )
                self._begin()
                moved._count = self._count
                moved.returned.extend(batch for batch in self.returned if batch.number > count)
            try:
                moved._skip_to(count, position.get("checksum"), mismatch)
            except BaseException:
                if source.is_one_shot:
                    self._count = moved._count
                elif keeps_iterator:
                    self._iterator = iter(source.iterable)
                raise
        if not moved.returned:
            moved._count = count
        moved._has_begun = True
        moved._full_rows, moved._start = position["full_rows"], copy.deepcopy(dict(position))
        return moved

    def _skip_to(self, count: int, checksum: int | None, mismatch: str | None) -> None:
        last = _END
        for item in itertools.islice(self._iterator, max(count - self._count, 0)):
            last, self._count = item, self._count + 1
        if self._count < count:
            raise ValueError(
                mismatch
                or f"The state is from after batch {count}, but the dataset has only "
                f"{self._count} batches. Use the dataset that the state was taken from."
            )
        if last is not _END and checksum not in (None, HostBatch(last, count).checksum()):
            if mismatch:
                raise ValueError(mismatch)
            warn(
                f"The iterator skipped ahead to batch {count}, which is not the batch that it "
                "was when the state was taken, so rows may repeat or go missing in this epoch. "
                "Seed the shuffle, or use a source with a state of its own, such as Grain."
            )

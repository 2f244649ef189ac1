"""What `experimental_make_numpy_dataset` returns."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from replicax.core import arrays


class NumpyDataset(Iterable[Any]):
    """The rows of some arrays, with the two `tf.data` methods that training loops need."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    @classmethod
    def of_rows(cls, tree: Any) -> "NumpyDataset":
        leaves, treedef = jax.tree.flatten(tree, arrays.is_number_list)
        columns = [np.asarray(leaf) for leaf in leaves]
        if len({x.shape[:1] for x in columns}) != 1 or not columns[0].ndim:
            raise ValueError(
                f"The arrays have the shapes {[x.shape for x in columns]}, but a dataset needs the "
                "same number of rows in each. Give arrays with one leading axis in common."
            )
        return cls(lambda: map(treedef.unflatten, zip(*columns)))

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "NumpyDataset":
        """Stacks each run of `batch_size` items."""
        if batch_size < 1:
            raise ValueError(f"`batch_size` must be at least 1, but is {batch_size}.")

        def batches() -> Iterator[Any]:
            items = iter(self)
            while taken := list(itertools.islice(items, batch_size)):
                if len(taken) == batch_size or not drop_remainder:
                    yield jax.tree.map(lambda *rows: np.stack(rows), *taken)

        return NumpyDataset(batches)

    def repeat(self, count: int | None = None) -> "NumpyDataset":
        """The items `count` times over; by default for ever."""

        def passes() -> Iterator[Any]:
            is_empty = next(iter(self), None) is None
            for _ in itertools.count() if count is None or count < 0 else range(count):
                if is_empty:
                    return
                yield from self

        return NumpyDataset(passes)

"""The arrays of one checkpoint: an Orbax pytree, which hosts fill and read region by region.

Orbax's own array handler takes only evenly sharded `jax.Array`s. Ours may be padded, or lie on
parameter servers, so Orbax writes the tree, and TensorStore, its storage layer, the arrays.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from replicax.checkpoints import orbax_compat
from replicax.checkpoints.array_groups import ArrayPath, array_name
from replicax.variables.snapshots import region_lengths
from replicax.variables.storage import Region, SavedArray

_CHUNK_BYTES = 16 << 20
_BYTES_IN_FLIGHT = 64 << 20
_REQUESTS_IN_FLIGHT = 64
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def _chunk_shape(array: SavedArray) -> list[int]:
    """The shape of one file. No file spans two regions, so no two hosts write to the same one."""
    chunk = [max(length, 1) for length in array.region_shape]

    def shorter(axis: int) -> int:
        length = chunk[axis]
        if array.region_shape[axis] >= array.shape[axis]:
            return -(-length // 2)
        return next((length // n for n in range(2, 128) if length % n == 0), length)

    while math.prod(chunk) * array.dtype.itemsize > _CHUNK_BYTES:
        axes = [axis for axis, length in enumerate(chunk) if shorter(axis) < length]
        if not axes:
            break
        longest = max(axes, key=chunk.__getitem__)
        chunk[longest] = shorter(longest)
    return chunk


def _chunks(region: Region, chunk: Sequence[int]) -> Iterator[Region]:
    """The parts of a region that are one file each, counted from the region's start."""
    return itertools.product(
        *(
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(region_lengths(region), chunk)
        )
    )


def _results(requests: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    """The results of futures, given with their bytes. It draws only a few ahead."""
    pending: collections.deque[tuple[int, Any]] = collections.deque()
    try:
        for request in requests:
            pending.append(request)
            while (
                len(pending) > _REQUESTS_IN_FLIGHT
                or sum(size for size, _ in pending) >= _BYTES_IN_FLIGHT
            ):
                yield pending.popleft()[1].result()
        while pending:
            yield pending.popleft()[1].result()
    finally:
        for _, future in pending:  # No write may land after the caller has cleaned up.
            future.exception()


class ArrayFiles:
    """The pytree in the folder `path`."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._context = ts.Context()

    def write_tree(self, paths: Iterable[ArrayPath], names: Iterable[str]) -> None:
        """Writes the pytree's structure. An item among `names` that has no arrays is None."""
        tree = dict.fromkeys(names) | _nested({path: orbax_compat.ArrayLeaf() for path in paths})
        self._path.mkdir()
        orbax_compat.write_structure(self._path, tree)

    def create(self, arrays: Mapping[ArrayPath, SavedArray]) -> None:
        """Makes each array, with no values yet."""

        def request(path: ArrayPath, array: SavedArray) -> tuple[int, Any]:
            grid = {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}}
            metadata = {"shape": array.shape, "chunk_grid": grid, "codecs": _CODECS}
            return 0, self._open(array_name(path), metadata, dtype=array.dtype, create=True)

        list(_results(itertools.starmap(request, arrays.items())))

    def write(self, arrays: Mapping[ArrayPath, SavedArray]) -> None:
        """Writes this host's regions."""
        stores = self.open(map(array_name, arrays))

        def requests() -> Iterator[tuple[int, Any]]:
            for store, array in zip(stores, arrays.values()):
                chunk = _chunk_shape(array)
                for region in array.regions():
                    values, target = array.read(region), store[region].translate_to[0]
                    for part in _chunks(region, chunk):
                        data = np.asarray(values[part])
                        yield data.nbytes, target[part].write(data).commit

        list(_results(requests()))

    def open(self, names: Iterable[str]) -> list[ts.TensorStore]:
        return list(_results((0, self._open(name, open=True)) for name in names))

    def _open(self, name: str, metadata: Any = None, **mode: Any) -> Any:
        spec = orbax_compat.array_spec(self._path, name)
        spec |= {"metadata": metadata} if metadata else {}
        return ts.open(spec, context=self._context, **mode)


def read_regions(
    stores: Sequence[ts.TensorStore], wanted: Iterable[tuple[int, Region]]
) -> Iterator[np.ndarray]:
    """The values of each region, which is given with the number of its store."""
    views = (stores[number][region] for number, region in wanted)
    return _results((view.size * view.dtype.numpy_dtype.itemsize, view.read()) for view in views)


def _nested(leaves: Mapping[ArrayPath, Any]) -> Any:
    """Dicts and lists with each leaf at its path."""
    if () in leaves:
        return leaves[()]
    children: dict[Any, dict[ArrayPath, Any]] = collections.defaultdict(dict)
    for (key, *rest), leaf in leaves.items():
        children[key][tuple(rest)] = leaf
    if children and all(isinstance(key, int) for key in children):
        return [_nested(children[i]) if i in children else None for i in range(max(children) + 1)]
    return {key: _nested(child) for key, child in children.items()}

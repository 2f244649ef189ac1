"""The arrays of one checkpoint: an Orbax pytree, which hosts fill and read region by region.

Orbax's own array handler takes only evenly sharded `jax.Array`s. Ours may be padded, or lie on
parameter servers, so Orbax writes the tree, and TensorStore, its storage layer, the arrays.
"""

import collections
import functools
import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from replicax.checkpoints import orbax_compat
from replicax.checkpoints.array_groups import ArrayPath
from replicax.checkpoints.stores import FileStore
from replicax.core.arrays import Shape
from replicax.variables.snapshots import region_lengths
from replicax.variables.storage import ReadRegions, Region, SavedArray

REPLICAS = "replicas"  # Beside the pytree: each replica's own value of sync-on-read Variables.

_CHUNK_BYTES = 16 << 20
_BYTES_IN_FLIGHT = 64 << 20
_REQUESTS_IN_FLIGHT = 64
_ALIGNMENT = 64  # JAX takes a host array that starts at such an address without a copy on CPU.
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_CRC_BYTES = 4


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


def _chunks(region: Region, chunk: Sequence[int], shape: Shape) -> Iterator[Region]:
    """The whole chunks that overlap a region."""
    return itertools.product(
        *(
            [slice(i, min(i + step, end)) for i in range(at.start // step * step, at.stop, step)]
            * (at.start < at.stop)
            for at, step, end in zip(region, chunk, shape)
        )
    )


def _file_of(name: str, part: Region, chunk: Sequence[int]) -> str:
    return "/".join([name, "c", *(str(at.start // step) for at, step in zip(part, chunk))])


def _within(inner: Region, outer: Region) -> tuple[Any, ...]:
    """The index of the overlap of two regions, in an array that holds `outer`."""
    ends = ((max(a.start, b.start), min(a.stop, b.stop), b.start) for a, b in zip(inner, outer))
    return (*(slice(start - origin, stop - origin) for start, stop, origin in ends), ...)


def _checksum(values: np.ndarray) -> int:
    if values.dtype.name.startswith(("int2", "int4", "float4")):
        values = values.astype(np.float32)  # The unused bits of each byte are not stored.
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def chunk_sizes(arrays: Mapping[str, SavedArray]) -> dict[str, int]:
    """The size of every file of values that these arrays have once all hosts have written."""
    sizes = {}
    for name, array in arrays.items():
        chunk, whole = _chunk_shape(array), tuple(slice(0, n) for n in array.shape)
        for part in _chunks(whole, chunk, array.shape):
            sizes[_file_of(name, part, chunk)] = (
                math.prod(chunk) * array.dtype.itemsize + _CRC_BYTES
            )
    return sizes


def _results(requests: Iterable[tuple[int, Any]], limit: int = _BYTES_IN_FLIGHT) -> Iterator[Any]:
    """The results of futures, given with their bytes. It draws only a few ahead."""
    pending: collections.deque[tuple[int, Any]] = collections.deque()
    try:
        for request in requests:
            pending.append(request)
            while len(pending) > _REQUESTS_IN_FLIGHT or sum(size for size, _ in pending) >= limit:
                yield pending.popleft()[1].result()
        while pending:
            yield pending.popleft()[1].result()
    finally:
        for _, future in pending:  # No write may land after the caller has cleaned up.
            future.exception()


class ArrayFiles:
    """The Zarr arrays of the checkpoint in `folder`, by their names within it."""

    def __init__(self, store: FileStore, folder: str) -> None:
        self._store, self._folder = store, folder
        self._context = ts.Context()

    def create(self, arrays: Mapping[str, SavedArray]) -> None:
        """Makes each array, with no values yet."""

        def request(name: str, array: SavedArray) -> tuple[int, Any]:
            grid = {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}}
            metadata = {"shape": array.shape, "chunk_grid": grid, "codecs": _CODECS}
            return 0, self._open(name, metadata, dtype=array.dtype, create=True)

        list(_results(itertools.starmap(request, arrays.items())))

    def write(self, arrays: Mapping[str, SavedArray]) -> dict[str, int]:
        """Writes this host's regions, and returns the checksum of each file's values."""
        stores, checksums = self._open_all(arrays), {}

        def requests() -> Iterator[tuple[int, Any]]:
            for store, (name, array) in zip(stores, arrays.items()):
                chunk = _chunk_shape(array)
                for region in array.regions():
                    values = array.read(region)
                    for part in _chunks(region, chunk, array.shape):
                        data = values[_within(part, region)]
                        checksums[_file_of(name, part, chunk)] = _checksum(data)
                        yield data.nbytes, store[part].write(data).commit

        list(_results(requests()))
        return checksums

    def reader(
        self,
        names: Mapping[int, str],
        types: Mapping[int, tuple[Shape, np.dtype]],
        converted: Collection[int],
        checksums: Mapping[str, int] | None,
    ) -> ReadRegions:
        """Reads arrays, by number, as these types. Only the `converted` may differ in dtype."""
        stores = dict(zip(names, self._open_all(names.values())))
        for i, (shape, dtype) in types.items():
            has_dtype = i in converted or stores[i].dtype.numpy_dtype == dtype
            if stores[i].shape != shape or not has_dtype:
                raise ValueError(f"{names[i]} has another shape or dtype")
        largest = max(math.prod(shape) * dtype.itemsize for shape, dtype in types.values())
        # A chunk in flight is in memory twice, and all together must stay below the largest array.
        limit = min(max(largest // 8, 1 << 20), _BYTES_IN_FLIGHT)
        grids: dict[int, Any] = {
            i: x.chunk_layout.read_chunk.shape or () for i, x in stores.items()
        }

        def read(wanted: Iterable[tuple[int, Region]]) -> Iterator[np.ndarray]:
            plan = [(i, at, list(_chunks(at, grids[i], types[i][0]))) for i, at in wanted]
            views = (stores[i][part] for i, _, parts in plan for part in parts)
            requests = ((x.size * x.dtype.numpy_dtype.itemsize, x.read()) for x in views)
            results = _results(requests, limit)
            for i, region, parts in plan:
                values = _aligned_empty(region_lengths(region), types[i][1])
                for part in parts:
                    data, file = next(results), _file_of(names[i], part, grids[i])
                    # A file's own CRC would pass a whole file that is in another's place.
                    if checksums is not None and _checksum(data) != checksums.get(file):
                        raise ValueError(f"{file} holds other values than were saved")
                    data = _converted(data[_within(region, part)], values.dtype, names[i])
                    values[_within(part, region)] = data
                    del data
                yield values

        return read

    def _open_all(self, names: Iterable[str]) -> list[ts.TensorStore]:
        return list(_results((0, self._open(name, open=True)) for name in names))

    def _open(self, name: str, metadata: Any = None, **mode: Any) -> Any:
        spec = orbax_compat.array_spec(self._store.kvstore(f"{self._folder}/{name}"))
        spec |= {"metadata": metadata} if metadata else {}
        return ts.open(spec, context=self._context, **mode)


def _aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _converted(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if jnp.issubdtype(dtype, jnp.floating):
            # Not every narrow float converts to every other directly.
            wide = values.astype(np.float32) if values.dtype.itemsize < 4 else values
            result = wide.astype(dtype)
            is_lost = np.isfinite(wide) & ~np.isfinite(result)
        else:
            result = values.astype(dtype)
            is_lost = result != values
    if is_lost.any():
        raise OverflowError(f"{name.partition('/')[2]} has values that {dtype} cannot hold.")
    return result


def tree_structure(paths: Iterable[ArrayPath], items: Iterable[str]) -> bytes:
    """Orbax's description of the pytree. An item that has no arrays is None."""
    return _tree_structure(tuple(paths), tuple(items))


@functools.lru_cache(maxsize=4)
def _tree_structure(paths: tuple[ArrayPath, ...], items: tuple[str, ...]) -> bytes:
    tree = dict.fromkeys(items) | _nested({path: orbax_compat.ArrayLeaf() for path in paths})
    return orbax_compat.tree_file(tree)


def _nested(leaves: Mapping[ArrayPath, Any]) -> Any:
    """Dicts and lists with each leaf at its path."""
    if () in leaves:
        return leaves[()]
    children: dict[Any, dict[ArrayPath, Any]] = collections.defaultdict(dict)
    for (key, *rest), leaf in leaves.items():
        children[key][tuple(rest)] = leaf
    if children and all(isinstance(key, int) for key in children):
        return [_nested(children[i]) if i in children else None for i in range(max(children) + 1)]
    return {str(key): _nested(child) for key, child in children.items()}

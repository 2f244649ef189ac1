"""Partitioners: from an array's shape and dtype to its shard counts, or from its path to a spec."""

import abc
import collections
import dataclasses
import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from replicax.core import arrays
from replicax.core.context import current
from replicax.core.counts import require_count
from replicax.core.mesh import axis_names_in


class Partitioner(Protocol):
    """Gives an array's shard count on each axis, such as [4, 1]. A plain function will do."""

    def __call__(self, shape: Sequence[int], dtype: DTypeLike, axis: int = 0) -> list[int]: ...


class PathPartitioner(abc.ABC):
    """Chooses by an array's place in its pytree, and can name any axis of the mesh."""

    @abc.abstractmethod
    def choose(
        self, path: str, shape: arrays.Shape, dtype: DTypeLike
    ) -> PartitionSpec | Partitioner | None:
        """The spec of the array at a path such as "layers/0/kernel", or who else decides."""

    def _report_unused(self) -> None:  # noqa: B027
        """Warns of any part of itself that no array has needed so far."""


class ChosenSpec(NamedTuple):
    """What a `PathPartitioner` has chosen for the array at a path."""

    spec: PartitionSpec
    path: str


AnyPartitioner: TypeAlias = Partitioner | PathPartitioner
# What decides the layout of one array.
Choice: TypeAlias = Partitioner | ChosenSpec | None


def _require_positive(**values: int | None) -> None:
    for name, value in values.items():
        require_count(name, value)


def _counts(shape: Sequence[int], axis: int, count: int, limit: int | None = None) -> list[int]:
    axis = arrays.checked_axis(axis, shape, "partitioner")
    count = max(1, min(count, shape[axis], limit or count))
    return list(arrays.with_length([1] * len(shape), axis, int(count)))


def _num_bytes(shape: Sequence[int], dtype: DTypeLike, bytes_per_string: int) -> int:
    dtype = arrays.as_dtype(dtype)
    is_string = getattr(dtype, "kind", None) in ("O", "S", "U")
    return math.prod(shape) * (bytes_per_string if is_string else dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class FixedShardsPartitioner:
    """`num_shards` shards, or one for each row where there are fewer rows.

    Args:
        num_shards: At least 1.

    >>> rx.FixedShardsPartitioner(2)((8, 16), jnp.float32)
    [2, 1]
    """

    num_shards: int

    def __post_init__(self) -> None:
        _require_positive(num_shards=self.num_shards)

    def __call__(self, shape: Sequence[int], dtype: DTypeLike, axis: int = 0) -> list[int]:
        return _counts(shape, axis, self.num_shards)


@dataclasses.dataclass(frozen=True)
class MinSizePartitioner:
    """A shard for every `min_shard_bytes`, rounded up, and at most `max_shards`.

    Args:
        min_shard_bytes: The size from which an array gets a further shard.
        max_shards: The most shards of one array.
        bytes_per_string: The size to assume for a string.

    >>> rx.MinSizePartitioner(min_shard_bytes=16, max_shards=10)((9,), jnp.float32)
    [3]
    """

    min_shard_bytes: int = 256 << 10
    max_shards: int = 1
    bytes_per_string: int = 16

    def __post_init__(self) -> None:
        _require_positive(**vars(self))

    def __call__(self, shape: Sequence[int], dtype: DTypeLike, axis: int = 0) -> list[int]:
        total = _num_bytes(shape, dtype, self.bytes_per_string)
        return _counts(shape, axis, -(-total // self.min_shard_bytes), self.max_shards)


@dataclasses.dataclass(frozen=True)
class MaxSizePartitioner:
    """The fewest shards of whole rows that stay within `max_shard_bytes`, up to `max_shards`.

    Args:
        max_shard_bytes: The size that a shard exceeds only if one row does, or for `max_shards`.
        max_shards: The most shards of one array, or None for no limit.
        bytes_per_string: The size to assume for a string.

    >>> rx.MaxSizePartitioner(max_shard_bytes=36)((10, 3), jnp.float32)
    [4, 1]
    """

    max_shard_bytes: int
    max_shards: int | None = None
    bytes_per_string: int = 16

    def __post_init__(self) -> None:
        _require_positive(**{k: v for k, v in vars(self).items() if (k, v) != ("max_shards", None)})

    def __call__(self, shape: Sequence[int], dtype: DTypeLike, axis: int = 0) -> list[int]:
        axis = arrays.checked_axis(axis, shape, "partitioner")
        row = _num_bytes(arrays.with_length(shape, axis, 1), dtype, self.bytes_per_string)
        rows_per_shard = max(1, self.max_shard_bytes // max(row, 1))
        return _counts(shape, axis, -(-shape[axis] // rows_per_shard), self.max_shards)


def fixed_size_partitioner(num_shards: int, axis: int = 0) -> Partitioner:
    """Like `FixedShardsPartitioner`, with the axis chosen here.

    Args:
        num_shards: At least 1.
        axis: The axis to shard, which may count from the end.

    Returns:
        A partitioner.

    >>> rx.fixed_size_partitioner(3, axis=1)((10, 6), jnp.float32)
    [1, 3]
    """
    return along_axis(FixedShardsPartitioner(num_shards), axis)


def along_axis(partitioner: Partitioner, axis: int) -> Partitioner:
    """`partitioner` for this axis, whichever its caller names."""
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"`axis` must be an int, but is {axis!r}.")
    chosen = axis

    def partition(shape: Sequence[int], dtype: DTypeLike, axis: int = 0) -> list[int]:
        return partitioner(shape, dtype, chosen)

    return partition


@dataclasses.dataclass(frozen=True)
class FullyShardedPartitioner:
    """Splits each array over all replicas, along the axis that needs the least padding.

    It spares axis 0 where it can, so that stacked layers can be scanned over.

    Args:
        num_shards: For hybrid sharding: so many neighbouring replicas hold the array once, and
            the other such groups hold copies. Weights then travel only within a group.

    >>> rx.FullyShardedPartitioner()((32, 16, 10), jnp.float32)  # With 8 devices.
    [1, 8, 1]
    >>> rx.FullyShardedPartitioner(num_shards=2)((32, 16, 10), jnp.float32)
    [1, 2, 1]
    """

    num_shards: int | None = None

    def __post_init__(self) -> None:
        if self.num_shards is not None:
            _require_positive(num_shards=self.num_shards)

    def __call__(self, shape: Sequence[int], dtype: DTypeLike, axis: int = 0) -> list[int]:
        count = current.strategy.num_replicas_in_sync if current.strategy else jax.device_count()
        return self._best_counts(shape, count) if len(shape) else []

    def _best_counts(
        self, shape: Sequence[int], count: int, taken: Sequence[int] = ()
    ) -> list[int]:
        count = self.num_shards or count

        def cost(axis: int) -> tuple[bool, float, bool, int]:
            length = max(shape[axis], 1)
            growth = -(-length // count) * count / length
            # In three or more axes, axis 0 is likely to count layers: worth some padding.
            penalty = 1.25 if axis == 0 and len(shape) > 2 else 1.0
            return axis in taken, growth * penalty, axis == 0, -length

        return _counts(shape, min(range(len(shape)), key=cost), count)


class _FullyShardedLayers(FullyShardedPartitioner):
    """For an array whose axis 0 counts layers, and must stay whole."""

    def _best_counts(
        self, shape: Sequence[int], count: int, taken: Sequence[int] = ()
    ) -> list[int]:
        one_layer = shape[1:]
        rest = (
            super()._best_counts(one_layer, count, [axis - 1 for axis in taken])
            if one_layer
            else []
        )
        return [1, *rest]


def path_text(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def choice_for(
    partitioner: AnyPartitioner | Choice, path: str, shape: arrays.Shape, dtype: DTypeLike
) -> Choice:
    """Asks a `PathPartitioner` about one array. Any other partitioner stays as it is."""
    if not isinstance(partitioner, PathPartitioner):
        return partitioner
    chosen = partitioner.choose(path, shape, dtype)
    return ChosenSpec(chosen, path) if isinstance(chosen, PartitionSpec) else chosen


def choices_for(
    given: Sequence[AnyPartitioner | None],
    paths: Sequence[jax.tree_util.KeyPath],
    types: Sequence[jax.ShapeDtypeStruct | jax.Array],
    name: str = "",
) -> list[Choice]:
    """What decides for each array of a pytree. `name` is the path of an array that stands alone."""
    shapes = [tuple(x.shape) for x in types]
    chosen = [
        choice_for(partitioner, path_text(path) or name, shape, x.dtype)
        for partitioner, path, shape, x in zip(given, paths, shapes, types)
    ]
    return sparing_stacked_layers(chosen, paths, shapes)


def report_unused_rules(*given: AnyPartitioner | None) -> None:
    """Call it once a whole model has been laid out."""
    for partitioner in given:
        if isinstance(partitioner, PathPartitioner):
            partitioner._report_unused()


def sparing_stacked_layers(
    chosen: Sequence[Any], paths: Sequence[jax.tree_util.KeyPath], shapes: Sequence[arrays.Shape]
) -> list[Any]:
    """The partitioners of a pytree's arrays, told which of them are stacked layers.

    Those are the arrays of a subtree in which all start with one length, and one is a stack of
    matrices. No single shape shows that: a stack of biases looks like a matrix.
    """
    if not any(isinstance(partitioner, FullyShardedPartitioner) for partitioner in chosen):
        return list(chosen)
    subtrees = collections.defaultdict(list)
    for i, path in enumerate(paths):
        for depth in range(len(path)):
            subtrees[path[:depth]].append(i)
    stacked = {
        i
        for members in subtrees.values()
        if len(members) > 1
        and len({shapes[i][:1] for i in members}) == 1
        and any(len(shapes[i]) > 2 for i in members)
        for i in members
    }
    return [
        _FullyShardedLayers(p.num_shards)
        if i in stacked and isinstance(p, FullyShardedPartitioner)
        else p
        for i, p in enumerate(chosen)
    ]


def _needs_keywords(partitioner: Partitioner) -> bool:
    """TensorFlow passes `shape` and `dtype` by keyword, and some partitioners count on that."""
    try:
        inspect.signature(partitioner).bind(None, None)
    except TypeError:
        return True
    except ValueError:  # It has no signature.
        pass
    return False


def shard_counts(
    partitioner: Partitioner | None,
    shape: Sequence[int],
    dtype: DTypeLike,
    num_devices: int,
    taken: Sequence[int] = (),
) -> arrays.Shape:
    """The checked count for each axis, or () for one shard. `taken` axes are best left alone."""
    if partitioner is None or not len(shape) or arrays.is_key(dtype):
        return ()
    if isinstance(partitioner, FullyShardedPartitioner):
        counts: Any = partitioner._best_counts(shape, num_devices, taken)
    elif _needs_keywords(partitioner):
        counts = partitioner(shape=tuple(shape), dtype=dtype)
    else:
        counts = partitioner(tuple(shape), dtype)
    valid = hasattr(counts, "__len__") and len(counts) == len(shape)
    if not valid or not all(isinstance(n, numbers.Integral) and int(n) >= 1 for n in counts):
        raise ValueError(
            f"The partitioner gave {counts!r} for shape {tuple(shape)}. It must give one shard "
            "count of at least 1 for each axis, such as [4, 1]."
        )
    counts = tuple(max(1, min(int(count), length)) for count, length in zip(counts, shape))
    return counts if max(counts) > 1 else ()


def choose_shards(
    partitioner: Choice, shape: Sequence[int], dtype: DTypeLike, num_servers: int
) -> tuple[int, int]:
    """The axis and the shard count of an array on parameter servers, which shard only one axis."""
    if isinstance(partitioner, ChosenSpec):
        require_rank(partitioner.spec, shape, repr(partitioner.path))
        named = [axis for axis, entry in enumerate(partitioner.spec) if axis_names_in(entry)]
        partitioner = fixed_size_partitioner(num_servers, named[0]) if named else None
    counts = shard_counts(partitioner, shape, dtype, num_servers)
    sharded = [(axis, count) for axis, count in enumerate(counts) if count > 1]
    if len(sharded) > 1:
        raise ValueError(
            f"The partitioner gave {list(counts)} for shape {tuple(shape)}, but on parameter "
            "servers only one axis can be split. Give 1 for all other axes."
        )
    return sharded[0] if sharded else (0, 1)


def require_rank(spec: PartitionSpec, shape: Sequence[int], name: str) -> None:
    if len(spec) > len(shape):
        raise ValueError(
            f"{spec} has {len(spec)} entries, but {name} has shape {tuple(shape)}. Give at most "
            "one entry for each dimension, or narrow the rule so that it leaves this array out."
        )


def is_partitioner(value: object) -> bool:
    """None counts as one, which shards nothing."""
    is_function = callable(value) and not isinstance(value, type)
    return is_function or value is None or isinstance(value, PathPartitioner)


def require_partitioner(partitioner: object, argument: str) -> None:
    if not is_partitioner(partitioner):
        raise TypeError(
            f"`{argument}` must be a partitioner, such as `rx.FixedShardsPartitioner(4)`, but is "
            f"{partitioner!r}."
        )

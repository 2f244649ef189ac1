"""TensorFlow 1's partitioners by size, which take their axis when they are made."""

from replicax.variables.partitioners import (
    MaxSizePartitioner,
    MinSizePartitioner,
    Partitioner,
    along_axis,
)


def min_max_variable_partitioner(
    max_partitions: int = 1,
    axis: int = 0,
    min_slice_size: int = 256 << 10,
    bytes_per_string_element: int = 16,
) -> Partitioner:
    """Returns a `MinSizePartitioner` for one axis.

    Args:
        max_partitions: The most shards of one array.
        axis: The axis to shard.
        min_slice_size: The size in bytes from which an array gets a further shard.
        bytes_per_string_element: The size to assume for a string.

    >>> rx.min_max_variable_partitioner(4, axis=1, min_slice_size=32)((2, 12), jnp.float32)
    [1, 3]
    """
    by_size = MinSizePartitioner(min_slice_size, max_partitions, bytes_per_string_element)
    return along_axis(by_size, axis)


def variable_axis_size_partitioner(
    max_shard_bytes: int,
    axis: int = 0,
    bytes_per_string_element: int = 16,
    max_shards: int | None = None,
) -> Partitioner:
    """Returns a `MaxSizePartitioner` for one axis.

    Args:
        max_shard_bytes: The size that a shard exceeds only if one row does, or for `max_shards`.
        axis: The axis to shard.
        bytes_per_string_element: The size to assume for a string.
        max_shards: The most shards of one array. None or 0 sets no limit.

    >>> rx.variable_axis_size_partitioner(32, axis=1)((2, 12), jnp.float32)
    [1, 3]
    """
    by_size = MaxSizePartitioner(max_shard_bytes, max_shards or None, bytes_per_string_element)
    return along_axis(by_size, axis)

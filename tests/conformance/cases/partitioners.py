"""Partitioners: a shape and a dtype give the number of shards on each axis."""

import numpy as np

F32 = np.dtype("float32")


def fixed_shards(d):
    p = d.FixedShardsPartitioner(4)
    return p((10, 3), F32), p((10, 3), F32, axis=1), p((2,), F32)


def fixed_size_function(d):
    return (
        d.fixed_size_partitioner(3)((10, 2), F32),
        d.fixed_size_partitioner(3, axis=1)((10, 2), F32),
    )


def min_size_defaults(d):
    return (
        d.MinSizePartitioner()((4096, 1024), F32),
        d.MinSizePartitioner(max_shards=100)((1024, 256), F32),
    )


def min_size_rounds_the_count_up(d):
    p = d.MinSizePartitioner(min_shard_bytes=16, max_shards=10)
    return [p((n,), F32) for n in (1, 4, 5, 8, 9)]


def min_size_is_capped(d):
    p = d.MinSizePartitioner(min_shard_bytes=4, max_shards=5)
    return p((100, 3), F32), p((100, 3), F32, axis=1)


def max_size_counts_whole_rows(d):
    return [d.MaxSizePartitioner(limit)((10, 3), F32) for limit in (1, 12, 35, 36, 119, 120)]


def max_shards_wins_over_max_size(d):
    p = d.MaxSizePartitioner(max_shard_bytes=8, max_shards=3)
    return p((10, 2), F32), p((10, 2), F32, axis=1)


def size_follows_the_dtype(d):
    low, high = d.MinSizePartitioner(64, 100), d.MaxSizePartitioner(64)
    return {
        name: (low((64,), np.dtype(name)), high((64,), np.dtype(name)))
        for name in ("int8", "float16", "int32", "float64")
    }


def limits_must_be_positive(d):
    return [
        d.attempt(d.MinSizePartitioner, min_shard_bytes=0),
        d.attempt(d.MinSizePartitioner, max_shards=0),
        d.attempt(d.MaxSizePartitioner, 0),
        d.attempt(d.MaxSizePartitioner, 8, max_shards=-1),
    ]


def min_max_function(d):
    make = d.min_max_variable_partitioner
    return (
        make()((4096, 1024), F32),
        [make(5, min_slice_size=16)((n, 2), F32) for n in (1, 2, 3, 40)],
        make(max_partitions=8, axis=1, min_slice_size=24)((3, 5), F32),
        d.attempt(make(2, axis=2), (3, 5), F32),
    )


def axis_size_function(d):
    make = d.variable_axis_size_partitioner
    return (
        [make(limit)((10, 3), F32) for limit in (1, 35, 36, 120)],
        make(80, axis=1)((10, 5), F32),
        [make(8, max_shards=most)((10, 2), F32) for most in (0, 3)],
        [d.attempt(make, 0), d.attempt(make, 8, max_shards=-1)],
    )

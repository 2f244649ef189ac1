"""Distributed datasets and InputContext."""

import numpy as np


def _batches(d, rows, size):
    """The numbers 0.0 .. rows-1 in batches of `size`."""
    data = np.arange(float(rows))
    return d.dataset_from_batches([data[i : i + size] for i in range(0, rows, size)])


def _steps(d, s, dataset):
    return [d.local(s, batch) for batch in dataset]


def global_batch_splits_into_contiguous_parts(d):
    s = d.mirrored(4)
    return _steps(d, s, s.experimental_distribute_dataset(_batches(d, 16, 8)))


def structured_batches(d):
    s = d.mirrored(2)
    batch = ({"x": np.arange(8.0).reshape(4, 2)}, np.arange(4))
    features, labels = next(
        iter(s.experimental_distribute_dataset(d.dataset_from_batches([batch])))
    )
    return d.local(s, features["x"]), d.local(s, labels)


def batches_feed_run(d):
    s = d.mirrored(8)
    dataset = s.experimental_distribute_dataset(_batches(d, 32, 16))
    return [d.local(s, s.run(d.sum, args=(batch,))) for batch in dataset]


def partial_last_batch_keeps_every_row(d):
    s = d.mirrored(4)
    return [
        (s.gather(x, axis=0), s.reduce("SUM", x, axis=0), s.reduce("MEAN", x, axis=0))
        for x in s.experimental_distribute_dataset(_batches(d, 11, 8))
    ]


def split_sizes_of_a_partial_last_batch(d):
    s = d.mirrored(4)
    return _steps(d, s, s.experimental_distribute_dataset(_batches(d, 11, 8)))


def indivisible_batch_feeds_run(d):
    s = d.mirrored(4)
    (batch,) = s.experimental_distribute_dataset(_batches(d, 10, 10))
    doubled, total = s.run(lambda x: (x * 2.0, d.sum(x)), args=(batch,))
    return s.gather(doubled, axis=0), s.reduce("SUM", total, axis=None)


def one_replica_gets_whole_batches(d):
    return [
        list(s.experimental_distribute_dataset(_batches(d, 5, 3)))
        for s in (d.get_strategy(), d.OneDeviceStrategy("CPU:0"), d.mirrored(1))
    ]


def each_iterator_starts_over(d):
    s = d.mirrored(2)
    dataset = s.experimental_distribute_dataset(_batches(d, 4, 2))
    a, b = iter(dataset), iter(dataset)
    return [d.local(s, next(it)) for it in (a, a, b)], next(a, "exhausted")


def dataset_function_is_called_once_per_worker(d):
    s, calls = d.mirrored(4), []

    def make(ctx):
        calls.append([ctx.num_input_pipelines, ctx.input_pipeline_id, ctx.num_replicas_in_sync])
        return _batches(d, 16, ctx.get_per_replica_batch_size(8))

    return _steps(d, s, s.distribute_datasets_from_function(make)), calls


def dataset_function_pads_the_last_step_with_empty_batches(d):
    s = d.mirrored(3)
    return _steps(d, s, s.distribute_datasets_from_function(lambda ctx: _batches(d, 8, 2)))


def input_context(d):
    default = d.InputContext()
    ctx = d.InputContext(num_input_pipelines=2, input_pipeline_id=1, num_replicas_in_sync=4)
    return (
        [
            [c.num_input_pipelines, c.input_pipeline_id, c.num_replicas_in_sync]
            for c in (default, ctx)
        ],
        ctx.get_per_replica_batch_size(12),
        d.attempt(ctx.get_per_replica_batch_size, 10),
    )


def enum_members(d):
    return (
        {member.name: member.value for member in d.InputReplicationMode},
        [d.ReduceOp.SUM.value, d.ReduceOp.MEAN.value],
    )


def a_function_loops_over_a_dataset(d):
    s = d.mirrored(4)
    dataset = s.experimental_distribute_dataset(_batches(d, 19, 8))

    def epoch(dataset):
        total, steps = 0.0, 0
        for batch in dataset:
            total += s.reduce("SUM", s.run(d.sum, args=(batch,)), axis=None)
            steps += 1
        return total, steps

    epoch = d.looping_function(epoch)
    return epoch(dataset), epoch(dataset)


def a_function_makes_its_own_iterator(d):
    s = d.mirrored(2)
    dataset = s.experimental_distribute_dataset(_batches(d, 12, 4))

    def first_two(dataset):
        iterator = iter(dataset)
        return [s.reduce("SUM", next(iterator), axis=0) for _ in range(2)]

    first_two = d.function(first_two)
    return first_two(dataset), first_two(dataset)


def dataset_function_gives_scalars(d):
    s = d.mirrored(2)
    dataset = s.distribute_datasets_from_function(lambda _: d.dataset_of_scalars([1, 2, 3, 4]))
    return [d.local(s, s.run(lambda x: x * 10, args=(x,))) for x in dataset]


def element_spec_of_one_replica(d):
    batch = {"x": np.ones((4, 3)), "y": np.arange(4)}
    dataset = d.mirrored(1).experimental_distribute_dataset(d.dataset_from_batches([batch]))
    return [
        {name: [list(spec.shape), spec.dtype.name] for name, spec in each.element_spec.items()}
        for each in (dataset, iter(dataset))
    ]

"""Strategy.reduce and Strategy.gather."""

import numpy as np


def _blocks(d, s, *shape):
    n = s.num_replicas_in_sync
    return d.per_replica(s, np.arange(n * np.prod(shape), dtype=np.float32).reshape(n, *shape))


def reduce_across_replicas_only(d):
    s = d.mirrored(4)
    x = _blocks(d, s, 3)
    return s.reduce(d.ReduceOp.SUM, x, axis=None), s.reduce(d.ReduceOp.MEAN, x, axis=None)


def reduce_along_axis_0(d):
    s = d.mirrored(3)
    x = _blocks(d, s, 2, 4)
    return s.reduce("SUM", x, axis=0), s.reduce("MEAN", x, axis=0)


def reduce_along_axis_1(d):
    s = d.mirrored(2)
    x = _blocks(d, s, 2, 3)
    return s.reduce("SUM", x, axis=1), s.reduce("MEAN", x, axis=1)


def reduce_op_names(d):
    s = d.mirrored(8)
    x = _blocks(d, s, 2)
    return [d.attempt(s.reduce, op, x, axis=None) for op in ("sum", "Mean", "MEDIAN")]


def reduce_sum_keeps_integers(d):
    s = d.mirrored(3)
    x = d.per_replica(s, [[1, 2], [3, 4], [5, 7]])
    return s.reduce("SUM", x, axis=None), s.reduce("SUM", x, axis=0)


def reduce_ragged_mean_weighs_rows(d):
    s = d.mirrored(3)
    x = d.per_replica(s, [[1.0, 2.0, 3.0], [10.0], [20.0, 30.0]])
    return s.reduce("MEAN", x, axis=0), s.reduce("SUM", x, axis=0)


def reduce_ragged_without_axis(d):
    s = d.mirrored(2)
    return d.attempt(s.reduce, "SUM", d.per_replica(s, [[1.0, 2.0, 3.0], [4.0, 5.0]]), axis=None)


def reduce_a_structure(d):
    s = d.mirrored(2)
    out = s.run(lambda x: {"a": x, "b": (x * 2.0, d.sum(x))}, args=(_blocks(d, s, 2),))
    return s.reduce("SUM", out, axis=None)


def reduce_a_plain_value(d):
    s = d.mirrored(2)
    x = d.constant([3.0, 4.0])
    return s.reduce("MEAN", x, axis=None), d.attempt(s.reduce, "SUM", x, axis=None)


def reduce_mean_axis_out_of_range(d):
    s = d.mirrored(2)
    return d.attempt(s.reduce, "MEAN", _blocks(d, s, 3), axis=1)


def reduce_with_one_replica(d):
    x = d.constant([[1.0, 2.0], [3.0, 6.0]])
    return [
        (s.reduce("SUM", x, axis=None), s.reduce("MEAN", x, axis=0))
        for s in (d.get_strategy(), d.OneDeviceStrategy("CPU:0"), d.mirrored(1))
    ]


def reduce_and_gather_in_replica_context(d):
    s = d.mirrored(2)
    x = _blocks(d, s, 2)
    return (
        d.attempt(s.run, lambda x: s.reduce("SUM", x, axis=None), args=(x,)),
        d.attempt(s.run, lambda x: s.gather(x, axis=0), args=(x,)),
    )


def gather_concatenates(d):
    s = d.mirrored(4)
    x = _blocks(d, s, 1, 2)
    return s.gather(x, axis=0), s.gather(x, axis=1)


def gather_ragged(d):
    s = d.mirrored(3)
    x = d.per_replica(s, [np.full((n, 2), n) for n in (1, 3, 2)])
    return s.gather(x, axis=0), d.attempt(s.gather, x, axis=1)


def gather_scalars(d):
    s = d.mirrored(2)
    return d.attempt(s.gather, d.per_replica(s, [1.0, 2.0]), axis=0)


def gather_a_plain_value(d):
    return d.mirrored(3).gather(d.constant([1.0, 2.0]), axis=0)


def central_storage_reduce_and_gather(d):
    s = d.central(2)
    x = _blocks(d, s, 3)
    return s.reduce("SUM", x, axis=None), s.reduce("MEAN", x, axis=0), s.gather(x, axis=0)

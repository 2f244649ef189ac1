"""compute_average_loss and scale_regularization_loss."""

import numpy as np


def _each(d, values, step):
    s = d.mirrored(len(values))
    return d.local(s, s.run(step, args=(d.per_replica(s, values),)))


def average_loss_without_a_strategy(d):
    x = d.constant([1.0, 2.0, 6.0])
    return d.compute_average_loss(x), d.compute_average_loss(x, global_batch_size=12)


def average_loss_infers_the_global_batch(d):
    return _each(d, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 9.0]], d.compute_average_loss)


def average_loss_with_a_given_global_batch(d):
    return _each(
        d, [[1.0, 2.0], [3.0, 4.0]], lambda x: d.compute_average_loss(x, global_batch_size=10)
    )


def weights_do_not_change_the_divisor(d):
    return _each(
        d,
        [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
        lambda x: d.compute_average_loss(x, sample_weight=d.constant([3.0, 0.0])),
    )


def average_loss_divides_by_rows_not_elements(d):
    return _each(d, np.arange(12.0).reshape(2, 2, 3), d.compute_average_loss)


def average_loss_of_a_scalar(d):
    return d.attempt(d.compute_average_loss, d.constant(2.0), global_batch_size=4)


def average_loss_with_zero_or_negative_batch(d):
    x = d.constant([1.0, 2.0])
    return (
        d.compute_average_loss(x, global_batch_size=0),
        d.attempt(d.compute_average_loss, x, global_batch_size=-2),
    )


def losses_in_cross_replica_context(d):
    x = d.constant([1.0, 2.0])
    with d.mirrored(2).scope():
        return (
            d.attempt(d.compute_average_loss, x),
            d.compute_average_loss(x, global_batch_size=4),
            d.attempt(d.scale_regularization_loss, x),
        )


def regularization_loss_is_summed_then_shared(d):
    return (
        d.scale_regularization_loss(d.constant([1.0, 3.0])),
        _each(d, [[1.0, float(i)] for i in range(8)], d.scale_regularization_loss),
    )


def summed_gradients_equal_the_full_batch_gradient(d):
    rows, w = np.arange(8.0).reshape(4, 2), d.constant([0.5, -1.0])

    def gradient(x):
        return d.grad(
            lambda w: (
                d.compute_average_loss(d.sum(x * w, axis=1) ** 2)
                + d.scale_regularization_loss(w * w)
            ),
            w,
        )

    s = d.mirrored(2)
    parts = s.run(gradient, args=(d.per_replica(s, rows.reshape(2, 2, 2)),))
    return d.local(s, parts), s.reduce("SUM", parts, axis=None), gradient(d.constant(rows))

"""ReplicaContext.all_reduce, all_gather and merge_call, and collective_ops."""


def _each(d, values, step):
    """Runs step(ctx, values[i]) on len(values) replicas."""
    s = d.mirrored(len(values))
    x = d.per_replica(s, values)
    return d.local(s, s.run(lambda x: step(d.get_replica_context(), x), args=(x,)))


def _raw(d, values, op, **options):
    """Runs a collective op over one group of all replicas."""
    s = d.mirrored(len(values))
    group = len(values), d.new_key(), d.new_key()
    step = d.function(lambda x: s.run(lambda x: op(x, *group, **options), args=(x,)))
    return d.local(s, step(d.per_replica(s, values)))


def all_reduce_sum(d):
    return _each(d, [[i, 1] for i in range(8)], lambda ctx, x: ctx.all_reduce(d.ReduceOp.SUM, x))


def all_reduce_mean_of_a_structure(d):
    return _each(d, [1.0, 2.0, 6.0], lambda ctx, x: ctx.all_reduce("mean", {"a": x, "b": [x * x]}))


def collectives_in_the_default_context(d):
    ctx, x = d.get_replica_context(), d.constant([1.0, 2.0])
    return ctx.all_reduce("SUM", x), ctx.all_reduce("MEAN", x), ctx.all_gather(x, axis=0)


def all_reduce_sum_gradient(d):
    def step(ctx, x):
        weight = d.replica_id("float32") + 1.0
        return d.grad(lambda x: weight * ctx.all_reduce("SUM", x * x), x)

    return _each(d, [1.0, 2.0, 3.0], step)


def all_reduce_mean_gradient(d):
    def step(ctx, x):
        return d.grad(lambda x: d.sum(ctx.all_reduce("MEAN", x) ** 2), x)

    return _each(d, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 9.0]], step)


def gradient_of_a_shared_argument_stays_local(d):
    w = d.constant([1.0, -1.0])
    return _each(d, [[1.0, 2.0], [30.0, 40.0]], lambda ctx, x: d.grad(lambda w: d.sum(w * x), w))


def all_gather_along_each_axis(d):
    return _each(
        d,
        [[[1, 2]], [[3, 4]], [[5, 6]]],
        lambda ctx, x: (ctx.all_gather(x, axis=0), ctx.all_gather(x, axis=1)),
    )


def all_gather_scalars(d):
    return d.attempt(_each, d, [1.0, 2.0], lambda ctx, x: ctx.all_gather(x, axis=0))


def all_gather_gradient(d):
    def step(ctx, x):
        weights = d.constant([1.0, 2.0, 3.0, 4.0]) * (d.replica_id("float32") + 1.0)
        return d.grad(lambda x: d.sum(weights * ctx.all_gather(x, axis=0)), x)

    return _each(d, [[1.0, 2.0], [3.0, 4.0]], step)


def merge_call_is_cross_replica(d):
    seen = {}

    def merge(strategy):
        seen.update(
            cross_replica=d.in_cross_replica_context(),
            no_replica_context=d.get_replica_context() is None,
            is_current=strategy is d.get_strategy(),
        )

    def step(ctx, x):
        ctx.merge_call(merge)
        seen.update(back=not d.in_cross_replica_context())
        return x + 1.0

    return _each(d, [1.0, 2.0], step), seen


def merge_call_result_goes_to_every_replica(d):
    def merge(strategy, x, scale):
        return strategy.reduce("SUM", x, axis=None) * scale

    return _each(
        d,
        [1.0, 2.0, 3.0, 4.0],
        lambda ctx, x: x + ctx.merge_call(merge, args=(x,), kwargs={"scale": 10.0}),
    )


def merge_call_hands_a_distributed_value_back(d):
    return _each(d, [1, 2, 3], lambda ctx, x: ctx.merge_call(lambda _, y: y, args=(x * 2,)) + 1)


def merge_call_inside_merge_call(d):
    def step(ctx, x):
        ctx.merge_call(lambda _: ctx.merge_call(lambda _: None))
        return x + 1.0

    return d.attempt(_each, d, [1.0, 2.0], step)


def ops_all_reduce_defaults_to_add(d):
    return _raw(d, [[1.0, 2.0], [3.0, 4.0]], d.collective_ops.all_reduce)


def ops_all_reduce_add_div(d):
    return _raw(
        d, [[1.0], [2.0], [3.0], [5.0]], d.collective_ops.all_reduce, merge_op="Add", final_op="Div"
    )


def ops_all_reduce_mul(d):
    return _raw(
        d,
        [[2.0, -1.0, 0.0], [3.0, 4.0, 5.0], [0.5, 2.0, 7.0]],
        d.collective_ops.all_reduce,
        merge_op="Mul",
        final_op="Id",
    )


def ops_all_reduce_min_and_max(d):
    values = [[1, 9], [4, -2], [3, 5]]
    return [_raw(d, values, d.collective_ops.all_reduce, merge_op=op) for op in ("Min", "Max")]


def ops_all_reduce_unknown_ops(d):
    all_reduce = d.collective_ops.all_reduce
    return (
        d.attempt(_raw, d, [[1.0], [2.0]], all_reduce, merge_op="Sub"),
        d.attempt(_raw, d, [[1.0], [2.0]], all_reduce, final_op="Sqrt"),
    )


def ops_all_gather(d):
    return _raw(d, [[[1.0, 2.0]], [[3.0, 4.0]], [[5.0, 6.0]]], d.collective_ops.all_gather)


def ops_broadcast(d):
    return _raw(d, [[7.0, 8.0], [0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], d.broadcast_from_first)

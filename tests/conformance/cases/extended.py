"""Strategy.extended."""


def _variable(d, s, value, **options):
    with s.scope():
        return d.Variable(value, **options)


def worker_device_counts(d):
    strategies = [d.mirrored(1), d.mirrored(8), d.OneDeviceStrategy("CPU:3"), d.central(2)]
    return [len(s.extended.worker_devices) for s in strategies]


def variable_created_in_scope(d):
    s, other = d.mirrored(2), d.mirrored(2)
    variables = [_variable(d, s, 1.0), _variable(d, other, 1.0), d.Variable(1.0)]
    return [s.extended.variable_created_in_scope(v) for v in variables]


def value_container(d):
    s = d.mirrored(3)
    v, plain = _variable(d, s, 1.0), d.Variable(1.0)
    container = s.extended.value_container
    return (
        [container(copy) is v for copy in s.experimental_local_results(v)],
        container(v) is v,
        container(plain) is plain,
    )


def reduce_to_a_variable_gives_a_copy_per_device(d):
    s = d.mirrored(4)
    v, x = _variable(d, s, 0.0), d.per_replica(s, [1.0, 2.0, 3.0, 6.0])
    with s.scope():
        return [
            d.local(s, s.extended.reduce_to(op, x, destinations=v))
            for op in (d.ReduceOp.SUM, d.ReduceOp.MEAN)
        ], v.numpy()


def reduce_to_one_device(d):
    s = d.mirrored(3)
    x = d.per_replica(s, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    with s.scope():
        return d.local(s, s.extended.reduce_to(d.ReduceOp.SUM, x, destinations="CPU:0"))


def batch_reduce_to(d):
    s = d.mirrored(2)
    a, b = d.per_replica(s, [1.0, 2.0]), d.per_replica(s, [[1.0, 2.0], [5.0, 8.0]])
    with s.scope():
        out = s.extended.batch_reduce_to(d.ReduceOp.MEAN, [(a, a), (b, b)])
    return [d.local(s, x) for x in out]


def reduce_to_in_replica_context(d):
    s = d.mirrored(2)
    x = d.per_replica(s, [1.0, 2.0])
    return d.attempt(s.run, lambda x: s.extended.reduce_to(d.ReduceOp.SUM, x, x), args=(x,))


def update_writes_every_copy(d):
    s = d.mirrored(3)
    v = _variable(d, s, [1.0, 2.0])
    with s.scope():
        s.extended.update(
            v,
            lambda v, x, scale: v.assign_add(x * scale),
            args=(d.constant([1.0, 3.0]),),
            kwargs={"scale": 2.0},
        )
    return d.local(s, v)


def update_takes_a_reduced_value(d):
    s = d.mirrored(2)
    v, x = _variable(d, s, 10.0), d.per_replica(s, [1.0, 2.0])
    with s.scope():
        total = s.extended.reduce_to(d.ReduceOp.SUM, x, v)
        s.extended.update(v, lambda v, x: v.assign_sub(x), args=(total,))
    return d.local(s, v)


def optimizer_step_through_merge_call(d):
    s = d.mirrored(4)
    w = _variable(d, s, [1.0, -1.0])

    def apply(strategy, gradient):
        total = strategy.extended.reduce_to(d.ReduceOp.SUM, gradient, w)
        strategy.extended.update(w, lambda w, g: w.assign_sub(0.01 * g), args=(total,))

    def step(x):
        gradient = d.grad(lambda w: d.sum(w * x) ** 2, w.read_value())
        d.get_replica_context().merge_call(apply, args=(gradient,))

    x = d.per_replica(s, [[1.0, 0.0], [0.0, 2.0], [3.0, 1.0], [1.0, 4.0]])
    for _ in range(2):
        s.run(step, args=(x,))
    return d.local(s, w)

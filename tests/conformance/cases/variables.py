"""Each synchronization and aggregation, written in replica and in cross-replica context."""


def _variable(d, s, value, synchronization="AUTO", aggregation="NONE", **options):
    with s.scope():
        return d.Variable(
            value,
            synchronization=getattr(d.VariableSynchronization, synchronization),
            aggregation=getattr(d.VariableAggregation, aggregation),
            **options,
        )


def _state(d, s, v):
    with s.scope():
        return {"copies": d.local(s, v), "read": d.attempt(v.read_value)}


def _write_in_run(d, s, v, method, values):
    def step(x):
        getattr(v, method)(x)

    error = d.attempt(s.run, step, args=(d.per_replica(s, values),))
    return error, _state(d, s, v)


def _replica_writes(d, synchronization, aggregation, values):
    """Each method writes values[i] from replica i into a new variable holding 10."""
    s = d.mirrored(len(values))
    return {
        method: _write_in_run(
            d, s, _variable(d, s, 10.0, synchronization, aggregation), method, values
        )
        for method in ("assign", "assign_add", "assign_sub")
    }


def _cross_replica_writes(d, synchronization, aggregation, n):
    """Each method writes 6 into a new variable holding 10."""
    s, out = d.mirrored(n), {}
    for method in ("assign", "assign_add", "assign_sub"):
        v = _variable(d, s, 10.0, synchronization, aggregation)

        def write():
            getattr(v, method)(6.0)

        with s.scope():
            out[method] = d.attempt(write), _state(d, s, v)
    return out


def on_write_none_in_replica(d):
    """Nothing is aggregated, so the caller reduces first, as an optimizer does."""
    s, out = d.mirrored(2), {}
    for method in ("assign", "assign_add", "assign_sub"):
        v = _variable(d, s, 10.0, "ON_WRITE", "NONE")

        def step(x):
            getattr(v, method)(d.get_replica_context().all_reduce("SUM", x))

        s.run(step, args=(d.per_replica(s, [1.0, 2.0]),))
        out[method] = _state(d, s, v)
    return out


def on_write_sum_in_replica(d):
    return _replica_writes(d, "ON_WRITE", "SUM", [1.0, 2.0, 4.0])


def on_write_mean_in_replica(d):
    return _replica_writes(d, "ON_WRITE", "MEAN", [1.0, 2.0, 4.0, 8.0])


def on_write_only_first_in_replica(d):
    return _replica_writes(d, "ON_WRITE", "ONLY_FIRST_REPLICA", [3.0, 5.0])


def on_read_none_in_replica(d):
    return _replica_writes(d, "ON_READ", "NONE", [1.0, 2.0])


def on_read_sum_in_replica(d):
    return _replica_writes(d, "ON_READ", "SUM", [1.0, 2.0, 4.0])


def on_read_mean_in_replica(d):
    return _replica_writes(d, "ON_READ", "MEAN", [1.0, 2.0, 4.0, 8.0])


def on_read_only_first_in_replica(d):
    return _replica_writes(d, "ON_READ", "ONLY_FIRST_REPLICA", [3.0, 5.0])


def on_write_in_cross_replica(d):
    return {
        aggregation: _cross_replica_writes(d, "ON_WRITE", aggregation, 2)
        for aggregation in ("NONE", "SUM", "MEAN", "ONLY_FIRST_REPLICA")
    }


def on_read_none_in_cross_replica(d):
    """Only the read is compared: TensorFlow's write takes effect and then raises."""
    s = d.mirrored(2)
    return _state(d, s, _variable(d, s, 10.0, "ON_READ", "NONE"))


def on_read_sum_in_cross_replica(d):
    return _cross_replica_writes(d, "ON_READ", "SUM", 4)


def on_read_mean_in_cross_replica(d):
    return _cross_replica_writes(d, "ON_READ", "MEAN", 3)


def on_read_only_first_in_cross_replica(d):
    return _cross_replica_writes(d, "ON_READ", "ONLY_FIRST_REPLICA", 2)


def auto_acts_as_on_write(d):
    return {
        aggregation: (
            _replica_writes(d, "AUTO", aggregation, [1.0, 3.0]),
            _cross_replica_writes(d, "AUTO", aggregation, 2),
        )
        for aggregation in ("SUM", "MEAN", "ONLY_FIRST_REPLICA")
    }


def synchronization_none_is_refused(d):
    s = d.mirrored(2)
    return [
        d.attempt(_variable, d, s, 1.0, "NONE", aggregation)
        for aggregation in ("NONE", "SUM", "MEAN", "ONLY_FIRST_REPLICA")
    ]


def trainable_defaults(d):
    s = d.mirrored(2)
    return [
        _variable(d, s, 1.0, "ON_WRITE").trainable,
        _variable(d, s, 1.0, "ON_READ", "SUM").trainable,
        _variable(d, s, 1.0, trainable=False).trainable,
    ]


def on_read_sum_starts_at_n_times_its_initial_value(d):
    s = d.mirrored(8)
    v = _variable(d, s, 1.5, "ON_READ", "SUM")
    return v.numpy(), _state(d, s, v)


def read_after_write_in_replica(d):
    s = d.mirrored(3)
    mirrored = _variable(d, s, 0.0, "ON_WRITE", "SUM")
    local = _variable(d, s, 0.0, "ON_READ", "SUM")

    def step(x):
        mirrored.assign_add(x)
        local.assign_add(x)
        return mirrored.read_value(), local.read_value()

    return d.local(s, s.run(step, args=(d.per_replica(s, [1.0, 2.0, 4.0]),)))


def mean_of_integers_is_refused(d):
    s = d.mirrored(2)
    return [
        d.attempt(_variable, d, s, 0, synchronization, "MEAN")
        for synchronization in ("ON_WRITE", "ON_READ")
    ]


def writes_persist_across_function_calls(d):
    s = d.mirrored(4)
    total = _variable(d, s, [0.0, 0.0], "ON_READ", "SUM")
    steps = _variable(d, s, 0, "ON_WRITE", "ONLY_FIRST_REPLICA")

    def step(x):
        total.assign_add(x)
        steps.assign_add(1)

    call = d.function(lambda x: s.run(step, args=(x,)))
    for k in (1.0, 2.0, 3.0):
        call(d.per_replica(s, [[k, i] for i in range(4)]))
    return _state(d, s, total), _state(d, s, steps)


def central_storage_keeps_one_copy(d):
    s = d.central(3)
    return {
        aggregation: _write_in_run(
            d, s, _variable(d, s, 10.0, "AUTO", aggregation), "assign_add", [1.0, 2.0, 6.0]
        )
        for aggregation in ("NONE", "SUM", "MEAN", "ONLY_FIRST_REPLICA")
    }


def variable_without_a_strategy(d):
    v = d.Variable([1, 2], dtype="float32", name="v")
    v.assign_add([1.0, 1.0])
    v.assign_sub(d.constant([0.5, 0.0]))
    return v.numpy(), d.attempt(v.assign, [1.0, 2.0, 3.0]), v.read_value()


SCATTERS = [f"scatter_{x}" for x in ("add", "sub", "mul", "div", "min", "max", "update")]


def _rows(d, values, indices):
    return d.IndexedSlices(d.constant(values), d.constant(indices))


def scatter_outside_a_step(d):
    s, found = d.mirrored(2), {}
    for method in SCATTERS:
        v = _variable(d, s, [[2.0, 2.0], [4.0, 4.0], [6.0, 6.0]])
        indices = [2, 0] if method == "scatter_update" else [2, 2]
        getattr(v, method)(_rows(d, [[1.0, 8.0], [3.0, 2.0]], indices))
        found[method] = _state(d, s, v)
    return found


def scatter_in_a_step_aggregates(d):
    s, found = d.mirrored(2), {}
    for aggregation in ("SUM", "MEAN", "ONLY_FIRST_REPLICA"):
        v = _variable(d, s, [0.0, 0.0, 0.0], "ON_WRITE", aggregation)

        def step(values, indices):
            v.scatter_add(d.IndexedSlices(values, indices))

        args = d.per_replica(s, [[1.0, 2.0], [4.0, 8.0]]), d.per_replica(s, [[0, 1], [1, 2]])
        s.run(step, args=args)
        found[aggregation] = _state(d, s, v)
    return found


def a_variable_knows_its_strategy(d):
    s = d.mirrored(2)
    return _variable(d, s, 1.0).distribute_strategy is s


def none_stands_for_the_default(d):
    v = d.Variable(1.0, synchronization=None, aggregation=None)
    return v.aggregation.name, v.synchronization.name, v.trainable


def indexed_slices_keep_an_array_as_dense_shape(d):
    s, shape = d.mirrored(2), d.constant([3, 2])

    def step(x):
        return d.IndexedSlices(x, d.constant([1]), dense_shape=shape)

    rows = s.run(step, args=(d.per_replica(s, [[[1.0, 2.0]], [[3.0, 4.0]]]),))
    return [
        [x.values, x.indices, [int(n) for n in x.dense_shape]]
        for x in s.experimental_local_results(rows)
    ]

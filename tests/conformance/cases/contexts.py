"""Which strategy and which context are current, and where a scope may be entered."""


def _state(d, s):
    return {
        "has_strategy": d.has_strategy(),
        "cross_replica": d.in_cross_replica_context(),
        "has_replica_context": d.get_replica_context() is not None,
        "is_current": d.get_strategy() is s,
    }


def _state_in_run(d, s):
    seen = {}
    s.run(lambda: seen.update(_state(d, s)))
    return seen


def _enter(s):
    with s.scope():
        pass


def default_context_is_a_replica_context(d):
    ctx = d.get_replica_context()
    return (
        _state(d, d.get_strategy()),
        ctx.replica_id_in_sync_group,
        ctx.num_replicas_in_sync,
        ctx.strategy is d.get_strategy(),
    )


def scope_is_cross_replica(d):
    s = d.mirrored(2)
    before = _state(d, s)
    with s.scope():
        inside = _state(d, s)
    return before, inside, _state(d, s)


def run_enters_the_scope_itself(d):
    s = d.mirrored(4)
    return _state_in_run(d, s), _state(d, s)


def run_inside_its_own_scope(d):
    s = d.mirrored(3)
    with s.scope():
        return _state_in_run(d, s), _state(d, s)


def same_scope_nests(d):
    s = d.mirrored(2)
    with s.scope():
        with s.scope():
            inner = _state(d, s)
        return inner, _state(d, s)


def another_scope_does_not_nest(d):
    s, other = d.mirrored(2), d.mirrored(2)
    with s.scope():
        return d.attempt(_enter, other), _state(d, s)


def run_inside_another_scope(d):
    s, other = d.mirrored(2), d.mirrored(4)
    with s.scope():
        return d.attempt(other.run, d.replica_id)


def run_inside_run(d):
    s = d.mirrored(2)
    return d.attempt(s.run, lambda: s.run(d.replica_id))


def error_in_run_propagates_and_leaves_the_scope(d):
    s = d.mirrored(2)

    def step():
        raise ValueError("from the replica function")

    return d.attempt(s.run, step), _state(d, s), d.local(s, s.run(d.replica_id))


def one_device_contexts(d):
    s = d.OneDeviceStrategy("CPU:1")
    with s.scope():
        inside = _state(d, s)
    return inside, _state_in_run(d, s)


def default_strategy_scope_is_not_a_strategy(d):
    s = d.get_strategy()
    with s.scope():
        return _state(d, s)


def replica_counts(d):
    strategies = [
        d.get_strategy(),
        d.OneDeviceStrategy("CPU:0"),
        d.central(3),
        d.mirrored(1),
        d.mirrored(8),
    ]
    return [s.num_replicas_in_sync for s in strategies]


def duplicate_devices(d):
    return d.attempt(d.MirroredStrategy, ["CPU:0", "CPU:0"])

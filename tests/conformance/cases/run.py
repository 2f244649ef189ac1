"""Strategy.run: arguments, results and value functions."""

import numpy as np


def replica_ids(d):
    s = d.mirrored(8)
    return d.local(s, s.run(lambda: d.get_replica_context().replica_id_in_sync_group))


def replica_context_attributes(d):
    s = d.mirrored(3)
    seen = {}

    def step():
        ctx = d.get_replica_context()
        seen.update(count=ctx.num_replicas_in_sync, same_strategy=ctx.strategy is s)

    return s.run(step), seen


def plain_argument_goes_whole_to_every_replica(d):
    s = d.mirrored(2)
    x = d.constant([[1.0, 2.0], [3.0, 4.0]])
    return d.local(s, s.run(lambda x: x + d.replica_id("float32"), args=(x,)))


def args_and_kwargs(d):
    s = d.mirrored(3)
    a, b = d.per_replica(s, [1.0, 2.0, 3.0]), d.per_replica(s, [10.0, 20.0, 30.0])
    out = s.run(lambda a, scale, b: a * scale + b, args=(a,), kwargs={"b": b, "scale": 2.0})
    return d.local(s, out)


def nested_arguments(d):
    s = d.mirrored(2)
    tree = {"x": d.per_replica(s, [1, 2]), "y": [d.constant(5), d.per_replica(s, [3, 4])]}
    return d.local(s, s.run(lambda t: t["x"] * t["y"][0] + t["y"][1], args=(tree,)))


def result_is_a_structure_of_distributed_values(d):
    s = d.mirrored(2)
    out = s.run(lambda: {"a": d.replica_id(), "b": (d.replica_id() + 5, [d.replica_id() * 3])})
    types = [type(x).__name__ for x in (out, out["b"], out["b"][1])]
    return types, d.local(s, out["b"][0]), d.local(s, out)


def python_arguments_stay_python(d):
    s = d.mirrored(2)

    def step(x, mode, training, mask):
        return x * 2.0 if mode == "double" and training and mask is None else x * 0.0

    return d.local(s, s.run(step, args=(d.per_replica(s, [1.0, 2.0]), "double", True, None)))


def result_feeds_the_next_run(d):
    s = d.mirrored(4)
    first = s.run(lambda: d.where(d.replica_id() % 2 == 0, 1.5, -1.0))
    return d.local(s, s.run(lambda x: x * d.replica_id("float32"), args=(first,)))


def constant_made_in_run_is_per_replica(d):
    s = d.mirrored(3)
    out = s.run(lambda: d.constant([1.0, 2.0]))
    return d.local(s, out), s.reduce("SUM", out, axis=None)


def one_replica_gives_a_plain_array(d):
    strategies = [d.get_strategy(), d.OneDeviceStrategy("CPU:2"), d.mirrored(1)]
    return [s.run(lambda x: x * 2.0, args=(d.constant([1.0, 2.0]),)) for s in strategies]


def central_storage_runs_on_each_compute_device(d):
    s = d.central(3)
    return d.local(s, s.run(lambda: d.replica_id() * 10))


def local_results_of_a_plain_value(d):
    s = d.mirrored(4)
    out = s.experimental_local_results(d.constant([1.0, 2.0]))
    return type(out).__name__, out


def args_must_be_a_list_or_tuple(d):
    s = d.mirrored(2)
    x = d.constant([1.0, 2.0])
    return d.attempt(s.run, lambda x: x, args=x), d.local(s, s.run(lambda x: x + 1.0, args=[x]))


def run_inside_function(d):
    s = d.mirrored(4)
    step = d.function(lambda x, k: s.run(lambda x, k: x * k + d.replica_id(), args=(x, k)))
    x = d.per_replica(s, [1, 2, 3, 4])
    return [d.local(s, step(x, d.constant(k))) for k in (10, 100)]


def value_function_sees_its_context(d):
    s = d.mirrored(3)
    out = s.experimental_distribute_values_from_function(
        lambda ctx: d.constant([ctx.replica_id_in_sync_group, ctx.num_replicas_in_sync])
    )
    default = d.ValueContext()
    return d.local(s, out), default.replica_id_in_sync_group, default.num_replicas_in_sync


def value_function_may_give_ragged_values(d):
    s = d.mirrored(3)
    return d.local(s, d.per_replica(s, [np.arange(n) for n in (2, 0, 3)]))

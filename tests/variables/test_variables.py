import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tools import assert_close, local, mirrored, per_replica, replica_id, variable

import replicax as rx


def all_sum(x):
    return rx.get_replica_context().all_reduce("sum", x)


def test_writes_and_collectives_under_cond_scan_while_and_a_shared_jit():
    strategy = mirrored(2)
    v = variable(strategy, 0)

    def add_on_odd(i):
        def add():
            v.assign_add(all_sum(1))

        lax.cond(i % 2 == 1, add, lambda: None)

    for i in range(4):
        strategy.run(add_on_odd, (i,))
    assert int(v) == 4
    strategy.run(lambda: lax.scan(lambda _, i: (add_on_odd(i), None), None, jnp.arange(4)))
    assert int(v) == 8
    shared = jax.jit(add_on_odd)
    strategy.run(lambda: shared(1))
    strategy.run(lambda: (shared(1), shared(2), shared(3)))
    assert int(v) == 14
    strategy.run(lambda: lax.while_loop(lambda _: v < 19, lambda _: add_on_odd(1), None))
    assert local(strategy, v) == [20, 20]


def test_a_write_under_grad_happens_once_and_stops_the_gradient():
    strategy = mirrored(2)
    v = variable(strategy, 1.0)

    def loss(x):
        v.assign_add(x)
        return x * v

    assert local(strategy, strategy.run(lambda: jax.grad(loss)(2.0))) == [3, 3]
    assert float(v) == 3


@pytest.mark.parametrize("total", [7, -7, 0.1])
def test_a_counter_reads_what_was_assigned(total):
    strategy = mirrored(4)
    v = variable(strategy, type(total)(0), synchronization="on_read", aggregation="sum")
    assert v.assign(total).numpy() == v.dtype.type(total)
    strategy.run(lambda: v.assign_add(1))
    assert [v.numpy(), v.numpy()] == [pytest.approx(total + 4)] * 2


@pytest.mark.parametrize(
    "make",
    [
        rx.get_strategy,
        lambda: mirrored(1),
        lambda: mirrored(2),
        lambda: rx.CentralStorageStrategy(["CPU:0", "CPU:1"]),
    ],
)
def test_donation_never_deletes_what_the_user_holds(make):
    strategy, a = make(), jnp.ones(2)
    weights, average = variable(strategy, a), variable(strategy, a)

    def step():
        weights.assign_add(jnp.ones(2))
        return weights.value

    @rx.function
    def copy():
        average.assign(weights.value)
        return weights.value

    first = strategy.run(step)
    held, copies = weights.value, strategy.local_results(weights)
    assert (average.numpy().tolist(), a.tolist()) == ([1, 1], [1, 1])
    strategy.run(step)
    returned = copy()
    strategy.run(step)
    assert (average.numpy().tolist(), returned.tolist()) == ([3, 3], [3, 3])
    rx.function(average.assign)(a)
    strategy.run(lambda: average.assign_add(a))
    assert (a.tolist(), held.tolist(), copies[0].tolist()) == ([1, 1], [2, 2], [2, 2])
    assert local(strategy, first)[0] == [2, 2]
    assert (weights.numpy().tolist(), average.numpy().tolist()) == ([4, 4], [2, 2])


def test_a_step_reuses_the_buffers_of_what_it_writes():
    strategy = mirrored(2)
    v = variable(strategy, np.zeros(1000))

    def step():
        v.assign(v + 1)

    strategy.run(step)
    (before,) = v._storage.arrays
    strategy.run(step)
    assert before.is_deleted()


@pytest.mark.parametrize(
    "step",
    [
        lambda v: v.assign(replica_id()),
        lambda v: v.assign(jax.pure_callback(lambda: np.int32(0), np.int32(0))),
        lambda v: lax.cond(replica_id() == 0, lambda: v.assign(1).value, lambda: 0),
        lambda v: v.assign(rx.collective_ops.all_reduce(replica_id(), 2, 1, 1)),
        lambda v: v.assign(lax.fori_loop(0, replica_id(), lambda _, x: x + 1, 0)),
        lambda v: v.assign(
            lax.scan(lambda c, _: ((c[1], replica_id()), 0), (0, 0), length=2)[0][0]
        ),
        lambda v: lax.cond(replica_id() == 0, lambda: all_sum(1), lambda: 0),
        lambda v: lax.fori_loop(0, replica_id(), lambda _, x: all_sum(x), 1),
    ],
)
def test_what_would_diverge_or_hang_raises_and_changes_nothing(step):
    strategy = mirrored(4)
    v, other = variable(strategy, 5), variable(strategy, 5)
    with pytest.raises(ValueError, match="differ between replicas"):
        strategy.run(lambda: (other.assign(0), step(v)))
    assert (int(v), int(other)) == (5, 5)


def test_values_that_are_equal_by_construction_may_be_written():
    strategy = mirrored(4)
    v = variable(strategy, 0)

    def step(k):
        ctx, own = rx.get_replica_context(), replica_id()
        gathered = ctx.all_gather(own[None], 0).sum()
        v.assign(k + gathered + ctx.broadcast(own, 2) + lax.pmax(own, ctx.axis_name))

    strategy.run(step, (100,))
    assert local(strategy, v) == [111] * 4


def test_hazards_of_jax_transformations_raise():
    strategy = mirrored(2)
    v = variable(strategy, 1.0)
    with pytest.raises(RuntimeError, match="vmap"):
        strategy.run(lambda: jax.vmap(lambda x: v.assign_add(x).value)(jnp.ones(2)))

    def read_then_write(x):
        y = jax.checkpoint(lambda x: jnp.sin(x * v))(x)
        v.assign(2.0)
        return y

    with pytest.raises(RuntimeError, match="wrong gradient"):
        strategy.run(lambda: jax.grad(read_then_write)(1.0))
    with pytest.raises(RuntimeError, match="checkpoint"):
        strategy.run(lambda: jax.grad(jax.checkpoint(lambda x: jnp.sin(x * v.assign(x))))(1.0))
    for bare in (jax.jit(lambda x: x * v), jax.jit(lambda x: strategy.run(lambda: v + 1).array)):
        with pytest.raises(RuntimeError, match="rx.function"):
            bare(1.0)
    assert float(v) == 1
    read = jax.checkpoint(lambda x: jnp.sin(x * v))
    assert_close(
        strategy.run(lambda: jax.vmap(jax.grad(read))(jnp.zeros(2))).array, np.ones((2, 2))
    )


def test_works_as_an_array_and_as_a_pytree():
    v = variable(mirrored(2), [[1.0, 2.0], [3.0, 4.0]])
    assert (float(jnp.sum(v)), float((2 * v - np.ones((2, 2)))[1, 1]), v.T.shape) == (10, 7, (2, 2))
    assert jnp.matmul(v, v)[0].tolist() == [7, 10]
    tree = variable(mirrored(2), {"a": [1, 2], "key": jax.random.key(0), "f": jnp.tanh})
    assert tree["a"].tolist() == [1, 2] and tree.value["f"] is jnp.tanh
    with pytest.raises(TypeError, match="assign_add"):
        v += 1


def test_a_variable_made_outside_any_scope_is_mirrored_in_any_strategy():
    v = rx.Variable(0, aggregation="sum")
    for strategy in (mirrored(2), mirrored(3), rx.OneDeviceStrategy("CPU:5"), rx.get_strategy()):
        strategy.run(lambda: v.assign_add(1))
        v.assign_add(10)
    assert int(v) == 47


def test_central_storage_holds_one_copy_on_the_parameter_device():
    strategy = rx.CentralStorageStrategy(["CPU:1", "CPU:2"], "CPU:5")
    v = variable(strategy, np.zeros((3, 17)), aggregation="sum")
    strategy.run(lambda: v.assign_add(jnp.ones((3, 17))).value[0, 0])
    gc.collect()
    homes = [d.id for x in jax.live_arrays() if x.shape == (3, 17) for d in x.devices()]
    assert (homes, float(v[0, 0])) == ([5], 2)


def test_create_mirrored_variable_ignores_the_strategys_partitioner():
    strategy = mirrored(2, variable_partitioner=rx.FixedShardsPartitioner(2))
    assert local(strategy, rx.create_mirrored_variable(strategy, [1, 2])) == [[1, 2]] * 2
    options = {"synchronization": "on_read", "aggregation": "sum"}
    assert rx.create_mirrored_variable(strategy, [1, 2], **options).numpy().tolist() == [2, 4]


def test_bad_writes_change_nothing():
    strategy = mirrored(2)
    v = variable(strategy, {"a": [1, 2], "b": 3})
    for value, error, message in [
        ({"a": [0, 0], "b": [0]}, ValueError, r"\['b'\] has shape \(1,\)"),
        ({"a": [0, 0]}, ValueError, "structure"),
        ({"a": [0, 0], "b": 0.5}, TypeError, "cannot hold"),
        ({"a": [0, 0], "b": 2**40}, ValueError, "wrap"),
        ({"a": [0, 0], "b": per_replica(strategy, [1, 2])}, ValueError, "strategy.reduce"),
    ]:
        with pytest.raises(error, match=message):
            v.assign(value)
    with pytest.raises(ValueError, match="another strategy"):
        mirrored(2).run(lambda: v.value)
    with pytest.raises(RuntimeError, match="beforehand"):
        strategy.run(lambda: rx.Variable(0))
    assert local(strategy, v) == [{"a": [1, 2], "b": 3}] * 2


def test_threads_can_read_and_step_at_once():
    strategy, seen = mirrored(2), []
    v = variable(strategy, 0)

    def step():
        v.assign_add(1)

    def work():
        for _ in range(100):
            strategy.run(step)
            seen.append(int(v))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(seen), int(v)) == (300, 300)


def scanned(fn):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=1)[0]


@pytest.mark.parametrize(
    "wrap", [scanned, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(x[None])[0]]
)
def test_reads_in_a_cond_that_jax_cannot_transform_with_refs(wrap):
    strategy = mirrored(2)
    v, calls = variable(strategy, 2.0), variable(strategy, 0)
    slope = jax.jit(jax.grad(wrap(lambda x: lax.cond(x > 0, lambda: x * v, lambda: x))))

    def step():
        before = slope(1.0)
        scanned(lambda x: x + calls.assign_add(1))(0)
        v.assign(3 * v)
        return before, slope(1.0)

    assert [local(strategy, strategy.run(step))[0] for _ in range(2)] == [(2, 6), (6, 18)]
    assert int(calls) == 2
    write = wrap(lambda x: lax.cond(x > 0, lambda: x * v.assign(1.0), lambda: x))
    with pytest.raises(RuntimeError, match="jnp.where"):
        strategy.run(lambda: jax.grad(write)(1.0))

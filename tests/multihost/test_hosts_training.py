"""Training, datasets and checkpoints across real processes, against one device."""

import functools
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import replicax as rx

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
START = {"w": RANDOM.normal(size=(7, 5)).astype("float32"), "b": np.zeros((1, 5), "float32")}
ROWS = RANDOM.normal(size=(26, 7)).astype("float32")
BATCHES = [ROWS[:12], ROWS[12:24], ROWS[24:]]  # The last leaves a replica, or a host, empty.


def losses(params, x):
    return jnp.sum((jnp.tanh(x @ params["w"] + params["b"]) - x[:, :5]) ** 2, axis=1)


def transformation():
    return optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1, momentum=0.9))


@functools.cache
def on_one_device(epochs):
    params, state = START, transformation().init(START)
    for x in BATCHES * epochs:
        grads = jax.grad(lambda p, x=x: losses(p, x).mean())(params)
        updates, state = transformation().update(grads, state)
        params = optax.apply_updates(params, updates)
    assert not np.allclose(params["w"], START["w"])
    return params


def train(strategy, partitioner=None, directory=None):
    """One more epoch."""
    with strategy.scope():
        params = rx.Variable(START, partitioner=partitioner)
        optimizer = rx.Optimizer(transformation(), params)

    def step(x):
        loss = jax.grad(lambda p: rx.compute_average_loss(losses(p, x)))
        optimizer.apply_gradients(loss(params.value))

    if directory:
        manager = rx.CheckpointManager(directory, {"params": params, "optimizer": optimizer})
        is_first = manager.restore() is None
    for batch in strategy.distribute_dataset(BATCHES):
        strategy.run(step, args=(batch,))
    if directory and is_first:
        manager.save(1)
        manager.wait()
    return params.numpy()


def assert_trained(results, epochs):
    for params in results:
        for name, want in on_one_device(epochs).items():
            np.testing.assert_allclose(params[name], want, rtol=1e-5, atol=1e-6)
            np.testing.assert_array_equal(params[name], results[0][name])


def test_mirrored_training_equals_one_device(hosts):
    assert_trained(hosts(train), epochs=1)


def test_sharded_training_goes_on_from_two_processes_in_three_and_in_one(
    two_hosts, three_hosts, tmp_path
):
    go_on = functools.partial(train, partitioner=rx.FullyShardedPartitioner(), directory=tmp_path)
    assert_trained(two_hosts(go_on), epochs=1)
    assert_trained(three_hosts(go_on), epochs=2)
    assert_trained([train(rx.OneDeviceStrategy("CPU:0"), directory=tmp_path)], epochs=2)


def test_several_steps_in_one_program(two_hosts):
    def work(strategy):
        with strategy.scope():
            total = rx.Variable(0.0, aggregation="sum")

        def step(x):
            total.assign_add(x.sum())

        strategy.run_steps(step, iter(strategy.distribute_dataset(BATCHES)), 3)
        return float(total)

    np.testing.assert_allclose(two_hosts(work), [ROWS.sum()] * 2, rtol=1e-5)


def sum_own_batches(strategy, counts):
    """For two epochs: the steps taken, and the sum of batches of two ones."""
    per_step = len(strategy.extended.worker_devices)

    def read(context):
        return (
            [{"x": np.ones(2 // per_step, "int32")}] * counts[context.input_pipeline_id] * per_step
        )

    def step(batch):
        return batch["x"].sum()

    dataset, epochs = strategy.distribute_datasets_from_function(read), []
    for _ in range(2):
        sums = [int(strategy.reduce("sum", strategy.run(step, (batch,)))) for batch in dataset]
        epochs.append((len(sums), sum(sums)))
    return epochs


@pytest.mark.parametrize(("counts", "total"), [((3, 5), 16), ((0, 5), 10), ((5, 0), 10)])
def test_hosts_with_fewer_batches_take_part_until_all_have_finished(two_hosts, counts, total):
    assert two_hosts(functools.partial(sum_own_batches, counts=counts)) == [[(5, total)] * 2] * 2


def test_own_iterators_resume_and_refuse_another_host_count(two_hosts, three_hosts, tmp_path):
    def resume(strategy):
        def read(context):
            return np.arange(12).reshape(12, 1) + 100 * context.input_pipeline_id

        with strategy.scope():
            weight = rx.Variable(jax.process_count())
        batches = iter(strategy.distribute_datasets_from_function(read))
        manager = rx.CheckpointManager(tmp_path, {"weight": weight, "data": batches})
        if jax.process_count() == 3:
            with pytest.raises(ValueError, match=r"host count of 2.*restore\(items="):
                manager.restore()
            return manager.restore(items=["weight"]), int(weight)
        if manager.restore() is None:
            next(batches)
            manager.save(1)
            manager.wait()
        return np.asarray(strategy.gather(next(batches), axis=0)).tolist()

    assert two_hosts(resume) == two_hosts(resume) == [[2, 3, 102, 103]] * 2
    assert three_hosts(resume) == [(1, 2)] * 3


def test_sigterm_to_one_process_saves_the_same_step_on_all(three_hosts, tmp_path):
    def work(strategy):
        with strategy.scope():
            count = rx.Variable(0)
        manager = rx.CheckpointManager(tmp_path, {"count": count})

        def step():
            count.assign_add(1)

        for number in range(1, 100_000):
            strategy.run(step)
            if number == 20 and jax.process_index() == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            if manager.save_if_preempted(number):
                break
        count.assign(0)
        return number, manager.all_steps(), manager.restore(), int(count)

    results = three_hosts(work)
    assert (step := results[0][0]) >= 20
    assert results == [(step, [step], step, step)] * 3

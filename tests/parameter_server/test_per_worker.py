import dataclasses
import os
import threading
import time

import numpy as np
import pytest
from cluster_tools import on_each_worker, wait_until

import replicax as rx

SHARES = [[1, 2, 3], [4, 5, 6, 7, 8]]


@dataclasses.dataclass
class Box:
    inside: object


def test_each_worker_gets_its_own_value_wherever_it_is_nested(coordinator, tmp_path):
    values = rx.PerWorkerValues(["a", "b"])
    nested = {"list": [values], "object": Box(values)}
    assert on_each_worker(coordinator, lambda x: x, tmp_path, nested) == [
        {"list": [name], "object": Box(name)} for name in "ab"
    ]
    assert coordinator.schedule(lambda *, x: x, kwargs={"x": values}).fetch() in ("a", "b")
    assert rx.PerWorkerValue is rx.PerWorkerValues


def test_built_values_stay_on_their_worker(cluster, coordinator, tmp_path):
    files = coordinator.create_per_worker_values(lambda i: open(tmp_path / f"log{i}", "w"))  # noqa: SIM115
    pids = coordinator.create_per_worker_values(os.getpid)
    for length in (1, 2):
        written = on_each_worker(coordinator, lambda f: (f.write("x"), f.tell()), tmp_path, files)
        assert written == [(1, length)] * 2
    expected = [cluster.pid("worker", 0), cluster.pid("worker", 1)]
    assert on_each_worker(coordinator, int, tmp_path, pids) == expected


def test_iterators_advance_on_their_worker_and_each_iter_starts_again(coordinator, tmp_path):
    dataset = coordinator.create_per_worker_dataset(lambda: SHARES[rx.get_current_worker_index()])
    iterator = iter(dataset)
    assert isinstance(iterator, rx.PerWorkerValues)
    assert on_each_worker(coordinator, next, tmp_path, iterator) == [1, 4]
    assert on_each_worker(coordinator, next, tmp_path, iterator) == [2, 5]
    assert on_each_worker(coordinator, next, tmp_path, iter(dataset)) == [1, 4]


def test_each_worker_makes_a_distributed_dataset_anew(coordinator, strategy, tmp_path):
    def total(batch):
        return int(strategy.run(lambda x: x.sum(), (batch,)))

    batches = [np.array([1, 2]), np.array([3, 4]), np.array([5])]
    whole = strategy.experimental_distribute_dataset(batches, drop_remainder=True)
    assert coordinator.run_epoch(total, coordinator.create_per_worker_dataset(whole)) == [3, 7] * 2
    shares = strategy.distribute_datasets_from_function(
        lambda context: batches[context.input_pipeline_id :: context.num_input_pipelines]
    )
    iterator = iter(coordinator.create_per_worker_dataset(shares))
    assert on_each_worker(coordinator, lambda it: total(next(it)), tmp_path, iterator) == [3, 7]
    with pytest.raises(TypeError, match="belongs to another strategy"):
        coordinator.create_per_worker_dataset(rx.MirroredStrategy().distribute_dataset(batches))


def test_an_exhausted_iterator_says_what_to_do(coordinator):
    iterator = iter(coordinator.create_per_worker_dataset([]))
    with pytest.raises(RuntimeError, match="run_epoch"):
        coordinator.schedule(next, (iterator,)).fetch()


def test_an_uneven_epoch_counts_each_batch_once(coordinator):
    with coordinator.strategy.scope():
        count, total = rx.Variable(0), rx.Variable(0)

    def generate(context):
        yield from SHARES[context.input_pipeline_id]

    def add(batch):
        count.assign_add(1)
        total.assign_add(batch)
        return batch

    dataset = coordinator.create_per_worker_dataset(generate)
    for epochs in (1, 2):
        assert coordinator.run_epoch(add, dataset) == list(range(1, 9))
        assert (int(count), int(total)) == (8 * epochs, 36 * epochs)


def test_an_epoch_with_an_empty_share_and_extra_arguments(coordinator):
    dataset = coordinator.create_per_worker_dataset(lambda c: range(1500 * c.input_pipeline_id))
    results = coordinator.run_epoch(np.multiply, dataset, args=(rx.PerWorkerValues([0, 2]),))
    assert results == list(range(0, 3000, 2))


def test_an_error_ends_an_epoch_and_the_next_one_runs(coordinator):
    dataset = coordinator.create_per_worker_dataset(range(3))
    with pytest.raises(ZeroDivisionError):
        coordinator.run_epoch(lambda n: 1 / n, dataset)
    assert coordinator.run_epoch(abs, dataset) == [0, 1, 2] * 2


def test_scheduled_calls_run_during_an_epoch(coordinator, tmp_path):
    def wait_for_a_call(n):
        (tmp_path / "started").touch()
        time.sleep(0.01)
        return n

    def until_called():
        while not (tmp_path / "called").exists():
            yield 1

    def call_meanwhile():
        wait_until((tmp_path / "started").exists)
        coordinator.schedule((tmp_path / "called").touch)

    caller = threading.Thread(target=call_meanwhile)
    caller.start()
    dataset = coordinator.create_per_worker_dataset(until_called)
    assert set(coordinator.run_epoch(wait_for_a_call, dataset)) == {1}
    caller.join()
    coordinator.join()
    assert not coordinator._session.calls.ledger.finished().unfinished


def test_bad_per_worker_input(coordinator):
    with pytest.raises(ValueError, match="holds 3 values, but the cluster has 2 workers"):
        coordinator.schedule(print, (rx.PerWorkerValues([1, 2, 3]),))
    with pytest.raises(TypeError, match="one value for each worker"):
        rx.PerWorkerValues(3)
    with pytest.raises(TypeError, match="more than once"):
        coordinator.create_per_worker_dataset(iter([1]))
    dataset = coordinator.create_per_worker_dataset(lambda: None)
    with pytest.raises(TypeError, match="inside the scheduled function"):
        next(iter(dataset))
    with pytest.raises(TypeError, match="without `iter`"):
        coordinator.run_epoch(print, iter(dataset))
    with pytest.raises(TypeError, match="must return an iterable"):
        coordinator.run_epoch(print, dataset)


def test_tensorflows_pattern_of_a_compiled_function_over_an_iterator(coordinator, tmp_path):
    strategy = coordinator.strategy
    with strategy.scope():
        total = rx.Variable(0)

    def dataset_fn(context):
        return np.arange(8).reshape(4, 2)[context.input_pipeline_id :: context.num_input_pipelines]

    def step(batch):
        total.assign_add(batch.sum())
        return batch

    @rx.function
    def worker_fn(iterator):
        return strategy.run(step, args=(next(iterator),))

    iterator = iter(
        coordinator.create_per_worker_dataset(
            lambda: strategy.distribute_datasets_from_function(lambda c: list(dataset_fn(c)))
        )
    )
    seen = [on_each_worker(coordinator, worker_fn, tmp_path, iterator) for _ in range(2)]
    assert np.ravel(seen).tolist() == list(range(8))
    assert int(total) == 28
    with pytest.raises(RuntimeError, match="run_epoch"):
        coordinator.schedule(worker_fn, (iterator,)).fetch()

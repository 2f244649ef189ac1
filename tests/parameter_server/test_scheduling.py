import concurrent.futures
import functools
import os
import threading
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from cluster_tools import on_each_worker, wait_until

import replicax as rx
from replicax.parameter_server import call_queue
from replicax.parameter_server.engine import dispatcher


def test_calls_run_on_all_workers_and_return_their_results(cluster, coordinator, tmp_path):
    values = [coordinator.schedule(lambda x, *, y: x * y, (n,), {"y": n}) for n in range(300)]
    assert coordinator.fetch({"all": values, "plain": 7}) == {
        "all": [n * n for n in range(300)],
        "plain": 7,
    }
    assert coordinator.done()
    pids = on_each_worker(coordinator, os.getpid, tmp_path)
    assert pids == [cluster.pid("worker", 0), cluster.pid("worker", 1)]


def test_fetch_gives_numpy_and_get_gives_jax(coordinator):
    value = coordinator.schedule(lambda x: {"jax": x + 1, "host": np.ones(2)}, (jnp.arange(3),))
    assert type(value.fetch()["jax"]) is np.ndarray
    assert isinstance(value.get()["jax"], jax.Array)
    assert value.get()["jax"].tolist() == [1, 2, 3]
    assert value.get()["host"].dtype == np.float64


def test_a_task_key_that_is_used_again_brings_no_old_result(coordinator, monkeypatch):
    monkeypatch.setattr(dispatcher, "_RESTING_KEYS", 20)
    assert [coordinator.schedule(abs, (-n,)).fetch() for n in range(70)] == list(range(70))
    assert next(coordinator._session._dispatcher._new_keys) == 21


def test_one_worker_runs_calls_in_order(alone):
    seen = alone.create_per_worker_values(list)

    def note(seen, n):
        time.sleep(0.12 if n % 100 == 50 else 0)  # Makes the worker hand back part of a batch.
        seen.append(n)

    for n in range(400):
        alone.schedule(note, (seen, n))
    assert alone.schedule(list, (seen,)).fetch() == list(range(400))


def test_arguments_are_copied_when_scheduled_however_large(coordinator):
    data = np.zeros(500_000)
    values = []
    for n in range(4):
        data[:] = n
        values.append(coordinator.schedule(np.mean, (data,)))
    assert coordinator.fetch(values) == [0, 1, 2, 3]


def test_schedule_does_not_wait_until_the_caller_is_far_ahead(coordinator, tmp_path, monkeypatch):
    monkeypatch.setattr(call_queue, "MAX_CALLS", 50)
    gate, values = tmp_path / "gate", []

    def produce():
        for _ in range(80):
            values.append(coordinator.schedule(wait_until, (gate.exists,)))

    producer = threading.Thread(target=produce)
    producer.start()
    wait_until(lambda: len(values) == 50)
    producer.join(0.3)
    assert len(values) == 50
    assert not coordinator.done()
    gate.touch()
    producer.join()
    assert coordinator.fetch(values) == [None] * 80


class Tally:
    """Counts in a file each time that it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        self.__dict__.update(state)
        with open(self.path, "a") as file:
            file.write("x")


def test_a_function_is_sent_once_to_each_worker(coordinator, tmp_path):
    tally = Tally(tmp_path / "loads")
    for _ in range(200):
        coordinator.schedule(lambda: bool(tally))  # A new object each time, with the same code.
    coordinator.join()
    assert len(tally.path.read_text()) <= 2


def test_a_variable_is_pickled_once(coordinator):
    with coordinator.strategy.scope():
        counter = rx.Variable(0)
    coordinator.schedule(int, (counter,)).fetch()
    counter.later = threading.Lock()  # It would not pickle.
    assert coordinator.schedule(int, (counter,)).fetch() == 0


def test_a_step_of_any_kind_among_the_arguments_is_compiled_once(alone, tmp_path):
    class Model:
        factor = 2

        def __call__(self, x, offset=0):
            with open(tmp_path / "traces", "a") as file:
                file.write("x")
            return self.factor * x + offset

    model = Model()

    def results():
        steps = [model, model.__call__, functools.partial(model, offset=0)]
        return alone.fetch([alone.schedule(alone.strategy.run, (s, (1,))) for s in steps * 3])

    assert results() + results() == [2] * 18
    assert (tmp_path / "traces").read_text() == "xxx"
    model.factor = 3
    assert results() == [3] * 9


def test_a_function_is_sent_again_when_a_name_that_it_uses_is_rebound(coordinator):
    rate = 1

    def helper():
        return rate

    def read():
        return helper()

    wrapped = functools.partial(read)
    assert coordinator.fetch([coordinator.schedule(f) for f in (read, wrapped)]) == [1, 1]
    rate = 2
    assert coordinator.fetch([coordinator.schedule(f) for f in (read, wrapped)]) == [2, 2]


def test_an_error_is_raised_once_with_its_traceback_and_cancels_the_queue(alone, tmp_path):
    def explode():
        while not (tmp_path / "queued").exists():
            time.sleep(0.01)
        raise KeyError("no such feature")

    before = alone.schedule(lambda: "ran")
    failed = alone.schedule(explode)
    queued = [alone.schedule((tmp_path / "ran").touch) for _ in range(100)]
    (tmp_path / "queued").touch()
    with pytest.raises(KeyError, match="no such feature") as caught:
        alone.join()
    text = "".join(traceback.format_exception(caught.value))
    assert "worker 0" in text
    assert 'raise KeyError("no such feature")' in text
    alone.join()
    assert before.fetch() == "ran"
    assert not (tmp_path / "ran").exists()
    with pytest.raises(concurrent.futures.CancelledError, match="no such feature"):
        queued[-1].fetch()
    with pytest.raises(KeyError):
        failed.fetch()
    assert alone.schedule(lambda: "again").fetch() == "again"


def test_schedule_raises_an_earlier_error_once_and_queues_nothing(coordinator, tmp_path):
    failed = coordinator.schedule(lambda: 1 / 0)
    coordinator._session.calls.wait(failed._outcome)
    with pytest.raises(ZeroDivisionError):
        coordinator.schedule((tmp_path / "ran").touch)
    coordinator.join()
    assert not (tmp_path / "ran").exists() and coordinator.schedule(lambda: 3).fetch() == 3


def test_an_error_that_fetch_raised_does_not_reach_join(coordinator):
    with pytest.raises(ZeroDivisionError):
        coordinator.fetch([coordinator.schedule(lambda n: 1 / n, (n,)) for n in range(-5, 5)])
    coordinator.join()


def test_a_loop_without_a_join_still_hears_of_an_error(coordinator, monkeypatch):
    monkeypatch.setattr(call_queue, "MAX_CALLS", 20)
    with pytest.raises(ZeroDivisionError):
        for _ in range(100):
            coordinator.schedule(lambda: 1 / 0)


def test_errors_that_do_not_pickle_or_would_end_the_caller(coordinator):
    def with_a_lock():
        raise ValueError("held", threading.Lock())

    def leave():
        raise SystemExit(3)

    for fn, message in [(with_a_lock, "ValueError.*held"), (leave, "SystemExit: 3")]:
        with pytest.raises(RuntimeError, match=message):
            coordinator.schedule(fn).fetch()
    with pytest.raises(TypeError, match="result cannot be pickled"):
        coordinator.schedule(threading.Lock).fetch()


def test_bad_input_raises_at_schedule_and_harms_nothing(coordinator):
    lock = threading.Lock()
    value = coordinator.schedule(abs, (-1,))
    with pytest.raises(TypeError, match="An argument cannot be pickled.*lock"):
        coordinator.schedule(print, (lock,))
    with pytest.raises(TypeError, match="The function '<lambda>'.*cannot be pickled.*lock"):
        coordinator.schedule(lambda: lock)
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        coordinator.schedule(abs, np.ones(3))
    with pytest.raises(ValueError, match="Each call would get a copy"):
        coordinator.schedule(next, (iter([1, 2]),))
    with pytest.raises(TypeError, match="takes a function"):
        coordinator.schedule(3)
    with pytest.raises(ValueError, match=r"value.fetch\(\)"):
        coordinator.schedule(abs, (value,))
    with pytest.raises(RuntimeError, match="not a worker"):
        rx.get_current_worker_index()
    with pytest.raises(ValueError, match="needs a ParameterServerStrategy"):
        rx.ClusterCoordinator(rx.MirroredStrategy())
    assert value.fetch() == 1


def test_workers_take_over_the_settings_that_change_results(cluster):
    with jax.enable_x64(True), rx.ParameterServerStrategy(cluster) as strategy:
        assert rx.ClusterCoordinator(strategy).schedule(jnp.ones, (1,)).fetch().dtype == np.float64


@pytest.mark.slow
def test_dropped_results_are_freed(cluster, coordinator):
    tasks = [("worker", 0), ("worker", 1), ("ps", 0)]
    watched = [psutil.Process(), *(psutil.Process(cluster.pid(*task)) for task in tasks)]

    def run(calls):
        for _ in range(calls):
            coordinator.schedule(bytes, (100_000,))
        coordinator.join()
        return np.array([process.memory_info().rss for process in watched])

    before = run(500)
    assert max(run(2000) - before) < 80e6

"""The background thread, and iterators that go on where another stopped."""

import itertools
import json
import threading
import traceback

import grain
import numpy as np
import pytest
from tools import mirrored

import replicax as rx


def ids(strategy, batches):
    return [row for batch in batches for row in strategy.gather(batch, axis=0).tolist()]


def numbered(count):
    return [np.array([2 * i, 2 * i + 1]) for i in range(count)]


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


def test_it_reads_ahead_but_only_so_far():
    reached = [threading.Event() for _ in range(100)]

    def source():
        for event in reached:
            event.set()
            yield np.ones(2)

    options = rx.InputOptions(per_replica_buffer_size=3)
    batches = iter(mirrored(2).distribute_dataset(source(), options))
    next(batches)
    assert reached[4].wait(60)  # One taken, three in the buffer, and one in the thread's hand.
    assert not reached[5].wait(0.1)


def test_with_no_buffer_there_is_no_thread(new_threads):
    source = iter(numbered(3))
    batches = iter(
        mirrored(2).distribute_dataset(source, rx.InputOptions(False, "per_worker", False, 0))
    )
    next(batches)
    assert (new_threads(), len(list(source))) == (set(), 2)


def test_an_error_arrives_at_its_batch_with_its_traceback(new_threads):
    def faulty_reader():
        yield from numbered(2)
        raise KeyError("no such record")

    strategy, seen = mirrored(2), []
    options = rx.InputOptions(per_replica_buffer_size=8)
    with pytest.raises(KeyError, match="no such record") as caught:
        for batch in strategy.distribute_dataset(faulty_reader(), options):
            seen += ids(strategy, [batch])
    assert seen == [0, 1, 2, 3]
    assert traceback.extract_tb(caught.tb)[-1].name == "faulty_reader"
    assert not new_threads()


def test_leaving_a_loop_leaves_no_thread(new_threads):
    dataset = mirrored(2).distribute_dataset(numbered(50))
    for _ in dataset:
        assert len(new_threads()) == 1
        break
    assert not new_threads()
    with pytest.raises(ZeroDivisionError):
        for _ in dataset:
            raise ZeroDivisionError
    assert not new_threads()
    with pytest.raises(TypeError):
        list(mirrored(2).distribute_dataset(["bad", *numbered(50)]))
    assert not new_threads()
    batches = iter(dataset)
    list(batches)
    assert not new_threads()


def test_close_ends_the_thread_and_loses_no_batch(new_threads):
    strategy = mirrored(2)
    batches = iter(strategy.distribute_datasets_from_function(lambda _: iter(numbered(9))))
    seen = ids(strategy, [next(batches)])
    batches.close()
    assert not new_threads()
    assert seen + ids(strategy, batches) == list(range(18))


@pytest.mark.parametrize("taken", [0, 1, 3, 5])
@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("from_function", [False, True])
def test_the_state_counts_what_was_taken(taken, container, from_function):
    strategy, options = mirrored(2), rx.InputOptions(per_replica_buffer_size=4)

    def start():
        source = container(numbered(9))
        if from_function:
            return iter(strategy.distribute_datasets_from_function(lambda _: source, options))
        return iter(strategy.distribute_dataset(source, options))

    first, second = start(), start()
    seen = ids(strategy, itertools.islice(first, taken))
    second.set_state(through_json(first.get_state()))
    assert second.get_state() == first.get_state()
    assert seen + ids(strategy, second) == list(range(18))


def test_going_back_and_forth_on_a_used_iterator():
    strategy = mirrored(2)
    batches = iter(strategy.distribute_dataset(numbered(4)))
    states = [batches.get_state() for _ in batches]
    for index in (0, 2, 1):
        batches.set_state(states[1])
        batches.set_state(states[index])
        assert ids(strategy, [next(batches)]) == [2 * index + 2, 2 * index + 3]


def test_grain_resumes_in_the_second_epoch_without_reading_the_first():
    read = []

    def start(replicas):
        rows = grain.MapDataset.range(12).shuffle(seed=3).repeat(3)
        source = rows.map(lambda i: read.append(i) or i).batch(4)
        strategy = mirrored(replicas)
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return strategy, iter(strategy.distribute_dataset(source.to_iter_dataset(options)))

    undisturbed = ids(*start(2))
    assert undisturbed[:12] != undisturbed[12:24]
    strategy, first = start(2)
    ids(strategy, itertools.islice(first, 4))
    first.close()
    read.clear()
    strategy, second = start(3)
    second.set_state(through_json(first.get_state()))
    assert ids(strategy, second) == read == undisturbed[16:]


class Reshuffled:
    """Has a new order for each `iter`, as a seeded PyTorch DataLoader has."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.rng.permutation(12).reshape(6, 2))


def test_skipping_ahead_stays_in_the_epoch_and_warns_of_other_data():
    strategy = mirrored(2)
    first, same, other = (iter(strategy.distribute_dataset(Reshuffled(s))) for s in (0, 0, 1))
    next(first)
    same.set_state(first.get_state())
    with pytest.warns(UserWarning, match="Seed the shuffle"):
        other.set_state(first.get_state())
    assert ids(strategy, same) == ids(strategy, first)


def test_a_state_that_does_not_fit_changes_nothing():
    strategy = mirrored(2)
    long = iter(strategy.distribute_dataset(numbered(9)))
    own = iter(strategy.distribute_datasets_from_function(lambda _: numbered(9)))
    list(long)
    batches = iter(strategy.distribute_dataset(numbered(3)))
    for state, words in [
        (long.get_state(), "only 3 batches"),
        (own.get_state(), "not the same"),
        (long.get_state() | {"version": 2}, "Upgrade"),
        ({"batches": 1}, "what `get_state` returned"),
    ]:
        with pytest.raises(ValueError, match=words):
            batches.set_state(state)
    assert ids(strategy, batches) == list(range(6))


def test_a_generator_cannot_go_back():
    strategy = mirrored(2)
    batches = iter(strategy.distribute_dataset(iter(numbered(3))))
    start = batches.get_state()
    next(batches)
    with pytest.raises(ValueError, match="cannot go back"):
        batches.set_state(start)
    assert ids(strategy, batches) == [2, 3, 4, 5]


def test_another_replica_count_is_refused_where_it_changes_the_batches():
    def start(replicas):
        def read(context):
            return np.arange(24).reshape(-1, context.get_per_replica_batch_size(12))

        return iter(mirrored(replicas).distribute_datasets_from_function(read))

    first = start(2)
    next(first)
    with pytest.raises(ValueError, match=r"with 2 replicas.*restore\(items="):
        start(3).set_state(first.get_state())

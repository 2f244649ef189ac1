"""Batches with strings, single values, records, tables and graphs in them."""

import collections
import dataclasses
import datetime
import pathlib
import pickle
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tools import assert_close, mirrored, per_replica

import replicax as rx


def only_batch(strategy, batch):
    (result,) = strategy.distribute_dataset([batch])
    return result


def dealt(strategy, batches):
    return strategy.distribute_datasets_from_function(lambda _: batches)


def in_each_view(strategy, step):
    def run(batch):
        return strategy.run(step, args=(batch,))

    return [run, strategy.jit(step), rx.function(run)]


@given(rows=st.integers(0, 20), replicas=st.integers(1, 8))
@example(rows=0, replicas=2)
@example(rows=2, replicas=1)
def test_objects_follow_their_rows(rows, replicas):
    strategy, days = mirrored(replicas), np.arange(rows)
    columns = {
        "names": [f"{i}.png" for i in range(rows)],
        "array": days.astype(str),
        "paths": [pathlib.Path(str(i)) for i in range(rows)],
        "words": [["a"] * (i % 3) for i in range(rows)],
        "records": [{"id": str(i), "starts": [i]} for i in range(rows)],
        "sizes": [{"height": i} for i in range(rows)],
        "gaps": [None if i < 3 else "caption" for i in range(rows)],
        "dates": days.astype("datetime64[D]"),
        "durations": days.astype("timedelta64[h]"),
    }
    batch = only_batch(strategy, {"id": days, "on_host": columns})
    for part in strategy.local_results(batch):
        for name, column in columns.items():
            assert list(part["on_host"][name]) == [column[i] for i in part["id"].tolist()]
    for name, got in strategy.gather(batch["on_host"], axis=0).items():
        assert list(got) == list(columns[name]) == list(batch["on_host"][name])
        assert getattr(got, "dtype", list) == getattr(columns[name], "dtype", list)


@pytest.mark.parametrize("replicas", [1, 3])
def test_new_strings_and_numbers_compile_nothing_and_come_back(replicas):
    strategy, traces = mirrored(replicas), []
    source = [
        {"x": np.arange(3.0), "id": tuple(names), "scale": n, "task": "add", "train": True}
        for n, names in enumerate(["abc", "def"], 2)
    ]

    def step(batch):
        traces.append(batch["task"])
        assert batch["task"] == "add" and batch["train"] is True
        return jax.tree.map(jnp.negative, [batch["id"], batch["x"] * batch["scale"]])

    for call in in_each_view(strategy, step):
        first, second = strategy.distribute_dataset(source)
        call(first)
        count = len(traces)
        names, values = strategy.gather(call(second), axis=0)
        assert (names, values.tolist(), len(traces)) == (list("def"), [0, -3, -6], count)
    whole = strategy.gather(second, axis=0)
    assert (whole["id"], whole["scale"], whole["task"]) == (list("def"), 3, "add")


@pytest.mark.parametrize("replicas", [1, 2])
def test_run_steps_takes_them_too(replicas):
    strategy = mirrored(replicas)
    source = [
        {"x": np.ones(2), "id": [str(i), "b"], "n": i, "half": np.float32(0.5), "double": i > 1}
        for i in range(4)
    ]

    def step(batch):
        return jnp.sum(batch["x"]) * batch["n"] * batch["half"] * (2 if batch["double"] else 1)

    sums = strategy.run_steps(step, iter(strategy.distribute_dataset(source)), 4)
    assert strategy.reduce("sum", sums).tolist() == [0, 1, 4, 6]
    sums = strategy.run_steps(strategy.jit(step), iter(strategy.distribute_dataset(source)), 4)
    assert sums.tolist() == [0, 1, 4, 6]
    sums = strategy.run_steps(step, iter(dealt(strategy, source)), 4)
    assert float(strategy.reduce("sum", sums, axis=0)) == 11


def test_run_steps_returns_strings_as_it_does_arrays():
    strategy, ids = mirrored(2), np.arange(12).reshape(3, 4)
    source = [{"x": x, "id": list(map(str, x)), "task": str(x[0] > 4)} for x in ids]

    def step(batch):
        return batch["x"], batch["id"]

    def check(result, axis):
        numbers, names = strategy.gather(result, axis)
        assert names == np.array(numbers).astype(str).tolist()

    for make in (iter, lambda dataset: iter(list(dataset))):
        result = strategy.run_steps(step, make(strategy.distribute_dataset(source)), 4)
        check(result, 0), check(result, 1)
        assert strategy.local_results(result[1])[1] == [["2", "3"], ["6", "7"], ["10", "11"]]
        check(
            strategy.run_steps(strategy.jit(step), make(strategy.distribute_dataset(source)), 4), 0
        )
    with jax.disable_jit():
        check(strategy.run_steps(step, iter(strategy.distribute_dataset(source)), 2), 1)


@pytest.mark.parametrize("use", [len, list, np.asarray, lambda x: x == "a", lambda x: x[0]])
def test_a_step_that_reads_strings_is_told_why_it_cannot(use):
    strategy = mirrored(2)
    batch = only_batch(strategy, {"x": np.ones(2), "id": ["a", "b"]})
    with pytest.raises(TypeError, match=r"args\[0\]\['id'\] holds strings"):
        strategy.run(lambda batch: use(batch["id"]), args=(batch,))


def test_resuming_notices_other_strings():
    strategy = mirrored(2)
    first, same, other = (
        iter(strategy.distribute_dataset([(np.ones(2), [name, object()], 3, "task")] * 2))
        for name in "aab"
    )
    next(first)
    same.set_state(first.get_state())
    assert len(list(same)) == 1
    with pytest.warns(UserWarning, match="not the batch that it was"):
        other.set_state(first.get_state())


class Encoding(collections.UserDict):
    def __getattr__(self, name):
        try:
            return vars(self)["data"][name]
        except KeyError:
            raise AttributeError(name) from None


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    ids: np.ndarray
    mask: np.ndarray
    source: str = "books"

    def __post_init__(self):
        assert isinstance(self.ids, np.ndarray)

    @property
    def real_ids(self):
        return self.ids * self.mask


@pytest.mark.parametrize(
    "make",
    [
        Encoding,
        lambda **columns: Encoding({name: x.tolist() for name, x in columns.items()}),
        Record,
        types.SimpleNamespace,
        lambda **columns: pd.DataFrame(columns),
    ],
)
def test_containers_keep_their_attributes(make):
    strategy, ids = mirrored(2), np.arange(4) + 20_000_001
    mask = np.array([1, 0, 1, 1], np.int8)
    batch = only_batch(strategy, {"inner": make(ids=ids, mask=mask)})
    for call in in_each_view(strategy, lambda b: b["inner"].ids * b["inner"].mask):
        assert strategy.gather(call(batch), axis=0).tolist() == (ids * mask).tolist()
    whole = pickle.loads(pickle.dumps(jax.device_get(strategy.gather(batch["inner"], axis=0))))
    assert (whole.ids.tolist(), whole.mask.tolist()) == (ids.tolist(), mask.tolist())


def test_a_dataclass_keeps_its_class_and_stays_unregistered():
    batch = only_batch(mirrored(1), record := Record(np.array([3, 4]), np.array([0, 1])))
    assert isinstance(batch, Record)
    assert (batch.real_ids.tolist(), batch.source) == ([0, 4], "books")
    assert jax.tree.leaves(record) == [record]


def test_a_data_frame_keeps_each_columns_type():
    strategy, when = mirrored(2), pd.date_range("2020-01-01", periods=3)
    columns = {"n": pd.array([1, 2, 3], "Int64"), "x": [0.5, np.nan, 1], 0: list("abc")}
    frame = pd.DataFrame(columns | {"when": when}, index=[7, 5, 6])
    got = strategy.gather(only_batch(strategy, frame), axis=0)
    assert (got["n"].dtype, got["x"].dtype, list(got[0])) == (np.int32, np.float32, list("abc"))
    assert (got["when"] == when).all()
    with pytest.raises(TypeError, match="in a list"):
        strategy.distribute_dataset(frame)


@pytest.mark.parametrize(
    "leaf, error, words",
    [
        (np.ma.array([1.0, 2.0], mask=[0, 1]), TypeError, "is a masked array"),
        ([1.0, np.ma.masked], TypeError, "is a masked array"),
        (pd.Series([2**25 + 1, None], dtype="Int64"), TypeError, "has missing values"),
        (["a", "b", "c"], ValueError, "has 3 rows"),
        ([[1, 2], []], ValueError, "rows have different lengths"),
        ([np.ones(3), np.ones(1)], ValueError, "seem to be rows.*np.stack"),
        ([{"box": [1, 2, 3]}] * 2, ValueError, "seem to be rows.*np.stack"),
        ((5, 6), ValueError, "Make it a list"),
        (object(), TypeError, "is a object"),
    ],
)
def test_what_cannot_arrive_intact_is_named(leaf, error, words):
    with pytest.raises(error, match=rf"batch\['y'\].*{words}"):
        only_batch(mirrored(2), {"x": np.ones(2), "y": leaf})


def test_a_list_of_rows_is_told_from_a_list_of_columns():
    strategy, x = mirrored(2), np.ones(2)
    for rows in (
        [x] * 4,
        {"x": [x, x], "y": x},
        [{"x": x, "label": 1}] * 2,
        {"x": [x] * 5, "y": [x] * 5},
    ):
        with pytest.warns(UserWarning, match="seem to be rows"):
            only_batch(strategy, rows)
    with warnings.catch_warnings(action="error"):
        for columns in [x, x], ((x, x), x), ([x] * 5, x), ([x, np.ones((2, 3))], x):
            only_batch(strategy, columns)
        list(strategy.distribute_dataset([([x, x], x) for x in (np.ones(4), x)]))
    ragged = only_batch(strategy, (x, np.fromiter([[1, 2], []], object)))
    assert strategy.gather(ragged, axis=0)[1].tolist() == [[1, 2], []]


def test_columns_that_are_named_like_a_dicts_methods():
    strategy = mirrored(2)
    batch = only_batch(strategy, pd.DataFrame({"values": [1, 2], "items": [3, 4]}))
    total = strategy.run(lambda b: b["items"] * sum(b.values()), (batch,))
    whole = pickle.loads(pickle.dumps(jax.device_get(strategy.gather(batch, axis=0))))
    assert strategy.gather(total, axis=0).tolist() == [12, 24]
    assert {name: x.tolist() for name, x in whole.items()} == {"items": [3, 4], "values": [1, 2]}
    for use in (lambda b: 2 * b.items, lambda b: b.items.sum(), lambda b: b.items[0]):
        with pytest.raises(TypeError, match=r"use `batch\['items'\]`"):
            strategy.run(use, (batch,))


@pytest.mark.parametrize("replicas", [1, 2])
def test_gather_takes_a_batch_with_a_single_number(replicas):
    strategy = mirrored(replicas)
    batch = only_batch(strategy, {"x": np.arange(2), "scale": 3})
    for call in in_each_view(strategy, lambda b: b):
        whole = strategy.gather(call(batch), axis=0)
        assert (whole["x"].tolist(), whole["scale"].tolist()) == ([0, 1], 3)
    if replicas > 1:
        source = [{"x": np.ones(1), "n": n} for n in (4, 5, 6)]
        assert [strategy.gather(b, 0)["n"].tolist() for b in dealt(strategy, source)] == [
            [4, 5],
            [6],
        ]
        with pytest.raises(ValueError, match=r"may differ.*strategy\.reduce"):
            strategy.gather(strategy.run(lambda b: (b["x"], b["x"].sum()), (batch,)), axis=0)


def test_masks_and_units_are_not_dropped_from_arguments_either():
    strategy = mirrored(2)
    for x in np.ma.array(np.ones(2, "f"), mask=[0, 1]), np.timedelta64(3, "h"):
        with pytest.raises(TypeError, match=r"args\[0\] is"):
            strategy.run(jnp.sum, args=(x,))
    day = datetime.date(2020, 1, 1)
    batch = only_batch(strategy, (np.ma.array([1, 2]), [np.int64(3), np.int64(4)], day))
    assert [np.asarray(x).tolist() for x in strategy.gather(batch, 0)] == [[1, 2], [3, 4], day]


@pytest.mark.parametrize("key", ["edge_index", "links"])
def test_graphs_are_dealt_whole_and_an_idle_replica_adds_nothing(key):
    strategy, rng = mirrored(4), np.random.default_rng(0)
    graphs = [
        {"nodes": rng.normal(size=(n, 3)), key: rng.integers(n, size=(2, n + 2)), "name": f"g{n}"}
        for n in (4, 5, 4)
    ]

    def losses(w, graph):
        messages = graph["nodes"][graph[key][0]] @ w
        return jax.ops.segment_sum(messages, graph[key][1], len(graph["nodes"])) ** 2

    def step(graph):
        return jax.grad(lambda w: rx.compute_average_loss(losses(w, graph)))(jnp.ones(3))

    (batch,) = dealt(strategy, graphs)
    want = jax.grad(lambda w: sum(losses(w, graph).sum() for graph in graphs) / 13)(jnp.ones(3))
    assert_close(strategy.reduce("sum", strategy.run(step, args=(batch,))), want)
    assert strategy.gather(batch["name"], axis=0) == ["g4", "g5", "g4"]


def test_two_rows_of_tokens_are_not_taken_for_edges():
    strategy = mirrored(3)
    source = [{"tokens": np.ones((2, n), int), "weights": np.ones(5)} for n in (3, 4)]
    (batch,) = dealt(strategy, source)
    assert [len(x) for x in strategy.local_results(batch["tokens"])] == [2, 2, 0]


def test_single_values_of_dealt_batches():
    strategy = mirrored(2)
    source = [{"x": np.ones(1), "n": i, "odd": i % 2 == 1, "task": "t"} for i in range(3)]
    first, last = dealt(strategy, source)
    out = strategy.run(lambda b: b["n"] + 10 * b["odd"] + 100 * (b["task"] == "t"), args=(first,))
    assert list(map(int, strategy.local_results(out))) == [100, 111]
    assert [strategy.gather(batch["task"], 0) for batch in (first, last)] == [["t", "t"], ["t"]]


@pytest.mark.parametrize("source", [range(1, 4), np.arange(1.0, 4.0), [True] * 3])
def test_a_dataset_of_scalars(source):
    strategy = mirrored(2)
    with pytest.warns(UserWarning, match="those replicas get zeros"):
        got = [np.array(strategy.local_results(x)).tolist() for x in dealt(strategy, source)]
    assert got == [[source[0], source[1]], [source[2], 0]]
    assert [x.item() for x in dealt(mirrored(1), source)] == list(source)
    with pytest.raises(ValueError, match="Batch the data first"):
        next(iter(strategy.distribute_dataset(source)))


@pytest.mark.parametrize("replicas", [1, 2])
def test_element_spec_loses_no_batch(replicas):
    strategy = mirrored(replicas)
    source = [{"x": np.full((n, 5), n), "id": ["a"] * n, "rate": 0.5} for n in (4, 3)]
    dataset = strategy.distribute_dataset(iter(source))
    spec = dataset.element_spec
    assert (spec["x"].shape, spec["x"].dtype, spec["rate"].shape) == ((None, 5), np.int32, ())
    assert spec["x"].value_type is (rx.PerReplica if replicas > 1 else jax.Array)
    iterator = iter(dataset)
    assert iterator.element_spec == spec
    batches = list(iterator)
    assert iterator.element_spec == spec
    assert [len(batch["id"]) for batch in batches] == [4, 3]
    assert all(spec[key].is_compatible_with(x) for batch in batches for key, x in batch.items())
    assert not spec["x"].is_compatible_with(np.ones((2, 4), np.int32))
    with pytest.raises(ValueError, match="not known"):
        _ = strategy.distribute_dataset([]).element_spec


@pytest.mark.slow
@settings(max_examples=6)
@example(shapes=[(2, 1), (0, 3), (1, 2)], axis=0)
@example(shapes=[(0, 0), (0, 0)], axis=0)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=4),
    axis=st.integers(0, 1),
)
def test_gather_pads_the_other_axes(shapes, axis):
    strategy = mirrored(len(shapes))
    parts = [np.arange(m * n).reshape(m, n) + 10 * i for i, (m, n) in enumerate(shapes)]
    longest = max(shape[1 - axis] for shape in shapes)
    widths = [[(0, 0 if i == axis else longest - n) for i, n in enumerate(s)] for s in shapes]
    want = np.concatenate([np.pad(*pair, constant_values=-1) for pair in zip(parts, widths)], axis)

    def gather(strategy, x):
        return strategy.gather({"x": x}, axis, pad_value=-1)["x"]

    value = per_replica(strategy, parts)
    inside = strategy.run(lambda x: rx.get_replica_context().merge_call(gather, (x,)), (value,))
    assert gather(strategy, value).tolist() == want.tolist()
    assert strategy.local_results(inside)[-1].tolist() == want.tolist()


def test_a_pad_value_must_fit():
    strategy = mirrored(2)
    value = per_replica(strategy, [[[1]], [[2, 3]]], np.uint8)
    for pad_value, words in [(None, "pass `pad_value`"), (-1, "cannot hold"), ([0], "one number")]:
        with pytest.raises(ValueError, match=words):
            strategy.gather(value, 0, pad_value=pad_value)

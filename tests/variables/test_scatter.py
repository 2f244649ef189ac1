"""`Variable.scatter_*`, indices, and the options that TensorFlow's programs pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scatters import START, after_each_scatter, scatter_in_every_way
from tools import assert_close, local, lowered, mirrored, per_replica, replica_id, variable

import replicax as rx

BY_ROWS = rx.FixedShardsPartitioner(2)


def by_columns(shape, dtype, axis=0):
    return [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "partitioner"),
    [("run", BY_ROWS), ("run", by_columns), ("function", None), ("jit", BY_ROWS)],
)
def test_every_scatter_matches_a_loop(way, partitioner):
    strategy = mirrored(4)
    v = variable(strategy, START, partitioner=partitioner)

    def step():
        return scatter_in_every_way(v, v.read_value)

    call = {"run": lambda: strategy.local_results(strategy.run(step))[-1]}.get(way)
    seen = (call or {"function": rx.function, "jit": strategy.jit}[way](step))()
    assert_close(seen, after_each_scatter())
    assert_close(v.numpy(), seen[-1])
    assert np.isfinite(v._storage.arrays[0]).all()  # Its padding too.


@pytest.mark.parametrize(
    "make",
    [
        rx.Variable,
        lambda x: variable(mirrored(2), x),
        lambda x: variable(mirrored(4), x, partitioner=BY_ROWS),
        lambda x: variable(rx.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:2"), x),
        lambda x: variable(mirrored(2), x, synchronization="on_read", aggregation="sum"),
    ],
    ids=["unowned", "mirrored", "sharded", "central", "on read"],
)
def test_scatters_outside_a_step_leave_earlier_values_alone(make):
    v = make(np.zeros((3, 2), np.int32)).assign([[1, 2], [-7, 7], [5, 6]])
    before = v.value
    v.scatter_div(rx.IndexedSlices(2, [1])).scatter_add(rx.IndexedSlices([], []))
    v.batch_scatter_update(rx.IndexedSlices([[0], [9], [8]], [[0], [1], [0]]))
    assert v.numpy().tolist() == [[0, 2], [-3, 9], [8, 6]] and before[1, 0] == -7


@pytest.mark.filterwarnings("ignore:The MEAN aggregation")
@pytest.mark.parametrize("ids", [[[0, 4], [4, 1]], [[0, 4, 4], [1]], [[4], []]], ids=str)
def test_the_replicas_updates_are_joined_by_the_aggregation(ids):
    strategy, zeros = mirrored(2), np.zeros(5, np.float32)
    summed = variable(strategy, zeros, aggregation="sum", partitioner=BY_ROWS)
    mean, first = (variable(strategy, zeros, aggregation=a) for a in ("mean", "only_first_replica"))
    own = variable(strategy, zeros, synchronization="on_read", aggregation="sum")

    def step(ids):
        for v in (summed, mean, first, own):
            v.scatter_add(rx.IndexedSlices(jnp.full(len(ids), replica_id() + 1.0), ids))

    strategy.run(step, (per_replica(strategy, ids, np.int32),))
    each = [(i + 1.0) * np.bincount(np.int32(x), minlength=5) for i, x in enumerate(ids)]
    got = [v.numpy() for v in (summed, mean, first)], local(strategy, own)
    assert_close(got, ([sum(each), sum(each) / 2, each[0]], [x.tolist() for x in each]))


def test_a_scatter_moves_no_table_and_skips_a_traced_index_out_of_range():
    strategy = mirrored(2)
    v = variable(strategy, START, partitioner=BY_ROWS)

    def step(ids):
        v.scatter_update(rx.IndexedSlices(0.0, ids))

    ids = np.array([-1, 5, 9, 3])
    strategy.run(step, (ids,))
    assert_close(v.numpy(), START * (np.arange(5) != 3)[:, None])
    assert "stablehlo.all_" not in lowered(strategy, step, ids)


def test_bad_scatters_are_refused():
    strategy = mirrored(2)
    v, summed = variable(strategy, START), variable(strategy, START, aggregation="sum")
    for error, message, step in [
        (IndexError, "index 5 .* axis 0", lambda: v.scatter_add(rx.IndexedSlices(1.0, [5]))),
        (IndexError, "index -1 .* axis 1", lambda: v.scatter_nd_add([[0, -1]], [1.0])),
        (ValueError, r"need \(1, 3\)", lambda: v.scatter_add(rx.IndexedSlices([1.0], [0]))),
        (ValueError, "for 3 axes", lambda: v.scatter_nd_add([[0, 0, 0]], [1.0])),
        (TypeError, "IndexedSlices", lambda: v.scatter_add(START)),
        (TypeError, "integers", lambda: v.scatter_add(rx.IndexedSlices(1.0, [0.5]))),
        (ValueError, "may differ", lambda: v.scatter_add(rx.IndexedSlices(1.0, replica_id()))),
        (NotImplementedError, "SUM", lambda: summed.scatter_max(rx.IndexedSlices(1.0, [0]))),
    ]:
        with pytest.raises(error, match=message):
            strategy.run(step)
    assert_close(v.numpy(), START)


def test_an_index_that_is_known_to_be_out_of_range_raises():
    strategy = mirrored(2)
    v = variable(strategy, START, partitioner=BY_ROWS)
    keys = [5, -6, np.int64(5), (0, 3), (..., 3), (None, slice(9), -4), np.array([0, 5])]
    for key in [*keys, jnp.array([5]), (np.ones(5, bool), 3), ([0, 1], [0, 3])]:
        with pytest.raises(IndexError, match="out of range for axis"):
            v[key]
    with pytest.raises(IndexError, match="index 5 is out of range for axis 0"):
        strategy.run(lambda: v[5])
    for key in [-5, (..., 2), (None, 4), slice(9), (START > 3,), (True, 4)]:
        assert_close(v[key], START[key])


def test_a_64_bit_variable_warns_without_x64():
    for make in (
        lambda: rx.Variable(0, dtype=np.int64),
        lambda: rx.Variable(jax.nn.initializers.zeros, dtype="float64", shape=(2,)),
        lambda: rx.Variable(jax.ShapeDtypeStruct((2,), np.uint64)),
    ):
        with pytest.warns(UserWarning, match="jax_enable_x64") as caught:
            assert make().dtype.itemsize == 4
        assert [warning.filename for warning in caught] == [__file__]
        with jax.enable_x64(True):
            assert make().dtype.itemsize == 8


def test_none_means_the_default_and_a_variable_knows_its_strategy():
    strategy = mirrored(2)
    v = rx.create_mirrored_variable(strategy, 0.0, synchronization=None, aggregation=None)
    assert (v.synchronization.name, v.aggregation.name) == ("AUTO", "NONE")
    assert v.distribute_strategy is strategy and rx.Variable(0).distribute_strategy is None

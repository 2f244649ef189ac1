"""Reprs and notebook views."""

import html
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import replicax as rx

FOUR = [f"CPU:{i}" for i in range(4)]
MARKUP = '<img src="x">'


def rows(thing):
    return cells(thing._repr_html_())


def cells(view):
    """The text of each table row of the view, without the headings."""
    found = (re.findall(r"<td.*?</td>", row) for row in view.split("<tr"))
    plain = ([html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in found if row)
    return [[cell for cell in row if cell] for row in plain]


@pytest.fixture
def strategy():
    return rx.MirroredStrategy(FOUR)


def test_a_per_replica_shows_true_rows_and_no_padding(strategy):
    (batch,) = strategy.distribute_dataset([np.arange(12).reshape(3, 4)])
    assert rows(batch) == [
        ["0", "CPU:0", "int32[1,4]", "0, 1, 2, 3"],
        ["1", "CPU:1", "int32[1,4]", "4, 5, 6, 7"],
        ["2", "CPU:2", "int32[1,4]", "8, 9, 10, 11"],
        ["3", "CPU:3", "int32[0,4]"],
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (lambda: jnp.arange(40).reshape(5, 2, 4), "0, 1, 2, 3, 4, 5, …"),
        (lambda: jnp.bfloat16(1.5), "1.5"),
        (lambda: jnp.array([True, False]), "True, False"),
        (lambda: jnp.array([np.nan, 2j]), "nan+0j, 0+2j"),
        (lambda: jax.random.key(0), "key<fry>[]"),
    ],
)
def test_values_of_any_type(strategy, value, text):
    assert rows(strategy.run(value))[2][-1] == text
    with strategy.scope():
        assert len(rows(rx.Variable(value()))) == 4


def test_a_sharded_variable_shows_each_devices_part(strategy):
    with strategy.scope():
        table = rx.Variable(
            np.arange(5.0)[None], name="t", partitioner=rx.FullyShardedPartitioner()
        )
    assert repr(table) == "Variable('t', float32[1,5], sharded on 4 replicas)"
    assert rows(table) == [
        ["0", "CPU:0", "[:, 0:2]", "0, 1"],
        ["1", "CPU:1", "[:, 2:4]", "2, 3"],
        ["2", "CPU:2", "[:, 4:5]", "4"],
        ["3", "CPU:3", "[:, 5:5]"],
    ]
    assert "1 Variable, 8 B per device" in strategy._repr_html_()


def test_a_sync_on_read_variable_shows_each_replicas_own_value(strategy):
    with strategy.scope():
        count = rx.Variable(0, synchronization="on_read")
    strategy.run(lambda: count.assign(10 * rx.get_replica_context().replica_id_in_sync_group))
    assert [row[-1] for row in rows(count)] == ["0", "10", "20", "30"]


def test_a_pytree_shows_bytes_per_device_also_on_a_mesh_of_two_axes():
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    strategy = rx.MirroredStrategy(mesh=mesh, axis_name="data")
    w = jax.device_put(np.ones((6, 8), "f"), jax.NamedSharding(mesh, jax.P(None, "model")))
    with strategy.scope():
        variable = rx.Variable({"b": np.ones(3, "f"), "layer": [w]})
    assert rows(variable) == [
        ["b", "float32[3]", "whole", "12 B"],
        ["layer/0", "float32[6,8]", "axis 1 over 'model'", "48 B"],
    ]
    assert rows(strategy)[1] == ["1", "CPU:4 CPU:5 CPU:6 CPU:7", "cpu"]


def test_variables_with_one_copy_or_no_value(strategy):
    central = rx.CentralStorageStrategy(FOUR, "CPU:6")
    with central.scope():
        stored = rx.Variable([1.0, 2.0])
    assert repr(stored) == "Variable(float32[2], on CPU:6)"
    assert rows(stored) == rows(rx.Variable([1.0, 2.0])) == [["1, 2"]]
    assert "8 B on CPU:6" in central._repr_html_()
    with strategy.scope():
        huge = rx.Variable(jax.ShapeDtypeStruct((10**6, 10**6), jnp.float32))
    assert "4 TB per device, once it has a value" in huge._repr_html_()


def test_a_view_copies_no_array_and_does_not_hinder_donation(strategy):
    with strategy.scope():
        variable = rx.Variable(jnp.zeros((1000, 1000)), partitioner=rx.FixedShardsPartitioner(4))

    def step():
        variable.assign_add(jnp.ones((1000, 1000)))

    strategy.run(step)
    (stored,) = variable._storage.arrays
    assert rows(variable)[3][-1] == "1, 1, 1, 1, 1, 1, …"
    assert all(shard.data._npy_value is None for shard in stored.addressable_shards)
    strategy.run(step)
    assert stored.is_deleted()


def test_large_things_stay_short(strategy):
    spec = rx.ClusterSpec({"worker": [f"w{i}:1" for i in range(500)], "ps": ["p:1"]})
    assert repr(spec) == "ClusterSpec({'ps': ['p:1'], 'worker': <500 tasks>})"
    assert rows(spec)[-1] == ["ps", "0", "p:1"]
    assert "and 492 more" in spec._repr_html_()
    with strategy.scope():
        variable = rx.Variable({str(i): jax.ShapeDtypeStruct((2,), "f") for i in range(500)})
    assert repr(variable) == "Variable(500 arrays of 4 kB, mirrored on 4 replicas)"
    assert len(rows(variable)) == 16


def test_names_are_escaped(strategy):
    def step():
        context = rx.get_replica_context()
        return context.all_reduce("sum", jnp.ones(250) * context.replica_id_in_sync_group)

    step.__name__ = MARKUP
    report = rx.explain(strategy, step)
    assert ["all-reduce", "1", "float32[250]", "1 kB"] in [row[:4] for row in rows(report)]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), (MARKUP, "y"))
    for thing in (
        report,
        rx.Variable(1.0, name=MARKUP),
        rx.Variable({MARKUP: 1.0}),
        rx.ClusterSpec({MARKUP: ["a:1"]}),
        rx.ClusterSpec({"worker": [MARKUP]}),
        rx.MirroredStrategy(mesh=mesh, axis_name=MARKUP),
    ):
        assert "<img" not in thing._repr_html_() and "&lt;img" in thing._repr_html_()


def test_traced_values_fall_back_to_the_repr(strategy):
    variable, views = rx.Variable(1.0), []
    rx.function(
        lambda: views.extend(x._repr_html_() for x in (variable, strategy.run(jnp.ones, ((),))))
    )()
    assert views == [None, None]


@pytest.mark.slow
def test_parameter_servers_show_their_shards():
    with rx.local_cluster(workers=1, ps=2) as resolver:
        strategy = rx.ParameterServerStrategy(resolver, rx.FixedShardsPartitioner(2), timeout=120)
        with strategy.scope():
            table = rx.Variable(np.zeros((5, 2), "f"), name="table")
            tree = rx.Variable({MARKUP: np.zeros(2, "f")})
        assert repr(table) == "Variable('table', float32[5,2], on 2 parameter servers)"
        assert rows(table) == [["ps 0", "[0:3]", "24 B"], ["ps 1", "[3:5]", "16 B"]]
        assert rows(tree)[0][:2] == [MARKUP, "float32[2]"]
        assert [row[0] for row in rows(strategy)] == ["ps 0", "ps 1", "worker 0"]
        assert sum(int(row[2].removesuffix(" B")) for row in rows(strategy)[:2]) == 48


@pytest.mark.slow
def test_one_host_alone_shows_what_it_holds():
    def show():
        strategy = rx.MultiWorkerMirroredStrategy()
        with strategy.scope():
            table = rx.Variable(np.arange(4), partitioner=rx.FixedShardsPartitioner(2))
        (batch,) = strategy.distribute_dataset([np.arange(3)])
        shown = [x._repr_html_() for x in (table, batch) if jax.process_index() == 1]
        return shown, table.numpy().tolist()

    _, (shown, table) = rx.launch(show, workers=2)
    assert table == [0, 1, 2, 3]
    for view, own in zip(shown, ("2, 3", "2"), strict=True):
        first, second = cells(view)
        assert (first[-1], second[-1]) == ("on another host", own)
        assert second[1].startswith("host 1, ")

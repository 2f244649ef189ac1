"""What is saved comes back, on any hardware."""

import collections
import gc
import itertools
import pathlib
import shutil
import threading
import tracemalloc

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from tools import mirrored, variable

import replicax as rx
from replicax.checkpoints import array_files

TABLE = np.arange(30, dtype=np.float32).reshape(10, 3)
FIXTURES = pathlib.Path(__file__).parent / "fixtures"
Layer = collections.namedtuple("Layer", "w b")


def save(directory, step=1, **items):
    with rx.CheckpointManager(directory, items) as manager:
        manager.save(step)


def restore(directory, **items):
    return rx.CheckpointManager(directory, items).restore()


def on_two_by_four():
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    return rx.MirroredStrategy(mesh=mesh, axis_name="data"), mesh


PLACES = {
    "4 shards": lambda x: variable(mirrored(4), x, partitioner=rx.FixedShardsPartitioner(4)),
    "2 shards on 8": lambda x: variable(mirrored(8), x, partitioner=rx.FixedShardsPartitioner(2)),
    "8 shards": lambda x: variable(mirrored(8), x, partitioner=rx.FixedShardsPartitioner(8)),
    "columns": lambda x: variable(mirrored(2), x, partitioner=rx.fixed_size_partitioner(2, 1)),
    "mirrored": lambda x: variable(mirrored(3), x),
    "central": lambda x: variable(rx.CentralStorageStrategy(jax.devices()[1:3]), x),
    "no strategy": rx.Variable,
}


@pytest.mark.parametrize("place", PLACES)
def test_other_hardware_and_plain_orbax(tmp_path, place):
    save(tmp_path, table=PLACES[place](TABLE))
    for make in PLACES.values():
        table = make(np.zeros_like(TABLE))
        sharding = table.sharding
        assert restore(tmp_path, table=table) == 1
        np.testing.assert_array_equal(table.numpy(), TABLE, strict=True)
        assert table.sharding == sharding
    plain = ocp.StandardCheckpointer().restore(tmp_path / "1" / "default")
    np.testing.assert_array_equal(plain["table"], TABLE, strict=True)


def test_orbax_reads_with_its_manager_and_into_shardings(tmp_path):
    save(tmp_path, 7, model=variable(mirrored(2), {"layers": [Layer(TABLE, 2.0)]}))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(manager.latest_step())["model"]["layers"][0]["b"] == 2
    sharding = rx.sharding_for(rx.FixedShardsPartitioner(2), (10, 3), jnp.float32)
    like = {"layers": [Layer(jax.device_put(0 * TABLE, sharding), jnp.zeros(()))]}
    tree = ocp.StandardCheckpointer().restore(tmp_path / "7" / "default", {"model": like})
    assert tree["model"]["layers"][0].w.sharding == sharding
    np.testing.assert_array_equal(tree["model"]["layers"][0].w, TABLE)


def test_an_axis_left_to_the_compiler_keeps_its_sharding(tmp_path):
    strategy, mesh = on_two_by_four()
    values = np.arange(40, dtype=np.float32).reshape(5, 8)

    def make(x):
        x = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "model")))
        return variable(strategy, x, partitioner=rx.FixedShardsPartitioner(2))

    target = make(0 * values)
    with jax.set_mesh(mesh):
        save(tmp_path, w=make(values))
        restore(tmp_path, w=target)
    np.testing.assert_array_equal(target.numpy(), values)
    assert target.sharding.shard_shape((6, 8)) == (3, 2)


@pytest.mark.parametrize("target", ["4 shards", "no strategy"])
def test_every_bit_of_every_kind_of_leaf(tmp_path, target):
    tree = {
        "odd floats": np.array([-0.0, np.nan, np.inf, 1e-45], np.float32),
        "zeros": np.zeros(9, np.float32),
        "module/~\\half": jnp.arange(5, dtype=jnp.bfloat16),
        "others": (np.array([True, False]), np.int8(-3), np.ones(3, np.complex64), None, "static"),
        "empty": np.zeros((0, 2), np.float32),
        "keys": {3: jax.random.split(jax.random.key(1), 5), 4: jax.random.key(2, impl="rbg")},
    }

    def bits(tree):
        def of(x):
            is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            return x.dtype, x.shape, np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

        return [of(x) for x in jax.tree.leaves(tree) if not isinstance(x, str)]

    def shape_of(x):
        return x if isinstance(x, str) else jax.ShapeDtypeStruct(x.shape, x.dtype)

    save(tmp_path, tree=PLACES["2 shards on 8"](tree))
    restored = PLACES[target](jax.tree.map(shape_of, tree))
    restore(tmp_path, tree=restored)
    assert bits(restored.value) == bits(tree)


def test_a_counter_keeps_its_total_on_other_replicas(tmp_path):
    options = {"synchronization": "on_read", "aggregation": "sum"}
    four, three = mirrored(4), mirrored(3)
    before, after = variable(four, 0, **options), variable(three, 0, **options)
    before.assign(7)
    four.run(lambda: before.assign_add(1))
    save(tmp_path, count=before)
    restore(tmp_path, count=after)
    assert int(after) == 11
    three.run(lambda: after.assign_add(1))
    assert int(after) == 14


def test_training_goes_on_while_a_slow_save_keeps_its_moment(tmp_path, monkeypatch):
    may_write, write = threading.Event(), array_files.ArrayFiles.write
    monkeypatch.setattr(
        array_files.ArrayFiles, "write", lambda *a: may_write.wait(60) and write(*a)
    )
    strategy = mirrored(4)
    v, unread = variable(strategy, np.ones(8, "f")), PLACES["4 shards"](TABLE)
    manager = rx.CheckpointManager(tmp_path, {"v": v, "unread": unread})

    def step():
        v.assign_add(jnp.ones(8))

    snap = v.value
    manager.save(1)
    for _ in range(3):
        strategy.run(step)
    unread._strategy.run(lambda: unread.assign(-TABLE))
    assert (snap[0], v[0], (tmp_path / "1").exists()) == (1, 4, False)
    may_write.set()
    manager.restore()
    assert v[0] == 1
    np.testing.assert_array_equal(unread.numpy(), TABLE)


def start_training(strategy, noise, shard_state="auto"):
    with strategy.scope():
        params = rx.Variable({"w": jnp.ones((5, 3)), "b": jnp.zeros(3)})
        optimizer = rx.Optimizer(optax.adam(0.1), params, shard_state=shard_state)
        keys = rx.KeyStream(0)
    rows = np.random.default_rng(0).normal(size=(12, 5)).astype("f")
    source = grain.MapDataset.source(rows).shuffle(seed=1).repeat(2).batch(4)
    batches = iter(strategy.distribute_dataset(source))

    def step(x):
        x = x + noise * jax.random.normal(keys.next(), x.shape)

        def loss(p):
            return rx.compute_average_loss(jnp.sum((x @ p["w"] + p["b"][None]) ** 2, axis=1))

        optimizer.apply_gradients(jax.grad(loss)(params.value))

    def train(steps):
        for batch in itertools.islice(batches, steps):
            strategy.run(step, args=(batch,))
        return params.numpy()["w"]

    return train, {"params": params, "optimizer": optimizer, "keys": keys, "data": batches}


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_undisturbed_one(tmp_path):
    train, items = start_training(mirrored(2), noise=1.0)
    train(4)
    save(tmp_path, 4, **items)
    want = train(None)
    train, items = start_training(mirrored(2), noise=1.0)
    assert restore(tmp_path, **items) == 4
    np.testing.assert_array_equal(train(None), want)


@pytest.mark.slow
def test_a_run_resumes_under_another_strategy(tmp_path):
    train, items = start_training(mirrored(2), noise=0.0, shard_state=True)
    halfway = train(3)
    save(tmp_path, 3, **items)
    want = train(None)
    sharded = mirrored(4, variable_partitioner=rx.FullyShardedPartitioner())
    train, items = start_training(sharded, noise=0.0)
    restore(tmp_path, **items)
    np.testing.assert_allclose(train(None), want, rtol=1e-5, atol=1e-6)
    assert not np.allclose(halfway, want)


def test_only_the_items_named(tmp_path):
    a, b = rx.Variable(1), rx.Variable(2)
    manager = rx.CheckpointManager(tmp_path, {"a": a, "b": {"inner": [b]}})
    manager.save(np.int64(0))
    a.assign(10), b.assign(20)
    assert manager.restore(items=["b"]) == 0
    assert (int(a), int(b)) == (10, 2)


def test_iterators_alone_and_replaced_for_a_new_epoch(tmp_path):
    dataset = mirrored(1).distribute_dataset(np.arange(4).reshape(4, 1))
    plain = iter(grain.MapDataset.range(5))
    manager = rx.CheckpointManager(tmp_path, {"data": iter(dataset), "plain": plain})
    manager.items["data"] = batches = iter(dataset)
    next(batches), next(plain), next(plain)
    manager.save(1)
    list(batches), list(plain)
    manager.restore()
    assert (next(batches).tolist(), next(plain)) == ([1], 2)


def test_max_to_keep_deletes_only_older_checkpoints(tmp_path):
    (tmp_path / "3").mkdir()
    (tmp_path / "3" / "notes.txt").write_text("mine")
    v = rx.Variable(0)
    manager = rx.CheckpointManager(tmp_path, {"v": v}, max_to_keep=2)
    for step in (8, 9, 10, 100):
        v.assign(step)
        manager.save(step)
    assert (manager.restore(10), int(v)) == (10, 10)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "100", "3"]
    manager.save(5)
    assert (manager.all_steps(), manager.latest_step()) == ([100, 5], 5)


def test_nothing_to_restore_and_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = rx.CheckpointManager("new folder/run é", {"v": rx.Variable(1)})
    monkeypatch.chdir("/")
    assert (manager.restore(), list(tmp_path.iterdir())) == (None, [])
    manager.save(0)
    assert restore(tmp_path / "new folder" / "run é", v=rx.Variable(0)) == 0


@pytest.mark.slow
def test_a_sharded_array_is_never_whole(tmp_path):
    shape, strategy = (8 * 1024 + 1, 512), mirrored(8)
    options = {"partitioner": rx.FixedShardsPartitioner(8)}
    table = variable(strategy, jax.nn.initializers.normal(), shape=shape, **options)
    target = variable(strategy, jax.ShapeDtypeStruct(shape, jnp.float32), **options)
    gc.collect()
    tracemalloc.start()
    save(tmp_path, table=table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    restore(tmp_path, table=target)
    shard_bytes = 1025 * 512 * 4
    assert peak < 2 * shard_bytes
    files = [path for path in (tmp_path / "1/default/table/c").rglob("*") if path.is_file()]
    assert [path.stat().st_size // shard_bytes for path in files] == [1] * 8
    assert {s.data.nbytes for s in target._storage.arrays[0].addressable_shards} == {shard_bytes}
    np.testing.assert_array_equal(target.numpy(), table.numpy())


@pytest.mark.parametrize("place", ["4 shards", "columns", "mirrored"])
def test_large_blocks_are_cut_into_several_files(tmp_path, monkeypatch, place):
    monkeypatch.setattr(array_files, "_CHUNK_BYTES", 40)
    values = np.arange(23 * 7, dtype=np.float32).reshape(23, 7)
    save(tmp_path, table=PLACES[place](values))
    files = [path for path in (tmp_path / "1/default/table/c").rglob("*") if path.is_file()]
    assert max(path.stat().st_size for path in files) <= 44
    table = PLACES["8 shards"](0 * values)
    restore(tmp_path, table=table)
    np.testing.assert_array_equal(table.numpy(), values)


def fixture_items(strategy, table):
    with strategy.scope():
        table = rx.Variable(table)
        return {
            "table": table,
            "optimizer": rx.Optimizer(optax.sgd(1.0, momentum=0.5), table),
            "seen": rx.Variable(0, synchronization="on_read", aggregation="sum"),
            "keys": rx.KeyStream(int(table.numpy().sum())),
            "data": iter(strategy.distribute_dataset(np.arange(8).reshape(4, 2))),
        }


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_every_format_still_opens_and_is_saved_beside(tmp_path, version):
    """Saved from TABLE in 2 shards, after one batch, one key and a summed gradient of 2."""
    items = fixture_items(mirrored(1), 0 * TABLE)
    shutil.copytree(FIXTURES / version, tmp_path, dirs_exist_ok=True)
    manager = rx.CheckpointManager(tmp_path, items, max_to_keep=2)
    assert manager.restore() == 1
    manager.save(2)
    assert (manager.all_steps(), manager.restore(), manager.restore(1)) == ([1, 2], 2, 1)
    np.testing.assert_array_equal(items["table"].numpy(), TABLE - 2)
    np.testing.assert_array_equal(items["optimizer"].state.numpy()[0].trace, 0 * TABLE + 2)
    assert (int(items["seen"]), next(items["data"]).tolist()) == (2, [2, 3])
    original = rx.KeyStream(435)
    original.next()
    assert items["keys"].next() == original.next()

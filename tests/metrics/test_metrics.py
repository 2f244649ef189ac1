"""Metrics against NumPy, in both views and at the limits of 32 bits."""

import re

import jax
import jax.numpy as jnp
import metrax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tools import assert_close, mirrored

import replicax as rx
from replicax.metrics import wide_numbers


def make_metrics(strategy):
    with strategy.scope():
        return {
            "count": rx.metrics.Sum("int64"),
            "sum": rx.metrics.Sum(),
            "mean": rx.metrics.Mean(),
            "confusion": rx.metrics.ConfusionMatrix(3),
            "recall": rx.metrics.Adapter(metrax.Recall),
        }


def updating(metrics):
    def step(batch):
        x, true, weight = batch["x"], batch["true"], batch["weight"]
        metrics["count"].update_state(true * 2**29, weight.astype(int))
        metrics["sum"].update_state(x, weight)
        metrics["mean"].update_state(x, weight)
        metrics["confusion"].update_state(true, x, weight)
        metrics["recall"].update_state(x[:, 0], (true == 0).astype(int))

    return step


def batch_of(rows, dtype="i"):
    rng = np.random.default_rng(rows)
    weight = (rng.integers(0, 6, rows) / 2).astype(dtype)
    return {"x": rng.random((rows, 3), "f"), "true": rng.integers(3, size=rows), "weight": weight}


def with_numpy(batches):
    x, true, weight = (np.concatenate([b[key] for b in batches]) for key in ("x", "true", "weight"))
    confusion, total = np.zeros((3, 3)), np.sum(x * weight[:, None])
    np.add.at(confusion, (true, x.argmax(1)), weight)
    return {
        "count": int(np.sum(true * 2**29 * weight.astype(int))),
        "sum": total,
        "mean": total / (3 * weight.sum() or 1),
        "confusion": confusion,
        "recall": np.sum(x[true == 0, 0] >= 0.5) / (np.sum(true == 0) or 1),
    }


def results(metrics):
    return {name: metric.result() for name, metric in metrics.items()}


def check(metrics, batches):
    got, want = results(metrics), with_numpy(batches)
    assert_close(got, want)
    assert int(got["count"]) == want["count"]


@pytest.mark.slow
@settings(max_examples=3)
@example(rows=0, replicas=2, dtype="i")
@example(rows=3, replicas=4, dtype="f")
@given(rows=st.integers(0, 20), replicas=st.integers(1, 8), dtype=st.sampled_from("?if"))
def test_metrics_equal_numpy_in_both_views(rows, replicas, dtype):
    strategy, batch = mirrored(replicas), batch_of(rows, dtype)
    metrics = make_metrics(strategy)
    step, (given,) = updating(metrics), strategy.distribute_dataset([batch])
    strategy.run(step, args=(given,))
    strategy.jit(step)(given)
    check(metrics, [batch, batch])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        rx.get_strategy,
        lambda: rx.CentralStorageStrategy(jax.devices()[:2]),
        lambda: rx.MirroredStrategy(mesh=jax.make_mesh((2, 2), ("replica", "model"))),
    ],
    ids=["default", "central", "second axis"],
)
def test_updates_reads_and_resets_work_in_every_context(make):
    strategy, batch = make(), batch_of(5)
    with strategy.scope():
        mean, count = rx.metrics.Mean(), rx.metrics.Sum("int32")

    def step(x):
        mean.update_state(x)
        count.update_state(jnp.full(len(x), -1))
        return mean.result(), count.result()

    (x,) = strategy.distribute_dataset([batch["x"]])
    want = batch["x"].mean()
    assert_close(strategy.local_results(strategy.run(step, args=(x,)))[-1], (want, -5))
    assert_close(strategy.jit(step)(x), (want, -10))
    count.update_state(2**40)
    rx.function(lambda: count.update_state(3))()
    assert count.result() == 2**40 - 7
    strategy.run(count.reset_state)
    strategy.jit(mean.reset_state)()
    assert (count.result(), mean.result()) == (0, 0)


@pytest.mark.slow
def test_updates_need_no_communication_in_either_view():
    strategy = mirrored(4)
    step = updating(make_metrics(strategy))
    (batch,) = strategy.distribute_dataset([batch_of(8)])
    assert not rx.explain(strategy, step, batch).collectives
    for fn, communicates in (step, False), (sum_x, True):
        text = strategy.jit(fn).prepare((batch,), {})[1].lower().compile().as_text()
        assert bool(re.search("all-(reduce|gather|to-all)|collective-", text)) == communicates


def sum_x(batch):
    return batch["x"].sum()


@pytest.mark.slow
def test_large_totals_stay_exact_and_restore_on_any_replica_count(tmp_path):
    strategy, batch = mirrored(3), batch_of(6)
    metrics = make_metrics(strategy)

    def add_ones():
        metrics["sum"].update_state(1.0)
        metrics["confusion"].update_state([0, 0], [1, 1], [2**31 - 1] * 2)

    metrics["sum"].update_state(2.0**26)
    strategy.run(lambda: jax.lax.fori_loop(0, 1000, lambda *_: add_ones(), None))
    assert metrics["sum"].result() == 2**26 + 3000
    assert metrics["confusion"].result().tolist()[0] == [0, 6000 * (2**31 - 1), 0]
    strategy.run(updating(metrics), args=tuple(strategy.distribute_dataset([batch])))
    manager = rx.CheckpointManager(tmp_path, {"metrics": metrics})
    manager.save(1)
    manager.wait()
    for replicas in 1, 2:
        restored = make_metrics(mirrored(replicas))
        restored["mean"].update_state([100.0])
        rx.CheckpointManager(tmp_path, {"metrics": restored}).restore()
        np.testing.assert_equal(results(restored), results(metrics))
    assert restored["count"].result() == with_numpy([batch])["count"] > 2**31


@given(st.lists(st.tuples(*[st.integers(-(2**63), 2**63 - 1)] * 2), min_size=4, max_size=4))
def test_words_multiply_and_add_as_int64s_do(pairs):
    a, b = np.array(pairs).T
    total = jax.jit(sum_of_products)(*map(wide_numbers.to_words, (a, b)))
    assert wide_numbers.integer_value(np.asarray(total)) == a @ b


def sum_of_products(a, b):
    return wide_numbers.sum_words(*wide_numbers.multiply_words(a, b))


def test_padding_infinities_and_64_bits():
    total, confusion = rx.metrics.Sum(), rx.metrics.ConfusionMatrix(2)
    total.update_state([1.0, np.nan], [2, 0])
    assert total.result() == 2
    total.update_state(np.inf)
    total.update_state(1.0)
    assert total.result() == np.inf
    confusion.update_state([[1], [-100]], [0, 5], [0.5, 0])
    assert confusion.result().tolist() == [[0, 0], [0.5, 0]]
    confusion.update_state([-1, 0, 1], [0, 2, 0.5])
    with pytest.raises(ValueError, match="given 3 labels or predictions"):
        confusion.result()
    with jax.enable_x64(True):
        count = rx.metrics.Sum("int64")
        assert (
            int(rx.function(lambda x: count.update_state(x) or count.result())(-(2**60) - 1))
            == -(2**60) - 1
        )


@jax.numpy_rank_promotion("allow")
def test_an_adapter_takes_its_shapes_and_settings_from_real_metrics():
    strategy, rng = mirrored(2), np.random.default_rng(0)
    scores, labels = rng.random(9, "f"), rng.integers(2, size=9)
    whole = metrax.AUCROC.from_model_output(scores, labels)
    with strategy.scope():
        area, from_empty = rx.metrics.Adapter(whole), rx.metrics.Adapter(metrax.AUCROC)

    def step(scores, labels):
        area.update_state(metrax.AUCROC.from_model_output(scores, labels))

    strategy.run(step, args=next(iter(strategy.distribute_dataset([(scores, labels)]))))
    assert_close(area.result(), whole.compute())
    with pytest.raises(ValueError, match="the metric of a real batch"):
        from_empty.update_state(whole)


def test_misuse_is_named():
    strategy, outside = mirrored(2), rx.metrics.Mean()
    with strategy.scope():
        mean = rx.metrics.Mean()
    (x,) = strategy.distribute_dataset([np.ones(3)])
    with pytest.warns(UserWarning, match="weighs replicas equally"):
        strategy.run(lambda x: mean.update_state(x.mean()), args=(x,))
    for call, error, words in [
        (lambda: strategy.run(outside.update_state, (x,)), ValueError, "outside the scope"),
        (lambda: strategy.run(rx.metrics.Mean), RuntimeError, "Make it beforehand"),
        (lambda: jax.jit(mean.update_state)(1.0), RuntimeError, "outside replicax"),
        (lambda: mean.update_state(x), TypeError, "A PerReplica holds"),
        (lambda: mean.update_state([1j]), TypeError, "only real numbers"),
        (lambda: mean.update_state([1, 2], [1, 2, 3]), ValueError, "one weight for each"),
        (lambda: rx.metrics.Sum("int64").update_state(0.5), TypeError, "an integer Sum"),
        (lambda: rx.metrics.Sum(bool), ValueError, "integer or a float"),
        (lambda: rx.metrics.ConfusionMatrix(2).update_state([0], [0, 1, 1]), ValueError, "shape"),
        (lambda: rx.metrics.Adapter(object()), TypeError, "`merge` and `compute`"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_an_update_under_checkpoint_or_vmap_is_told_where_it_belongs():
    strategy, rows = mirrored(2), np.float32([1, 2, 4])
    with strategy.scope():
        total = rx.metrics.Sum()

    def loss(x):
        total.update_state(x)
        return jnp.sin(x).sum()

    for step in jax.grad(jax.checkpoint(loss)), jax.vmap(loss):
        with pytest.raises(RuntimeError, match=r"Sum\(float32\) is .*metric.*update_state"):
            strategy.run(step, (rows,))
    assert total.result() == 0

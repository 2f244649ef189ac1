"""Metrics, micro-batches and columns of strings, on real processes."""

import dataclasses
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def test_a_training_loop_on_a_short_batch(two_hosts):
    def job(strategy):
        with strategy.scope():
            count, mean = rx.metrics.Sum("int64"), rx.metrics.Mean()

        def step(batch):
            count.update_state(batch["x"] * 2**28)
            mean.update_state(batch["x"])
            fn = lambda w, rows: (w * jnp.sum(rows["x"]), len(rows["x"]))  # noqa: E731
            return batch["id"], rx.accumulate_gradients(fn, 1.0, batch, microbatches=2)[1]

        (batch,) = strategy.distribute_dataset([{"x": np.arange(5), "id": list("abcde")}])
        names, share = strategy.run(step, args=(batch,))
        grads = [float(strategy.reduce("sum", share)), float(strategy.jit(step)(batch)[1])]
        totals = int(count.result()), float(mean.result())
        count.reset_state()
        return strategy.is_chief, strategy.gather(names, 0), grads, totals, int(count.result())

    want = list("abcde"), pytest.approx([2, 2]), (20 * 2**28, 2), 0
    assert two_hosts(job) == [(True, *want), (False, *want)]


def test_strings_are_gathered_from_a_host_by_one_that_has_no_batch(two_hosts):
    def job(strategy):
        @dataclasses.dataclass
        class Record:
            x: np.ndarray
            files: list
            days: np.ndarray
            task: str
            others: list

        day = np.array(["2020-01-01"], "datetime64[D]")
        own = [Record(np.ones((1, n)), [pathlib.Path(str(n))], day, "t", [{n}]) for n in (1, 2)]
        (batch,) = strategy.distribute_datasets_from_function(lambda c: own * c.input_pipeline_id)
        with pytest.raises(TypeError, match="A set cannot be gathered"):
            strategy.gather(batch.others, 0)
        x, files, days = strategy.gather((batch.x, batch.files, batch.days), 0, pad_value=7)
        return x.tolist(), list(map(str, files)), days.astype(str).tolist(), str(batch.task)

    assert two_hosts(job) == [([[1, 7], [1, 1]], ["1", "2"], ["2020-01-01"] * 2, "t")] * 2

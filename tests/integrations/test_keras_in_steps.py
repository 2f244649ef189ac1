"""Keras objects inside `strategy.run` and `rx.function`, as in a ported custom loop."""

import keras
import numpy as np
import pytest
from tools import assert_close, mirrored

import replicax as rx

X = np.arange(8, dtype="f4").reshape(4, 2)


def test_a_step_sees_the_latest_weights_and_is_traced_only_when_they_change():
    strategy, traces = mirrored(2), []
    with strategy.scope():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        layer.build((None, 2))
    (batch,) = strategy.distribute_dataset([X])

    def step(x):
        traces.append(None)
        return layer(x)

    @rx.function
    def total(x):
        return strategy.reduce("sum", strategy.run(step, (x,)), axis=0)

    def check(value):
        layer.set_weights([np.full((2, 1), value)])
        for _ in range(2):
            assert_close(strategy.gather(strategy.run(step, (batch,)), 0)[:, 0], value * X.sum(1))
            assert_close(total(batch)[0], value * X.sum())
        return len(traces)

    assert 2 * check(1.0) == check(2.0) <= 4
    with pytest.warns(UserWarning, match="is compiled again each time"):
        for value in range(4):
            layer.set_weights([np.full((2, 1), value)])
            strategy.run(step, (batch,))


def test_a_write_in_a_step_is_refused_and_loses_nothing():
    strategy, mean = mirrored(2), keras.metrics.Mean()
    mean.update_state(3.0)
    with pytest.raises(RuntimeError, match=r"writes to the Keras variable .*total.*rx\.metrics"):
        strategy.run(mean.update_state, (1.0,))
    assert float(mean.result()) == 3.0
    own = strategy.run(lambda x: keras.metrics.Mean()(x), (2.0,))
    assert strategy.local_results(own) == (2.0, 2.0), "A step may write to what it has made."

"""A loop that never reads a value runs far ahead of the devices, which deadlocks plain JAX 0.10."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from tools import mirrored, variable

from replicax.core import jax_compat, pacing


@pytest.mark.parametrize("reduces", [True, False])
def test_a_loop_with_no_read_has_few_programs_in_flight(reduces, monkeypatch):
    """Pacing is turned on for every JAX, and the queue is measured, so no deadlock is needed."""
    monkeypatch.setattr(jax_compat, "LONG_CPU_QUEUES_DEADLOCK", True)
    strategy = mirrored(2)
    count = variable(strategy, 0.0, aggregation="sum")

    def step(x):
        x = jax.lax.fori_loop(0, 4, lambda _, x: jnp.tanh(x @ x), x)  # Slower than a launch.
        count.assign_add(jnp.sign(x[0, 0]))
        return x[0, 0]

    x = strategy.distribute_values_from_function(lambda _: jnp.ones((256, 256)))
    launched = []
    for _ in range(100):
        result = strategy.run(step, (x,))
        launched.append(strategy.reduce("sum", result, axis=None) if reduces else result.array)
        assert sum(not each.is_ready() for each in launched) <= pacing._MOST_IN_FLIGHT
    assert int(count) == 200


SCRIPT = """
import sys
import jax.numpy as jnp
import replicax as rx

rx.set_cpu_device_count(2)
strategy = rx.MirroredStrategy()
with strategy.scope():
    count = rx.Variable(0.0, aggregation="sum")

def step(x, returns):
    for _ in range(4):  # Slower than a launch, so that the queue grows.
        x = jnp.tanh(x @ x)
    count.assign_add(jnp.sign(x[0, 0]))
    return x[0, 0] if returns else None

x = strategy.distribute_values_from_function(lambda _: jnp.ones((128, 128)))
for _ in range(300):
    result = strategy.run(step, (x, sys.argv[1] == "reduces"))
    if result is not None:
        strategy.reduce("sum", result, axis=None)
print(int(count))
"""


@pytest.mark.slow
@pytest.mark.skipif(not jax_compat.LONG_CPU_QUEUES_DEADLOCK, reason="This JAX cannot deadlock so.")
@pytest.mark.parametrize("kind", ["reduces", "returns nothing"])
def test_hundreds_of_steps_with_no_read_finish(kind):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, kind], text=True, timeout=120)
    assert printed == "600\n"

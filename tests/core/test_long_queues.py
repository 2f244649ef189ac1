"""A loop that never reads a value runs far ahead of the devices, which deadlocks plain JAX 0.10."""

import subprocess
import sys

import pytest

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


@pytest.mark.parametrize("kind", ["reduces", "returns nothing"])
def test_hundreds_of_steps_with_no_read_finish(kind):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, kind], text=True, timeout=120)
    assert printed == "600\n"

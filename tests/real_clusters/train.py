"""The script that the launchers start. It fails unless it ends with NumPy's weights.

Its argument is `once`, `preempted` (worker 1 gets SIGTERM in the first attempt) or `endless`.
"""

import os
import signal
import sys

import jax
import numpy as np

import replicax as rx

mode = sys.argv[1]
strategy = rx.auto_strategy()
batches = [np.random.default_rng(i).normal(size=(4 - i % 2, 3)).astype("f") for i in range(30)]
with strategy.scope():
    weights = rx.Variable(np.ones(3, "f"), aggregation="sum")


def step(x):
    gradient = jax.grad(lambda w: rx.compute_average_loss((x @ w - 1) ** 2))(weights.value)
    weights.assign_sub(0.05 * gradient)


manager, start = None, 0
if mode == "preempted":
    manager = rx.CheckpointManager("run", {"weights": weights})
    start = manager.restore() or 0
for number, batch in enumerate(strategy.distribute_dataset(batches[start:]), start + 1):
    strategy.run(step, args=(batch,))
    weights.numpy()
    if manager:
        if number == 3 and not start and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        manager.exit_if_preempted(number)

expected = np.ones(3)
for x in batches:
    expected -= 0.05 * 2 * (x @ expected - 1) @ x / len(x)
np.testing.assert_allclose(weights.numpy(), expected, rtol=1e-4, atol=1e-6)
is_chief = strategy.extended.should_checkpoint
print(
    f"trained on {strategy.num_replicas_in_sync}, chief {is_chief}, resumed {start > 0}\n", end=""
)
while mode == "endless":
    strategy.run(step, args=(batch,))
    weights.numpy()

"""Host memory of a restore, on Linux: `python -m benchmarks.checkpoints`.

A CPU device's memory is the host's, so the new arrays count as 1.0.
"""

import pathlib
import re
import tempfile

import jax
import numpy as np

import replicax as rx

ARRAYS, LENGTH = 8, 1 << 24  # 512 MiB in all.


def resident_bytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) << 10


def peak_of_restore(directory, strategy):
    """The growth of the process at its peak, over the size of the arrays."""
    with strategy.scope():
        weights = rx.Variable([jax.ShapeDtypeStruct((LENGTH,), np.float32)] * ARRAYS)
    manager = rx.CheckpointManager(directory, {"weights": weights})
    manager.all_steps()  # This imports Orbax.
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    manager.restore()
    return (resident_bytes("VmHWM") - before) / (4 * ARRAYS * LENGTH)


def in_new_process(fn):
    return rx.launch(fn, workers=1, devices_per_worker=2)[0]


def main():
    def save():
        with rx.CheckpointManager(directory, {"weights": [np.ones(LENGTH, "f")] * ARRAYS}) as saver:
            saver.save(1)

    def sharded():
        return rx.MirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner())

    with tempfile.TemporaryDirectory() as directory:
        in_new_process(save)
        print(f"The arrays and the largest one: {1 + 1 / ARRAYS:.2f}")
        for name, make in {"No strategy": rx.get_strategy, "Sharded": sharded}.items():
            ratio = in_new_process(lambda make=make: peak_of_restore(directory, make()))
            print(f"{name}: {ratio:.2f}")


if __name__ == "__main__":
    main()

"""A host's peak memory while it loads a safetensors file: `python -m benchmarks.weight_files`.

Two hosts each load their half of eight arrays. CPU devices keep their shards in the host's memory.
"""

import functools
import pathlib
import tempfile

import jax
import numpy as np

import replicax as rx
from benchmarks.checkpoints import resident_bytes

COUNT, SHAPE = 8, (4096, 4096)
ARRAY_BYTES = 4 * SHAPE[0] * SHAPE[1]


def rise_in_arrays(fn):
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    fn()
    return (resident_bytes("VmHWM") - before) / ARRAY_BYTES


def on_host(folder):
    # Shards of columns are the worst case, since they touch the whole length of the file.
    by_columns = rx.fixed_size_partitioner(2, axis=1)
    strategy = rx.MultiWorkerMirroredStrategy(variable_partitioner=by_columns)
    shapes = [jax.ShapeDtypeStruct(SHAPE, np.float32)] * COUNT
    with strategy.scope():
        variable, warm_up = rx.Variable(shapes), rx.Variable([np.ones((2, 2), np.float32)])
    rx.save_safetensors(f"{folder}/small", warm_up)
    rx.load_safetensors(f"{folder}/small", warm_up)
    placed = strategy.place(shapes)
    return {
        "loading a Variable": rise_in_arrays(lambda: rx.load_safetensors(folder, variable)),
        "loading a placed tree": rise_in_arrays(lambda: rx.load_safetensors(folder, placed)),
        "saving": rise_in_arrays(lambda: rx.save_safetensors(f"{folder}/again", variable)),
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        rx.save_safetensors(folder, [np.ones(SHAPE, np.float32)] * COUNT)
        hosts = rx.launch(functools.partial(on_host, folder), workers=2)
    print(f"Rise of a host's peak memory, in arrays. Its shards make {COUNT / 2}.")
    for name in hosts[0]:
        print(f"  {name:<24}{max(host[name] for host in hosts):.2f}")


if __name__ == "__main__":
    main()

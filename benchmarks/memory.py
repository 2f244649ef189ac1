"""Memory per device on 8 CPU devices: `python -m benchmarks.memory`."""

import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax

import replicax as rx

LAYERS, WIDTH, ROWS = 32, 500, 64  # 8 does not divide the width, so the shards are padded.
MODEL_BYTES = 4 * LAYERS * (WIDTH * WIDTH + WIDTH)


def stacked_layers():
    return {"w": jnp.zeros((LAYERS, WIDTH, WIDTH)), "b": jnp.zeros((LAYERS, WIDTH))}


def separate_layers():
    return [{"w": jnp.zeros((WIDTH, WIDTH)), "b": jnp.zeros(WIDTH)} for _ in range(LAYERS)]


@jax.checkpoint
def layer(x, shards):
    p = rx.unshard(shards)
    return jnp.tanh(x @ p["w"] + p["b"]), None


def trainer(partitioner, init, *, gather_first=False, shard_state="auto"):
    strategy = rx.MirroredStrategy(variable_partitioner=partitioner)
    with strategy.scope():
        params = rx.Variable(init)
        optimizer = rx.Optimizer(optax.adam(1e-3), params, shard_state=shard_state)

    def loss(p, x):
        if isinstance(p, dict):
            x, _ = jax.lax.scan(layer, x, p)
        else:
            for one in p:
                x, _ = layer(x, one)
        return rx.compute_average_loss(jnp.sum((x - 1) ** 2, axis=1))

    def step(x):
        optimizer.apply_gradients(jax.grad(loss)(params.value if gather_first else params.local, x))

    (batch,) = strategy.distribute_dataset([np.ones((ROWS, WIDTH), np.float32)])
    return strategy, step, batch


def bytes_on_fullest_device(partitioner, shard_state):
    """All live device buffers after one step."""
    strategy, step, batch = trainer(partitioner, stacked_layers, shard_state=shard_state)
    strategy.run(step, (batch,))
    del batch
    gc.collect()
    buffers = {
        (shard.device, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    totals = collections.Counter()
    for (device, _), size in buffers.items():
        totals[device] += size
    return max(totals.values())


def main():
    rx.set_cpu_device_count(8)
    sharded = rx.FullyShardedPartitioner()
    print(f"JAX {jax.__version__}, {LAYERS} layers of width {WIDTH}, Adam, 8 devices")
    mirrored = bytes_on_fullest_device(None, False)
    print("Parameters and state per device, in eighths of the mirrored figure")
    print(f"  sharded state       {8 * bytes_on_fullest_device(None, True) / mirrored:.3f}")
    print(f"  everything sharded  {8 * bytes_on_fullest_device(sharded, True) / mirrored:.3f}")
    print("Temporaries of the compiled step per device, as a share of the model's size")
    for name, init, gather_first in [
        ("gathered at the start", stacked_layers, True),
        ("unshard, scanned", stacked_layers, False),
        ("unshard, unrolled", separate_layers, False),
    ]:
        report = rx.explain(*trainer(sharded, init, gather_first=gather_first))
        print(f"  {name:<22}{report.temporary_bytes / MODEL_BYTES:.3f}")


if __name__ == "__main__":
    main()

"""A notebook's cells, run again in a real IPython shell."""

import gc

import jax
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

STRATEGY = "strategy = rx.MirroredStrategy(jax.devices()[:{}], variable_partitioner={})"
VARIABLES = """
with strategy.scope():
    w = rx.Variable(np.full(100_000, {}, np.float32))
    optimizer = rx.Optimizer(optax.sgd(1.0, momentum=0.5), w)
"""
STEP = """
def step(x):
    optimizer.apply_gradients(jax.grad(lambda w: {} * (w * x.sum()).sum())(w.value))
    return w.value
"""
TRAIN = """
for batch in strategy.distribute_dataset([np.ones(4, np.float32)]):
    out = strategy.run(step, args=(batch,))
result = float(w.numpy()[0])
"""


@pytest.fixture
def run(tmp_path):
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell(config=config, ipython_dir=str(tmp_path))

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell).raise_error()
        return shell.user_ns.get("result")

    run("import jax, optax, numpy as np, replicax as rx")
    yield run
    shell.reset()
    shell.cleanup()


def device_bytes():
    held = (shard.data for x in jax.live_arrays() for shard in x.addressable_shards)
    sizes = {x.unsafe_buffer_pointer(): x.nbytes for x in held if x.size > 1000}
    return sum(sizes.values())


def test_each_cell_run_again_gives_the_new_result(run):
    assert run(STRATEGY.format(2, None), VARIABLES.format(0), STEP.format(1), TRAIN) == -4
    assert run(VARIABLES.format(10), TRAIN) == 6
    assert run(STEP.format(2), TRAIN) == 6 - (8 + 2)
    assert run(STRATEGY.format(4, None), VARIABLES.format(20), TRAIN) == 12
    with pytest.raises(ValueError, match="scope of another strategy"):
        run(STRATEGY.format(2, None), TRAIN)


@pytest.mark.parametrize("partitioner", [None, "rx.FullyShardedPartitioner()"])
def test_old_device_memory_is_freed_without_the_garbage_collector(run, partitioner):
    cells = [STRATEGY.format(2, partitioner), VARIABLES.format(0), STEP.format(1), TRAIN]
    gc.collect()
    gc.disable()
    try:
        before = device_bytes()
        run(*cells)
        once = device_bytes()
        assert once - before >= 800_000
        for again in (cells, [cells[1], TRAIN], [cells[2], TRAIN]):
            run(*again)
            assert device_bytes() == once
        run("del w, optimizer, out")
        assert device_bytes() == before
    finally:
        gc.enable()

import importlib.util
import json
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import mirrored, mlp_batches, mlp_params, row_losses

import replicax as rx
from replicax.tracing.arguments import Arguments


def trainer(strategy, params):
    with strategy.scope():
        w = rx.Variable(params)
        optimizer = rx.Optimizer(optax.adam(0.1), w)

    def step(batch):
        loss = jax.grad(lambda p: rx.compute_average_loss(row_losses(p, batch)))
        optimizer.apply_gradients(loss(w.value))

    return w, step


@pytest.mark.parametrize("sharded", [False, True])
def test_reports_memory_and_collectives_and_runs_nothing(sharded):
    partitioner = rx.FullyShardedPartitioner() if sharded else None
    strategy, params = mirrored(4, variable_partitioner=partitioner), mlp_params((8, 16))
    w, step = trainer(strategy, params)
    (batch,) = strategy.distribute_dataset(mlp_batches([8], (8, 16)))
    report, size = rx.explain(strategy, step, batch), (8 * 16 + 16) * 4
    assert report.variable_bytes == 3 * size // (4 if sharded else 1) + 4
    assert (report.input_bytes, report.num_replicas, report.fits) == (2 * 24 * 4, 4, None)
    kinds = ["all-gather", "reduce-scatter"] if sharded else ["all-reduce"]
    for kind in kinds:
        assert sum(c.bytes for c in report.collectives if c.kind == kind) == size
    assert report.collective_bytes == size * len(kinds)
    assert "test_explain.py" in str(report) and "\n" not in repr(report)
    np.testing.assert_array_equal(w.numpy()[0]["w"], params[0]["w"])


def test_counts_loops_and_groups_and_leaves_out_what_is_unused():
    def step(x):
        rx.get_replica_context().all_gather(x, 0)
        body = lambda x, _: (rx.collective_ops.all_reduce(x, 2, 1, 1), None)  # noqa: E731
        return jax.lax.scan(body, x, length=5)[0]

    (found,) = rx.explain(mirrored(4), step, jax.ShapeDtypeStruct((3,), jnp.float32)).collectives
    assert (found.kind, found.bytes, found.count, found.replicas) == ("all-reduce", 12, 5, 2)


def test_lists_what_the_compiler_adds_for_a_model_axis_and_counts_scanned_products():
    rules = rx.RulePartitioner({"w": jax.P(None, "model")})
    strategy = rx.MirroredStrategy(mesh={"data": -1, "model": 1}, variable_partitioner=rules)
    params = strategy.place({"w": jax.ShapeDtypeStruct((5, 16, 16), jnp.float32)})

    def layer(x, w):
        return jnp.tanh(x @ w), None

    step = strategy.jit(lambda params, x: jax.lax.scan(layer, x, params["w"])[0].sum())
    rows = jax.ShapeDtypeStruct((3, 16), jnp.float32)
    report = rx.explain(strategy, step, params, rows, mesh={"data": 2, "model": 4})
    assert (report.num_replicas, report.flops) == (2, 5 * 2 * 3 * (16 // 4) * 16)
    largest = report.collectives[0]
    assert (largest.kind, largest.axes, largest.replicas) == ("all-reduce", ("model",), 4)
    assert (largest.type, largest.bytes, largest.count) == ("float32[3,16]", 3 * 16 * 4, 5)
    assert largest.source == f"test_explain.py:{layer.__code__.co_firstlineno + 1} (layer)"
    assert ("data",) in [collective.axes for collective in report.collectives]
    assert "mesh data=2, model=4" in str(report) and "FLOPs" in report._repr_html_()


def test_a_convolutions_padding_costs_nothing():
    def step(x, kernel):
        return jax.lax.conv(x, kernel, (2,), "SAME")

    report = rx.explain(mirrored(1), step, np.ones((2, 3, 7), "f4"), np.ones((5, 3, 3), "f4"))
    assert report.flops == 2 * 2 * 5 * 3 * (2 + 3 + 3 + 2)


def test_bad_arguments():
    with pytest.raises(ValueError, match="does not divide the devices"):
        rx.explain(mirrored(2), abs, 1.0, mesh={"data": -1, "model": 4})
    with pytest.raises(ValueError, match="v5e:16x16"):
        rx.explain(mirrored(2), abs, 1.0, topology="big")
    with pytest.raises(TypeError, match="a strategy and then the step"):
        rx.explain(abs, 1.0)


@pytest.mark.parametrize("partitioner", [None, rx.FullyShardedPartitioner()])
def test_the_step_lowers_for_cuda(partitioner):
    strategy = mirrored(8, variable_partitioner=partitioner)
    _w, step = trainer(strategy, mlp_params())
    (batch,) = strategy.distribute_dataset(mlp_batches([13]))
    program = strategy._program(step, Arguments((batch,), None))
    to_write, to_read, args = program.input_types()
    exported = jax.export.export(program.compiled, platforms=["cuda"])(to_write, to_read, *args)
    assert (exported.platforms, exported.nr_devices) == (("cuda",), 8)
    assert ("reduce_scatter" if partitioner else "all_reduce") in exported.mlir_module()


needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")


@pytest.mark.slow
@needs_libtpu
def test_compiles_for_a_pod():
    script = pathlib.Path(__file__).with_name("pod_script.py")
    output = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr[-3000:]
    found = json.loads(output.stdout.splitlines()[-1])
    size = 4 * (1024 * 1024 + 1024)
    assert found["mirrored"]["hosts"] == [256, 64]
    assert found["mirrored"]["variables"] > size > 50 * found["sharded"]["variables"]
    assert found["sharded"]["kinds"] == ["all-reduce"]  # What a TPU makes of gathers this small.
    assert found["mirrored"]["flops"] == 2 * 2 * 8 * 1024 * 1024
    assert found["scanned"] == {"flops": 5 * 2 * 8 * 256 * 1024, "calls": 5, "axes": ["model"]}
    assert found["slices"] == [[0] * 4] * 2 + [[1] * 4] * 2
    assert found["own mesh"]["replicas"] == 128
    assert found["too large"]["fits"] is False
    assert found["still runs"]


@pytest.mark.slow
@needs_libtpu
def test_a_fully_sharded_7b_transformer_fits_a_v5e_pod():
    script = pathlib.Path(__file__).parents[2] / "examples" / "explain_7b.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr[-3000:]
    assert "7.0 billion parameters" in output.stdout
    assert "which fits in 16 GB" in output.stdout

"""`rx.pipeline` against a Python loop over the layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from tools import assert_close, mirrored, variable

import replicax as rx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)


def staged(stages=4):
    rules = rx.RulePartitioner({"layers": P("stage")})
    return rx.MirroredStrategy(mesh={"data": -1, "stage": stages}, variable_partitioner=rules)


def loop(layer, stacked, x, **_):
    for i in range(len(stacked["w"])):
        x = layer(x, jax.tree.map(lambda leaf: leaf[i], stacked))  # noqa: B023
    return x


def loss(params, batch, apply):
    """Every layer but the first gives NaN for raw rows, and the first for zeros."""

    def layer(x, p):
        h = jnp.sqrt(x["h"] * p["sign"]) @ p["w"] * params["gain"]
        noise = jax.vmap(jax.random.uniform)(x["key"])[:, None]
        return {**x, "h": jax.nn.softplus(h) + noise}

    x = {
        "h": -jnp.exp(batch * params["gain"]),
        "key": jax.random.split(jax.random.key(0), len(batch)),
    }
    return jnp.mean(apply(layer, params["layers"], x, axis="stage", microbatches=3)["h"] ** 2)


@pytest.mark.slow
def test_values_and_gradients_with_padding_idle_stages_keys_and_a_closed_over_weight():
    layers = {"w": RNG.normal(size=(8, 3, 3)).astype("f4"), "sign": np.float32([-1] + [1] * 7)}
    params, rows = {"layers": layers, "gain": np.float32(0.7)}, RNG.normal(size=(5, 3)).astype("f4")
    strategy, both = staged(), jax.value_and_grad(loss)
    placed, (batch,) = strategy.place(params), strategy.distribute_dataset([rows])
    want = jax.jit(both, static_argnums=2)(params, rows, loop)
    got = strategy.jit(both, static_argnums=2)(placed, batch, rx.pipeline)
    assert np.isfinite(want[1]["gain"])
    assert_close(got, want, rtol=1e-4)
    assert got[1]["layers"]["w"].addressable_shards[0].data.shape == (2, 3, 3)


def test_with_no_mesh_it_is_the_loop_and_other_leaves_pass_through():
    stacked = {"w": np.float32([2, 3]), "op": jnp.multiply}
    y = rx.pipeline(
        lambda x, p: p["op"](x, p["w"]), stacked, np.ones(3, "f4"), axis="s", microbatches=2
    )
    assert y.tolist() == [6.0] * 3


def trace(strategy, layer=jnp.multiply, stacked=(4,), **options):
    """Traces a pipeline and stops before it is compiled."""

    def step():
        params = jnp.ones(stacked) if isinstance(stacked, tuple) else stacked
        rx.pipeline(
            layer, params, jnp.ones((6, 2)), **{"axis": "stage", "microbatches": 2, **options}
        )
        raise StopIteration

    strategy.jit(step)()


def test_bad_input():
    with pytest.raises(ValueError, match="6 layers do not divide over the 4 stages of .* 'stage'"):
        trace(staged(), stacked=(6,))
    with pytest.raises(ValueError, match="unknown axis 'stage'"):
        trace(mirrored(2))
    with pytest.raises(ValueError, match="`microbatches` must be at least 1"):
        trace(staged(), microbatches=0)
    with pytest.raises(ValueError, match=r"stacked_params\['b'\] has the shape \(3,\)"):
        trace(staged(), stacked={"w": np.ones(4), "b": np.ones(3)})
    with pytest.raises(TypeError, match="Return only the new `x`"):
        trace(staged(), lambda x, p: (x, None))
    with pytest.raises(TypeError, match="gets 3 of the 6 rows at a time"):
        trace(staged(), lambda x, p: x * jnp.ones((6, 2)))
    with pytest.raises(ValueError, match="'data' counts replicas"):
        staged().run(
            lambda: rx.pipeline(jnp.add, jnp.ones(2), jnp.ones(2), axis="data", microbatches=1)
        )


def test_a_layer_reads_a_variable():
    strategy = rx.MirroredStrategy(mesh={"data": -1, "stage": 2})
    gain = variable(strategy, 2.0)

    @strategy.jit
    def step(w, x):
        return rx.pipeline(lambda x, w: x * w + gain.value, w, x, axis="stage", microbatches=2)

    assert step(np.float32([3, 5]), np.float32([0, 1, 2])).tolist() == [12, 27, 42]


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"model"}, {"data", "stage", "model"}], ids=["one", "all"])
def test_a_layer_holds_a_shard_map_and_its_weights_stay_on_their_stage(axes):
    rules = rx.RulePartitioner({"w": P("stage", None, "model")})
    mesh = {"data": -1, "stage": 2, "model": 2}
    strategy = rx.MirroredStrategy(mesh=mesh, variable_partitioner=rules)
    w, x = RNG.normal(size=(2, 6, 6)).astype("f4"), RNG.normal(size=(4, 6)).astype("f4")
    columns = P(None, "model")
    product = jax.shard_map(jnp.dot, in_specs=(P(), columns), out_specs=columns, axis_names=axes)

    @strategy.jit
    @jax.grad
    def step(p):
        return rx.pipeline(product, p["w"], x, axis="stage", microbatches=2).sum()

    placed = strategy.place({"w": w})
    assert_close(step(placed)["w"], jax.grad(lambda w: (x @ w[0] @ w[1]).sum())(w), rtol=1e-4)
    gathers = [c for c in rx.explain(strategy, step, placed).collectives if c.kind == "all-gather"]
    assert not [c for c in gathers if "stage" in c.axes and "6,3]" in c.type]


def test_a_layer_that_would_differ_from_one_device_is_reported():
    for mixing in (
        lambda x, p: x - x.mean(axis=0, keepdims=True),
        lambda x, p: x @ x.T @ x,
        lambda x, p: x * (jnp.cumsum(x > 0, axis=0) <= len(x) // 2),  # An expert's capacity.
    ):
        with pytest.raises(UserWarning, match="combines rows.*test_pipeline.py"):
            trace(staged(), mixing)
    with pytest.raises(UserWarning, match="from one random key, at .*test_pipeline.py"):
        trace(staged(), lambda x, p: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape))
    with pytest.raises(StopIteration):
        trace(staged(), lambda x, p: jnp.cumsum(x, axis=1))
    with pytest.raises(StopIteration):
        trace(staged(), lambda x, p: x - x.mean(), microbatches=1)

    def counting(x, count):
        count[...] += 1
        return x

    with pytest.raises(ValueError, match="changes its own state"):
        trace(staged(), counting, nnx.Variable(np.zeros(4, "f4")))

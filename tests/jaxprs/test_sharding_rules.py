"""The one table of sharding rules, through both of its users: devices and servers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from tools import assert_close, mirrored

import replicax as rx
from replicax import jaxprs
from replicax.parameter_server.storage.graph import Graph
from replicax.parameter_server.storage.layout import ShardLayout

X = np.random.default_rng(0).normal(size=(5, 7)).astype("f4")
WEIGHTS = np.arange(35, dtype="f4")
WITHOUT_GATHERING = {
    "vdot": lambda x: x / jnp.vdot(x, x),
    "vdot with a whole array": lambda x: x * jnp.vdot(WEIGHTS, x),
    "inner products of rows": lambda x: x * jnp.einsum("ij,ij->i", x, x + 1)[:, None],
    "full contraction": lambda x: x * jnp.einsum("ij,ji->", x, jnp.exp(x).T),
    "flat and back": lambda x: (x.ravel() * WEIGHTS).reshape(x.shape),
    "flat maximum": lambda x: x * (-jnp.abs(x)).ravel().max(),
    "means of both axes": lambda x: x * x.mean(0)[None] + x.mean(1, keepdims=True),
    "any": lambda x: jnp.where((x > 1).any(), x, -x),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
}
GATHERING = {
    "matrix product": lambda x: x @ x.T @ x,
    "flat cumsum": lambda x: jnp.cumsum(x.ravel()).reshape(x.shape),
    "other factors": lambda x: (x.reshape(7, 5) * WEIGHTS[None, :5]).reshape(x.shape),
}
CASES = WITHOUT_GATHERING | GATHERING


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_servers_gather_only_where_there_is_no_rule(name, axis):
    layout, graph = ShardLayout((0, 1), axis, (2, X.shape[axis] - 2)), Graph()
    x = graph.input(X.shape, layout)
    results = graph.cut(graph.call(jax.make_jaxpr(CASES[name])(X), [x])[0], layout)

    def run(*shards):
        values = dict(zip(graph.cut(x, layout), shards))
        for node in graph.nodes[2:]:
            values[node] = node.fn(*(values[arg] for arg in node.args))
        return [values[node] for node in results]

    shards = np.split(X, [2], axis)
    used = {eqn.primitive.name for eqn in jaxprs.all_equations(jax.make_jaxpr(run)(*shards))}
    assert ("concatenate" in used) == (name in GATHERING)
    assert_close(np.concatenate(jax.jit(run)(*shards), axis), CASES[name](X), 1e-4, 1e-5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("cases", [WITHOUT_GATHERING, GATHERING], ids=["rules", "no rules"])
def test_devices_gather_only_where_there_is_no_rule(cases, axis):
    def update(grads, state, params):
        return {name: fn(params[name] + 1) for name, fn in cases.items()}, state

    def along_axis(shape, dtype, **_):
        return [3 if i == axis else 1 for i in range(len(shape))]

    strategy = mirrored(3)  # Neither axis divides, so the last shard has padding.
    with strategy.scope():
        weights = rx.Variable(dict.fromkeys(cases, X), partitioner=along_axis)
        optimizer = rx.Optimizer(optax.GradientTransformation(lambda _: (), update), weights)

    def step():
        optimizer.apply_gradients(dict.fromkeys(cases, X))

    kinds = {collective.kind for collective in rx.explain(strategy, step).collectives}
    assert ("all-gather" in kinds) == (cases is GATHERING)
    strategy.run(step)
    assert_close(weights.numpy(), {name: X + fn(X + 1) for name, fn in cases.items()}, 1e-4, 1e-4)

"""Classes from a script or a notebook, which workers and servers cannot import."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import replicax as rx

pytestmark = pytest.mark.slow


def test_pytree_classes_stay_pytrees_with_their_keys(alone):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scale:
        factor: jax.Array
        power: int = dataclasses.field(metadata={"static": True})

    @jax.tree_util.register_pytree_with_keys_class
    class Shift:
        def __init__(self, frozen):
            self.frozen = frozen

        def tree_flatten_with_keys(self):
            return [(jax.tree_util.GetAttrKey("frozen"), self.frozen)], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    class Model(eqx.Module):
        layer: eqx.nn.Linear
        scale: Scale
        shift: Shift
        name: str = eqx.field(static=True, default="model")

        def __call__(self, x):
            return jnp.sum(self.layer(x) * self.scale.factor**self.scale.power * self.shift.frozen)

    def frozen(tree):
        return jax.tree.map_with_path(lambda path, _: "frozen" in jax.tree_util.keystr(path), tree)

    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    model, method = Model(layer, Scale(jnp.array(1.5), 2), Shift(jnp.ones(2))), Model.__call__
    transformation = optax.chain(
        optax.sgd(0.1, momentum=0.9), optax.masked(optax.set_to_zero(), frozen)
    )
    with alone.strategy.scope():
        params = rx.Variable([model])
        optimizer = rx.Optimizer(transformation, params)

    def gradients(params):
        return jax.grad(lambda p: p[0](jnp.ones(2)))(params)

    def step():
        optimizer.apply_gradients(gradients(params.value))
        return params.value

    got = alone.schedule(alone.strategy.run, (step,)).fetch()
    updates, _ = transformation.update(gradients([model]), transformation.init([model]))
    want = optax.apply_updates([model], updates)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-6), got, want)
    assert got[0].shift.frozen.tolist() == [1, 1]
    assert Model.__call__ is method


def test_subclasses_of_variable_and_optimizer_live_on_the_servers(alone):
    class Scaled(rx.Variable):
        def __init__(self, value, factor):
            super().__init__(value)
            self.factor = factor

        def scaled(self):
            return self.factor * self.value

    class Halving(rx.Optimizer):
        def __init__(self, variable):
            super().__init__(optax.sgd(1.0), variable)
            self.apply = self.apply_gradients  # It refers back to this Optimizer.

        def apply_gradients(self, grads):
            super().apply_gradients(grads / 2)

    strategy = alone.strategy
    with strategy.scope():
        w = Scaled([4.0, 8.0], 0.5)
        optimizer = Halving(w)
    for _ in range(2):
        alone.schedule(strategy.run, args=(lambda: optimizer.apply(w.scaled()),))
    alone.join()
    assert "parameter server" in repr(w)
    assert w.numpy().tolist() == [2.25, 4.5]


def test_a_jit_step_runs_as_the_workers_one_replica(alone):
    strategy = alone.strategy
    with strategy.scope():
        w = rx.Variable([1.0, 1.0], partitioner=rx.FixedShardsPartitioner(2))
        optimizer = rx.Optimizer(optax.sgd(1.0), w)

    @strategy.jit
    def step(x):
        loss, grads = jax.value_and_grad(lambda w: (x @ w).mean())(w.value)
        optimizer.apply_gradients(grads)
        return loss

    x = np.float32([[1, 2], [3, 6]])
    assert [float(alone.schedule(step, args=(x,)).fetch()) for _ in range(2)] == [6, -14]
    assert w.numpy().tolist() == [-3, -7]

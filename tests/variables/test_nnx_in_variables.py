"""NNX objects keep their ties and annotations in a Variable, and no change to one is lost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from tools import assert_close, local, mirrored, variable

import replicax as rx


class Count(nnx.Variable):
    pass


class Counter(nnx.Module):
    def __init__(self):
        self.count, self.bare = Count(jnp.zeros(())), jnp.zeros(())

    def __call__(self):
        self.count[...] += 1
        return self.count[...]


class Tied(nnx.Module):
    def __init__(self):
        self.head = nnx.Param(jnp.asarray(np.random.default_rng(0).normal(size=(7, 4)), "float32"))
        self.scale = nnx.Param(jnp.ones(()))
        self.table = self.head

    def __call__(self, ids):
        logits = self.scale[...] * jnp.tanh(self.table[...][ids]) @ self.head[...].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, (ids + 1) % 7)


def set_bare_array(counter):
    counter.bare += 1


@pytest.mark.parametrize("change", [Counter.__call__, set_bare_array, nnx.jit(Counter.__call__)])
def test_a_change_that_would_be_lost_is_refused(change):
    strategy = mirrored(2)
    held = variable(strategy, Counter())

    def from_value():
        change(held.value)

    def under_grad():
        jax.grad(lambda x: (from_value(), x)[1])(1.0)

    for call in (lambda c: strategy.run(change, (c,)), rx.function(change)):
        with pytest.raises(RuntimeError, match=r"changes Counter\.(count|bare).*strategy\.jit"):
            call(Counter())
    for step in (from_value, under_grad):
        for call in (strategy.run, lambda f: rx.function(f)(), lambda f: strategy.jit(f)()):
            with pytest.raises(RuntimeError, match=r"would be lost.*assign"):
                call(step)


def test_keeping_one_object_does_not_excuse_the_change_to_another():
    strategy = mirrored(2)
    first, second = variable(strategy, Counter()), variable(strategy, Counter())

    def assigns_one():
        kept = first.value
        kept(), second.value()
        first.assign(kept)

    def assigns_another_copy():
        first.value()
        first.assign(first.value)

    def returns_one(kept, lost):
        kept(), lost()
        return kept

    def averages_one(kept, lost):
        kept(), lost()
        return rx.get_replica_context().all_reduce("mean", nnx.state(kept, Count))

    def returns_gradients(model):
        grads = nnx.grad(lambda model: model(jnp.arange(2)).sum())(model)
        model.scale[...] -= grads["scale"][...]
        return grads

    pair = (Counter(), Counter())
    steps = {assigns_one: (), assigns_another_copy: (), returns_gradients: (Tied(),)}
    for step, args in (steps | {returns_one: pair, averages_one: pair}).items():
        with pytest.raises(RuntimeError, match="would be lost"):
            strategy.run(step, args)


def normalised(seed):
    norm = nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0))
    norm.mean[...] += seed
    return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), norm)


@pytest.mark.slow
def test_a_template_may_be_loaded_if_the_step_uses_it():
    strategy, x = mirrored(2, variable_partitioner=rx.FixedShardsPartitioner(2)), np.eye(2)
    trained = normalised(1)
    params, rest = (variable(strategy, each) for each in nnx.state(trained, nnx.Param, ...))
    held = variable(strategy, normalised(2))

    def loaded(template, *states, call=nnx.Sequential.__call__):
        nnx.update(template, *states)
        return call(template, x)

    def step(first, second, third, state):
        doubled = jax.tree.map(lambda p: 2 * p, rx.unshard(params.local))
        return [
            loaded(first, params.value, rest.value),
            loaded(second, state, call=nnx.jit(nnx.Sequential.__call__)),
            loaded(held.value, params.value, rest.value),
            loaded(third, doubled, rest.value),
        ]

    def mix(target):
        return optax.incremental_update(params.value, nnx.state(target, nnx.Param), 0.5)

    templates = [normalised(0) for _ in range(3)]
    with jax.numpy_rank_promotion("allow"):
        got = strategy.local_results(strategy.run(step, (*templates, nnx.state(trained))))[1]
        doubled = jax.tree.map(lambda p: 2 * p, params.value)
        assert_close(got, [trained(x)] * 3 + [loaded(normalised(1), doubled)], atol=1e-5)
        for lost in (
            lambda target, _: nnx.update(target, params.value),
            lambda target, online: loaded(target, nnx.state(online)),
            lambda target, _: loaded(target, mix(target)),
            lambda target, _: loaded(target, jax.tree.map(jnp.exp, rest.value)),
        ):
            with pytest.raises(RuntimeError, match="would be lost"):
                strategy.run(lost, tuple(templates[:2]))


def test_a_change_that_is_returned_assigned_or_made_to_a_clone_is_allowed():
    strategy = mirrored(2)
    held = variable(strategy, Counter())

    def step(given):
        own = held.value
        own(), given(), nnx.clone(held.value)()
        mean = rx.get_replica_context().all_reduce
        held.assign(mean("mean", own))
        return mean("mean", nnx.state(given, Count))

    for _ in range(2):
        state = strategy.run(step, (Counter(),))
    assert held.value.count[...] == 2 and local(strategy, state["count"].get_raw_value()) == [1, 1]


@pytest.mark.slow
def test_nnx_transformations_and_reseeding_change_nothing():
    strategy, x = mirrored(2), np.ones((3, 4), np.float32)
    stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0))
    )
    layers = nnx.scan(nnx.remat(lambda x, f: f(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    frozen = variable(strategy, stack)
    dropout = variable(strategy, nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0)))

    def step(model):
        drop = dropout.value
        nnx.reseed(drop, dropout=jax.random.key(1))
        drop(x)
        loss, _ = nnx.value_and_grad(lambda model: layers(x, model).sum())(model)
        scaled = jax.grad(lambda s: layers(s * x, frozen.value).sum() * s)(1.0)
        return loss, nnx.jit(layers)(x, model), scaled

    loss, y, _ = strategy.local_results(strategy.run(step, (stack,)))[0]
    assert_close((loss, y), (layers(x, stack).sum(), layers(x, stack)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "shards", "jit"])
def test_tied_weights_train_as_one(way):
    strategy, ids = mirrored(2, variable_partitioner=rx.FixedShardsPartitioner(2)), np.arange(6)
    transformation = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.5))
    with strategy.scope():
        model = rx.Variable(Tied() if way == "run" else Tied)
        optimizer = rx.Optimizer(transformation, model)

    def step(ids):
        def loss(model):
            return rx.compute_average_loss(rx.unshard(model)(ids))

        optimizer.apply_gradients(jax.grad(loss)(model.local if way == "shards" else model.value))

    plain = Tied()
    plain_optimizer = nnx.Optimizer(plain, transformation, wrt=nnx.Param)
    plain_step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(ids).mean())(m)))
    jitted = strategy.jit(step)
    for batch in strategy.distribute_dataset([ids] * 2):
        jitted(batch) if way == "jit" else strategy.run(step, (batch,))
        plain_step(plain, plain_optimizer)
    trained = model.value
    assert trained.table is trained.head
    assert_close(nnx.state(trained), nnx.state(plain))


def test_a_tied_weight_takes_one_value_and_a_module_given_twice_is_copied():
    model = rx.Variable(Tied())
    model.assign(jax.tree.map(jnp.ones_like, model.value))
    assert model.value.table[...].sum() == 28
    with pytest.raises(ValueError, match=r"\.head.*tied"):
        rx.function(lambda: model.assign(jax.tree.map(lambda x: 2 * x, model.value)))()
    both = rx.Variable(dict.fromkeys(["online", "target"], Tied())).value
    assert both["online"].head is both["online"].table is not both["target"].table
    untied = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    paths = [path for path, _ in jax.tree.leaves_with_path(untied)]
    assert list(rx.Variable(untied)._structure.paths) == paths


@pytest.mark.parametrize("way", ["function", "state", "set_mesh", "unplaced"])
def test_annotations_shard_the_variable(way):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    strategy = rx.MirroredStrategy(mesh=mesh, axis_name="data")

    def make():
        init = nnx.with_partitioning(nnx.initializers.ones, ("data", "model"))
        return nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0))

    if way == "set_mesh":
        with jax.set_mesh(mesh):
            held = variable(strategy, make)
    elif way == "unplaced":
        with nnx.use_eager_sharding(False):
            held = variable(strategy, make())
    else:
        held = variable(strategy, make if way == "function" else lambda: nnx.state(make()))
    bias, kernel = jax.tree.leaves(held.sharding)
    assert kernel.is_equivalent_to(jax.NamedSharding(mesh, P("data", "model")), 2)
    assert bias.is_fully_replicated and jax.tree.leaves(held.numpy())[1].sum() == 32
    if way == "function":
        assert jax.tree.leaves(variable(mirrored(2), make).sharding)[1].is_fully_replicated

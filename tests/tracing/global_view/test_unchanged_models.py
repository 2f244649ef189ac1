"""Each library's own step, with `strategy.jit` for its `jit`, against one device."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from global_steps import make_nnx_state, nnx_step, on_host, token_batches, train_on_one_device
from tools import assert_close

import replicax as rx

ROWS = (16, 16, 2)
X = np.random.default_rng(0).normal(size=(27, 8)).astype("f4")


def strategy_of(count, sharded=True):
    partitioner = rx.FullyShardedPartitioner() if sharded else None
    return rx.MirroredStrategy(jax.devices()[:count], variable_partitioner=partitioner)


def shard_shape(x):
    return x.addressable_shards[0].data.shape


@functools.cache
def nnx_reference():
    return train_on_one_device(token_batches(*ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "sharded"), [(1, False), (3, False), (8, True)])
def test_an_nnx_step_equals_one_device_with_its_random_draws(count, sharded):
    strategy = strategy_of(count, sharded)
    state = strategy.place(make_nnx_state if sharded else make_nnx_state())
    step = strategy.jit(nnx_step, donate_argnums=(0, 1) if sharded else ())
    losses = [float(step(*state, b)) for b in strategy.distribute_dataset(token_batches(*ROWS))]
    assert_close((losses, on_host(*state)), nnx_reference(), rtol=1e-4, atol=1e-5)
    model, optimizer, _ = state
    assert model.head is model.table
    momentum = optimizer.opt_state[0].trace["layers"]["kernel"]
    wanted = (2, 8, 1) if sharded else (2, 8, 8)
    assert shard_shape(model.layers.kernel[...]) == shard_shape(momentum[...]) == wanted


@pytest.mark.slow
def test_run_steps_carries_nnx_objects_through_one_program():
    strategy = strategy_of(4)
    state = strategy.place(make_nnx_state)
    batches = iter(strategy.distribute_dataset(token_batches(*ROWS)))
    losses = strategy.run_steps(functools.partial(strategy.jit(nnx_step), *state), batches, 5)
    assert_close((losses.tolist(), on_host(*state)), nnx_reference(), rtol=1e-4, atol=1e-5)


class Fp8Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.2, deterministic=False)(nn.BatchNorm(use_running_average=False)(x))
        return nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp)(x)


class LinenState(TrainState):
    stats: dict


@pytest.mark.slow
def test_a_linen_train_state_with_fp8_keeps_its_layout_and_compiles_once(caplog):
    def make():
        made = Fp8Net().init(jax.random.key(0), X)
        stats = {"batch_stats": made.pop("batch_stats")}
        return LinenState.create(apply_fn=Fp8Net().apply, params=made, tx=adam, stats=stats)

    def step(state, x):
        def loss_fn(params):
            key = jax.random.fold_in(jax.random.key(1), state.step)
            y, stats = state.apply_fn(params | state.stats, x, rngs=key, mutable="batch_stats")
            return jnp.mean((y - 1) ** 2), stats

        grads, stats = jax.grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, stats=stats)

    adam, strategy, batches = optax.sgd(0.1, momentum=0.5), strategy_of(8), [X[:11], X[11:22]]
    want = functools.reduce(jax.jit(step), batches, make())
    state, jitted = strategy.place(make), strategy.jit(step, donate_argnames="state")
    first, second = strategy.distribute_dataset(batches)
    donated, state = state, jitted(state, first)
    with jax.log_compiles():
        state = jitted(state, second)
    assert not caplog.records
    assert_close(jax.tree.leaves(state), jax.tree.leaves(want), rtol=1e-4, atol=1e-5)
    assert shard_shape(state.params["params"]["Dense_0"]["kernel"]) == (8, 2)
    assert shard_shape(state.opt_state[0].trace["Dense_0"]["kernel"]) == (8, 2)
    with pytest.raises(RuntimeError, match=r"args\[0\]\.params.* was donated.*step returned"):
        jitted(donated, second)


def test_an_equinox_step_keeps_its_settings_and_may_use_a_number():
    def make():
        layers = [eqx.nn.Linear(8, 16, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)]
        model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.5)])
        return model, sgd.init(eqx.filter(model, eqx.is_array))

    def step(model, state, x, key, repeats, mode):
        def loss_fn(model):
            y = jax.vmap(lambda x, k: model(x, key=k))(x, jax.random.split(key, len(x)))
            return sum(getattr(y, mode)() for _ in range(repeats))

        updates, state = sgd.update(eqx.filter_grad(loss_fn)(model), state)
        return eqx.apply_updates(model, updates), state

    sgd, strategy, key = optax.sgd(0.1, momentum=0.9), strategy_of(4), jax.random.key(1)
    want = eqx.filter_jit(step)(*make(), X, key, 2, "mean")
    (x,) = strategy.distribute_dataset([X])
    got = strategy.jit(step)(*strategy.place(make()), x, key, 2, "mean")
    assert_close(eqx.filter(got, eqx.is_array), eqx.filter(want, eqx.is_array))
    assert type(got[0][2].p) is float and got[0][2].inference is False
    assert shard_shape(got[0][0].weight) == shard_shape(got[1][0].trace[0].weight) == (16, 2)


def test_nnx_annotations_need_no_mesh_from_the_user():
    def make():
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        model = nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(1.0, momentum=0.9), wrt=nnx.Param)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m(x).mean())(model))

    mesh = jax.make_mesh((2, 4), ("data", "model"))
    strategy = rx.MirroredStrategy(mesh=mesh, axis_name="data")
    model, optimizer = strategy.place(make)
    strategy.jit(step)(model, optimizer, *strategy.distribute_dataset([X]))
    assert_close(model.kernel[...], np.tile(1 - X.mean(0)[:, None] / 8, 8))
    momentum = optimizer.opt_state[0].trace["kernel"][...]
    assert shard_shape(model.kernel[...]) == shard_shape(momentum) == (8, 2)


def test_nnx_objects_are_returned_changed_and_left_alone_as_under_nnx_jit():
    class Holder(nnx.Module):
        def __init__(self, inner):
            self.inner, self.bare = inner, jnp.zeros(2)

        @strategy_of(2).jit
        def advance(self):
            self.bare += 1
            self.eval()
            return self, Holder(self.inner)

    holder = Holder(nnx.BatchNorm(2, use_running_average=False, rngs=nnx.Rngs(0)))
    scale = holder.inner.scale.get_raw_value()
    same, new = holder.advance()
    assert same is holder and holder.bare.tolist() == [1, 1] and new.bare.tolist() == [0, 0]
    assert holder.inner.use_running_average and new.inner.scale is holder.inner.scale
    assert holder.inner.scale.get_raw_value() is scale


def test_a_split_nnx_state_stays_functional():
    graph, state = nnx.split(nnx.Rngs(0))

    def step(state):
        rngs = nnx.merge(graph, state)
        rngs()
        return nnx.state(rngs)

    new = strategy_of(2).jit(step)(state)
    assert [int(s["default"]["count"][...]) for s in (state, new)] == [0, 1]


def test_an_object_that_changes_its_structure_is_refused_and_kept():
    def step(model):
        model.bias[...] += 1
        model.extra = nnx.Variable(jnp.ones(2))

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"structure of args\[0\], at extra.*__init__"):
        strategy_of(2).jit(step)(model)
    assert model.bias[...].tolist() == [0, 0] and not hasattr(model, "extra")


@pytest.mark.parametrize("is_eager", [False, True])
def test_numbers_beside_an_equinox_module_act_as_under_filter_jit(is_eager):
    def train(model, x):
        grads = eqx.filter_grad(lambda m: m["scale"] * (m["layer"].weight @ x[0]).sum())(model)
        return eqx.apply_updates(model, grads)

    def first_rows(model, x, count):
        return x[:count] * {2: 3.0}[count]

    strategy = strategy_of(2, sharded=False)
    model = {"layer": eqx.nn.Linear(8, 2, key=jax.random.key(0)), "scale": 0.5}
    with jax.disable_jit(is_eager):
        trained = strategy.jit(train)(model, X)
        assert_close(strategy.jit(first_rows)(model, X, 2), 3 * X[:2])
    assert type(trained["scale"]) is float and trained["scale"] == 0.5
    assert_close(trained["layer"].weight, model["layer"].weight + 0.5 * X[0])


def test_arrays_in_an_nnx_objects_containers_are_placed_and_written():
    class Holder(nnx.Module):
        def __init__(self):
            self.cache = nnx.Cache({"keys": jnp.zeros(2)})
            self.moments = nnx.data([(optax.TraceState({"w": jnp.zeros(16)}), "name")])

    def step(holders):
        (holder,) = holders
        holder.cache.get_raw_value()["keys"] += 1
        holder.moments = [(jax.tree.map(lambda x: x + 2, holder.moments[0][0]), "name")]

    strategy = strategy_of(2)
    holders = strategy.place(nnx.List([Holder()]))
    for jitted in [strategy.jit(step)] * 2:
        jitted(holders)
    assert holders[0].cache.get_raw_value()["keys"].tolist() == [2, 2]
    assert holders[0].moments[0][0].trace["w"].tolist() == [4] * 16


def test_a_jitted_nnx_module_or_method_sees_and_writes_the_present_values():
    class Total(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(()))

        def __call__(self, how, x):
            self.total[...] += getattr(x, how)()
            return self.total[...]

    strategy, module = strategy_of(2), Total()
    (x,) = strategy.distribute_dataset([np.array([1.0, 2.0, 4.0])])
    steps = [strategy.jit(fn, static_argnums=0) for fn in (module, module.__call__)]
    assert [float(step("sum", x)) for step in steps * 2] == [7, 14, 21, 28]
    assert module.total[...] == 28

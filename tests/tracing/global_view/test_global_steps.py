"""`strategy.jit` on plain arrays and on Variables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from tools import assert_close

import replicax as rx
from replicax import jaxprs
from replicax.explanation.arguments import program_on

X = np.random.default_rng(0).normal(size=(16, 6)).astype("f4")
W = np.random.default_rng(1).normal(size=(6, 10)).astype("f4")


def mesh_of(**sizes):
    devices = np.array(jax.devices()[: np.prod([*sizes.values()])])
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes))


STRATEGIES = {
    "default": rx.get_strategy,
    "central": lambda: rx.CentralStorageStrategy(["CPU:0", "CPU:1", "CPU:2"], "CPU:3"),
    "padded": lambda: rx.MirroredStrategy(variable_partitioner=rx.FullyShardedPartitioner()),
    "hybrid": lambda: rx.MirroredStrategy(variable_partitioner=rx.FixedShardsPartitioner(4)),
    "two axes": lambda: rx.MirroredStrategy(
        mesh=mesh_of(data=4, model=2),
        axis_name="data",
        variable_partitioner=rx.FixedShardsPartitioner(2),
    ),
}


def dealt(strategy, batch):
    return next(iter(strategy.distribute_dataset([batch])))


def train_with_variables(strategy, compiled):
    with strategy.scope():
        w, table = rx.Variable(W), rx.Variable(W.T)
        optimizer = rx.Optimizer(optax.adam(0.1), [w, table])
        keys = rx.KeyStream(0)
        seen = rx.Variable(0, synchronization="on_read", aggregation="sum")

    def step(x):
        ids = jnp.argmax(x, 1)

        def loss_fn(w, rows):
            mean, variance = rx.get_replica_context().moments(x)
            h = (x - mean + rows) @ rx.unshard(w) * jax.random.uniform(keys.next(), (len(x), 1))
            return rx.compute_average_loss((h**2).sum(1)) + variance.sum()

        rows = rx.embedding_lookup(table, ids)
        loss, (grad, by_row) = jax.value_and_grad(loss_fn, (0, 1))(w.local, rows)
        optimizer.apply_gradients([grad, rx.IndexedSlices(by_row, ids)])
        seen.assign_add(len(x) * strategy.num_replicas_in_sync)
        return loss

    run = compiled(step)
    losses = [run(batch) for batch in strategy.distribute_dataset([X[:13], X[13:]])]
    return losses, w.numpy(), table.numpy(), int(seen)


@pytest.fixture(scope="module")
def on_one_device():
    strategy = rx.OneDeviceStrategy("CPU:0")
    return train_with_variables(strategy, lambda step: lambda x: strategy.run(step, (x,)))


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_step_written_for_run_gives_one_devices_values(name, on_one_device):
    strategy = STRATEGIES[name]()
    assert_close(train_with_variables(strategy, strategy.jit), on_one_device, 1e-4, 1e-5)


@pytest.mark.slow
def test_with_jit_disabled_each_call_runs_the_python_code_on_real_values(on_one_device):
    strategy, seen = STRATEGIES["hybrid"](), []

    def compiled(step):
        def watched(x):
            seen.append(np.asarray(x))
            return step(x)

        return jax.disable_jit()(strategy.jit(watched))

    assert_close(train_with_variables(strategy, compiled), on_one_device, 1e-4, 1e-5)
    assert_close(np.concatenate(seen), X)
    with jax.disable_jit(), jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        strategy.jit(lambda x: jnp.log(x).sum())(dealt(strategy, X))


def test_batches_from_every_source_arrive_whole_and_in_order():
    strategy = rx.MirroredStrategy(jax.devices()[:3])
    same = strategy.jit(lambda x: x)
    parts = [X[:2], X[2:3], X[3:7], X[7:9]]
    batches = strategy.distribute_datasets_from_function(lambda _: parts)
    assert [same(b).tolist() for b in batches] == [X[:7].tolist(), X[7:9].tolist()]
    values = strategy.distribute_values_from_function(lambda c: parts[c.replica_id_in_sync_group])
    assert same(values).tolist() == X[:7].tolist() and same(values).is_fully_replicated


def test_state_keeps_its_layout_and_a_result_of_the_same_shape_is_whole():
    strategy = STRATEGIES["padded"]()
    w, x = strategy.place(np.eye(8, dtype="f4")), dealt(strategy, np.ones((8, 8), "f4"))
    step = strategy.jit(lambda w, x: (x @ w, w + (x @ w).mean()))
    predictions, new = step(w, x)
    assert new.sharding == w.sharding and not new.is_fully_replicated
    assert predictions.is_fully_replicated and new[0, 0] == 2


def constraints_of(strategy, step, *args):
    eqns = jaxprs.all_equations(program_on(None, strategy, step, args).traced().jaxpr)
    return {
        (eqn.outvars[0].aval.shape, tuple(x if x is not P.UNCONSTRAINED else "?" for x in spec))
        for eqn in eqns
        if eqn.primitive.name == "sharding_constraint" and (spec := eqn.params["sharding"].spec)
    }


def test_activations_are_constrained_along_rows_and_sequences_inside_control_flow():
    strategy = rx.MirroredStrategy(mesh=mesh_of(data=2, seq=4), axis_name="data")

    def step(w, x):
        layer = jax.checkpoint(
            lambda h, w: (jnp.einsum("btd,de->ebt", h, w).T.swapaxes(0, 1), None)
        )
        h = jax.lax.scan(layer, x, w)[0]
        return jax.lax.with_sharding_constraint(h @ w[0][:, :2], P(None, "data")).sum()

    w, x = np.ones((2, 3, 3), "f4"), np.ones((6, 8, 3), "f4")
    jitted = strategy.jit(step, batch_spec=P("data", "seq"))
    found = constraints_of(strategy, jitted, w, dealt(strategy, x))
    assert (
        found & {((3, 6, 8), ("?", "data", "seq")), ((6, 8, 3), ("data", "seq", "?"))}
        and len(found) > 1
    )
    assert {spec for shape, spec in found if shape == (6, 8, 2)} == {(None, "data")}
    assert jitted(w, dealt(strategy, x[:5])) == 5 * 8 * 2 * 27


def test_a_step_that_needs_its_exact_row_count_still_runs():
    strategy = STRATEGIES["padded"]()
    step = strategy.jit(lambda w, x: (x.reshape(4, 4, 6) @ w).sum())
    assert_close(step(strategy.place(W), dealt(strategy, X)), (X @ W).sum(), 1e-4)


def test_static_arguments_go_by_position_or_name_and_numbers_compile_nothing():
    strategy, traces = rx.MirroredStrategy(), []

    @strategy.jit(static_argnames="how")
    def step(x, how, scale):
        traces.append(how)
        return getattr(x, how)() * scale

    x = dealt(strategy, X)
    got = [step(x, "sum", 1.0), step(x, "sum", 2.0), step(x, how="max", scale=1.0)]
    assert_close(got, [X.sum(), 2 * X.sum(), X.max()])
    assert traces == ["sum", "max"]


def test_donating_a_variables_value_leaves_the_variable_whole():
    strategy = rx.MirroredStrategy()
    with strategy.scope():
        w = rx.Variable(W)
    assert_close(strategy.jit(lambda w: w + 1, donate_argnums=0)(w.value), W + 1)
    assert_close(w.numpy(), W)


def test_a_step_joins_an_rx_function_and_can_be_differentiated():
    strategy = rx.MirroredStrategy()
    loss, x = strategy.jit(lambda w, x: ((x @ w) ** 2).mean()), dealt(strategy, X[:11])
    want = jax.value_and_grad(lambda w: ((X[:11] @ w) ** 2).mean())(W)
    assert_close(jax.value_and_grad(lambda w: loss(w, x))(W), want, 1e-4)
    assert_close(rx.function(lambda x: 2 * loss(W, x))(x), 2 * want[0], 1e-4)


def test_a_step_uses_the_variable_that_an_argument_holds_now_and_can_be_lowered():
    class Holder:
        def state_variables(self):
            return {"v": self.v}

    strategy, holder, made = rx.MirroredStrategy(jax.devices()[:2]), Holder(), []
    step, x = strategy.jit(lambda h, x: h.v.assign_add(x.sum()).value), dealt(strategy, np.ones(4))
    for start in 0.0, 10.0:
        with strategy.scope():
            holder.v = rx.Variable(start)
        made.append(holder.v)
        step(holder, x)
    assert [float(v) for v in made] == [4, 14]
    assert "all-reduce" in step.lower(holder, x).compile().as_text()


class Config:
    pass


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda s, x: s.jit(lambda x: jax.lax.psum(x, "replica"))(x), ValueError, "strategy.run"),
        (lambda s, x: s.jit(lambda x, m: x)(x, "train"), TypeError, r"args\[1\].*static_argnums"),
        (lambda s, x: s.jit(lambda x: x)({"c": Config()}), TypeError, r"\['c'\].*static_argnums"),
        (lambda s, x: s.jit(lambda x: x, static_argnames="y"), ValueError, "no parameter 'y'"),
        (lambda s, x: s.jit(jnp.sum, batch_spec=P("rows")), ValueError, "'rows'"),
        (lambda s, x: s.jit(jnp.sum)(s.run(jnp.sum, (x,))), ValueError, "strategy.reduce"),
        (lambda s, x: s.run(s.jit(jnp.sum), (x,)), RuntimeError, "Call the step directly"),
    ],
)
def test_bad_input_names_the_cause_and_the_fix(call, error, advice):
    strategy = rx.MirroredStrategy()
    with pytest.raises(error, match=advice):
        call(strategy, dealt(strategy, X))


def test_explain_takes_a_step_with_abstract_state():
    strategy = STRATEGIES["padded"]()
    w = strategy.place({"w": jax.ShapeDtypeStruct((64, 64), jnp.float32)})
    step = strategy.jit(lambda p, x: (x @ p["w"]).sum())
    report = rx.explain(strategy, step, w, jax.ShapeDtypeStruct((2, 64), jnp.float32))
    assert report.variable_bytes + report.input_bytes == 4 * (64 * 8 + 2 * 64)

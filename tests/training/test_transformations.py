"""Optax's less plain uses: closures, lookahead, frozen leaves, settings and state that widens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import assert_close, lowered, mirrored, mlp_batches, mlp_params, row_losses

import replicax as rx

PLACEMENTS = {
    "mirrored": (None, False),
    "sharded state": (None, True),
    "sharded": (rx.FixedShardsPartitioner(2), False),
}
each_placement = pytest.mark.parametrize("placement", PLACEMENTS)


def trainer(placement, value, transformation, replicas=2, **options):
    partitioner, shard_state = PLACEMENTS[placement]
    strategy = mirrored(replicas, variable_partitioner=partitioner)
    with strategy.scope():
        w = rx.Variable(value)
        return strategy, w, rx.Optimizer(transformation, w, shard_state=shard_state, **options)


def total(x):
    return rx.get_replica_context().all_reduce("sum", x)


def plain_steps(transformation, params, arguments, batches):
    """`arguments(params, batch)` gives the gradients and the extra arguments."""

    @jax.jit
    def step(params, state, batch):
        grads, extra = arguments(params, batch)
        updates, state = transformation.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    carry = params, transformation.init(params)
    for batch in batches:
        carry = step(*carry, batch)
    return carry


def line_search(loss, combine, params):
    value, grads = jax.value_and_grad(loss)(params)
    extra = {"value": combine(value), "grad": combine(grads)}
    return grads, extra | {"value_fn": lambda p: combine(loss(p))}


def sharpness(loss, combine, params):
    return jax.grad(loss)(params), {"grad_fn": lambda p, _: combine(jax.grad(loss)(p))}


BACKTRACKING = optax.scale_by_backtracking_linesearch(10, store_grad=True)
SAM = optax.contrib.sam(
    optax.sgd(0.1, 0.5), optax.chain(optax.contrib.normalize(), optax.sgd(0.1)), opaque_mode=True
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("placement", "transformation", "arguments", "rows"),
    [
        ("mirrored", optax.lbfgs(memory_size=2), line_search, 5),
        ("sharded", optax.lbfgs(memory_size=2), line_search, 4),
        ("sharded state", optax.lbfgs(memory_size=2, linesearch=BACKTRACKING), line_search, 5),
        ("sharded", SAM, sharpness, 5),
    ],
    ids=["zoom", "sharded zoom", "backtracking", "sam"],
)
def test_closures_over_the_batch_that_all_reduce(placement, transformation, arguments, rows):
    first, batches = np.float32([0.5, -1, 2]), [b["x"] for b in mlp_batches([rows] * 3, (3, 1))]
    strategy, w, optimizer = trainer(placement, first, transformation)

    def losses(x, w):
        return jnp.sum((x * w[None] - 1) ** 2, 1) + (x[:, 0] + w[1]) ** 4

    def step(x):
        grads, extra = arguments(lambda w: rx.compute_average_loss(losses(x, w)), total, w.value)
        optimizer.apply_gradients(grads, **extra)

    for x in strategy.distribute_dataset(batches):
        strategy.run(step, (x,))
    whole = lambda p, x: arguments(lambda w: losses(x, w).mean(), lambda y: y, p)  # noqa: E731
    assert_close(w.numpy(), plain_steps(transformation, first, whole, batches)[0], 1e-3, 1e-4)


def test_a_differentiated_closure_must_all_reduce():
    def update(grads, state, params, *, loss):
        return -jax.grad(loss)(params), state

    descent = optax.GradientTransformationExtraArgs(lambda _: (), update)
    strategy, w, optimizer = trainer("sharded", np.ones(2), descent)
    (x,) = strategy.distribute_dataset([np.eye(2, dtype="f4")])
    with pytest.raises(ValueError, match="differentiates a function.*all_reduce"):
        strategy.run(lambda x: optimizer.apply_gradients(x[0], loss=lambda w: x[0] @ w), (x,))
    strategy.run(lambda x: optimizer.apply_gradients(x[0], loss=lambda w: total(x[0] @ w)), (x,))
    assert w.numpy().tolist() == [0, 0]


@each_placement
def test_lookahead_with_a_frozen_leaf(placement):
    lookahead = optax.lookahead(optax.adamw(0.1), 2, 0.5)
    first = optax.LookaheadParams.init_synced({"a": np.float32([1, 2, 3]), "b": np.ones(2, "f4")})
    strategy, w, optimizer = trainer(placement, first, lookahead)

    def step():
        optimizer.apply_gradients({"a": w.value.fast["a"] / 2, "b": None})

    for _ in range(3):
        strategy.run(step)
    part = optax.LookaheadParams(first.fast["a"], first.slow["a"])
    want, _ = plain_steps(lookahead, part, lambda p, _: (p.fast, {}), [0] * 3)
    assert_close(w.numpy(), optax.LookaheadParams(*({"a": a, "b": np.ones(2)} for a in want)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("placement", "view", "inner"),
    [
        ("sharded", "run", optax.MultiSteps(optax.adamw(0.1), 1)),
        ("sharded state", "jit", optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.5)),
    ],
)
def test_none_freezes_and_the_norm_is_tracked(placement, view, inner):
    params, batches = mlp_params(), mlp_batches([8, 5])
    decayed = optax.chain(
        optax.add_decayed_weights(0.5), optax.clip_by_global_norm(0.1), optax.trace(0.5), inner
    )
    options = {"track_gradient_norm": True, "loss_scale": 4.0}
    strategy, w, optimizer = trainer(placement, params, decayed, 4, **options)
    before = optimizer.state.numpy()[2].trace[0]

    def losses(last, batch):
        return row_losses([params[0], {"w": last, "b": params[1]["b"]}], batch)

    def step(batch):
        loss = lambda last: optimizer.scale_loss(rx.compute_average_loss(losses(last, batch)))  # noqa: E731
        optimizer.apply_gradients([None, {"w": jax.grad(loss)(w.value[1]["w"]), "b": None}])

    run = strategy.jit(step) if view == "jit" else lambda batch: strategy.run(step, (batch,))
    gradient = jax.grad(lambda last, batch: losses(last, batch).mean())
    for batch, dealt in zip(batches, strategy.distribute_dataset(batches)):
        norm = jnp.linalg.norm(gradient(w.numpy()[1]["w"], batch))
        run(dealt)
        assert_close(optimizer.gradient_norm, norm)
    want, _ = plain_steps(decayed, params[1]["w"], lambda p, b: (gradient(p, b), {}), batches)
    assert_close(w.numpy(), [params[0], {"w": want, "b": params[1]["b"]}], atol=1e-5)
    assert_close(optimizer.state.numpy()[2].trace[0], before)


def test_state_that_is_one_vector_cannot_be_partly_frozen():
    _, _, optimizer = trainer("mirrored", [np.ones(2), np.ones(3)], optax.flatten(optax.adam(1)), 1)
    with pytest.raises(ValueError, match="no separate part"):
        optimizer.apply_gradients([np.ones(2), None])


def test_the_norm_needs_no_second_reduction_and_is_not_saved():
    texts, names = {}, {}
    for tracked in (False, True):
        strategy, _, optimizer = trainer(
            "mirrored", np.ones(4, jnp.float16), optax.sgd(0.1), track_gradient_norm=tracked
        )
        step = functools.partial(optimizer.apply_gradients, np.full(4, 500, jnp.float16))
        texts[tracked], names[tracked] = lowered(strategy, step), list(optimizer.state_variables())
        assert optimizer.gradient_norm == (0 if tracked else None)
    strategy.run(step)
    assert optimizer.gradient_norm == 2000  # Its square is beyond float16.
    assert [text.count("all_reduce") for text in texts.values()] == [1, 1]
    assert ["sqrt" in text for text in texts.values()] == [False, True]
    assert names[True] == names[False]


@pytest.mark.parametrize("placement", ["mirrored", "sharded"])
def test_a_variable_as_a_setting_is_read_in_each_step(placement):
    makers = [
        optax.sgd,
        optax.inject_hyperparams(optax.sgd),
        lambda rate: optax.adamw(rate, b1=rate, weight_decay=rate),
        lambda rate: optax.sgd(optax.warmup_cosine_decay_schedule(0.1, rate, 1, 5, 0.01)),
    ]
    strategy = mirrored(2, variable_partitioner=PLACEMENTS[placement][0])
    with strategy.scope():
        rate, weights = rx.Variable(0.9), [rx.Variable(np.ones(2)) for _ in makers]
        optimizers = [rx.Optimizer(make(rate), w) for make, w in zip(makers, weights)]

    def step():
        for optimizer in optimizers:
            optimizer.apply_gradients(jnp.array([0.5, 1.0]))

    for value in (0.5, 0.25, 0.125):
        rate.assign(value)
        strategy.run(step)

    @functools.partial(jax.jit, static_argnums=0)
    def plain(make):
        p, state = jnp.ones(2), make(0.9).init(jnp.ones(2))
        for value in (0.5, 0.25, 0.125):
            updates, state = make(value).update(jnp.array([1.0, 2.0]), state, p)
            p += updates
        return p

    want = [plain(optax.sgd), plain(optax.sgd), *map(plain, makers[2:])]
    assert_close([w.numpy() for w in weights], want)
    assert isinstance(optax.l2_loss(rate, rate), jax.Array)


@pytest.mark.parametrize("wrap", [lambda x: x, optax.MultiSteps.gradient_transformation])
def test_extra_arguments_pass_through_a_wrapper(wrap):
    def update(grads, state, params=None, *, rate=1.0, **_):
        return -rate * grads, state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    _, w, optimizer = trainer("mirrored", 1.0, wrap(optax.MultiSteps(inner, 1)), 1)
    optimizer.apply_gradients(1.0, rate=0.25)
    assert float(w) == 0.75


@pytest.mark.parametrize("start", [0, False, jnp.bfloat16(0), np.int32(0)], ids=repr)
def test_state_is_widened_or_refused_but_never_truncated(start):
    def update(grads, total, params=None):
        return -grads, total + jnp.sum(grads)

    adding = optax.GradientTransformation(lambda _: start, update)
    _, w, optimizer = trainer("mirrored", np.ones(2), adding, 1)
    optimizer.apply_gradients(np.float32([0.5, 0.001]))
    assert float(optimizer.state) == pytest.approx(0.501)

    late = optax.GradientTransformationExtraArgs(lambda _: start, lambda g, s, p, *, x: (g, s + x))
    with pytest.raises(TypeError, match=r"into float32\[\].*`init`"):
        rx.Optimizer(late, w).apply_gradients(np.ones(2), x=jnp.float32(0.5))


@each_placement
@pytest.mark.parametrize("kind", ["number", "array", "branch", "rows"])
def test_python_values_that_differ_between_replicas_are_refused(placement, kind):
    def update(grads, state, params=None, *, rows):
        changed = {
            "array": lambda: grads * np.full(grads.shape, rows),
            "branch": lambda: jnp.sin(grads) if rows > 1 else jnp.tanh(grads),
        }.get(kind, lambda: grads / rows)()
        return changed, state

    by_rows = optax.GradientTransformationExtraArgs(jnp.zeros_like, update)
    strategy, _, optimizer = trainer(placement, np.zeros(4), by_rows)

    def step(x):
        sparse = rx.IndexedSlices(x[:, 0], x[:, 0].astype(int))
        optimizer.apply_gradients(sparse if kind == "rows" else x.sum(0), rows=len(x))

    with pytest.raises(ValueError, match="differ between replicas"):
        strategy.run(step, tuple(strategy.distribute_dataset([np.ones((3, 4), "f4")])))

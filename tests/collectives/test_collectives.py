import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from tools import assert_close, lowered, mirrored, on_each, per_replica, replica_id

import replicax as rx
from replicax import collective_ops
from replicax.collectives import ops

NUMPY_OPS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}
DTYPES = st.sampled_from([np.float32, jnp.bfloat16, np.float16, np.int32, np.uint8, np.bool_])
SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)


def whole_answers(xp, x, axis, source):
    """Each collective's result on each replica, from all replicas' values `x`."""
    n, last = len(x), x.ndim - 2
    results = {op: [getattr(xp, op)(x, axis=0)] * n for op in NUMPY_OPS}
    results["all_gather"] = [xp.concatenate(list(x), axis)] * n
    results["broadcast"] = [x[source]] * n
    results["reduce_scatter"] = xp.split(x.sum(0), n, axis)
    parts = [xp.split(own, n, axis) for own in x]
    results["all_to_all"] = [xp.concatenate([each[i] for each in parts], last) for i in range(n)]
    rows = xp.concatenate(list(x), axis)
    results["moments"] = [xp.stack([rows.mean(axis), rows.var(axis)])] * n
    return {name: xp.stack(list(each)) for name, each in results.items()}


def own_answers(ctx, x, axis, source):
    return {
        **{op: ctx.all_reduce(op, x) for op in NUMPY_OPS},
        "all_gather": ctx.all_gather(x, axis),
        "broadcast": ctx.broadcast(x, source),
        "reduce_scatter": ctx.reduce_scatter("sum", x, axis),
        "all_to_all": ctx.all_to_all(x, axis, -1),
        "moments": jnp.stack(ctx.moments(x, axis)),
    }


def drawn(data, n, shape):
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape = (n, *(length * n if i == axis else length for i, length in enumerate(shape)))
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    return shape, axis, data.draw(st.integers(0, n - 1)), rng


@pytest.mark.slow
@given(st.integers(1, 8), SHAPES, DTYPES, st.data())
def test_collectives_match_numpy(n, shape, dtype, data):
    shape, axis, source, rng = drawn(data, n, shape)
    x = rng.choice(3, shape, p=[0.1, 0.6, 0.3]).astype(dtype)
    got = on_each(x, lambda ctx, own: own_answers(ctx, own, axis, source))
    tolerance = 1e-2 if dtype in (jnp.bfloat16, np.float16) else 1e-5
    for name, want in whole_answers(np, x.astype(np.float64), axis, source).items():
        results = np.stack([each[name] for each in got])
        exact = name not in ("mean", "moments")
        assert_close(results.astype(np.float64), want, 0 if exact else tolerance, 1e-6)
        if exact and (dtype is not np.bool_ or name not in ("sum", "reduce_scatter")):
            assert results.dtype == dtype, name


@pytest.mark.slow
@given(st.integers(1, 8), SHAPES, st.data())
def test_gradients_match_those_of_the_whole_arrays(n, shape, data):
    shape, axis, source, rng = drawn(data, n, shape)
    x = rng.normal(size=shape).astype("f4")
    name = data.draw(st.sampled_from(sorted(whole_answers(np, x, axis, source))))

    def objective(result, replica):
        return jnp.sum(jnp.sin(result + replica) * jnp.arange(result.size).reshape(result.shape))

    def total(x):
        return jax.vmap(objective)(whole_answers(jnp, x, axis, source)[name], jnp.arange(n)).sum()

    def step(ctx, own):
        return jax.grad(lambda x: objective(own_answers(ctx, x, axis, source)[name], replica_id()))(
            own
        )

    want = jax.jit(jax.grad(total))(x)
    assert_close(np.stack(on_each(x, step)), want, 1e-4, 1e-4 * np.abs(want).max())


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_nan_survives_max_and_stays_out_of_a_broadcast(dtype):
    def step(ctx, x):
        return ctx.all_reduce("max", x), ctx.all_reduce("min", x), ctx.broadcast(x, source=2)

    for largest, smallest, sent in on_each([1.0, np.nan, -0.0], step, dtype):
        assert np.isnan(float(largest)) and np.isnan(float(smallest))
        assert np.asarray(sent).tobytes() == np.asarray(-0.0, dtype).tobytes()


@pytest.mark.slow
def test_a_contrastive_loss_through_a_gather_has_one_devices_gradient():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(8, 3)).astype("f4"), rng.normal(size=(3, 2)).astype("f4")

    def losses(own, everyone):
        return jax.nn.logsumexp(own @ everyone.T, axis=1) - jnp.sum(own * own, axis=1)

    def step(ctx, x):
        return jax.grad(lambda w: rx.compute_average_loss(losses(x @ w, ctx.all_gather(x @ w, 0))))(
            w
        )

    want = jax.grad(lambda w: losses(x @ w, x @ w).mean())(w)
    for rows in (np.split(x, 4), np.array_split(x, 3), [x[:5], x[:0], x[5:]]):
        assert_close(sum(map(np.asarray, on_each(rows, step))), want, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "operation"),
    [
        (lambda ctx, x: ctx.all_reduce("sum", {"a": x, "b": x + 1}), "all_reduce"),
        (lambda ctx, x: ctx.all_reduce("max", x), "all_reduce"),
        (lambda ctx, x: ctx.all_gather(x, 0), "all_gather"),
        (lambda ctx, x: ctx.broadcast(x), "all_reduce"),
        (lambda ctx, x: ctx.reduce_scatter("sum", x), "reduce_scatter"),
        (lambda ctx, x: ctx.all_to_all(x), "all_to_all"),
        (lambda ctx, x: ctx.merge_call(lambda s, x: s.gather(x, 0), (x,)), "all_gather"),
        (lambda _, x: collective_ops.all_reduce(x, 2, 1, 1), "all_reduce"),
        (lambda _, x: collective_ops.all_gather(x, 2, 1, 1), "all_gather"),
    ],
)
def test_each_lowers_to_one_xla_collective(call, operation):
    strategy = mirrored(4)
    x = per_replica(strategy, np.ones((4, 4)))
    text = lowered(strategy, lambda x: call(rx.get_replica_context(), x), x)
    assert text.count(f"stablehlo.{operation}") == 1
    assert "callback" not in text


def test_subgroups_are_runs_of_consecutive_replicas():
    def step(_, x):
        sent = collective_ops.broadcast_send(x, (1,), jnp.int32, 3, 1, 2, source=1)
        return jnp.concatenate(
            [
                collective_ops.all_reduce(x, 3, 1, 1, "Add", "Div"),
                collective_ops.all_reduce(x, 2, 1, 1, "Mul"),
                collective_ops.all_gather(x, 2, 1, 1),
                sent + collective_ops.broadcast_recv((1,), jnp.int32, 3, 1, 2),
            ]
        )

    got = np.stack(on_each([[1], [2], [4], [-1], [-2], [-5]], step))
    assert got.T.tolist() == [
        [2, 2, 2, -2, -2, -2],
        [2, 2, -4, -4, 10, 10],
        [1, 1, 4, 4, -2, -2],
        [2, 2, -1, -1, -5, -5],
        [4, 4, 4, -4, -4, -4],
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _, x: collective_ops.broadcast_recv((3,), "f4", 4, 1, 1), ValueError, "no sender"),
        (lambda _, x: collective_ops.all_reduce(x, 3, 1, 1), ValueError, "does not divide"),
        (lambda _, x: collective_ops.all_reduce(x, 0, 1, 1), ValueError, "does not divide"),
        (lambda _, x: collective_ops.all_gather(x, 4, 1, 1, "mpi"), ValueError, "'ring'"),
        (
            lambda _, x: collective_ops.broadcast_send(x, (2,), "f4", 4, 1, 1),
            ValueError,
            "declares",
        ),
        (lambda ctx, x: ctx.broadcast(x, source=4), ValueError, "0 to 3"),
        (lambda ctx, x: ctx.broadcast(x, source=replica_id()), TypeError, "Python int"),
        (lambda ctx, x: ctx.reduce_scatter("sum", x), ValueError, "multiple of 4"),
        (lambda ctx, x: ctx.all_to_all(x, 1), ValueError, "out of range"),
        (lambda ctx, x: ctx.all_reduce("sum", "text"), TypeError, "only numbers"),
        (lambda ctx, x: ctx.all_reduce("median", x), ValueError, "'mean'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        on_each(np.ones((4, 3)), call)


def test_merge_call_values():
    def merge(strategy, own, same):
        doubled = strategy.run(lambda x: 2 * x, (own,))
        return doubled, strategy.local_results(own)[1] * same

    def step(ctx, x):
        return ctx.merge_call(merge, (x, ctx.all_reduce("sum", x)))

    assert np.array(on_each([1, 2], step)).tolist() == [[2, 6], [4, 6]]
    with pytest.raises(ValueError, match="strategy.reduce"):
        on_each([1, 2], lambda ctx, x: ctx.merge_call(merge, (x, x)))
    with pytest.raises(ValueError, match="in `args`"):
        on_each([1, 2], lambda ctx, x: ctx.merge_call(lambda s: s.reduce("mean", x, None)))


def own_step(x):
    with rx.replica_context("i") as ctx:
        assert rx.get_replica_context() is ctx and rx.get_strategy().num_replicas_in_sync == 4
        grad = jax.grad(lambda w: rx.compute_average_loss(w * x.reshape(1)))(3.0)
        pair = collective_ops.all_reduce(x.sum(), 2, 1, 1)
        merged = ctx.merge_call(lambda s, x: s.reduce("max", x, None), (x.sum(),))
        return jnp.stack([grad, ctx.all_reduce("sum", grad), pair, merged, replica_id()])[None]


def mapped(**options):
    mesh, spec = Mesh(jax.devices()[:4], ("i",)), PartitionSpec("i")
    return jax.jit(jax.shard_map(own_step, mesh=mesh, in_specs=spec, out_specs=spec, **options))


@pytest.mark.parametrize("how", ["pmap", "shard_map"])
def test_replica_context_on_the_users_own_axis(how):
    fn = jax.pmap(own_step, "i") if how == "pmap" else mapped(check_vma=False)
    got = np.asarray(fn(jnp.array([4.0, 8.0, 12.0, 16.0]))).reshape(4, 5)
    assert got.T.tolist() == [[1, 2, 3, 4], [10] * 4, [12, 12, 28, 28], [16] * 4, [0, 1, 2, 3]]
    assert not rx.has_strategy()


def test_replica_context_refuses_a_checked_shard_map_and_an_unknown_axis():
    with pytest.raises(ValueError, match="check_vma=False"):
        mapped()(jnp.ones(4))
    with pytest.raises(ValueError, match="No axis 'i'"):
        own_step(jnp.ones(1))


def test_pmap_arrays_convert_with_no_copy():
    def pointers(array):
        return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]

    strategy = mirrored(4)
    array = jax.pmap(lambda x: x + 1)(np.arange(8.0).reshape(4, 2))
    value = rx.PerReplica.from_array(array, strategy)
    assert pointers(value.array) == pointers(array)
    doubled = strategy.run(lambda x: 2 * x, (value,))
    assert jax.pmap(jnp.sum)(doubled.array).tolist() == [6, 14, 22, 30]
    with pytest.raises(TypeError, match="strategy.reduce"):
        float(doubled)


def test_collective_ops_take_pytrees():
    def step():
        tree = {"id": replica_id()[None], "numbers": [1.0, 2.0]}
        return collective_ops.all_reduce(tree, 2, 1, 1), collective_ops.all_gather(tree, 2, 1, 2)

    strategy = mirrored(4)
    last = jax.tree.map(
        np.ndarray.tolist, jax.device_get(strategy.local_results(strategy.run(step))[3])
    )
    assert last == ({"id": [5], "numbers": [2, 4]}, {"id": [2, 3], "numbers": [1, 2, 1, 2]})


def test_a_cached_trace_never_receives_an_old_broadcast():
    receive = jax.jit(lambda: collective_ops.broadcast_recv((), jnp.int32, 2, 1, 1))

    def send_and_receive(value, receive):
        collective_ops.broadcast_send(replica_id() + value, (), jnp.int32, 2, 1, 1)
        return receive()

    strategy = mirrored(2)
    plain = strategy.run(lambda: [send_and_receive(x, receive.__wrapped__) for x in (3, 5)])
    assert strategy.local_results(plain) == ([3, 5], [3, 5])
    with pytest.raises(ValueError, match="another `instance_key`"):
        strategy.run(lambda: [send_and_receive(x, receive) for x in (3, 5)])


NARROW_TYPES = [name for name in dir(jnp) if name.startswith(("float8", "float4"))]


def test_each_dtypes_neutral_element_leaves_its_extremes_unchanged():
    for name in [
        *NARROW_TYPES,
        "bfloat16",
        "float16",
        "float32",
        "int4",
        "uint4",
        "int8",
        "uint32",
    ]:
        dtype = jnp.dtype(getattr(jnp, name))
        limits = jnp.iinfo(dtype) if "int" in name else jnp.finfo(dtype)
        low, high = (
            np.asarray(ops.neutral_element(op, dtype)) for op in (rx.ReduceOp.MAX, rx.ReduceOp.MIN)
        )
        assert float(low) <= float(limits.min) and float(high) >= float(limits.max), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"])
def test_narrow_types_are_reduced_over_uneven_rows(name):
    strategy = mirrored(4)
    (x,) = strategy.distribute_dataset([np.array([1, 2, 1]).astype(getattr(jnp, name))])
    got = [float(strategy.reduce(op, x, axis=0)) for op in ("min", "max", "sum", "prod")]
    assert got == [1, 2, 4, 2]

"""What we assume of JAX beyond its public API. A failure here names what a new JAX has changed."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import replicax as rx
from replicax import jaxprs
from replicax.core import jax_compat
from replicax.parameter_server.variables.host_call import host_call
from replicax.tracing.overlap.ordering import in_background

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",))
X = np.arange(2, dtype="f4")


def equations(fn, *args):
    return {eqn.primitive.name: eqn for eqn in jaxprs.all_equations(jax.make_jaxpr(fn)(*args))}


def mapped(fn, **options):
    return jax.shard_map(fn, mesh=MESH, in_specs=jax.P("i"), out_specs=jax.P("i"), **options)


def test_shards_are_put_like_an_example():
    example = jax.device_put(X, jax.NamedSharding(MESH, jax.P("i")))
    made = jax_compat.device_put_like(example, jax.devices()[:2])([X[1:], X[:1]])
    assert (made.tolist(), made.sharding, made.committed) == ([1, 0], example.sharding, True)
    assert jax.typeof(made) == jax.typeof(example)


def test_process_state():
    assert jax_compat.backend_started()
    assert jax_compat.distributed_job()[1:] == (1, 0, None)


def test_eager_code_is_told_from_traced_code():
    seen = []
    jax.make_jaxpr(lambda: seen.append(jax_compat.is_eager()))()
    assert (jax_compat.is_eager(), seen) == (True, [False])


def test_a_mesh_and_disabled_jit_are_noticed_and_change_the_trace_context():
    plain = jax_compat.trace_context()
    assert jax_compat.jits_plainly()
    for setting in (jax.disable_jit, lambda: jax.set_mesh(jax.make_mesh((2,), ("x",)))):
        with setting():
            assert not jax_compat.jits_plainly()
            assert jax_compat.trace_context() != plain


def test_scan_counts():
    def fn(w, x):
        return lax.scan(lambda c, y: ((c[0] * w, c[1] + y), y), (w, w), x)

    assert jax_compat.scan_counts(equations(fn, 1.0, X)["scan"]) == (1, 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_options(check_vma):
    seen = []

    def body(x):
        seen.append(jax_compat.checks_variance("i"))
        return x + 1

    options = jax_compat.shard_map_options(
        equations(mapped(body, check_vma=check_vma), X)["shard_map"]
    )
    assert seen == [check_vma] == [options["check_vma"]]
    assert (options["axis_names"], options["in_specs"]) == ({"i"}, (jax.P("i"),))


def test_a_replayed_equation_keeps_its_source_line():
    jaxpr = jax.make_jaxpr(lambda x: lax.sin(x))(X)
    replayed = equations(lambda x: jaxprs.evaluate(jaxpr, [x]), X)["sin"]
    assert jax_compat.source_line(replayed) == jax_compat.source_line(jaxpr.eqns[0])
    assert "test_jax_compat.py" in jax_compat.source_line(replayed)


def test_the_backward_pass_is_recognized():
    found = equations(jax.grad(lambda x: -lax.sin(x)), 1.0)
    assert (jax_compat.is_backward(found["sin"]), jax_compat.is_backward(found["mul"])) == (0, 1)


def test_the_refusal_of_refs_is_recognized():
    def fn(flags):
        ref = jax.new_ref(0.0)
        return jax.vmap(lambda flag: lax.cond(flag, lambda: ref[...], lambda: 1.0))(flags)

    with pytest.raises(NotImplementedError) as caught:
        jax.make_jaxpr(fn)(X > 0)
    assert jax_compat.is_refusal_of_refs(caught.value)
    assert not jax_compat.is_refusal_of_refs(NotImplementedError())


def test_a_collective_is_no_side_effect_but_a_callback_is():
    def body(x):
        jax.debug.callback(print)
        return lax.psum(x, "i")

    found = equations(mapped(body, check_vma=False), X)
    assert found["psum"].effects and not jax_compat.has_side_effects(found["psum"])
    assert jax_compat.has_side_effects(found["debug_callback"])


def test_dead_code_and_its_inputs_are_dropped():
    jaxpr = jax.make_jaxpr(lambda a, b, c: [jnp.sin(a), b + 1][1])(X, X, X)
    jaxpr, is_used = jax_compat.without_dead_code(jaxpr, optional_inputs=2)
    assert (len(jaxpr.eqns), len(jaxpr.in_avals), is_used) == (1, 2, [False, True])


def test_callbacks_keep_their_order_and_unused_reads_are_dropped():
    log = []

    def call(name, x, results):
        return host_call(lambda x: log.append(name) or [x + 1] * len(results), [x], results)

    def fn(x):
        call("write", x, [])
        call("unused", x, [(X.shape, X.dtype)])
        return jax.checkpoint(lambda x: call("read", x, [(X.shape, X.dtype)])[0])(x)

    assert jax.jit(fn)(X).tolist() == [1, 2]
    jax_compat.wait_for_callbacks()
    assert log == ["write", "read"]


def test_an_exported_program_pickles():
    exported = jax_compat.picklable(jax.export.export(jax.jit(lambda x: x * 3))(X))
    assert pickle.loads(pickle.dumps(exported)).call(X).tolist() == [0, 3]


@pytest.mark.parametrize("width", [8, 32])
def test_random_bits_are_hashes_of_their_positions(width):
    key, positions = jax.random.key(3), np.arange(6, dtype="u4").reshape(2, 3)
    assert jax_compat.hashes_positions(jax.typeof(key))
    assert not jax_compat.hashes_positions(jax.typeof(jax.random.key(3, impl="rbg")))
    got = jax_compat.random_bits_at(key, positions * 0, positions, width)
    np.testing.assert_array_equal(got, jax.random.bits(key, (2, 3), f"uint{width}"))


def test_a_pytree_registration_applies_to_a_copy_of_the_class():
    original, copy = (dataclasses.make_dataclass("Pair", ["data", "meta"]) for _ in range(2))
    assert jax_compat.pytree_registration(original) is None
    jax.tree_util.register_dataclass(original, ["data"], ["meta"])
    jax_compat.pytree_registration(original)(copy)
    assert jax.tree.leaves(copy(1, 2)) == [1]


def test_a_tracers_method_is_replaced_only_for_a_while():
    with jax_compat.wrapped_attribute(
        jax.core.Tracer, "reshape", lambda _: lambda x, *_: lax.sin(x)
    ):
        assert "sin" in equations(lambda x: x.reshape(1, 2), X)
    assert "sin" not in equations(lambda x: x.reshape(1, 2), X)


def test_compilation_is_announced():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_scalar_listener(listen)
    try:
        jax.jit(lambda x: x - 5)(X)
    finally:
        jax.monitoring.unregister_scalar_listener(listen)
    assert any(event.startswith(jax_compat.COMPILE_EVENTS) for event in events)


def test_shardings_to_compare_tell_how_arrays_lie():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("x"))]
    arrays = [jax.device_put(jnp.ones(2), sharding) for sharding in shardings]
    assert jax_compat.shardings_to_compare(arrays) == shardings
    assert jax_compat.shardings_to_compare([*arrays, jax.random.key(0)])[:2] == shardings


def test_collectives_in_the_background_keep_their_order():
    """Where they do not, replicas add up different arrays, or the process crashes."""
    strategy = rx.MirroredStrategy(jax.devices()[:2])
    strategy._replicas.has_slow_link = True  # XLA then merges no all-reduces.

    def step(arrays):
        total = lambda x: lax.psum(x, strategy.axis_name)  # noqa: E731
        sums = [in_background(total, x) for x in arrays[1:]]
        return [total(arrays[0]), *(x for x, _ in sums)], [scalars for _, scalars in sums]

    arrays = [jnp.full((256, 256), i, "float32") for i in range(6)]
    for _ in range(100):
        sums, _ = strategy.run(step, (arrays,))
        assert [np.asarray(x.array).max() for x in sums] == [0, 2, 4, 6, 8, 10]

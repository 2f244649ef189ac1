"""Each pass over a step's jaxpr, on its own. Most are only traced."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from tools import assert_close, lowered, mirrored, variable

import replicax as rx
from replicax import jaxprs
from replicax.core.mesh import ReplicaMesh
from replicax.explanation.traffic import collectives_of
from replicax.jaxprs.markers import Note, mark, note_of
from replicax.parameter_server.variables.host_call import host_call
from replicax.parameter_server.variables.last_writes import LastWrites
from replicax.tracing import checks, digest
from replicax.tracing.discharge import without_refs
from replicax.tracing.trace import Results, Trace
from replicax.tracing.uneven import shape_classes
from replicax.tracing.uneven.align_traces import Alignment, Expr
from replicax.tracing.vectorizing import Vectorizer

REPLICAS = ReplicaMesh.over(jax.devices()[:4], "i")
X = np.arange(1, 4, dtype="f4")


def traced(fn, *args):
    jaxpr = jax.make_jaxpr(fn, axis_env=[("i", 4)])(*args)
    return Trace(jaxpr, Results(None, {}, (None,) * len(jaxpr.out_avals)), (), ())


def names(jaxpr):
    return [eqn.primitive.name for eqn in jaxprs.all_equations(jaxpr)]


def total(x):
    return lax.psum(x, "i")


def swap_twice(own, shared):
    return lax.fori_loop(0, 2, lambda _, c: (c[1], c[2] * 2, c[2]), (shared, shared, own))[0]


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (lambda own, shared: total(own) + shared, None),
        (lambda own, shared: lax.cond(total(own) > 0, total, lambda _: shared, own), None),
        (lambda own, shared: lax.cond(own > 0, jnp.sin, jnp.cos, shared), "must be the same"),
        (lambda own, shared: shared + lax.axis_index("i"), "must be the same"),
        (lambda own, shared: jnp.linalg.solve(jnp.eye(2) * shared, jnp.ones(2)), None),
        (lambda own, shared: jnp.linalg.solve(jnp.eye(2) * own, jnp.ones(2)), "must be the same"),
        (swap_twice, "must be the same"),
        (lambda own, shared: lax.cond(own > 0, total, jnp.sin, shared), "wait for ever"),
        (lambda own, shared: lax.while_loop(lambda x: x < own, total, shared), "wait for ever"),
        (lambda own, x: lax.while_loop(lambda x: total(x) < own, jnp.exp, x), "wait for ever"),
    ],
)
def test_checks_follow_what_may_differ(value, error):
    trace = traced(lambda *xs: mark([value(*xs)], Note.MUST_BE_SAME, "must be the same"), 1.0, 2.0)
    if error is None:
        assert checks.check_step(trace, [True, False], REPLICAS, False) is None
        return
    with pytest.raises(ValueError, match=error):
        checks.check_step(trace, [True, False], REPLICAS, False)


def test_the_digest_sees_into_loops_and_allows_own_constants_only_without_collectives():
    def checksum(op=jnp.sin, constant=1.0, length=2, end=total):
        def fn(x):
            return end(lax.scan(lambda c, _: (op(c) + constant, None), x, length=length)[0])

        return digest._trace_checksum(traced(fn, X), REPLICAS)

    assert checksum() == checksum()
    assert len({checksum(), checksum(op=jnp.cos), checksum(constant=2.0), checksum(length=3)}) == 4
    assert checksum(end=abs) == checksum(end=abs, constant=2.0) != checksum(end=abs, op=jnp.cos)


def test_discharge_carries_refs_through_nested_control_flow():
    def fn(x):
        ref = jax.new_ref(*mark([x[0]], Note.REF, "storage"))

        def add(y):
            ref[...] += y
            return y + 1

        def each(count, y):
            lax.cond(y > 1, lambda: lax.while_loop(lambda z: z < 4, add, y), lambda: y)
            return count + 1, ref[...]

        return *lax.scan(each, 0, x), ref[...]

    jaxpr = jax.make_jaxpr(fn)(X)
    pure = jax.make_jaxpr(lambda x: without_refs(jaxpr, [x]))(X)
    assert not {"new_ref", "get", "swap"} & set(names(pure))
    assert_close(jaxprs.evaluate(pure, [X]), [3, np.array([1, 6, 9]), 9])


@pytest.mark.parametrize("communicates", [True, False])
def test_an_inlined_recomputation_keeps_a_barrier_that_collectives_make_shared(communicates):
    def fn(x):
        ref = jax.new_ref(*mark([x], Note.REF, "storage"))
        end = total if communicates else jnp.cos
        return jax.grad(lambda x: jax.checkpoint(lambda x: end(jnp.sin(x * ref[...])))(x).sum())(x)

    with_refs = traced(fn, X).jaxpr
    pure = traced(lambda x: without_refs(with_refs, [x]), X).jaxpr
    assert (Note.BARRIER in map(note_of, pure.eqns)) == communicates
    assert ("optimization_barrier" in names(pure)) != communicates
    lowered = jax.jit(lambda x: mark([x, x + 1], Note.BARRIER)).lower(X)
    assert "optimization_barrier" in lowered.as_text()


def test_alignment_shares_equal_work_and_cuts_at_collectives():
    traces = [traced(lambda x, w: total(x.sum()) * jnp.sin(w), X[:n], 1.0).jaxpr for n in (3, 2)]
    w = Expr(traces[0].in_avals[1])
    plan = Alignment(traces, [[Expr(t.in_avals[0]), w] for t in traces], ["i"], "ab", {})
    assert [point.eqns[0].primitive.name for point in plan.sync_points] == ["psum"]
    before, after = ([set(op.eqns) for op in segment[0]] for segment in plan.segments)
    assert before == [{0}] and after and all(each == {0, 1} for each in after)


def pmean(x):
    return total(x)


@pytest.mark.parametrize(
    ("fn", "is_mean"),
    [
        (lambda x: lax.pmean(x, "i"), True),
        (jax.jit(lambda x: lax.pmean([x.astype(int), x.astype(bool)], "i")), True),
        (lambda x: lax.pmean(x.astype("bfloat16"), "i", axis_index_groups=[[0, 1], [2, 3]]), True),
        (pmean, False),
        (lambda x: total(x) / 7, False),
        (lambda x: total(x / 4), False),
        (lambda x: lax.pmean(lax.psum_scatter(jnp.tile(x, 4), "i", tiled=True), "i"), False),
    ],
)
def test_a_mean_over_replicas_is_known_by_its_operations_and_not_by_a_name(fn, is_mean):
    assert shape_classes.uses_pmean(traced(fn, X), REPLICAS) == is_mean


def test_unshard_is_known_by_its_marker_and_not_by_a_name(monkeypatch):
    strategy, seen = mirrored(2), []
    w = variable(strategy, X, partitioner=rx.FixedShardsPartitioner(2))
    monkeypatch.setattr("replicax.tracing.step.check_step", lambda t, *_: seen.append(t.unshards))

    def unshard():
        return w.value

    strategy.run(unshard)
    strategy.run(lambda: jax.checkpoint(rx.unshard)(w.local))
    assert seen == [False, True]


def test_like_arithmetic_on_the_members_of_a_pack_runs_once():
    jaxpr = jax.make_jaxpr(lambda *xs: [jnp.sin(x) * 2 for x in xs])(X[:1], X[1:])

    def on_pack(vector):
        vectorizer = Vectorizer("cpu")
        members = vectorizer.unpack(vector, [(1,), (2,)])
        return vectorizer.pack(jaxprs.evaluate(jaxpr, members, vectorizer.rule))

    assert names(jax.make_jaxpr(on_pack)(X)) == ["sin", "mul"]
    assert_close(on_pack(X), np.sin(X) * 2)


@pytest.mark.parametrize("counts", [(2, 3), (3, 2)])
def test_choices_among_different_numbers_of_cases_share_no_kernel(counts):
    def fn(x):
        parts = zip(jnp.split(x, 2), counts)
        return jnp.concatenate(
            [lax.select_n(y.astype(int), *(y + i for i in range(n))) for y, n in parts]
        )

    x = np.float32([i % n for n in counts for i in range(3)])
    vectorizer = Vectorizer("cpu")
    (result,) = jaxprs.evaluate(jax.make_jaxpr(fn)(x), [jnp.asarray(x)], vectorizer.rule)
    assert_close(result, 2 * x)


def test_traffic_counts_loops_and_leaves_out_dead_code():
    def fn(x):
        lax.pmax(x, "i")
        return lax.scan(lambda c, _: (total(c), None), x, length=5)[0]

    (found,) = collectives_of(traced(fn, X).jaxpr, REPLICAS)
    assert (found.kind, found.bytes, found.count) == ("all-reduce", 12, 5)


def test_only_the_writes_after_the_last_read_or_branch_become_results():
    def write(x):
        host_call(print, [x], [])

    def fn(x):
        write(x)
        lax.cond(x[0] > 0, write, write, x)
        jax.jit(write)(x + 1)
        write(x + 2)

    last = LastWrites(jax.make_jaxpr(fn)(X), REPLICAS)
    replayed = jax.make_jaxpr(last.replay)(X)
    assert len(last.writes) == len(replayed.out_avals) == 2
    assert names(replayed).count("replicax_server_call") == 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_count_that_a_checkpoint_sums_again_is_not_taken_for_an_all_reduced_loss():
    def centred(x):
        return jnp.sin(x - rx.get_replica_context().moments(x, 0)[0])

    def step(x, finish):
        layers = jax.checkpoint(lambda x: lax.fori_loop(0, 2, lambda _, x: centred(x), centred(x)))
        optimizer.apply_gradients(jax.grad(lambda w: finish(layers(w * x).sum()))(w.value))

    strategy = mirrored(2)
    with strategy.scope():
        w = rx.Variable(1.0)
        optimizer = rx.Optimizer(optax.sgd(0.1), w)
    (x,) = strategy.distribute_dataset([np.arange(4.0)])
    lowered(strategy, lambda x: step(x, jnp.positive), x)
    with pytest.warns(UserWarning, match="all-reduced loss"):
        lowered(strategy, lambda x: step(x, jax.checkpoint(lambda y: lax.psum(y, "replica"))), x)

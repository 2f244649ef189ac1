import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tools import assert_close

from replicax import jaxprs

X = np.arange(4, dtype="f4") / 4
SCALE = np.array([1, 2, 3, 4], "f4")
MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("model",))


def custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda x, dx: (f(*x), 7 * dx[0]))
    return g


def custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, dy: (7 * dy,))
    return g


def loop(f, x, limit):
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, f(c[1]) + x), (0, x))[1]


WRAPPERS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "custom_jvp": lambda f, x: custom_jvp(f)(x),
    "custom_vjp": lambda f, x: custom_vjp(f)(x),
    "cond": lambda f, x: lax.cond(x[1] > 0, f, jnp.exp, x),
    "platform": lambda f, x: lax.platform_dependent(x, tpu=jnp.exp, cpu=f, default=jnp.tanh),
    "scan": lambda f, x: lax.scan(lambda c, y: (f(c) + y, f(c) * x), x, x, reverse=True)[1],
    "while": lambda f, x: loop(f, x, 2),
    "batched while": lambda f, x: jax.vmap(lambda n: loop(f, x, n))(jnp.arange(3)),
    "shard_map": lambda f, x: jax.shard_map(f, mesh=MESH, in_specs=jax.P(), out_specs=jax.P())(x),
}


def rewritten(wrapper):
    """The function with a scaled cosine, which needs a new constant, for each sine."""

    def rule(eqn, operands):
        if eqn.primitive.name == "sin":
            return [jnp.cos(*operands) * jnp.broadcast_to(SCALE, operands[0].shape)]
        return jaxprs.rebuild(eqn, operands, lambda body, args: jaxprs.evaluate(body, args, rule))

    jaxpr = jax.make_jaxpr(lambda x: wrapper(lambda y: lax.sin(y), x))(X)
    return lambda x: jaxprs.evaluate(jaxpr, [x], rule)[0]


def kept_operations(fn):
    eqns = jaxprs.all_equations(jax.make_jaxpr(fn)(X))
    return [
        (eqn.primitive.name, eqn.params.get("branches_platforms"))
        for eqn in eqns
        if jaxprs.open_equation(eqn, eqn.invars)
    ]


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_rebuilt_equation_runs_the_new_body_and_keeps_its_kind(name):
    def want(x):
        return WRAPPERS[name](lambda y: jnp.cos(y) * SCALE, x)

    got = rewritten(WRAPPERS[name])
    assert_close(jax.jit(got)(X), jax.jit(want)(X))
    assert kept_operations(got) == kept_operations(want) != []


@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp"])
def test_derivative_rules_survive(name):
    assert_close(jax.grad(lambda x: rewritten(WRAPPERS[name])(x).sum())(X), np.full(4, 7))


def test_a_recomputation_stays_one():
    fn = rewritten(lambda f, x: jax.grad(lambda x: jax.checkpoint(f)(x).sum())(x))
    assert any(map(jaxprs.is_recomputation, jax.make_jaxpr(fn)(X).eqns))

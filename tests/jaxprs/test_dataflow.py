import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from replicax import jaxprs
from replicax.training.optimizer import sparse

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("model",))


class Sources(jaxprs.Dataflow):
    """The names of the inputs on which each value depends."""

    def __init__(self):
        self.control_of_sine = None

    def join(self, facts):
        return "".join(sorted(set("".join(facts))))

    def transfer(self, eqn, operands, control):
        if eqn.primitive.name == "sin":
            self.control_of_sine = control
        return [self.join(operands)] * len(eqn.outvars)


def each(a, b, c):
    return jnp.sin(a), b + c, c * 2


def shift(carry):
    return jnp.sin(carry[1]), carry[2] + 1, carry[2] * 2


CASES = {
    "jit": (jax.jit(each), ["a", "bc", "c"], ""),
    "checkpoint": (jax.checkpoint(each), ["a", "bc", "c"], ""),
    "shard_map": (
        jax.shard_map(each, mesh=MESH, in_specs=jax.P(), out_specs=jax.P()),
        ["a", "bc", "c"],
        "",
    ),
    "cond": (
        lambda a, b, c: lax.cond(a > 0, lambda: (jnp.sin(b), 1.0), lambda: (c, 2.0)),
        ["abc", "a"],
        "a",
    ),
    "scan": (
        lambda *xs: lax.scan(lambda carry, _: (shift(carry), None), xs, length=3)[0],
        ["abc", "bc", "c"],
        "",
    ),
    "while": (lambda *xs: lax.while_loop(lambda x: x[1] < 3, shift, xs), ["abc", "bc", "bc"], "bc"),
}


@pytest.mark.parametrize("name", CASES)
def test_facts_reach_just_the_outputs_that_depend_on_them(name):
    fn, outputs, control = CASES[name]
    analysis = Sources()
    assert analysis.run(jax.make_jaxpr(fn)(1.0, 2.0, 3.0), "abc", "") == outputs
    assert analysis.control_of_sine == control


@pytest.mark.parametrize(
    ("update", "works"),
    [
        (lambda g, p: p - g / optax.tree.norm(g), True),
        (lambda g, p: lax.cond(g.sum() > 0, jnp.add, jnp.subtract, p, g), True),
        (lambda g, p: lax.cond(g.sum() > 0, lambda: p / p.max(), lambda: p), False),
        (lambda g, p: p - g / jax.jit(jnp.max)(p), False),
        (lambda g, p: lax.scan(lambda total, row: (total + row,) * 2, g[0], p)[1], False),
    ],
)
def test_a_sparse_update_may_mix_the_rows_of_the_gradient_but_not_of_the_table(update, works):
    whole, rows = ([jax.ShapeDtypeStruct((n, 2), "float32")] * 2 for n in (9, 3))
    assert sparse.works_on_rows(update, whole, rows, [False, True]) == works

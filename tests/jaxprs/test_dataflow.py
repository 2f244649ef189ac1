import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from replicax import jaxprs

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

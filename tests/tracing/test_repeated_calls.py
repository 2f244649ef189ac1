"""A call that is like the last one takes a short cut, which must notice all that has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tools import local, mirrored, per_replica, recording_compiles, variable

import replicax as rx


def _warm(strategy, step, *args):
    for _ in range(3):
        strategy.run(step, args)
    assert any(entry.latest for entry in strategy._programs._entries.values())


def test_other_arguments_and_settings_get_their_own_program():
    strategy, seen = mirrored(2), []
    x, ints = per_replica(strategy, [1, 2], "f4"), per_replica(strategy, [3, 4], "i4")

    def step(batch, scale=1):
        seen.append(isinstance(jax.tree.leaves(batch)[0], jax.core.Tracer))
        return jax.tree.map(lambda y: scale * (y // 2), batch)

    for args, kwargs, want in [
        (({"a": ints},), None, [{"a": 1}, {"a": 2}]),
        (({"b": x},), None, [{"b": 0}, {"b": 1}]),
        (({"a": [x]},), None, [{"a": [0]}, {"a": [1]}]),
        (({"a": 6},), None, [{"a": 3}] * 2),
        (({"a": x},), {"scale": 5}, [{"a": 0}, {"a": 5}]),
    ]:
        _warm(strategy, step, {"a": x})
        assert local(strategy, strategy.run(step, args, kwargs)) == want
    _warm(strategy, step, {"a": x})
    with jax.set_mesh(jax.make_mesh((4,), ("other",))):
        assert float(strategy.reduce("sum", strategy.run(step, ({"a": x},))["a"])) == 1
    seen.clear()
    with jax.disable_jit():
        strategy.run(step, ({"a": x},))
    assert seen == [False, False]


@pytest.mark.parametrize("container", [list, lambda xs: dict(enumerate(xs))])
def test_one_of_many_variables_is_exchanged_for_another(container):
    strategy = mirrored(2)
    spare, *rest = (variable(strategy, np.float32(i)) for i in range(10))
    held = container(rest)

    def step():
        return sum(held[i].value * i for i in range(9))

    _warm(strategy, step)
    with pytest.raises(RuntimeError, match="would freeze its value"):
        jax.jit(lambda: strategy.run(step).array)()
    held[8], held[1] = held[1], spare
    assert strategy.reduce("max", strategy.run(step)) == np.dot(
        [1, 0, 3, 4, 5, 6, 7, 8, 2], range(9)
    )


def test_a_repeated_step_follows_its_variables_into_a_pack():
    strategy = mirrored(2)
    variables = [variable(strategy, 0.0) for _ in range(8)]

    def adding(some):
        return lambda: [each.assign_add(1.0) for each in some] and None

    first, whole = adding(variables[:1]), adding(variables)
    _warm(strategy, first)
    for step in (first, whole, first, whole):
        strategy.run(step)
    assert list(map(float, variables)) == [7] + [2] * 7


def test_state_of_zeros_is_made_with_no_program_and_no_other_state_is():
    strategy = mirrored(2)
    w = variable(strategy, np.ones((5, 3), "f4"), partitioner=rx.FullyShardedPartitioner())
    with recording_compiles() as compiles:
        adam = rx.Optimizer(optax.adam(0.1), w)
    assert compiles == []
    assert adam.state.numpy()[0].nu.tolist() == [[0] * 3] * 5
    for first in (lambda: jnp.full(2, -0.0), lambda: jnp.pad(jnp.zeros(1), 1, constant_values=2)):
        assert variable(strategy, first).numpy().tobytes() == np.asarray(first()).tobytes()

"""What a user's subclass overrides or inherits runs exactly once."""

import typing

import optax

import replicax as rx


def test_an_override_of_apply_gradients_runs_once_outside_a_step():
    class Halving(rx.Optimizer):
        def apply_gradients(self, grads):
            super().apply_gradients(grads * 0.5)

    w = rx.Variable(1.0)
    Halving(optax.sgd(1.0), w).apply_gradients(1.0)
    assert float(w) == 0.5


def test_a_subclass_of_variable_may_be_generic():
    class Typed(rx.Variable, typing.Generic[typing.AnyStr]):
        pass

    assert float(Typed[str](2.0)) == 2

"""Forward dataflow analysis: a fact about each value, carried through calls and control flow."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Generic

from jax.extend import core as jex

from replicax.core.jax_compat import AnyJaxpr
from replicax.jaxprs.equations import T, interpret
from replicax.jaxprs.higher_order import Opened, open_equation


class Dataflow(abc.ABC, Generic[T]):
    """A subclass says what its facts are, and what a simple equation does to them.

    `control` is the joined fact of all that decides whether an equation runs at all: the indices
    and conditions of the control flow around it. A loop is analysed until its facts settle.
    """

    @abc.abstractmethod
    def join(self, facts: Sequence[T]) -> T:
        """The fact of a value that may come from any of these, or with none, from nothing."""

    @abc.abstractmethod
    def transfer(self, eqn: jex.JaxprEqn, operands: list[T], control: T) -> Sequence[T]:
        """The facts of the results of an equation that `open_equation` does not open."""

    def constant(self, value: Any) -> T:
        return self.join([])

    def deciding(self, fact: T) -> T:
        """The part of a condition's fact that passes to the values which it chooses."""
        return fact

    def widen(self, old: T, new: T) -> T:
        """A carried value's fact for the next pass over a loop. It must stop changing."""
        return self.join([old, new])

    def run(self, closed: AnyJaxpr, inputs: Sequence[T], control: T) -> list[T]:
        """The facts of the jaxpr's outputs."""

        def rule(eqn: jex.JaxprEqn, operands: list[T]) -> Sequence[T]:
            opened = open_equation(eqn, operands)
            return self.enter(opened, control) if opened else self.transfer(eqn, operands, control)

        return interpret(closed, inputs, rule, self.constant)

    def enter(self, opened: Opened[T], control: T) -> list[T]:
        """The facts of the results of a call, of control flow or of a `shard_map`."""
        choice = self.deciding(self.join(opened.selector))
        while True:
            outputs, old_choice = [], choice
            for i, body in enumerate(opened.bodies):
                facts = self.run(body, opened.inputs(i), self.join([control, choice]))
                if opened.is_condition(i):
                    choice = self.deciding(facts[0])
                else:
                    outputs.append(facts)
            results = [self.join([choice, *each]) for each in zip(*outputs)]
            if not opened.is_loop:
                return results
            carry = list(map(self.widen, opened.passed, results))
            if carry == opened.passed and self.widen(old_choice, choice) == old_choice:
                # The loop may run no times, and then its results are its first carry.
                return [self.join(pair) for pair in zip(carry, results)] + results[len(carry) :]
            opened = dataclasses.replace(opened, passed=carry)

"""The arrays that an Optimizer trains, found in a pytree of Variables."""

from collections.abc import Sequence
from typing import Any

import jax

from replicax.core import arrays
from replicax.core.mesh import ReplicaMesh
from replicax.variables.layout import Layout
from replicax.variables.variable import Variable


class Parameters:
    """The float arrays of some Variables, in a fixed order. Optax sees None for other leaves."""

    def __init__(self, variables: Any) -> None:
        self.variables, self._tree = jax.tree.flatten(variables, lambda x: isinstance(x, Variable))
        self._check_variables()
        # For each array: the number of its Variable, and its number within that.
        self.places = [
            (v, i)
            for v, variable in enumerate(self.variables)
            for i, dtype in enumerate(jax.tree.leaves(variable.dtype))
            if arrays.is_inexact(dtype)
        ]
        if not self.places:
            raise ValueError(
                "The Optimizer's Variables hold no float array. Give them a float dtype."
            )
        numbered = jax.tree.flatten_with_path(self.build(range(len(self.places))))[0]
        self.paths = [path for path, _ in sorted(numbered, key=lambda pair: pair[1])]

    def _check_variables(self) -> None:
        for variable in self.variables:
            if not isinstance(variable, Variable):
                raise TypeError(
                    f"An Optimizer trains Variables, but got a {type(variable).__name__}. Wrap the "
                    "parameters in `rx.Variable`, inside `strategy.scope()`."
                )
            if not variable.trainable or variable.synchronization.name == "ON_READ":
                raise ValueError(
                    f"{variable._label} is sync-on-read or has trainable=False, so it cannot be "
                    "trained. Leave it out of the Optimizer."
                )
        if len(set(map(id, self.variables))) < len(self.variables):
            raise ValueError("A Variable is given to the Optimizer twice. List each one once.")
        if len({id(v._strategy) for v in self.variables if v._strategy is not None}) > 1:
            raise ValueError(
                "The Optimizer's Variables belong to different strategies. Make them in one scope."
            )

    def select(self, by_variable: Sequence[Sequence[Any]]) -> list[Any]:
        """From something for each array of each Variable, that of each trained array."""
        return [by_variable[v][i] for v, i in self.places]

    def layouts(self) -> list[Layout]:
        return self.select([variable._storage.layouts for variable in self.variables])

    def planned_layouts(self, replicas: ReplicaMesh | None) -> list[Layout]:
        """How the arrays would lie on these replicas."""
        return self.select([v._plan(replicas if v._strategy else None) for v in self.variables])

    def label(self, index: int) -> str:
        v, i = self.places[index]
        return self.variables[v]._structure.label(self.variables[v]._label, i)

    def build(self, values: Sequence[Any]) -> Any:
        """The pytree that Optax sees."""
        by_variable: list[list[Any]] = [[None] * len(v._structure.paths) for v in self.variables]
        for (v, i), value in zip(self.places, values, strict=True):
            by_variable[v][i] = value
        return self._tree.unflatten(
            variable._structure.build(held, with_static=False)
            for variable, held in zip(self.variables, by_variable)
        )

    def match(self, grads: Any) -> list[Any]:
        """What `grads` has for each trained array."""
        container = (self._tree.node_data() or [None])[0]
        if container in (list, tuple) and type(grads) in (list, tuple):
            grads = container(grads)  # With `argnums`, `jax.grad` gives a tuple.
        try:
            entries = self._tree.flatten_up_to(grads)
        except (ValueError, TypeError) as error:
            raise ValueError(
                "The gradients do not have the structure of the Optimizer's Variables, "
                f"{str(self._tree)[:300]}. Pass what `jax.grad` gives for their values. "
                f"{str(error)[:300]}"
            ) from None
        pairs = zip(self.variables, entries)
        return self.select([v._structure.match(g, "The gradient", v._label) for v, g in pairs])

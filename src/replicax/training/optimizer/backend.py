"""The protocol between an `Optimizer` and the place where its update is computed."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from replicax.core import arrays
from replicax.training.optimizer import loss_scale as scaling
from replicax.training.optimizer.parameters import Parameters, ParameterTree
from replicax.training.optimizer.state import StateForm
from replicax.variables.structure import Structure
from replicax.variables.variable import Variable


@dataclasses.dataclass(frozen=True)
class UpdateRule:
    """The update as a pure function of whole arrays. It holds no Variable, so it can be pickled."""

    transformation: Any
    parameters: ParameterTree
    state_structure: Structure
    state_types: Sequence[jax.ShapeDtypeStruct]

    def initial_state(self, values: Sequence[Any]) -> list[Any]:
        """The state's first arrays, for these parameters."""
        state = self.transformation.init(self.parameters.build(values))
        return [jnp.copy(x) for x in Structure.of(state)[1]]

    def __call__(self, extra_args: dict[str, Any], *flat: Any) -> list[Any]:
        """Takes the summed gradients, the parameters, the state and then the loss scale's state.

        It gives the new values of all but the gradients.
        """
        parameters, structure = self.parameters, self.state_structure
        count, state_count = len(parameters.places), len(structure.paths)
        grads, old = list(flat[:count]), flat[count : 2 * count + state_count]
        if scale := flat[2 * count + state_count :]:
            grads, is_finite = scaling.unscaled(grads, scale[1])
        updates, state = self.transformation.update(
            parameters.build(grads),
            structure.build(old[count:]),
            parameters.build(old[:count]),
            **extra_args,
        )
        new = [p if u is None else p + u for p, u in zip(old, parameters.match(updates))]
        new += structure.match(state, "The state that the transformation returns", "its first")
        new = [arrays.strongly_typed(x).astype(before.dtype) for x, before in zip(new, old)]
        if not scale:
            return new
        kept = [jnp.where(is_finite, x, before) for x, before in zip(new, old)]
        return [*kept, *scaling.adjusted(scale[0], scale[1], is_finite)]


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    """What a new Optimizer asks of its strategy."""

    rule: UpdateRule
    parameters: Parameters
    form: StateForm
    loss_scale: Variable | None
    shard_state: bool | str
    wire_dtype: Any


class UpdateBackend(abc.ABC):
    """Keeps an Optimizer's state, sums its gradients and applies its rule."""

    state: Variable

    @abc.abstractmethod
    def apply(self, gradients: Sequence[Any], extra_args: dict[str, Any]) -> None:
        """Updates the Variables from one replica's checked gradients, inside a step."""


class UpdateBackendFactory:
    """A base class for a strategy whose updates are not computed on the step's own devices."""

    def _create_update_backend(self, request: UpdateRequest) -> UpdateBackend:
        raise NotImplementedError

"""The protocol between an `Optimizer` and the place where its update is computed."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

from replicax.training.optimizer.parameters import Parameters
from replicax.training.optimizer.rule import UpdateRule
from replicax.training.optimizer.state import StateForm
from replicax.variables.variable import Variable


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    """What a new Optimizer asks of its strategy."""

    rule: UpdateRule
    parameters: Parameters
    form: StateForm
    loss_scale: Variable | None
    shard_state: bool | str
    wire_dtype: Any
    gradient_norm: Variable | None

    @property
    def bookkeeping(self) -> list[Variable]:
        """The Variables that the rule updates besides the parameters and the state, in order."""
        return [v for v in (self.gradient_norm, self.loss_scale) if v is not None]


class UpdateBackend(abc.ABC):
    """Keeps an Optimizer's state, sums its gradients and applies its rule."""

    state: Variable

    @abc.abstractmethod
    def apply(self, gradients: Sequence[Any], extra_args: dict[str, Any]) -> None:
        """Updates the Variables from one replica's checked gradients, inside a step.

        A parameter with no gradient of its own has None.
        """


class UpdateBackendFactory:
    """A base class for a strategy whose updates are not computed on the step's own devices."""

    def _create_update_backend(self, request: UpdateRequest) -> UpdateBackend:
        raise NotImplementedError

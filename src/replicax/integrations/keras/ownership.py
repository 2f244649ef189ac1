"""Which strategy a Keras model or variable belongs to."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import keras
from jax.sharding import NamedSharding

from replicax.core.context import current, warn
from replicax.integrations.keras import keras_compat
from replicax.strategies.base import Strategy
from replicax.training.optimizer.backend import UpdateBackendFactory

KERAS_FOLDER = os.path.dirname(keras.__file__) + os.sep

_strategies: weakref.WeakKeyDictionary[keras.Model, Strategy] = weakref.WeakKeyDictionary()


class StrategyLayout(keras.distribution.TensorLayout):
    """Where a Keras variable lies, and which strategy put it there."""

    was_made = False  # Until then no variable is on a strategy, and nobody need look for one.

    def __init__(self, strategy: Strategy, sharding: NamedSharding, ndim: int) -> None:
        super().__init__((*sharding.spec, *[None] * (ndim - len(sharding.spec))))
        self.strategy, self.sharding = strategy, sharding
        StrategyLayout.was_made = True

    @property
    def device_mesh(self) -> keras.distribution.DeviceMesh:
        mesh = self.sharding.mesh
        return keras.distribution.DeviceMesh(mesh.axis_sizes, mesh.axis_names, mesh.devices)

    @property
    def backend_layout(self) -> NamedSharding:
        return self.sharding

    def __deepcopy__(self, memo: object) -> "StrategyLayout":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # In another process the variable belongs to no strategy.


@dataclasses.dataclass(eq=False)
class ModelCall:
    """One call of `fit`, `evaluate`, `predict` or one of the `*_on_batch` methods."""

    strategy: Strategy | None
    is_on_batch: bool
    has_begun: bool = False  # Keras has built all that it needs, and read the state for a step.
    has_compared_data: bool = False


class _Calls(threading.local):
    innermost: ModelCall | None = None


calls = _Calls()


@contextlib.contextmanager
def during(call: ModelCall) -> Iterator[None]:
    outer, calls.innermost = calls.innermost, call
    try:
        yield
    finally:
        calls.innermost = outer


def _strategy_in_scope() -> Strategy | None:
    """The current strategy, if Keras can use it."""
    if current.trace_state is not None or isinstance(current.strategy, UpdateBackendFactory):
        return None
    return cast(Strategy | None, current.strategy)


def make_model(
    original: Callable[..., None], model: keras.Model, *args: Any, **kwargs: Any
) -> None:
    if (strategy := _strategy_in_scope()) is not None:
        _strategies[model] = strategy
    elif isinstance(current.strategy, UpdateBackendFactory):
        warn(
            f"Keras cannot keep its weights on the servers of {current.strategy!r}, so this model "
            "will run on one device of this process. For `fit` on several hosts, use "
            "`rx.MultiWorkerMirroredStrategy`. To use the servers, put the weights in an "
            "`rx.Variable`, and call `model.stateless_call` in a scheduled step.",
            KERAS_FOLDER,
        )
    original(model, *args, **kwargs)


def strategy_of_variable(variable: keras.Variable) -> Strategy | None:
    layout = keras_compat.layout_of(variable)
    return layout.strategy if isinstance(layout, StrategyLayout) else None


def strategy_of(model: keras.Layer | None) -> Strategy | None:
    """The strategy in whose scope the model was made, or else some of its weights."""
    if not isinstance(model, keras.Layer):
        return None
    if model in _strategies or not StrategyLayout.was_made:
        return _strategies.get(model)
    return next(filter(None, map(strategy_of_variable, model.weights)), None)


def strategy_for_call(model: keras.Model) -> Strategy | None:
    """Like `strategy_of`. A model that this call is yet to build joins the current scope."""
    strategy, in_scope = strategy_of(model), _strategy_in_scope()
    if strategy is None and in_scope is not None and not model.built and not model.weights:
        strategy = _strategies[model] = in_scope
    return strategy


def warn_if_left_out(model: keras.Model) -> None:
    if (in_scope := _strategy_in_scope()) is not None:
        warn(
            f"The model {model.name!r} was built outside the scope of {in_scope!r}, so it trains "
            "on one device. Build or load it inside `with strategy.scope():`.",
            KERAS_FOLDER,
        )


def strategy_for_new_variable() -> Strategy | None:
    """That of the model which is being built, or else of the scope."""
    if current.trace_state is not None:
        return None
    for creator in keras_compat.creators():
        if isinstance(creator, keras.Model) and creator in _strategies:
            return _strategies[creator]
    # In a model's call, that model decides, before its first step.
    return _strategy_in_scope() if calls.innermost is None else None

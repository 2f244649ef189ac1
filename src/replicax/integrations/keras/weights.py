"""Puts Keras variables on a strategy's devices, and keeps the hosts' copies equal."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from replicax.core.context import current, entered
from replicax.core.mesh import outside_user_mesh
from replicax.integrations.keras import gathering, in_steps, keras_compat, ownership
from replicax.integrations.keras.ownership import StrategyLayout
from replicax.multihost.fingerprints import is_local
from replicax.strategies.base import Strategy
from replicax.variables.partitioners import PathPartitioner
from replicax.variables.placement import choose_layout

_CONSTANT_INITIALIZERS = (keras.initializers.Zeros, keras.initializers.Ones)
# Normalization's statistics become constants of the step, which must be whole on each host.
_NEVER_SHARDED = (keras.Metric, keras.random.SeedGenerator, keras.layers.Normalization)


def _give_layout(variable: keras.Variable, strategy: Strategy, creator: type) -> StrategyLayout:
    """Weights are partitioned, and metrics and seeds stay whole.

    Most optimizer slots never come here, since Keras gives them their weight's layout. The others
    are factored moments and the like, which a rule for that weight would not fit.
    """
    partitioner = strategy._variable_partitioner
    if issubclass(creator, _NEVER_SHARDED) or (
        issubclass(creator, keras.Optimizer) and isinstance(partitioner, PathPartitioner)
    ):
        partitioner = None
    replicas, shape = strategy._replicas, tuple(variable.shape)
    path, dtype = (jax.tree_util.DictKey(variable.path),), keras_compat.stored_dtype(variable)
    chosen = choose_layout(path, shape, jnp.dtype(dtype), partitioner, replicas)
    # Keras's own code would see any padding.
    layout = StrategyLayout(strategy, chosen.without_padding().sharding(replicas), len(shape))
    keras_compat.set_layout(variable, layout)
    return layout


def _layout_of_new(variable: keras.Variable) -> StrategyLayout | None:
    """Gives a new variable its layout, if it belongs on a strategy and has none yet."""
    layout = keras_compat.layout_of(variable)
    if layout is None and (strategy := ownership.strategy_for_new_variable()):
        creator = next(reversed(keras_compat.creators()), None)
        return _give_layout(variable, strategy, type(creator))
    return layout if isinstance(layout, StrategyLayout) else None


def make_variable(
    original: Callable[..., None], variable: keras.Variable, *args: Any, **kwargs: Any
) -> None:
    if current.trace_state is not None:
        in_steps.note_new(variable)
    original(variable, *args, **kwargs)
    if not keras_compat.has_value(variable):  # It gets one later, when its creator is not known.
        _layout_of_new(variable)


def start_from_initializer(
    original: Callable[..., None], variable: keras.Variable, initializer: Callable[..., Any]
) -> None:
    if (layout := _layout_of_new(variable)) is None:
        return original(variable, initializer)
    shape, dtype = tuple(variable.shape), keras_compat.stored_dtype(variable)
    replicas = layout.strategy._replicas
    is_constant = type(initializer) in _CONSTANT_INITIALIZERS
    is_seeded = isinstance(getattr(initializer, "seed", None), int)
    if replicas.hosts.count == 1 and (is_constant or is_seeded) and _is_sharded(layout):
        # Keras compiles the initializer of a large array, and each device makes only its shard.
        return original(variable, initializer)
    value = keras.ops.convert_to_tensor(initializer(shape, dtype=dtype), dtype)
    _start(variable, layout, value, from_chief=not is_constant)


def start_from_value(original: Callable[..., None], variable: keras.Variable, value: Any) -> None:
    keras_compat.set_shape(variable, value.shape)
    if (layout := _layout_of_new(variable)) is None:
        return original(variable, value)
    _start(variable, layout, value)


def _is_sharded(layout: StrategyLayout) -> bool:
    return not layout.sharding.is_fully_replicated


@outside_user_mesh
def _start(
    variable: keras.Variable, layout: StrategyLayout, value: Any, from_chief: bool = True
) -> None:
    """Each host has drawn a value of its own, so all take the chief's."""
    replicas = layout.strategy._replicas
    if from_chief:
        (value,) = replicas.hosts.from_chief(gathering.job_name(variable), [value])
    in_steps.note_write(variable)
    keras_compat.STORE_VALUE.original(variable, replicas.place(value, layout.sharding))
    if replicas.hosts.count > 1 and _is_sharded(layout):
        gathering.register(variable)


def store_value(original: Callable[..., None], variable: keras.Variable, value: Any) -> None:
    if current.trace_state is not None:
        in_steps.require_own(variable)
    in_steps.note_write(variable)
    layout = keras_compat.layout_of(variable)
    if isinstance(layout, StrategyLayout) and not isinstance(value, jax.core.Tracer):
        replicas = layout.strategy._replicas
        if replicas.hosts.count > 1:
            if is_local(value):
                (value,) = replicas.hosts.agree_on_write(gathering.job_name(variable), [value])
            if getattr(value, "sharding", None) != layout.sharding:
                value = replicas.place(value, layout.sharding)
    original(variable, value)


def global_seed_generator(original: Callable[[], Any]) -> Any:
    """It serves all models and all later code, so it belongs to no scope and no model."""
    with entered(strategy=None), keras_compat.without_creators():
        return original()


def place_variables(model: keras.Model, strategy: Strategy | None) -> None:
    """Moves the variables that were made elsewhere to where the model runs.

    Those are the metrics that Keras builds at the first batch, an optimizer from a `compile` on
    the other side of the scope, or the weights of a pretrained part.
    """
    if strategy is None and not StrategyLayout.was_made:
        return
    groups = (
        (keras.Layer, model.weights),
        (keras.Optimizer, getattr(getattr(model, "optimizer", None), "variables", ())),
        (keras.Metric, model.metrics_variables),
        (keras.random.SeedGenerator, model.variables),  # All that is left of them by now.
    )
    for creator, variables in groups:
        for variable in variables:
            if ownership.strategy_of_variable(variable) is not strategy:
                _move(variable, strategy, creator)


def _move(variable: keras.Variable, strategy: Strategy | None, creator: type) -> None:
    layout = keras_compat.layout_of(variable)
    if layout is not None and not isinstance(layout, StrategyLayout):
        return  # The user has chosen its place.
    value = variable.value if layout is None else variable.numpy()
    if strategy is None:
        keras_compat.set_layout(variable, None)
        variable.assign(value)
    else:
        _start(variable, _give_layout(variable, strategy, creator), value)

"""`UpdateRule`: one Optax update as a pure function of whole arrays."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from replicax.collectives import ops
from replicax.core import arrays
from replicax.training.optimizer import loss_scale as scaling
from replicax.training.optimizer.parameters import ParameterTree
from replicax.variables.structure import Structure

_MAX_WIDENING_PASSES = 4


def abstract_state(transformation: Any, params: Any) -> tuple[Structure, list[Any]]:
    """The structure of the transformation's first state, and the type of each of its arrays."""
    structures = []

    def flat(params: Any) -> list[jax.Array]:
        structure, leaves = Structure.of(transformation.init(params))
        structures.append(structure)
        return [jnp.asarray(x) for x in leaves]

    types = jax.eval_shape(flat, params)
    return structures[0], types


@dataclasses.dataclass(frozen=True)
class UpdateRule:
    """It holds no Variable, so it can be pickled."""

    transformation: Any
    parameters: ParameterTree
    state_structure: Structure
    state_types: Sequence[jax.ShapeDtypeStruct]
    tracks_norm: bool

    @classmethod
    def of(cls, transformation: Any, parameters: ParameterTree, tracks_norm: bool) -> "UpdateRule":
        """The rule, with state whose dtypes can hold what the transformation puts into it."""
        structure, types = abstract_state(transformation, parameters.build(parameters.types))
        rule = cls(transformation, parameters, structure, types, tracks_norm)
        for _ in range(_MAX_WIDENING_PASSES):
            # An update that needs extra arguments or a step cannot be tried here.
            with contextlib.suppress(Exception):
                tried = functools.partial(rule._transformed, {})
                new = jax.eval_shape(tried, parameters.types, parameters.types, types)[1]
                types = [
                    jax.ShapeDtypeStruct(x.shape, _wider(x.dtype, y)) for x, y in zip(types, new)
                ]
            if [x.dtype for x in types] == [x.dtype for x in rule.state_types]:
                break
            rule = dataclasses.replace(rule, state_types=types)
        return rule

    def initial_state(self, values: Sequence[Any]) -> list[Any]:
        """The state's first arrays, for these parameters."""
        leaves = Structure.of(self.transformation.init(self.parameters.build(values)))[1]
        return [_stored_as(jnp.copy(x), y.dtype) for x, y in zip(leaves, self.state_types)]

    def __call__(self, extra_args: dict[str, Any], *flat: Any) -> list[Any]:
        """Gives the new values of all of `flat` but the gradients.

        `flat` is the summed gradients (None for a frozen parameter), the parameters and the state.
        The gradient's norm and then the loss scale's state follow, if the Optimizer has them.
        """
        count = len(self.parameters.places)
        end = 2 * count + len(self.state_types)
        grads, old, scale = list(flat[:count]), flat[count:end], flat[end + self.tracks_norm :]
        if scale:
            grads, is_finite = scaling.unscaled(grads, scale[1])
        norm = [_norm(grads).astype(flat[end].dtype)] if self.tracks_norm else []
        params, state = self._transformed(extra_args, grads, old[:count], old[count:])
        for i, (x, before) in enumerate(zip(state, old[count:])):
            self._check_state(i, x, before)
        new = [_stored_as(x, before.dtype) for x, before in zip(params + state, old)]
        if not scale:
            return new + norm
        kept = [
            x if x is before else jnp.where(is_finite, x, before) for x, before in zip(new, old)
        ]
        return [*kept, *norm, *scaling.adjusted(scale[0], scale[1], is_finite)]

    def _transformed(
        self,
        extra_args: dict[str, Any],
        grads: Sequence[Any],
        params: Sequence[Any],
        state: Sequence[Any],
    ) -> tuple[list[Any], list[Any]]:
        """The new parameters and state. Optax sees nothing of a frozen parameter or its state."""
        parameters = self.parameters
        is_trained = parameters.trained_by(grads)
        trained = parameters.build([p if flag else None for p, flag in zip(params, is_trained)])
        structure, places = self.state_structure, list(range(len(state)))
        if not all(is_trained):
            structure, places = self._state_of(trained)
        updates, returned = self.transformation.update(
            parameters.build_gradients(grads),
            structure.build([state[i] for i in places]),
            trained,
            **_accepted(self.transformation, extra_args),
        )
        new_state = list(state)
        leaves = structure.match(returned, "The state that the transformation returns", "its first")
        for i, x in zip(places, leaves):
            new_state[i] = jnp.asarray(x)
        steps = zip(params, parameters.match(updates), is_trained)
        with jax.numpy_dtype_promotion("standard"):
            return [p + u if flag and u is not None else p for p, u, flag in steps], new_state

    def _state_of(self, trained: Any) -> tuple[Structure, list[int]]:
        """The state for only some parameters, and where its arrays are in the whole state."""
        structure, types = abstract_state(self.transformation, trained)
        whole = zip(self.state_structure.paths, self.state_types)
        places = {(path, x.shape): i for i, (path, x) in enumerate(whole)}
        wanted = [(path, x.shape) for path, x in zip(structure.paths, types)]
        if not all(key in places for key in wanted):
            raise ValueError(
                "Some gradients are None, but this transformation's state has no separate part "
                "for each parameter, so none can be frozen. Give the Optimizer only the Variables "
                "that it trains."
            )
        return structure, [places[key] for key in wanted]

    def _check_state(self, index: int, new: jax.Array, old: jax.Array) -> None:
        if new.shape != old.shape or _wider(old.dtype, new) != old.dtype:
            before, after = (arrays.describe(x.shape, x.dtype) for x in (old, new))
            raise TypeError(
                f"The transformation turns {self.state_structure.label('its state', index)} from "
                f"{before} into {after}, which the first cannot hold. Make its `init` give "
                f"{after}, or cast the value in its `update`."
            )


def _accepted(transformation: Any, extra_args: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `update` takes. Optax, too, ignores the others in a chain.

    The signature decides: wrappers such as `MultiSteps` pass them on, whatever their class.
    """
    import optax

    if not extra_args or isinstance(transformation, optax.GradientTransformationExtraArgs):
        return extra_args
    taken = inspect.signature(transformation.update).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    return {name: x for name, x in extra_args.items() if takes_all or name in taken}


def _wider(dtype: Any, value: Any) -> Any:
    """A dtype that holds both what `dtype` holds and `value`."""
    if value.dtype == dtype:
        return dtype
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(dtype, value)


def _stored_as(x: Any, dtype: DTypeLike) -> jax.Array:
    x = arrays.strongly_typed(x)
    return x if x.dtype == dtype else x.astype(dtype)


def _norm(gradients: Sequence[Any]) -> jax.Array:
    """The Euclidean norm of all of them together. Narrow floats are squared in float32."""
    wide = [g.astype(ops.accumulator_dtype(g.dtype)) for g in gradients if g is not None]
    squares = [jnp.sum(jnp.square(jnp.abs(g) if jnp.iscomplexobj(g) else g)) for g in wide]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.sqrt(functools.reduce(jnp.add, squares))

"""`Optimizer`."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from replicax.core import arrays
from replicax.core.context import current, entered, is_cross_replica
from replicax.jaxprs.markers import Note, mark
from replicax.strategies.default import default_strategy
from replicax.training.optimizer import gradients
from replicax.training.optimizer import loss_scale as scaling
from replicax.training.optimizer.parameters import Parameters
from replicax.training.optimizer.state import StateForm
from replicax.training.optimizer.update import apply_update
from replicax.variables import access
from replicax.variables.variable import Stateful, Variable


class Optimizer(Stateful):
    """Trains Variables with any Optax transformation, to the result that one device would get.

    Args:
        transformation: Such as `optax.adam(1e-3)`. It sees whole arrays, and gradients that are
            summed over replicas, however they are stored.
        variables: A Variable or a pytree of them. Arrays that are not floats are left alone.
        shard_state: Whether replicas share the state and the update of mirrored parameters.
            `"auto"` does so for arrays of 256 KiB or more. State always follows a sharded Variable.
        loss_scale: `"dynamic"`, or the scale to start from, for float16. A step whose gradients
            are not finite is then skipped and halves the scale; 2,000 finite ones double it.
        wire_dtype: Sums dense gradients in this dtype, such as `jnp.bfloat16`, to send less.

    >>> import optax
    >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope():
    ...     w = rx.Variable(1.0)
    ...     optimizer = rx.Optimizer(optax.sgd(0.25), w)
    >>> strategy.run(lambda: optimizer.apply_gradients(1.0))  # Two replicas: the sum is 2.
    >>> float(w)
    0.5
    """

    def __new__(cls, transformation: Any = None, variables: Any = None, **_: Any) -> "Optimizer":
        strategy = _strategy_of(variables)
        if cls is Optimizer and strategy is not None and strategy._variable_class is not Variable:
            from replicax.parameter_server.optimizer import ServerOptimizer

            return object.__new__(ServerOptimizer)
        return object.__new__(cls)

    def __init__(
        self,
        transformation: Any,
        variables: Any,
        *,
        shard_state: bool | Literal["auto"] = "auto",
        loss_scale: float | Literal["dynamic"] | None = None,
        wire_dtype: Any = None,
    ) -> None:
        import optax

        if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
            raise TypeError(
                "The first argument of an Optimizer is an Optax transformation, such as "
                f"`optax.adam(1e-3)`, but it is {transformation!r:.80}."
            )
        if not isinstance(shard_state, bool) and shard_state != "auto":
            raise ValueError(f"`shard_state` is {shard_state!r}. Use True, False or 'auto'.")
        if wire_dtype is not None and not jnp.issubdtype(wire_dtype, jnp.floating):
            raise TypeError(f"`wire_dtype` is {wire_dtype!r}. Use a float type, such as bfloat16.")
        scale = scaling.initial_state(loss_scale)
        self._parameters = Parameters(variables)
        self._strategy = _strategy_of(variables)
        if current.strategy not in (None, self._strategy):
            raise ValueError(
                "The Variables belong to another strategy than the one in scope. Make them and "
                "the Optimizer in one scope."
            )
        if isinstance(transformation, optax.MultiSteps):
            transformation = transformation.gradient_transformation()
        self._transformation = optax.with_extra_args_support(transformation)
        self._wire_dtype = wire_dtype
        with entered(strategy=self._strategy):
            self._form = StateForm(transformation.init, self._parameters)
            self._state = self._new_state(shard_state)
            self._scale = None if scale is None else Variable(scale, False, "loss scale")

    # So that `help` and notebooks show the arguments.
    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]

    def _new_state(self, shard_state: bool | str) -> Variable:
        return self._form.new_variable(self._strategy, shard_state)

    @property
    def state(self) -> Variable:
        """The Optax state, as a Variable: read `.value`, or `assign` another."""
        return self._state

    @property
    def loss_scale(self) -> Any:
        """The present loss scale, or None without the option."""
        return None if self._scale is None else self._scale.value["scale"]

    def scale_loss(self, loss: Any) -> Any:
        """The loss times the loss scale. Differentiate this; `apply_gradients` undoes it."""
        return loss if self._scale is None else loss * self.loss_scale

    def apply_gradients(self, grads: Any, **extra_args: Any) -> None:
        """Sums each replica's own gradients and updates the Variables. Call it inside the step.

        `grads` has the structure of the Variables' values or of their `.local`. For a table it may
        hold `IndexedSlices`. `extra_args` go to Optax, and must be the same on all replicas.
        """
        if current.replica is None or not access.in_step():
            self._apply_outside_step(grads, extra_args)
            return
        parameters = self._parameters
        pairs = enumerate(zip(parameters.match(grads), parameters.layouts()))
        local = [gradients.checked(g, layout, parameters.label(i)) for i, (g, layout) in pairs]
        extra = jax.tree.map(_same_on_all_replicas, extra_args)
        self._apply(local, functools.partial(self._update, extra))

    def _apply(self, local: Sequence[Any], update: Any) -> None:
        scale = [] if self._scale is None else [self._scale._storage]
        storages = [self._state._storage, *scale]
        apply_update(update, local, self._parameters, self._form, storages, self._wire_dtype)

    def _apply_outside_step(self, grads: Any, extra_args: dict[str, Any]) -> None:
        strategy = self._strategy or default_strategy
        if is_cross_replica() or current.replica is not None or strategy.num_replicas_in_sync > 1:
            raise RuntimeError(
                "`apply_gradients` sums over replicas, so it needs a replica context. Call it in "
                "the step that you give to `strategy.run`, and not inside `merge_call`."
            )
        strategy.run(self.apply_gradients, (grads,), extra_args)

    def _update(self, extra_args: dict[str, Any], *flat: Any) -> list[Any]:
        """The whole update, on whole arrays.

        It takes the summed gradients, the parameters, the state and then the loss scale's state,
        and gives the new values of all but the gradients.
        """
        parameters, structure = self._parameters, self._form.structure
        count, state_count = len(parameters.places), len(structure.paths)
        grads, old = list(flat[:count]), flat[count : 2 * count + state_count]
        if scale := flat[2 * count + state_count :]:
            grads, is_finite = scaling.unscaled(grads, scale[1])
        updates, state = self._transformation.update(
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

    def _state_variables(self) -> dict[str, Variable]:
        scale = {} if self._scale is None else {"loss_scale": self._scale}
        return {"state": self._state, **scale}

    def __repr__(self) -> str:
        return f"Optimizer({len(self._parameters.places)} arrays)"


def _strategy_of(variables: Any) -> Any:
    leaves = jax.tree.leaves(variables, lambda node: isinstance(node, Variable))
    owners = (x._strategy for x in leaves if isinstance(x, Variable) and x._strategy is not None)
    return next(owners, current.strategy)


def _same_on_all_replicas(leaf: Any) -> Any:
    message = (
        "An extra argument of `apply_gradients` may differ between replicas, so their updates "
        "would differ. Combine it first, such as with `ctx.all_reduce('sum', loss)`."
    )
    return mark([leaf], Note.MUST_BE_SAME, message)[0] if isinstance(leaf, jax.Array) else leaf

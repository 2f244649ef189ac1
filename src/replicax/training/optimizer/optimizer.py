"""`Optimizer`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from replicax.core.context import current, entered, is_cross_replica
from replicax.jaxprs.markers import Note, mark
from replicax.strategies.default import default_strategy
from replicax.training.optimizer import closures, gradients
from replicax.training.optimizer import loss_scale as scaling
from replicax.training.optimizer.backend import (
    UpdateBackend,
    UpdateBackendFactory,
    UpdateRequest,
)
from replicax.training.optimizer.device_backend import DeviceUpdateBackend
from replicax.training.optimizer.parameters import Parameters
from replicax.training.optimizer.rule import UpdateRule
from replicax.training.optimizer.state import StateForm
from replicax.variables.variable import Variable


class Optimizer:
    """Trains Variables with any Optax transformation, to the result that one device would get.

    Args:
        transformation: Such as `optax.adam(1e-3)`. It sees whole arrays, and gradients that are
            summed over replicas, however they are stored.
        variables: A Variable or a pytree of them. Arrays that are not floats are left alone.
        shard_state: Whether replicas share the state and the update of mirrored parameters.
            `"auto"` does so for arrays of 256 KiB or more, except between CPU hosts on a network
            slower than 3 Gbit/s. State always follows a sharded Variable.
        loss_scale: `"dynamic"`, or the scale to start from, for float16. A step whose gradients
            are not finite is then skipped and halves the scale; 2,000 finite ones double it.
        wire_dtype: Sums dense gradients in this dtype, such as `jnp.bfloat16`, to send less.
        track_gradient_norm: Keeps the norm of each summed gradient in `gradient_norm`.

    >>> import optax
    >>> strategy = rx.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope():
    ...     w = rx.Variable(1.0)
    ...     optimizer = rx.Optimizer(optax.sgd(0.25), w)
    >>> strategy.run(lambda: optimizer.apply_gradients(1.0))  # Two replicas: the sum is 2.
    >>> float(w)
    0.5
    """

    def __init__(
        self,
        transformation: Any,
        variables: Any,
        *,
        shard_state: bool | Literal["auto"] = "auto",
        loss_scale: float | Literal["dynamic"] | None = None,
        wire_dtype: Any = None,
        track_gradient_norm: bool = False,
    ) -> None:
        if not all(callable(getattr(transformation, name, None)) for name in ("init", "update")):
            raise TypeError(
                "The first argument of an Optimizer is an Optax transformation, such as "
                f"`optax.adam(1e-3)`, but it is {transformation!r:.80}."
            )
        if not isinstance(shard_state, bool) and shard_state != "auto":
            raise ValueError(f"`shard_state` is {shard_state!r}. Use True, False or 'auto'.")
        if wire_dtype is not None and not jnp.issubdtype(wire_dtype, jnp.floating):
            raise TypeError(f"`wire_dtype` is {wire_dtype!r}. Use a float type, such as bfloat16.")
        if not isinstance(track_gradient_norm, bool):
            raise TypeError(f"`track_gradient_norm` is {track_gradient_norm!r}. Use True or False.")
        scale = scaling.initial_state(loss_scale)
        self._parameters = Parameters(variables)
        self._strategy = _strategy_of(variables)
        if current.strategy not in (None, self._strategy):
            raise ValueError(
                "The Variables belong to another strategy than the one in scope. Make them and "
                "the Optimizer in one scope."
            )
        parameters, strategy = self._parameters, self._strategy
        rule = UpdateRule.of(transformation, parameters.without_variables(), track_gradient_norm)
        form = StateForm(rule, parameters)
        is_remote = isinstance(strategy, UpdateBackendFactory)
        create = strategy._create_update_backend if is_remote else DeviceUpdateBackend
        with entered(strategy=strategy):
            self._scale = None if scale is None else Variable(scale, False, "loss scale")
            self._norm = Variable(0.0, False, "gradient norm") if track_gradient_norm else None
            request = UpdateRequest(
                rule, parameters, form, self._scale, shard_state, wire_dtype, self._norm
            )
            self._backend: UpdateBackend = create(request)

    @property
    def state(self) -> Variable:
        """The Optax state, as a Variable: read `.value`, or `assign` another."""
        return self._backend.state

    @property
    def loss_scale(self) -> Any:
        """The present loss scale, or None without the option."""
        return None if self._scale is None else self._scale.value["scale"]

    @property
    def gradient_norm(self) -> Any:
        """The norm of the last summed gradient, or None without `track_gradient_norm`.

        It is taken before the transformation, and after the loss scale is undone. It is 0 until
        the first update, and checkpoints do not hold it.
        """
        return None if self._norm is None else self._norm.value

    def scale_loss(self, loss: Any) -> Any:
        """Multiplies the loss by the loss scale, which `apply_gradients` undoes.

        Args:
            loss: This replica's loss.

        Returns:
            The loss to differentiate.
        """
        return loss if self._scale is None else loss * self.loss_scale

    def apply_gradients(self, grads: Any, **extra_args: Any) -> None:
        """Sums each replica's own gradients and updates the Variables. Call it inside the step.

        Args:
            grads: They have the structure of the Variables' values or of their `.local`. A
                table's may be an `IndexedSlices`. None freezes a parameter and its state.
            **extra_args: They go to Optax, and must be the same on all replicas. A function, such
                as a line search's `value_fn`, takes whole parameters and all-reduces its result.
        """
        self._parameters.refuse_pairs(grads)
        if current.replica is None or not (current.in_step or current.global_view):
            self._apply_outside_step(grads, extra_args)
        else:
            self._apply_in_step(grads, **extra_args)

    def _apply_in_step(self, grads: Any, /, **extra_args: Any) -> None:
        parameters = self._parameters
        pairs = enumerate(zip(parameters.match_gradients(grads), parameters.layouts()))
        local = [gradients.checked(g, layout, parameters.label(i)) for i, (g, layout) in pairs]
        extra = jax.tree.map(_same_on_all_replicas, extra_args, is_leaf=closures.is_function)
        self._backend.apply(local, extra)

    def _apply_outside_step(self, grads: Any, extra_args: dict[str, Any]) -> None:
        strategy = self._strategy or default_strategy
        if is_cross_replica() or current.replica is not None or strategy.num_replicas_in_sync > 1:
            raise RuntimeError(
                "`apply_gradients` sums over replicas, so it needs a replica context. Call it in "
                "the step that you give to `strategy.run`, and not inside `merge_call`."
            )
        # Not `apply_gradients`, since a subclass's override has run already.
        strategy.run(self._apply_in_step, (grads,), extra_args)

    def state_variables(self) -> dict[str, Variable]:
        """Names what a checkpoint holds of the Optimizer.

        Returns:
            The Optax state, and the loss scale if there is one.
        """
        scale = {} if self._scale is None else {"loss_scale": self._scale}
        return {"state": self.state, **scale}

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

"""Functions among the extra arguments, which Optax calls and differentiates inside the update.

A line search's `value_fn` and SAM's `grad_fn` use this replica's rows and all-reduce their result.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from replicax.collectives import ops
from replicax.collectives.group import Group
from replicax.core import arrays
from replicax.core.context import current
from replicax.core.enums import ReduceOp
from replicax.jaxprs.markers import Note, mark
from replicax.variables.trace_state import active_trace


def is_function(node: Any) -> bool:
    """True for functions and their wrappers. A callable pytree, such as a model, counts as data."""
    if not callable(node) or isinstance(node, type):
        return False
    return isinstance(node, functools.partial) or jax.tree_util.all_leaves([node])


def as_on_one_device(extra_args: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with functions that get whole arrays and have one device's derivatives."""
    if not current.in_step or active_trace().replicas.size == 1:
        return extra_args
    group = Group.of(active_trace().replicas)
    return jax.tree.map(
        lambda x: _Closure(x, group) if is_function(x) else x, extra_args, is_leaf=is_function
    )


class _Closure:
    """Stands in for one function. It keeps the signature, which Optax reads, and the attributes."""

    def __init__(self, fn: Callable[..., Any], group: Group) -> None:
        self.__wrapped__, self._group = fn, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def whole(x: Any) -> Any:
            if not isinstance(x, jax.core.Tracer):
                return x
            x = _averaging_derivative(self._group, x) if _is_traced_float(x) else x
            # A marker has no sharding rule, so shards are gathered before they meet the rows.
            return mark([x], Note.TRACED)[0]

        args, kwargs = jax.tree.map(whole, (args, kwargs))
        result = self.__wrapped__(*args, **kwargs)
        return jax.tree.map(lambda x: _all_reduced(x) if _is_traced_float(x) else x, result)


def _is_traced_float(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and arrays.is_inexact(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _averaging_derivative(group: Group, x: jax.Array) -> jax.Array:
    """`x`, for a function whose result is the same on all replicas.

    Each replica differentiates its own copy of that result, so their gradients add up to the
    replica count times the true one. Their mean is one device's gradient.
    """
    return x


@_averaging_derivative.defjvp
def _averaged(group: Group, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], ops.all_reduce(ReduceOp.MEAN, tangents[0], group)


@jax.custom_jvp
def _all_reduced(result: jax.Array) -> jax.Array:
    """`result`, which must be the same on all replicas if it is differentiated."""
    return result


@_all_reduced.defjvp
def _require_all_reduced(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    message = (
        "The Optax transformation differentiates a function whose result may differ between "
        "replicas. Make it return the loss of the whole batch, with `ctx.all_reduce('sum', loss)`."
    )
    return mark(primals, Note.MUST_BE_SAME, message)[0], tangents[0]

"""Lets a Variable be a setting of an Optax transformation, such as its learning rate.

Optax does arithmetic on its settings when a transformation is made: `optax.sgd(rate)` keeps
`-1 * rate`. That would fix the Variable's value for ever, so such arithmetic is put off until its
result is used, which is in each step.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

from replicax.core.context import current
from replicax.core.operators import ArrayOperators

# These parts of Optax compute results from arrays at once, and make no transformation.
_COMPUTING = ("losses", "projections", "assignment", "tree_utils", "tree", "second_order")


def _makes_transformation(caller: FrameType) -> bool:
    """Whether this frame is one of Optax's own functions, and not an `update` that it made."""
    package, *modules = caller.f_globals.get("__name__", "").split(".")
    if package != "optax" or not modules or modules[0] in _COMPUTING:
        return False
    name = caller.f_code.co_name
    return name != "schedule" and not name.startswith(("update", "_update", "<"))


def _put_off(name: str) -> Callable[..., Any]:
    at_once = getattr(ArrayOperators, name)

    def method(self: "SettingOperators", *others: Any) -> Any:
        is_setting = current.trace_state is None and _makes_transformation(sys._getframe(1))
        if is_setting and not self.shape:
            return _Setting(at_once, (self, *others))
        return at_once(self, *others)

    return method


class SettingOperators(ArrayOperators):
    """Arithmetic that is put off when Optax does it on a scalar, to make a transformation."""

    __slots__ = ()

    @property
    def shape(self) -> Any:
        return ()

    __add__, __radd__ = _put_off("__add__"), _put_off("__radd__")
    __sub__, __rsub__ = _put_off("__sub__"), _put_off("__rsub__")
    __mul__, __rmul__ = _put_off("__mul__"), _put_off("__rmul__")
    __truediv__, __rtruediv__ = _put_off("__truediv__"), _put_off("__rtruediv__")
    __pow__, __rpow__ = _put_off("__pow__"), _put_off("__rpow__")
    __neg__ = _put_off("__neg__")


class _Setting(SettingOperators):
    """The result of an operator on a Variable, computed anew each time that it is used."""

    def __init__(self, operator: Callable[..., jax.Array], operands: tuple[Any, ...]) -> None:
        self._operator, self._operands = operator, operands

    def __jax_array__(self) -> jax.Array:
        return self._operator(*self._operands)


jax.tree_util.register_pytree_node(
    _Setting, lambda setting: ((setting.__jax_array__(),), None), lambda _, xs: next(iter(xs))
)
